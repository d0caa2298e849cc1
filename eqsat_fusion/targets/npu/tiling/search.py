"""Chooses a kernel's tiling. The cost model and the scheduler share this one decision."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.tiling.banking import banked, banking_axis
from eqsat_fusion.targets.npu.tiling.buffers import Buffer, Buffering, assign_buffers, needed_early
from eqsat_fusion.targets.npu.tiling.choices import ROWS, STRIPS, Choices, Effort, choices_for
from eqsat_fusion.targets.npu.tiling.groups import with_groups_as_batches
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Split, measure
from eqsat_fusion.targets.npu.tiling.nest import Nest, Rows, build_nest
from eqsat_fusion.targets.npu.tiling.pipeline import Prediction, Predictor
from eqsat_fusion.targets.npu.tiling.roofline import least_work
from eqsat_fusion.targets.npu.tiling.workload import Workload

# Between tilings of nearly equal cycles, take the one that moves fewer bytes in fewer uOps.
CHANNEL_WEIGHT = 0.1
ITERATION_WEIGHT = 2
ITERATION_POWER = 0.004  # twice the iterations must save 0.3%
# A kernel is searched further if it is this far above its roofline bound, or reads a tensor twice.
WORTH_ANOTHER_ORDER = 1.04
WORTH_STRIPS = 1.1
WORTH_BANKING = 1.15  # of its bytes
WORTH_OTHER_ROWS = 1.5  # of its bytes
# Of the slower tilings, one is offered for each such factor that they save in bytes or energy.
TRADEOFF_STEP = 1.03
# With room for this many array tiles, smaller blocks are tried only if nothing else fits.
ROOMY_TILES = 64


@dataclass(frozen=True, eq=False)
class Tiling:
    nest: Nest
    splits: tuple[Split, ...]  # by loop
    order: tuple[int, ...]  # of the grid loops, outermost first
    buffering: Buffering
    cost: Cost
    is_naive: bool = False  # its uOps stay in the order of the nest


class TooLarge(Unschedulable):
    def __init__(self, needed: int, capacity: int, machine: str) -> None:
        super().__init__(f"its smallest tiles need {needed:,} bytes of SRAM, of {capacity:,}")
        self.short, self.machine = needed - capacity, machine

    def obstacle(self, kernel: str) -> str:
        return f"The SRAM is too small to fuse it into {kernel}, by {self.short:,} bytes."

    def error(self, node: str) -> Error:
        return Error(
            f"hardware {self.machine!r} has too little SRAM for any tiling of {node}: {self}; "
            "raise [sram] bytes"
        )


def choose_tiling(graph: Graph, hardware: Hardware, naive: bool = False) -> Tiling:
    """The fastest tiling of a kernel's graph, or with `naive` its unrolling in array tiles."""
    (tiling,) = search_tilings(graph, hardware, naive=naive).values()
    return tiling


def search_tilings(
    graph: Graph,
    hardware: Hardware,
    tradeoffs: bool = False,
    *,
    naive: bool = False,
    reserved: int = 0,
    on_chip: frozenset[int] = frozenset(),
) -> dict[Cost, Tiling]:
    """The fastest tiling; with `tradeoffs`, also slower ones that take fewer bytes or less energy.

    `reserved` bytes of SRAM are not the kernel's, and the ports `on_chip` are kept there.
    """
    simple = primitives(graph)
    search = _Search(hardware, hardware.sram.bytes - reserved, on_chip, naive, simple)
    best = search.best(build_nest(simple, Rows.HELD, on_chip))
    if best is None:
        best = search.best(build_nest(simple, Rows.STREAMED, on_chip))
    elif not naive:
        best = search.refined(best)
    if best is None and (batched := with_groups_as_batches(simple)):
        best = search.best(build_nest(batched, Rows.STREAMED, on_chip))
    if best is None:
        raise TooLarge(int(search.needed), search.capacity, hardware.name)
    tilings = (option.tiling(naive) for option in (_front(search.grids) if tradeoffs else [best]))
    return {tiling.cost: tiling for tiling in tilings}


@dataclass(eq=False)
class _Grid:
    """The tilings of one nest that fit, under one order of its loops."""

    predictor: Predictor
    order: tuple[int, ...]
    prediction: Prediction
    scores: Any

    @functools.cached_property
    def energy_pj(self) -> Any:
        return self.predictor.energy_pj(self.prediction)


class _Option(NamedTuple):
    """One tiling of a grid."""

    grid: _Grid
    at: int

    def of(self, values: Any) -> float:
        return float(values[self.at] if getattr(values, "ndim", 0) else values)

    @property
    def score(self) -> float:
        return self.of(self.grid.scores)

    @property
    def dram_bytes(self) -> int:
        return round(self.of(self.grid.prediction.dram_bytes))

    @property
    def cycles(self) -> int:
        return round(self.of(self.grid.prediction.cycles))

    @property
    def nest(self) -> Nest:
        return self.grid.predictor.nest

    @property
    def splits(self) -> tuple[Split, ...]:
        settings, knobs = self.grid.predictor.settings, self.grid.predictor.workload.knobs
        return tuple(knob.splits[settings[knob.axis][self.at]] for knob in knobs)

    def tiling(self, is_naive: bool) -> Tiling:
        doubled = self.grid.prediction.doubled
        buffering = Buffering(sum(level for level, fits in doubled.items() if self.of(fits)))
        cost = Cost(1, self.dram_bytes, self.cycles, round(self.of(self.grid.energy_pj)))
        return Tiling(self.nest, self.splits, self.grid.order, buffering, cost, is_naive)


def _front(grids: list[_Grid]) -> list[_Option]:
    """Fastest first, the tilings that save bytes or energy against every faster one."""
    columns = [
        np.broadcast_arrays(number, np.arange(np.size(grid.scores)), *figures)
        for number, grid in enumerate(grids)
        for figures in [(grid.scores, grid.prediction.dram_bytes, grid.energy_pj)]
    ]
    table = np.concatenate(columns, axis=1, dtype=float)
    numbers, places, _, *spent = table[:, table[2].argsort(kind="stable")]
    values = np.round(spent) + 1
    steps = np.ceil(np.log(values / values.min(axis=1, keepdims=True)) / math.log(TRADEOFF_STEP))
    gains = np.diff(np.minimum.accumulate(steps, axis=1), prepend=np.inf).any(axis=0)
    return [_Option(grids[int(numbers[row])], int(places[row])) for row in np.flatnonzero(gains)]


def _splits_rows(option: _Option, choices: Choices) -> bool:
    """If not, it reads the right operand once, and holding that instead seldom gains."""
    splits, knobs = option.splits, choices.knobs
    return any(splits[loop].pieces > 1 and knobs[loop].axis == ROWS for loop in option.grid.order)


class _Search:
    def __init__(
        self, hardware: Hardware, capacity: int, on_chip: frozenset[int], naive: bool, graph: Graph
    ) -> None:
        self.graph = graph
        self.hardware = hardware
        self.capacity = capacity
        self.on_chip = on_chip
        self.naive = naive
        self.least = least_work(graph, hardware)
        self.needed = math.inf  # by the smallest tiles so far
        self.buffers: dict[Nest, list[Buffer]] = {}
        self.grids: list[_Grid] = []
        self.efforts = [Effort.NAIVE if naive else Effort.FINE]
        tile_bytes = hardware.array.rows * hardware.array.cols * (hardware.element_bytes or 4)
        if not naive and capacity >= ROOMY_TILES * tile_bytes:
            self.efforts.insert(0, Effort.COARSE)

    def best(self, nest: Nest) -> _Option | None:
        buffers = self.buffers[nest] = assign_buffers(nest)
        for effort in self.efforts:
            choices = choices_for(nest, self.hardware, effort)
            workload = Workload(nest, choices.knobs, self.hardware, self.on_chip)
            pipeline = Predictor(workload, buffers, self.capacity)
            self.needed = min(self.needed, pipeline.least_sram_bytes)
            if pipeline.least_sram_bytes <= self.capacity:
                best = self._best_in(choices.orders[0], pipeline)
                if self._may_gain(best, WORTH_ANOTHER_ORDER) and _splits_rows(best, choices):
                    for order in choices.orders[1:]:
                        best = min(best, self._best_in(order, pipeline), key=lambda it: it.score)
                return best
        return None

    def refined(self, best: _Option) -> _Option:
        """Tries the other nests that might mend what the plain one's best tiling loses."""
        columns = banking_axis(best.nest)
        if (axis := self._strip_axis(best)) is not None:
            best = self._better(best, Rows.HELD, axis)
        if columns is not None and self._is_worth_banking(best):
            best = self._better(best, Rows.HELD, columns, banking=True)
        for rows in (Rows.FILLED, Rows.STREAMED):
            if self._is_crowded_by_rows(best):
                best = self._better(best, rows)
        return best

    def _better(
        self, best: _Option, rows: Rows, strip_axis: int | None = None, banking: bool = False
    ) -> _Option:
        try:
            nest = build_nest(self.graph, rows, self.on_chip, strip_axis)
            other = self.best(banked(nest) if banking else nest)
        except Unschedulable:
            return best
        return other if other and other.score < best.score else best

    def _is_worth_banking(self, best: _Option) -> bool:
        is_rereading = best.dram_bytes > WORTH_BANKING * self.least.dram_bytes
        return is_rereading and Effort.COARSE in self.efforts

    def _is_crowded_by_rows(self, best: _Option) -> bool:
        """Whether the rows that a reduction holds may be what forces operands to be re-read."""
        return best.dram_bytes > WORTH_OTHER_ROWS * self.least.dram_bytes and any(
            step.node and step.node.spec.kind is Kind.REDUCTION and not step.own_loops
            for step in best.nest.steps
        )

    def _may_gain(self, best: _Option, margin: float) -> bool:
        return best.cycles > margin * self.least.cycles or best.dram_bytes > self.least.dram_bytes

    def _strip_axis(self, best: _Option) -> int | None:
        """Strips are tried where tiles of post-ops take room that the products could use."""
        if not self._may_gain(best, WORTH_STRIPS):
            return None
        nest, splits = best.nest, best.splits
        early, output = needed_early(nest), nest.steps[-1]
        if not any(step.product for step in nest.steps) or not any(
            buffer.steps[0] not in early
            and not buffer.steps[0].product
            and buffer.steps[0].loops >= output.loops
            for buffer in self.buffers[nest]
        ):
            return None
        for axis, interval in enumerate(output.access):
            if (
                interval.loop != NO_LOOP
                and measure(interval, splits[interval.loop])[1] >= STRIPS // 2
            ):
                return axis
        return None

    def _best_in(self, order: tuple[int, ...], pipeline: Predictor) -> _Option:
        prediction = pipeline.predict(order, self.naive)
        score = count = prediction.iterations
        if not self.naive:
            score = prediction.cycles + CHANNEL_WEIGHT * prediction.channel_cycles
            score = score * count**ITERATION_POWER + ITERATION_WEIGHT * count
        self.grids.append(_Grid(pipeline, order, prediction, score))
        return _Option(self.grids[-1], int(np.argmin(score)))
