"""The figures as bars, one panel for each kind of work."""

import statistics
from pathlib import Path

from benchmarks.transport.report import COLUMNS, Samples


def draw(samples: Samples, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "font.size": 9})
    columns = [column for column in COLUMNS if column != "p99"]
    names = [name for name in samples if name != "idle"]
    figure = Figure(figsize=(11, 0.3 * len(names) + 1), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        for place, name in enumerate(names):
            if values := samples[name].get(column):
                middle = statistics.median(values)
                spread = [[middle - min(values)], [max(values) - middle]]
                color = "#1f6feb" if name.startswith("netdev") else "#a8b1bb"
                axes.barh(place, middle, xerr=spread, color=color, error_kw={"linewidth": 0.7})
        axes.set_title(f"{COLUMNS[column]}\n({'lower' if column == 'rtt' else 'higher'} is better)", fontsize=9)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
