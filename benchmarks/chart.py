"""The chart in docs/explanation/speed.md."""


def draw(speedups, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stoker", "font.size": 9})
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle("Speed as a share of Stoker's (longer is faster)")
    for axes, (title, ratios) in zip(figure.subplots(3, 3).flat, speedups.items(), strict=False):
        colours = ["#d9480f" if name == "Stoker" else "#868e96" for name in ratios]
        bars = axes.barh(list(ratios), [1 / ratio for ratio in ratios.values()], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=title, xticks=[])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    for unused in figure.axes[len(speedups) :]:
        unused.remove()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
