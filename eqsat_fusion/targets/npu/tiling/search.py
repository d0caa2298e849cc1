"""Chooses a kernel's tiling. The cost model and the scheduler share this one decision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.types import FLOAT32
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.hardware.regions import Side, regions
from eqsat_fusion.targets.npu.tiling.bands import kept_share
from eqsat_fusion.targets.npu.tiling.banking import banked, banking_axis
from eqsat_fusion.targets.npu.tiling.buffers import Buffering, assign_buffers, needed_early
from eqsat_fusion.targets.npu.tiling.choices import ROWS, STRIPS, Choices, Effort, choices_for
from eqsat_fusion.targets.npu.tiling.groups import with_groups_as_batches
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Interval, Split, measure
from eqsat_fusion.targets.npu.tiling.names import tile_sizes
from eqsat_fusion.targets.npu.tiling.nest import Nest, Rows, build_nest
from eqsat_fusion.targets.npu.tiling.online import band_of, online_forms
from eqsat_fusion.targets.npu.tiling.pipeline import Prediction, Predictor, Shortage
from eqsat_fusion.targets.npu.tiling.roofline import least_work
from eqsat_fusion.targets.npu.tiling.sums import with_loaded_sums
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
WORTH_SQUARE_TILES = 1.5  # of its bytes
# Of the slower tilings, one is offered for each such factor that they save in bytes or energy.
TRADEOFF_STEP = 1.03
# With room for this many array tiles, smaller blocks are tried only if nothing else fits.
ROOMY_TILES = 64
ONLINE_ROWS = Rows.HELD, Rows.STREAMED  # for the norms beside an online softmax, whichever fits


@dataclass(frozen=True, eq=False)
class Tiling:
    nest: Nest
    splits: tuple[Split, ...]  # by loop
    order: tuple[int, ...]  # of the grid loops, outermost first
    buffering: Buffering
    cost: Cost
    is_naive: bool = False  # its uOps stay in the order of the nest

    @property
    def tile_sizes(self) -> dict[str, int]:
        return tile_sizes(self.nest, self.splits, self.order)

    @property
    def kept(self) -> float:
        """The share of an online softmax's blocks that are not skipped."""
        band = self.nest.band
        return kept_share(band, self.split(band.rows), self.split(band.keys)) if band else 1

    def split(self, interval: Interval) -> Split:
        return Split() if interval.loop == NO_LOOP else self.splits[interval.loop]


class TooLarge(Unschedulable):
    def __init__(self, shortage: Shortage, machine: str) -> None:
        self.short, capacity, buffer = shortage
        needed, self.machine = capacity + self.short, machine
        super().__init__(f"its smallest tiles need {needed:,} bytes of {buffer}, of {capacity:,}")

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
    search = _Search(hardware, reserved, on_chip, naive, simple)
    best = search.best(build_nest(simple, hardware, Rows.HELD, on_chip))
    if best is None:
        best = search.best(build_nest(simple, hardware, Rows.STREAMED, on_chip))
        if best is None or not naive:
            best = search.online(graph, best)
    elif not naive:
        is_worth_it = search.is_worth_online(graph, best)
        best = search.refined(best)
        best = search.online(graph, best) if is_worth_it else best
    if best is None and (batched := with_groups_as_batches(simple)):
        best = search.best(build_nest(batched, hardware, Rows.STREAMED, on_chip))
    if best is None:
        raise TooLarge(min(search.shortages), hardware.name)
    tilings = (option.tiling(naive) for option in (_front(search.scored) if tradeoffs else [best]))
    return {tiling.cost: tiling for tiling in tilings}


class Option:
    """One of the tilings of a prediction."""

    def __init__(self, prediction: Prediction, scores: Any, index: int) -> None:
        self.prediction, self.index, predictor = prediction, index, prediction.predictor
        self.score, self.nest = self.of(scores), predictor.nest
        self.cycles = round(self.of(prediction.cycles))
        self.dram_bytes = rates.whole_bytes(self.of(prediction.dram_bytes))
        self.splits = tuple(
            knob.splits[predictor.settings[knob.axis][index]] for knob in predictor.workload.knobs
        )

    def tiling(self, is_naive: bool) -> Tiling:
        prediction = self.prediction
        doubled = sum(level for level, fits in prediction.doubled.items() if self.of(fits))
        cost = Cost(1, self.dram_bytes, self.cycles, round(self.of(prediction.energy_pj)))
        return Tiling(self.nest, self.splits, prediction.order, Buffering(doubled), cost, is_naive)

    def of(self, values: Any) -> float:
        return float(values[self.index] if getattr(values, "ndim", 0) else values)


def _front(scored: list[tuple[Prediction, Any]]) -> list[Option]:
    """Fastest first, the tilings that save bytes or energy against every faster one."""
    columns = [
        np.broadcast_arrays(scores, number, range(np.size(scores)), it.dram_bytes, it.energy_pj)
        for number, (it, scores) in enumerate(scored)
    ]
    table = np.concatenate(columns, axis=1, dtype=float)
    _, numbers, places, *spent = table[:, table[0].argsort(kind="stable")]
    values = np.round(spent) + 1
    steps = np.ceil(np.log(values / values.min(axis=1, keepdims=True)) / math.log(TRADEOFF_STEP))
    gains = np.diff(np.minimum.accumulate(steps, axis=1), prepend=np.inf).any(axis=0)
    return [Option(*scored[int(numbers[row])], int(places[row])) for row in np.flatnonzero(gains)]


def _cheaper(best: Option, other: Option | None) -> Option:
    return other if other and other.score < best.score else best


def _splits_rows(option: Option, choices: Choices) -> bool:
    """If not, it reads the right operand once, and holding that instead seldom gains."""
    split = (loop for loop in option.prediction.order if option.splits[loop].pieces > 1)
    return any(choices.knobs[loop].axis == ROWS for loop in split)


class _Search:
    def __init__(
        self, hardware: Hardware, reserved: int, on_chip: frozenset[int], naive: bool, graph: Graph
    ) -> None:
        self.graph = graph
        self.hardware = hardware
        self.reserved = reserved
        self.on_chip = on_chip
        self.naive = naive
        self.least = least_work(graph, hardware)
        self.shortages: list[Shortage] = []
        self.scored: list[tuple[Prediction, Any]] = []
        self.efforts = [Effort.NAIVE if naive else Effort.FINE]
        sums = rates.itemsize(hardware, FLOAT32, rates.Usage.ACCUMULATOR)
        tile_bytes = hardware.array.rows * hardware.array.cols * sums
        room = regions(hardware.sram, reserved)[Side.ACCUMULATOR]
        if (
            not naive
            and (room.end - room.start) / (1 + hardware.sram.ping_pong) >= ROOMY_TILES * tile_bytes
        ):
            self.efforts.insert(0, Effort.COARSE)

    def best(self, nest: Nest, efforts: Sequence[Effort] = ()) -> Option | None:
        if self.hardware.sram.loads_sums:
            nest = with_loaded_sums(nest, self.on_chip)
        buffers = assign_buffers(nest)
        for effort in efforts or self.efforts:
            choices = choices_for(nest, self.hardware, effort)
            workload = Workload(nest, choices.knobs, self.hardware, self.on_chip)
            predictor = Predictor(workload, buffers, self.reserved)
            if predictor.shortage:
                self.shortages.append(predictor.shortage)
            else:
                best = self._best_in(choices.orders[0], predictor)
                if self._may_gain(best, WORTH_ANOTHER_ORDER) and _splits_rows(best, choices):
                    for order in choices.orders[1:]:
                        best = _cheaper(best, self._best_in(order, predictor))
                return best
        return None

    def refined(self, best: Option) -> Option:
        """Tries the other nests that might mend what the plain one's best tiling loses."""
        if self._is_slowed_by_halos(best):
            best = _cheaper(best, self.best(best.nest, [Effort.FINE]))
        stores_whole_tiles = self.hardware.sram.loads_sums
        columns = None if stores_whole_tiles else banking_axis(best.nest)
        if not stores_whole_tiles and (axis := self._strip_axis(best)) is not None:
            best = self._better(best, Rows.HELD, axis)
        if columns is not None and self._is_worth_banking(best):
            best = self._better(best, Rows.HELD, columns, banking=True)
        for rows in (Rows.FILLED, Rows.STREAMED):
            if self._is_crowded_by_rows(best):
                best = self._better(best, rows)
        return best

    def is_worth_online(self, kernel: Graph, held: Option) -> bool:
        """If whole rows leave room and no keys can be skipped, chunks only add array fills."""
        band = band_of(kernel)
        return band is not None and (bool(band) or self._is_crowded_by_rows(held))

    def online(self, kernel: Graph, best: Option | None) -> Option | None:
        """The better of `best` and the kernel's tilings with an online softmax."""
        for graph in online_forms(kernel):
            with suppress(Unschedulable):
                nests = (
                    build_nest(graph, self.hardware, rows, self.on_chip) for rows in ONLINE_ROWS
                )
                other = next(filter(None, map(self.best, nests)), None)
                best = _cheaper(best, other) if best else other
        return best

    def _better(
        self, best: Option, rows: Rows, strip_axis: int | None = None, banking: bool = False
    ) -> Option:
        try:
            nest = build_nest(self.graph, self.hardware, rows, self.on_chip, strip_axis)
            return _cheaper(best, self.best(banked(nest) if banking else nest))
        except Unschedulable:
            return best

    def _is_slowed_by_halos(self, best: Option) -> bool:
        """The coarse search has only long, thin tiles, which re-read much around a window."""
        return (
            Effort.COARSE in self.efforts
            and best.dram_bytes > WORTH_SQUARE_TILES * self.least.dram_bytes
            and best.cycles > WORTH_STRIPS * self.least.cycles
            and any(
                step.product and step.node and step.node.description.windows
                for step in best.nest.steps
            )
            and 2 * best.of(best.prediction.channel_cycles) > best.cycles
        )

    def _is_worth_banking(self, best: Option) -> bool:
        is_rereading = best.dram_bytes > WORTH_BANKING * self.least.dram_bytes
        return is_rereading and Effort.COARSE in self.efforts

    def _is_crowded_by_rows(self, best: Option) -> bool:
        """Whether the rows that a reduction holds may be what forces operands to be re-read."""
        return best.dram_bytes > WORTH_OTHER_ROWS * self.least.dram_bytes and any(
            step.node and step.node.spec.kind is Kind.REDUCTION and not step.own_loops
            for step in best.nest.steps
        )

    def _may_gain(self, best: Option, margin: float) -> bool:
        return best.cycles > margin * self.least.cycles or best.dram_bytes > self.least.dram_bytes

    def _strip_axis(self, best: Option) -> int | None:
        """Strips are tried where tiles of post-ops take room that the products could use."""
        if not self._may_gain(best, WORTH_STRIPS):
            return None
        nest, splits = best.nest, best.splits
        early, output = needed_early(nest), nest.steps[-1]
        if not any(step.product for step in nest.steps) or not any(
            buffer.steps[0] not in early
            and not buffer.steps[0].product
            and buffer.steps[0].loops >= output.loops
            for buffer in best.prediction.predictor.buffers
        ):
            return None
        for axis, interval in enumerate(output.access):
            if (
                interval.loop != NO_LOOP
                and measure(interval, splits[interval.loop])[1] >= STRIPS // 2
            ):
                return axis
        return None

    def _best_in(self, order: tuple[int, ...], predictor: Predictor) -> Option:
        prediction = predictor.predict(order, self.naive)
        score = count = prediction.iterations
        if not self.naive:
            score = prediction.cycles + CHANNEL_WEIGHT * prediction.channel_cycles
            score = score * count**ITERATION_POWER + ITERATION_WEIGHT * count
        self.scored.append((prediction, score))
        return Option(prediction, score, int(np.argmin(score)))
