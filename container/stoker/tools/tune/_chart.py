"""A chart of the trials."""

from collections.abc import Sequence
from pathlib import Path

from stoker.tools.tune._search import Trial


def draw_chart(trials: Sequence[Trial], best: Trial | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for trial in (each for each in trials if not each.problem):
        point = trial.p99_ms, trial.per_s
        axes.scatter(*point, color="#d9480f" if trial is best else "#868e96")
        label = ", ".join(map(str, trial.choice))
        axes.annotate(label, point, xytext=(5, 3), textcoords="offset points", fontsize=8)
    title = "Workers, batch size, threads, concurrency"
    axes.set(title=title, xlabel="p99 (ms)", ylabel="Requests a second")
    axes.margins(0.15)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    figure.savefig(path)
