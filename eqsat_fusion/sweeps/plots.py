"""Plots of a sweep's finished rows, and their Pareto front."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.explore.axes import RED, labelled, literal, new_axes, new_figure
from eqsat_fusion.explore.graphs import byte_text
from eqsat_fusion.ir.dims import ceil_div

Row = dict[str, Any]
SRAM, BANDWIDTH = "sram.bytes", "dram.bytes_per_cycle"
MODELS_PLOTTED = 24
_AXES: dict[str, tuple[str, Callable[[float], str]]] = {
    SRAM: ("SRAM", byte_text),
    BANDWIDTH: ("DRAM bandwidth", lambda rate: f"{rate:g} B/cycle"),
}


def pareto_rows(rows: Sequence[Row]) -> list[Row]:
    """Of equal points, the first stands for all."""
    front = []
    for model_rows in _grouped(rows, lambda row: row["model"]).values():
        kept: list[Row] = []
        for row in sorted(model_rows, key=lambda row: (row["cycles"], row[SRAM], row[BANDWIDTH])):
            if not any(k[SRAM] <= row[SRAM] and k[BANDWIDTH] <= row[BANDWIDTH] for k in kept):
                kept.append(row)
        front += kept
    return front


def extraction(rows: Sequence[Row]) -> Any:
    axes = new_axes(6.4, 3.6)
    excess: dict[int, float] = {}
    for rivals in _grouped(rows, _problem).values():
        best = max(1, min(row["cycles"] for row in rivals))
        excess |= {id(row): 100 * (max(1, row["cycles"]) / best - 1) for row in rivals}
    by_extractor = _grouped(rows, lambda row: row["extractor"])
    for (name, own), marker in zip(by_extractor.items(), "os^Dv", strict=False):
        seconds = [max(row["extract_seconds"], 1e-6) for row in own]
        axes.scatter(
            seconds, [excess[id(r)] for r in own], 24, marker=marker, alpha=0.6, label=name
        )
    if rows:
        axes.set_xscale("log")
        axes.legend(frameon=False)
    return labelled(axes, "Extraction: cost against time", "seconds", "% over the fewest cycles")


def hardware(rows: Sequence[Row]) -> Any:
    models = list(_grouped(rows, lambda row: row["model"]).items())
    shown = models[:MODELS_PLOTTED]
    figure = new_figure(11, 3.4 * max(1, len(shown)))
    if len(shown) < len(models):
        figure.suptitle(f"The first {len(shown)} of {len(models)} models")
    panels = figure.subplots(max(1, len(shown)), 2, squeeze=False)
    for (model, own), (left, right) in zip(shown, panels, strict=False):
        for axes, across, lines in ((left, SRAM, BANDWIDTH), (right, BANDWIDTH, SRAM)):
            _panel(axes, own, across, lines)
            name = _AXES[across][0]
            labelled(axes, f"{literal(model)}: cycles against {name}", name, "cycles")
    return figure


def _panel(axes: Any, rows: list[Row], across: str, lines: str) -> None:
    """A line through the best points for each value of `lines`; the others are faint."""
    from matplotlib import colormaps, ticker

    groups = sorted(_grouped(rows, lambda row: row[lines]).items())
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(groups)))
    for number, ((value, own), colour) in enumerate(zip(groups, colours, strict=True)):
        columns = sorted(_grouped(own, lambda row: row[across]).items())
        best = [min(row["cycles"] for row in column) for _, column in columns]
        label = _AXES[lines][1](value) if number % ceil_div(len(groups), 8) == 0 else None
        axes.plot([x for x, _ in columns], best, ".-", c=colour, label=label)
        axes.plot(*_points(own, across), ".", c=colour, alpha=0.25)
    front = _points(pareto_rows(rows), across)
    axes.plot(*front, "o", ms=9, mfc="none", mec=RED, label="Pareto front")
    axes.set_xscale("log", base=2)
    ticks = sorted({row[across] for row in rows})
    ticks = ticks[:: ceil_div(len(ticks), 5)]
    axes.set_xticks(ticks, map(_AXES[across][1], ticks), fontsize=9)
    cycles = [row["cycles"] for row in rows]
    if max(cycles) > 30 * min(cycles) > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.EngFormatter())
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def _points(rows: Sequence[Row], across: str) -> tuple[list[float], list[int]]:
    return [row[across] for row in rows], [row["cycles"] for row in rows]


def _problem(row: Row) -> str:
    """What the extractors compete on: every column before the figures, but their own."""
    names = list(row)
    return repr([row[name] for name in names[: names.index("status")] if name != "extractor"])


def _grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
