"""Plots of a sweep's finished rows."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.explore.axes import GREY, RED, labelled, literal, new_axes, new_figure
from eqsat_fusion.explore.graphs import byte_text
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.sweeps.fronts import (
    BANDWIDTH,
    SRAM,
    Goals,
    Row,
    cycles_column,
    goals,
    grouped,
    measured,
    pareto_rows,
    settings,
    varied,
    workload,
)

MODELS_PLOTTED = 24
POINTS_LABELLED = 12  # of each front
_AXES: dict[str, tuple[str, Callable[[float], str]]] = {
    SRAM: ("SRAM", byte_text),
    BANDWIDTH: ("DRAM bandwidth", lambda rate: f"{rate:g} B/cycle"),
}


def extraction(rows: Sequence[Row]) -> Any:
    axes = new_axes(6.4, 3.6)
    excess: dict[int, float] = {}
    for rivals in grouped(rows, _problem).values():
        best = max(1, min(row["cycles"] for row in rivals))
        excess |= {id(row): 100 * (max(1, row["cycles"]) / best - 1) for row in rivals}
    by_extractor = grouped(rows, lambda row: row["extractor"])
    for (name, own), marker in zip(by_extractor.items(), itertools.cycle("os^Dv"), strict=False):
        seconds = [max(row["extract_seconds"], 1e-6) for row in own]
        axes.scatter(
            seconds, [excess[id(r)] for r in own], 24, marker=marker, alpha=0.6, label=literal(name)
        )
    if rows:
        axes.set_xscale("log")
        axes.legend(frameon=False)
    return labelled(axes, "Extraction: cost against time", "seconds", "% over the fewest cycles")


def _panels(rows: Sequence[Row], width: float, height: float, across: int) -> tuple[Any, Any]:
    """A figure, and for each workload its name, its rows and its axes."""
    models = list(grouped(rows, workload).items())
    shown = models[:MODELS_PLOTTED]
    figure = new_figure(width, height * max(1, len(shown)))
    if len(shown) < len(models):
        figure.suptitle(f"The first {len(shown)} of {len(models)} models")
    return figure, zip(
        shown, figure.subplots(max(1, len(shown)), across, squeeze=False), strict=False
    )


def trade_off(rows: Sequence[Row], x: str, y: str, wanted: Goals) -> Any:
    figure, panels = _panels(measured(rows, wanted), 10, 4, 1)
    for (model, own), (axes,) in panels:
        front = sorted(pareto_rows(own, wanted), key=lambda row: row[x])
        axes.plot(*_points(own, x, y), ".", c=GREY)
        axes.plot(*_points(front, x, y), "o-", c=RED, ms=5, lw=1)
        names = varied(own)
        for number, row in enumerate(front[:: ceil_div(len(front), POINTS_LABELLED)], 1):
            axes.annotate(str(number), (row[x], row[y]), (4, 4), textcoords="offset points")
            chosen = ", ".join(_setting(name, row[name]) for name in names)
            axes.plot([], [], " ", label=f"{number}: {chosen}")
        title = textwrap.fill(f"Pareto front: {', '.join(map(literal, names)) or 'one point'}", 48)
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
        axes.legend(title=title, frameon=False, fontsize=8, handlelength=0, **place)
        for values, set_scale in zip(
            _points(own, x, y), (axes.set_xscale, axes.set_yscale), strict=True
        ):
            set_scale("log" if max(values) > 30 * min(values) > 0 else "linear")
        labelled(axes, literal(model), literal(x), literal(y))
    return figure


def _setting(name: str, value: Any) -> str:
    return _AXES[name][1](value) if name in _AXES else literal(str(value))


def hardware(rows: Sequence[Row]) -> Any:
    figure, panels = _panels(rows, 11, 3.4, 2)
    for (model, own), (left, right) in panels:
        for axes, across, lines in ((left, SRAM, BANDWIDTH), (right, BANDWIDTH, SRAM)):
            _panel(axes, own, across, lines)
            name = _AXES[across][0]
            labelled(axes, f"{literal(model)}: cycles against {name}", name, "cycles")
    return figure


def _panel(axes: Any, rows: list[Row], across: str, lines: str) -> None:
    """A line through the best points for each value of `lines`; the others are faint."""
    from matplotlib import colormaps, ticker

    time = cycles_column(rows)
    rows = measured(rows, [time])
    groups = sorted(grouped(rows, lambda row: row[lines]).items())
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(groups)))
    for number, ((value, own), colour) in enumerate(zip(groups, colours, strict=True)):
        columns = sorted(grouped(own, lambda row: row[across]).items())
        best = [min(row[time] for row in column) for _, column in columns]
        label = _AXES[lines][1](value) if number % ceil_div(len(groups), 8) == 0 else None
        axes.plot([x for x, _ in columns], best, ".-", c=colour, label=label)
        axes.plot(*_points(own, across, time), ".", c=colour, alpha=0.25)
    front = _points(pareto_rows(rows, goals(rows)), across, time)
    axes.plot(*front, "o", ms=9, mfc="none", mec=RED, label="Pareto front")
    axes.set_xscale("log", base=2)
    ticks = sorted({row[across] for row in rows})
    ticks = ticks[:: ceil_div(len(ticks), 5)]
    axes.set_xticks(ticks, map(_AXES[across][1], ticks), fontsize=9)
    cycles = [row[time] for row in rows]
    if max(cycles) > 30 * min(cycles) > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.EngFormatter())
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def _points(rows: Sequence[Row], x: str, y: str) -> tuple[list[float], list[float]]:
    return [row[x] for row in rows], [row[y] for row in rows]


def _problem(row: Row) -> str:
    """What the extractors compete on: every column before the figures, but their own."""
    return repr([row[name] for name in settings(row) if name != "extractor"])
