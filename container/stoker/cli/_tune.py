"""`stoker tune`."""

import json
import os
import sys
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from stoker._logs import printable
from stoker.cli._local_server import local_server
from stoker.cli._options import EXAMPLE_NAMES, model_source
from stoker.cli._samples import read_samples, sample_options
from stoker.common import MB, Settings, StartError, flag_of, resolve
from stoker.system import Cgroup
from stoker.tools import Client
from stoker.tools.tune import (
    ANSWER_CHANGED,
    Choice,
    EventTally,
    Machine,
    Meter,
    Search,
    Trial,
    draw_chart,
)
from stoker_handler._for_server import shortened

_USUAL_TRIALS = 8
_LEAST_TRIAL_S = 1.0
_THREAD_SAFETY = (
    "That runs the handler on several threads at once, and no trial can prove this safe. If its "
    "requests share a variable, a tokenizer or a file, tune again with STOKER_MAX_CONCURRENCY=1."
)
_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def _chart_path(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and not (path.suffix.lower() in _CHART_SUFFIXES and os.access(path.parent, os.W_OK)):
        raise click.BadParameter("give a .png, .svg or .pdf in a folder that can be written")
    if path and not find_spec("matplotlib"):
        raise click.BadParameter("it needs matplotlib: pip install matplotlib")
    return path


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Tune a bundled example.")
@sample_options
@click.option(
    "--budget-s",
    type=click.IntRange(1),
    default=120,
    show_default=True,
    help="How long to spend, loads included.",
)
@click.option(
    "--max-p99-ms",
    type=click.FloatRange(0, min_open=True),
    help="Recommend only what answers 99% of calls within this.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_chart_path,
    help="Draw the trials to this file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def tune(
    model: str | None,
    example: str | None,
    budget_s: int,
    max_p99_ms: float | None,
    chart: Path | None,
    as_json: bool,
    **sample_flags: Any,
) -> None:
    """Find the workers, batch size, threads and concurrency with which MODEL is fastest here.

    Each choice is tried on a real server, under load. STOKER_* variables reach the server.
    Exits with 1 if nothing can be recommended.
    """
    source = model_source(model, example)
    try:
        settings = resolve({}, os.environ)
    except StartError as error:
        raise click.UsageError(str(error)) from None
    meter = Meter(read_samples(**sample_flags), settings.deadline_s)
    tuning = _Tuning(source, settings, meter, budget_s, max_p99_ms)
    search, is_finished = tuning.search, tuning.run()
    if chart:
        draw_chart(search.trials, search.best, chart)
    if as_json:
        click.echo(json.dumps(_as_json(search, is_finished), indent=2))
    else:
        _show(search, is_finished)
    sys.exit(0 if search.best else 1)


class _Tuning:
    def __init__(
        self, source: str, settings: Settings, meter: Meter, budget_s: int, most_ms: float | None
    ) -> None:
        self._source, self._settings, self._meter = source, settings, meter
        self._ends_at = time.monotonic() + budget_s
        self._share_s = budget_s / _USUAL_TRIALS
        cgroup = Cgroup()
        machine = Machine(cgroup.cores(), cgroup.free_bytes() / MB, 0)
        self.search = Search(machine, most_ms, [], settings.max_concurrency is None)

    def run(self) -> bool:
        """False if the budget ran out first."""
        took_s = self._try(None)
        if all(each.problem for each in self.search.trials):
            raise click.ClickException(printable(f"Under load: {self.search.trials[0].problem}"))
        for choice in self.search.choices():
            if time.monotonic() + took_s > self._ends_at:
                return False
            try:
                took_s = self._try(choice)
            except click.ClickException as error:
                self._note(Trial(choice, problem=shortened(" ".join(error.message.split()), 300)))
        return True

    def _try(self, choice: Choice | None) -> float:
        """With no choice, the defaults. Gives how long it took."""
        started_at, tally = time.monotonic(), EventTally()
        _say(f"Trying {_flags(choice) if choice else 'the defaults'}...")
        arguments = [*(_flags(choice).split() if choice else ()), "--", self._source]
        with local_server(arguments, on_event=tally.add) as server:
            status = self._await_workers(server.url)
            if not choice:
                choice = self._learn_defaults(server.url, status)
            time_s = max(
                _LEAST_TRIAL_S, self._share_s / 2, self._share_s + started_at - time.monotonic()
            )
            for concurrency in choice.callers:
                pid = server.process.pid
                trial = self._meter.measure(server.url, pid, tally, choice, concurrency, time_s)
                self._note(trial)
                if self.search.fits(trial):  # Or else it may do with fewer callers.
                    break
        return time.monotonic() - started_at

    def _await_workers(self, url: str) -> Any:
        client = Client(url)
        while (status := client.status())["state"] in ("serving", "recovering"):
            if not any(each["state"] == "loading" for each in status["workers"]):
                return status
            if failed := [each for each in status["events"] if each["event"] == "start_failed"]:
                raise click.ClickException(f"A worker did not start: {failed[-1].get('message')}")
            time.sleep(0.05)
        raise click.ClickException(status["reason"])

    def _learn_defaults(self, url: str, status: Any) -> Choice:
        if error := self._meter.learn_answers(url):
            raise click.ClickException(printable(f"A sample was not answered. {error}"))
        workers = [each for each in status["workers"] if each["state"] != "spare"]
        gpus = len({tuple(each["gpus"]) for each in workers if each["gpus"]})
        machine = self.search.machine = self.search.machine._replace(gpus=gpus)
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        threads = self._settings.threads or (int(chosen) if chosen.isdecimal() else 0)
        threads = threads or max(1, machine.cores // len(workers))
        return Choice(len(workers), workers[0]["batch_size"], threads, workers[0]["concurrency"])

    def _note(self, trial: Trial) -> None:
        if not self.search.trials and str(trial.problem).startswith(ANSWER_CHANGED):
            _say(f"Warning: {trial.problem} That was with the defaults, so no more are compared.")
            self._meter.stop_comparing()
            trial.problem = None
        self.search.trials.append(trial)
        _say(f"  {trial.problem or f'{trial.per_s:,.1f} a second, p99 {trial.p99_ms:,.1f} ms'}")


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _flags(choice: Choice) -> str:
    return " ".join(f"{flag_of(name)} {value}" for name, value in choice._asdict().items())


def _as_json(search: Search, is_finished: bool) -> dict[str, Any]:
    best = search.best
    return {
        "recommended": best.choice._asdict() if best else {},
        "concurrency": best and best.concurrency,
        "needs_thread_safety": search.needs_thread_safety,
        "time_ms": best.time_ms if best else {},
        "is_finished": is_finished,
        "trials": [
            {"settings": each.choice._asdict()}
            | {name: value for name, value in asdict(each).items() if name != "choice"}
            for each in search.trials
        ],
        "skipped": [{"settings": each._asdict(), "reason": why} for each, why in search.skipped],
    }


def _show(search: Search, is_finished: bool) -> None:
    best, has_gpu = search.best, bool(search.machine.gpus)
    headings = [
        "Workers",
        "Batch size",
        "Threads",
        "At once",
        "Callers",
        "A second",
        "p50 ms",
        "p99 ms",
    ]
    table = Table(*headings, "Host MB", *["GPU MB"] * has_gpu, "", box=None, pad_edge=False)
    for each in search.trials:
        figures = [f"{figure:,.1f}" for figure in (each.per_s, each.p50_ms, each.p99_ms)]
        sizes = [f"{size:,.0f}" for size in [each.host_mb, *[each.gpu_mb] * has_gpu]]
        note = "best" if each is best else "" if search.fits(each) else "too slow"
        cells = map(str, (*each.choice, each.concurrency))
        table.add_row(*cells, *figures, *sizes, "failed" if each.problem else note)
    Console(highlight=False, width=None if sys.stdout.isatty() else 100).print(table)
    lines = [f"{_flags(t.choice)} failed. {t.problem}" for t in search.trials if t.problem]
    lines += [f"{_flags(choice)} was not tried: {why}." for choice, why in search.skipped]
    if not is_finished:
        lines.append("There was more to try. Raise --budget-s.")
    if best:
        total_ms = sum(best.time_ms.values())
        lines += ["", "Where a request's time goes, at the best:"] * bool(total_ms)
        for part, time_ms in best.time_ms.items() if total_ms else ():
            lines.append(f"  {part:<20} {time_ms:>10,.2f} ms {time_ms / total_ms:>5.0%}")
        gain = best.per_s / (search.trials[0].per_s or best.per_s)
        lines += [
            "",
            f"Recommended, at {gain:.2f} times the speed of the defaults:",
            f"  stoker serve MODEL {_flags(best.choice)}",
            f"  stoker deploy MODEL --name NAME {_flags(best.choice)} "
            f"--concurrency {best.concurrency}",
        ]
        if search.needs_thread_safety:
            lines.append(_THREAD_SAFETY)
    else:
        lines.append(
            f"Nothing that was tried has a p99 within {search.most_p99_ms:g} ms. Allow more, "
            "or speed the handler up."
        )
    click.echo("\n".join(map(printable, lines)))
