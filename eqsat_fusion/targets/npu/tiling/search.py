"""Chooses a kernel's tiling. The cost model and the scheduler share this one decision."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.tiling.banking import banked, banking_axis
from eqsat_fusion.targets.npu.tiling.buffers import Buffer, Buffering, assign_buffers, needed_early
from eqsat_fusion.targets.npu.tiling.choices import ROWS, STRIPS, Choices, Effort, choices_for
from eqsat_fusion.targets.npu.tiling.groups import with_groups_as_batches
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Split, measure
from eqsat_fusion.targets.npu.tiling.nest import Nest, Rows, Unschedulable, build_nest
from eqsat_fusion.targets.npu.tiling.pipeline import Predictor
from eqsat_fusion.targets.npu.tiling.roofline import least_work
from eqsat_fusion.targets.npu.tiling.workload import Workload

# Between tilings of nearly equal cycles, take the one that moves fewer bytes in fewer uOps.
CHANNEL_WEIGHT = 0.1
ITERATION_WEIGHT = 2
ITERATION_POWER = 0.004  # twice the iterations must save 0.3%
# Re-reading operands can save cycles, at a cost in energy and in bandwidth for others. A MatMul's
# tiling that moves more than this multiple of the I/O bound must be faster by `dram.thrift`.
THRIFTY_TRAFFIC = 1.5
# A kernel is searched further if it is this far above its roofline bound, or reads a tensor twice.
WORTH_ANOTHER_ORDER = 1.04
WORTH_STRIPS = 1.1
WORTH_BANKING = 1.15  # of its bytes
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
    def __init__(self, needed: int, capacity: int) -> None:
        super().__init__(f"its smallest tiles need {needed:,} bytes of SRAM, of {capacity:,}")
        self.needed = needed


def choose_tiling(
    graph: Graph,
    hardware: Hardware,
    *,
    naive: bool = False,
    reserved: int = 0,
    on_chip: frozenset[int] = frozenset(),
) -> Tiling:
    """The best tiling of a kernel's graph, or with `naive` its plain unrolling in array tiles.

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
        raise TooLarge(int(search.needed), search.capacity)
    return best.tiling


class _Scored(NamedTuple):
    score: float
    tiling: Tiling


def _has_io_bound(nest: Nest) -> bool:
    """It is known for one MatMul, fused or not, but only estimated for a Conv or a chain."""
    return [step.node.op for step in nest.steps if step.product and step.node] == ["MatMul"]


def _splits_rows(tiling: Tiling, choices: Choices) -> bool:
    """If not, it reads the right operand once, and holding that instead seldom gains."""
    return any(
        tiling.splits[loop].pieces > 1 and choices.knobs[loop].axis == ROWS for loop in tiling.order
    )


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
        self.efforts = [Effort.NAIVE if naive else Effort.FINE]
        tile_bytes = hardware.array.rows * hardware.array.cols * (hardware.element_bytes or 4)
        if not naive and capacity >= ROOMY_TILES * tile_bytes:
            self.efforts.insert(0, Effort.COARSE)

    def best(self, nest: Nest) -> _Scored | None:
        buffers = self.buffers[nest] = assign_buffers(nest)
        for effort in self.efforts:
            choices = choices_for(nest, self.hardware, effort)
            workload = Workload(nest, choices.knobs, self.hardware, self.on_chip)
            pipeline = Predictor(workload, buffers, self.capacity)
            self.needed = min(self.needed, pipeline.least_sram_bytes)
            if pipeline.least_sram_bytes <= self.capacity:
                best = self._best_in(choices.orders[0], pipeline)
                if self._may_gain(best, WORTH_ANOTHER_ORDER) and _splits_rows(best.tiling, choices):
                    for order in choices.orders[1:]:
                        best = min(best, self._best_in(order, pipeline), key=lambda it: it.score)
                return best
        return None

    def refined(self, best: _Scored) -> _Scored:
        """Tries the other nests that might mend what the plain one's best tiling loses."""
        columns = banking_axis(best.tiling.nest)
        if (axis := self._strip_axis(best)) is not None:
            best = self._better(best, Rows.HELD, axis)
        if columns is not None and self._is_worth_banking(best):
            best = self._better(best, Rows.HELD, columns, banking=True)
        for rows in (Rows.FILLED, Rows.STREAMED):
            if self._is_crowded_by_rows(best):
                best = self._better(best, rows)
        return best

    def _better(
        self, best: _Scored, rows: Rows, strip_axis: int | None = None, banking: bool = False
    ) -> _Scored:
        try:
            nest = build_nest(self.graph, rows, self.on_chip, strip_axis)
            other = self.best(banked(nest) if banking else nest)
        except Unschedulable:
            return best
        return other if other and other.score < best.score else best

    def _is_worth_banking(self, best: _Scored) -> bool:
        is_rereading = best.tiling.cost.dram_bytes > WORTH_BANKING * self.least.dram_bytes
        return is_rereading and Effort.COARSE in self.efforts

    def _is_crowded_by_rows(self, best: _Scored) -> bool:
        """Whether the rows that a reduction holds may be what forces operands to be re-read."""
        return best.tiling.cost.dram_bytes > THRIFTY_TRAFFIC * self.least.dram_bytes and any(
            step.node and step.node.spec.kind is Kind.REDUCTION and not step.own_loops
            for step in best.tiling.nest.steps
        )

    def _may_gain(self, best: _Scored, margin: float) -> bool:
        cost = best.tiling.cost
        return cost.cycles > margin * self.least.cycles or cost.dram_bytes > self.least.dram_bytes

    def _strip_axis(self, best: _Scored) -> int | None:
        """Strips are tried where tiles of post-ops take room that the products could use."""
        if not self._may_gain(best, WORTH_STRIPS):
            return None
        nest, splits = best.tiling.nest, best.tiling.splits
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

    def _best_in(self, order: tuple[int, ...], pipeline: Predictor) -> _Scored:
        prediction = pipeline.predict(order, self.naive)
        score = count = prediction.iterations
        if not self.naive:
            score = prediction.cycles + CHANNEL_WEIGHT * prediction.channel_cycles
            if _has_io_bound(pipeline.nest):
                is_spendthrift = prediction.dram_bytes > THRIFTY_TRAFFIC * self.least.dram_bytes
                score = score * (1 + self.hardware.dram.thrift * is_spendthrift)
            score = score * count**ITERATION_POWER + ITERATION_WEIGHT * count
        best = np.asarray(score).argmin()

        def chosen(values: Any) -> float:
            return float(values[best] if getattr(values, "ndim", 0) else values)

        tiling = Tiling(
            pipeline.nest,
            tuple(
                knob.splits[pipeline.settings[knob.axis][best]] for knob in pipeline.workload.knobs
            ),
            order,
            Buffering(sum(level for level, fits in prediction.doubled.items() if chosen(fits))),
            Cost(1, round(chosen(prediction.dram_bytes)), round(chosen(prediction.cycles))),
            self.naive,
        )
        return _Scored(chosen(score), tiling)
