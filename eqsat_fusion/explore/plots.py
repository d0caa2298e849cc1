"""Plots of a search and of a simulation. Each draws on `axes` if given, and returns the figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.explore.axes import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, labelled, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from eqsat_fusion.targets.npu.sim.simulation import Simulation

__all__ = ["before_after", "growth", "roofline", "sram", "timeline"]

_COLUMNS = 800  # of a plot over time; about one a pixel
_ENGINE_COLOURS = {"load": ORANGE, "matrix": BLUE, "vector": GREEN, "store": PURPLE, "host": RED}


def growth(saturated: Any, axes: Axes | None = None) -> Any:
    """E-nodes and e-classes after each iteration, for a `Saturated` or a `Result`."""
    snapshot = _part(getattr(saturated, "saturated", saturated), "snapshot", "ef.saturate(...)")
    axes = axes or new_axes()
    nodes = [len(snapshot.graph.live_nodes()), *(step.nodes for step in snapshot.iterations)]
    classes = [len(snapshot.class_of), *(step.classes for step in snapshot.iterations)]
    axes.plot(nodes, "o-", c=BLUE, label="e-nodes that are ops")
    axes.plot(classes, "s-", c=ORANGE, label="e-classes, with inputs and constants")
    axes.margins(y=0.3)
    axes.set_ylim(bottom=0)
    axes.locator_params(integer=True)
    axes.legend(frameon=False, loc="lower right")
    title = f"E-graph growth ({snapshot.stop_reason.replace('_', ' ')})"
    return labelled(axes, title, "iteration (0 is the model)", "count")


def before_after(result: Any, axes: Axes | None = None) -> Any:
    """A `Result`'s launches, DRAM bytes and cycles, against one kernel an op."""
    baseline = _part(result, "baseline", "ef.optimize(...)")
    axes = axes or new_axes()
    measures = {"launches": "launches", "dram_bytes": "DRAM bytes", "cycles": "cycles"}
    before = np.array([getattr(baseline, name) for name in measures])
    for shift, label, colour, cost in (
        (-1, "before", GREY, baseline),
        (1, "after", BLUE, result.cost),
    ):
        values = [getattr(cost, name) for name in measures]
        shares = 100 * (values / np.maximum(before, 1))
        bars = axes.barh(np.arange(3) + 0.2 * shift, shares, 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{value:,}" for value in values], padding=3)
    axes.set_yticks(range(3), measures.values())
    axes.invert_yaxis()
    axes.set_xticks(range(0, 101, 25))
    axes.margins(x=0.3)
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return labelled(axes, "Before and after fusion", "% of one kernel an op", "")


def roofline(simulation: Simulation, axes: Axes | None = None) -> Any:
    """Each kernel that uses the array, under the limits of DRAM and of the array."""
    kernels = [kernel for kernel in _simulated(simulation).kernels if kernel.macs]
    axes = axes or new_axes()
    hardware = simulation.hardware
    peak, bandwidth = hardware.array.rows * hardware.array.cols, hardware.dram.bytes_per_cycle
    intensities = [kernel.macs_per_byte for kernel in kernels]
    ridge = peak / bandwidth
    x = np.array([min([ridge / 4, *intensities]) / 2, ridge, max([ridge * 2, *intensities]) * 2])
    axes.loglog(x, np.minimum(peak, x * bandwidth), c="black", lw=1, label="limit")
    if kernels:
        longest, total = max(kernel.cycles for kernel in kernels), simulation.total
        areas = [15 + 120 * kernel.cycles / longest for kernel in kernels]
        rates = [kernel.macs_per_cycle for kernel in kernels]
        axes.scatter(intensities, rates, areas, BLUE, alpha=0.5, label="kernel (area: cycles)")
        axes.scatter(
            total.macs_per_byte, total.macs_per_cycle, 70, RED, marker="x", label="whole program"
        )
    axes.legend(frameon=False, loc="lower right")
    title = "Roofline" if kernels else "Roofline (no kernel uses the array)"
    return labelled(axes, title, "MACs a DRAM byte", "MACs a cycle")


def timeline(
    simulation: Simulation, axes: Axes | None = None, cycles: tuple[int, int] | None = None
) -> Any:
    """When each engine works, over the range `cycles`. Paler is busy for less of the time."""
    from matplotlib.colors import to_rgb

    edges = _edges(simulation, cycles)
    rows = {e: s for e, s in simulation.engine_intervals().items() if e != "host" or len(s)}
    axes = axes or new_axes(8, 2.4)
    labels = []
    for row, (engine, spans) in enumerate(rows.items()):
        busy = busy_shares(spans, edges)
        strip = np.empty((1, _COLUMNS, 4))
        strip[..., :3], strip[..., 3] = to_rgb(_ENGINE_COLOURS[engine]), busy
        axes.imshow(strip, extent=(edges[0], edges[-1], row + 0.38, row - 0.38), aspect="auto")
        labels.append(f"{engine} {busy.mean():.0%}")
    starts = [k.start for k in simulation.kernels[1:] if edges[0] < k.start < edges[-1]]
    if len(starts) <= 40:
        axes.vlines(starts, -0.5, len(rows) - 0.5, GREY, "dotted")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(len(rows) - 0.5, -0.5))
    return labelled(axes, f"Engines at work ({simulation.schedule} schedule)", "cycle", "")


def sram(
    simulation: Simulation, axes: Axes | None = None, cycles: tuple[int, int] | None = None
) -> Any:
    """The bytes of live tiles over the range `cycles`: in each column of the plot, their most."""
    edges = _edges(simulation, cycles)
    axes = axes or new_axes(8, 2.4)
    capacity = simulation.hardware.sram.bytes / 1024
    axes.stairs(peaks(*simulation.sram_occupancy(), edges) / 1024, edges, fill=True, color=BLUE)
    axes.axhline(capacity, c=RED, ls="dashed", lw=1, label="capacity")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, capacity * 1.08))
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.95))
    return labelled(axes, "SRAM occupancy", "cycle", "KiB")


def busy_shares(spans: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The share of each column between `edges` that the rows of (start, end) cover."""
    if not len(spans):
        return np.zeros(len(edges) - 1)
    lengths = spans[:, 1] - spans[:, 0]
    worked = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], 1)
    shares = np.diff(np.interp(edges, spans.ravel(), worked.ravel())) / np.diff(edges)
    return shares.clip(0, 1)


def peaks(times: np.ndarray, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The highest value of a step function in each column between `edges`."""
    highest = values[np.searchsorted(times, edges[:-1], "right") - 1]
    inside = (edges[0] <= times) & (times < edges[-1])
    np.maximum.at(highest, np.searchsorted(edges, times[inside], "right") - 1, values[inside])
    return highest


def _part(source: Any, name: str, maker: str) -> Any:
    if not hasattr(source, name):
        raise Error(f"this plot cannot draw a {type(source).__name__}; give it {maker}")
    return getattr(source, name)


def _simulated(simulation: Simulation) -> Simulation:
    _part(simulation, "engine_intervals", "result.simulate()")
    return simulation


def _edges(simulation: Simulation, cycles: tuple[int, int] | None) -> np.ndarray:
    whole = (0, max(1, _simulated(simulation).cycles))
    match whole if cycles is None else cycles:
        case (first, last) if 0 <= first < last:
            return np.linspace(first, last, _COLUMNS + 1)
    raise Error(f"cycles is {cycles!r}; give a range such as (0, 10000)")
