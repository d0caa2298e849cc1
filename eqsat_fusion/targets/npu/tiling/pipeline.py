"""Predicts a kernel's cycles for a grid of tilings, from how its engines overlap.

Each loop is a pipeline. Its period is set by the busiest of the channel, the array and the vector
unit, or by how long a buffer is held. Its first iteration runs through every stage in turn.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum

from eqsat_fusion.targets.npu.hardware import rates
from eqsat_fusion.targets.npu.hardware.regions import Region, Side, regions
from eqsat_fusion.targets.npu.tiling.buffers import Buffer, Buffering, needed_early
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP
from eqsat_fusion.targets.npu.tiling.loops import LoopTree
from eqsat_fusion.targets.npu.tiling.nest import Engine, LoopKind, Step
from eqsat_fusion.targets.npu.tiling.spreads import (
    both,
    either,
    is_zero,
    most,
    negated,
    settled,
    total,
    when,
)
from eqsat_fusion.targets.npu.tiling.workload import Work, Workload

Doubled = dict[Buffering, Any]

# A transfer is never interrupted, so a stream's load waits for some of the others on the channel:
# these shares of a store in its own loop, and of the parts of transfers further out.
STORE_IN_THE_WAY = 0.75
PARTS_IN_THE_WAY = 0.25
MOST_TILINGS = 800  # predicting all of them is slower, and gains only 0.2% of the cycles


@dataclass(slots=True)
class Busy:
    """The engines' cycles in one loop's own body, over all its iterations."""

    early_load: Any = 0
    late_load: Any = 0
    early_vector: Any = 0
    matrix: Any = 0
    late_vector: Any = 0
    store: Any = 0
    staged_load: Any = 0  # the part of the early work in buffers that the array does not read
    staged_vector: Any = 0
    chained_matrix: Any = 0  # of the products whose results another product needs
    banked_load: Any = 0  # of a banked product's left operand
    value_load: Any = 0  # of the right operand of an online softmax's product


PART_OF = {
    "staged_load": "early_load",
    "staged_vector": "early_vector",
    "banked_load": "early_load",
    "value_load": "early_load",
    "chained_matrix": "matrix",
}


class LoopTiming(NamedTuple):
    """A loop with those inside it, over all its iterations."""

    steady: Any = 0
    ramp: Any = 0  # what one cold start adds
    channel: Any = 0
    matrix: Any = 0
    vector: Any = 0
    refilling: Any = 0  # the cycles that the innermost loops' buffers alone would need


IDLE = LoopTiming()


class Shortage(NamedTuple):
    """Why not even the smallest tiles fit."""

    missing: int
    capacity: int
    buffer: str


@dataclass(frozen=True)
class Prediction:
    predictor: Predictor
    order: tuple[int, ...]
    cycles: Any
    dram_bytes: Any
    channel_cycles: Any
    iterations: Any  # of the busiest loop
    doubled: Doubled
    tree: LoopTree

    @functools.cached_property
    def energy_pj(self) -> Any:
        moved, workload = self.dram_bytes, self.predictor.workload
        energy = rates.energy_pj(workload.hardware, sram_bytes=moved, dram_bytes=moved)
        by_loops: dict[frozenset[int], Any] = defaultdict(int)
        for step in workload.nest.steps:
            by_loops[step.loops] = total(by_loops[step.loops], workload.energy_pj(step))
        for loops, each in by_loops.items():
            energy = total(energy, self.tree.count(loops) * self.predictor.fitting(each))
        return energy


def _coarsest(fits: np.ndarray, workload: Workload) -> tuple[np.ndarray, ...]:
    """The knob settings that fit. Of too many, those with the fewest tiles."""
    found = np.flatnonzero(fits)
    if len(found) > MOST_TILINGS:
        loops = zip(workload.nest.loops, workload.trips, strict=True)
        skipped = (
            (LoopKind.MICRO_PANEL, LoopKind.STRIP)
            if workload.nest.banking
            else (LoopKind.MICRO_PANEL,)
        )
        trips = [count for loop, count in loops if loop.kind not in skipped]
        tiles = np.broadcast_to(math.prod(trips), fits.shape).take(found)
        found = found[tiles <= np.partition(tiles, MOST_TILINGS)[MOST_TILINGS]]
    return np.unravel_index(found, fits.shape)


class Predictor:
    def __init__(self, workload: Workload, buffers: list[Buffer], reserved: int = 0) -> None:
        self.workload, self.buffers = workload, buffers
        self.nest = workload.nest
        self.latency = rates.trailing_latency(workload.hardware)
        self.early = needed_early(self.nest)
        sizes = [workload.tile_bytes(buffer.steps[0]) for buffer in buffers]
        sram = workload.hardware.sram
        region_of = regions(sram, reserved)
        needed: dict[Region, Any] = defaultdict(int)  # with single buffers
        for buffer, size in zip(buffers, sizes, strict=True):
            needed[region_of[buffer.side]] = total(needed[region_of[buffer.side]], size)
        room = {region: (region.end - region.start) // (1 + sram.ping_pong) for region in needed}
        excess = [needed[region] - room[region] for region in needed]
        worst = np.array(functools.reduce(maximum, excess or [0]), ndmin=3)
        self.shortage: Shortage | None = None
        if worst.min() > 0:
            over = [np.broadcast_to(each, worst.shape).flat[worst.argmin()] for each in excess]
            region = list(needed)[int(np.argmax(over))]
            name = f"each half of {region.name}" if sram.ping_pong else region.name
            self.shortage = Shortage(int(max(over)), room[region], name)
        # From here on, an array has one entry for each tiling that fits: these knob settings.
        self.settings = _coarsest(np.broadcast_to(worst <= 0, workload.shape), workload)
        self._indices: dict[tuple[int, ...], np.ndarray] = {}
        self.spare = {
            region: region.end - region.start - self.fitting(size)
            for region, size in needed.items()
        }
        # The bytes that second copies would take, by the loops, kind and region of their buffers.
        copies: dict[tuple[frozenset[int], Buffering, Region], Any] = defaultdict(int)
        for buffer, size in zip(buffers, sizes, strict=True):
            if buffer.gains_from_a_copy and (loops := buffer.steps[0].loops):
                key = loops, buffer.level, region_of[buffer.side]
                copies[key] = total(copies[key], size)
        self.copies = {key: self.fitting(size) for key, size in copies.items()}
        self.trips = list(map(self.fitting, workload.trips))
        self.kept = self.fitting(workload.visits.kept) if workload.visits else 1
        self.has_product = any(step.product for step in self.nest.steps)
        self.has_chained_products = any(step.product for step in self.early)
        # Whose buffers are worked on in place until they are stored.
        self.stored = {
            Engine.MATRIX if buffer.side is Side.ACCUMULATOR else buffer.steps[0].engine
            for buffer in buffers
            if Engine.STORE in buffer.engines
        }
        operands = [b for b in buffers if Engine.MATRIX in b.engines and b.steps[0] in self.early]
        self.prepares_in_place = any(
            b.steps[0].engine is Engine.LOAD and b.steps[1:] for b in operands
        )
        # Whether each product's result has left its buffer before the next product runs.
        read = {source for step in self.nest.steps if step.product for source in step.sources}
        self.relays = self.has_chained_products and not any(
            b.side is Side.ACCUMULATOR and not read.isdisjoint(b.steps) for b in operands
        )
        self.staged = {
            step
            for buffer in buffers
            if self.has_product and Engine.MATRIX not in buffer.engines
            for step in self.early.intersection(buffer.steps)
        }

    def fitting(self, values: Any) -> Any:
        if not getattr(values, "ndim", 0):
            return values
        if values.shape not in self._indices:
            self._indices[values.shape] = np.ravel_multi_index(self.settings, values.shape, "clip")
        return values.take(self._indices[values.shape])

    @functools.cached_property
    def _work(self) -> dict[tuple[frozenset[int], frozenset[int], str], Work]:
        """Steps that run equally often, in the same place and part of the pipeline, add up."""
        groups: dict[tuple[frozenset[int], frozenset[int], str], Work] = {}
        online = self.nest.online
        values = _needed_for(online.product.operands[1].step) if online else set()
        for step in self.nest.steps:
            part = step.engine.value
            if self.nest.banking and step is self.nest.banking.held:
                part = "banked_load"
            elif step.engine is Engine.LOAD and step in values:
                part = "value_load"
            elif (self.relays or online) and step.product and step in self.early:
                part = "chained_matrix"
            elif step in self.staged:
                part = f"staged_{part}"
            elif step.engine in (Engine.LOAD, Engine.VECTOR):
                part = f"{'early' if step in self.early else 'late'}_{part}"
            for loops, work in self.workload.work(step):
                key = (loops, loops.union(step.own_loops) if loops is step.loops else loops, part)
                if before := groups.get(key):
                    work = Work(*map(total, before, work))
                groups[key] = work
        return {key: Work(*map(self.fitting, work)) for key, work in groups.items()}

    def predict(self, order: tuple[int, ...], naive: bool) -> Prediction:
        tree, banking = LoopTree(self.nest, order, self.trips, self.kept), self.nest.banking
        doubled = dict.fromkeys(Buffering, False) if naive else self._doubled(tree)
        spared = 0  # the share of the banked operand's loads
        if (
            banking
            and (turns := tree.turns_back(banking, doubled[Buffering.OPERANDS])) is not False
        ):
            spared = when(turns, self.fitting(self.workload.share_spared(banking)))
        busy, dram_bytes = self._busy(tree, spared)
        timings: dict[int, LoopTiming] = {}
        freed = 0  # the channel's cycles that the turns spare
        if banking and not is_zero(spared):
            freed = spared * busy[banking.depth].banked_load
        for loop in reversed(tree.runs):
            timings[loop] = inner = self._inside(loop, tree, timings, freed)
            if loop in busy and loop != NO_LOOP:
                own = busy[loop]
                timings[loop] = timing = self._loop(loop, tree, own, inner, doubled)
                if not is_zero(spared) and not is_zero(own.banked_load):
                    lighter = replace(own, early_load=own.early_load - own.banked_load)
                    other = self._loop(loop, tree, lighter, inner, doubled)
                    mixed = LoopTiming(
                        *(a + (b - a) * spared for a, b in zip(timing, other, strict=True))
                    )
                    timings[loop] = mixed._replace(ramp=timing.ramp)
        inner, once = timings[NO_LOOP], busy.get(NO_LOOP, Busy())
        cycles = self._cold(once, inner, 1) + self.workload.hardware.launch_cycles
        channel = total(inner.channel, once.early_load, once.late_load, once.store)
        iterations = functools.reduce(maximum, tree.runs.values())
        return Prediction(self, order, cycles, dram_bytes, channel, iterations, doubled, tree)

    def _busy(self, tree: LoopTree, spared: Any) -> tuple[dict[int, Busy], Any]:
        """By loop, before any load is spared; and the DRAM bytes of all, after that."""
        parts: dict[int, dict[str, Any]] = defaultdict(dict)
        dram_bytes = 0
        for (loops, place, part), work in self._work.items():
            cycles = tree.count(loops) * work.cycles
            if part.endswith(("load", "store")):
                count = (
                    tree.count(loops) * (1 - spared) if part == "banked_load" else tree.count(loops)
                )
                dram_bytes = total(dram_bytes, count * work.dram_bytes)
            for loop, there in tree.homes(place):
                for name in {part, PART_OF.get(part, part)}:
                    parts[loop][name] = total(parts[loop].get(name, 0), when(there, cycles))
        return {loop: Busy(**cycles) for loop, cycles in parts.items()}, dram_bytes

    def _doubled(self, tree: LoopTree) -> Doubled:
        extra: dict[Buffering, dict[Region, Any]] = {level: defaultdict(int) for level in Buffering}
        for (loops, level, region), size in self.copies.items():
            streamed, streams = tree.is_streamed(loops), extra[Buffering.STREAMS]
            streams[region] = total(streams[region], when(streamed, size))
            if level and streamed is not True:
                held = both(tree.count(loops) > 1, negated(streamed))
                extra[level][region] = total(extra[level][region], when(held, size))
        doubled, spare = {}, dict(self.spare)
        for level, sizes in extra.items():
            fits: Any = True
            for region, size in sizes.items():
                fits = both(fits, settled(size <= spare[region]))
            for region, size in sizes.items():
                spare[region] = spare[region] - when(fits, size)
            doubled[level] = fits
        return doubled

    def _inside(
        self, parent: int, tree: LoopTree, timings: dict[int, LoopTiming], freed: Any
    ) -> LoopTiming:
        """The loops inside `parent`, which run one after another."""
        found = [
            timings[loop] if there is True else LoopTiming(*(when(there, x) for x in timings[loop]))
            for loop, there in tree.children[parent]
            if timings[loop] is not IDLE
        ]
        if len(found) < 2:
            return found[0] if found else IDLE
        steady, ramps, *others = zip(*found, strict=True)
        steady = total(*steady)
        if (banking := self.nest.banking) and parent == banking.columns:
            # Banks drain beside the last chunk and the next block's first, as the channel allows.
            chunks, draining = timings[banking.depth], timings[banking.strips].steady
            beside = 2 - 1 / tree.runs[banking.columns]  # the last block has no next
            window = minimum(1, beside / self.trips[banking.depth]) * (
                1 - 1 / self.trips[banking.micro_panels]
            )
            # What the turns spare all falls within that window.
            idle = maximum(chunks.steady - chunks.channel - freed, 0) * window + freed
            steady = steady - minimum(draining, idle)
        return LoopTiming(steady, most(*ramps), *(total(*parts) for parts in others))

    def _loop(
        self, loop: int, tree: LoopTree, own: Busy, inner: LoopTiming, doubled: Doubled
    ) -> LoopTiming:
        runs, nested = tree.runs[loop], tree.has_inner[loop]
        wait = self.latency * runs
        transfers = total(own.early_load, own.late_load, own.store)
        channel, matrix = total(transfers, inner.channel), total(own.matrix, inner.matrix)
        vector = total(own.early_vector, own.late_vector, inner.vector)
        is_online = self.nest.online is not None and loop == self.nest.online.keys
        stream = _stream_keys if is_online else self._stream
        held = refilling = 0 if nested is True else stream(own, wait, doubled)
        if nested is not False:
            delayed = total(inner.refilling, PARTS_IN_THE_WAY * transfers)
            period = most(inner.steady, delayed)
            if not is_zero(own.matrix):
                # While the array reads an operand's only buffer, the channel cannot refill it.
                refill = (own.early_load + inner.channel) * (own.matrix > 0)
                period = maximum(period, either(doubled[Buffering.OPERANDS], 0, refill))
            period = period + self._stalls(own, inner, runs, doubled, tree.has_inner_grid[loop])
            # Even with two copies, each is filled, used by the inner loops and emptied in turn.
            turnaround = most(_filling(own, wait, self.prepares_in_place), _finishing(own, wait))
            period = maximum(period, total(turnaround, own.matrix, inner.steady) / 2)
            held, refilling = either(nested, period, held), either(nested, delayed, refilling)
        steady = most(channel, held, matrix, vector)
        ramp = self._cold(own, inner, runs) - steady
        if self.has_chained_products and not is_zero(own.matrix):
            # Between its two products, the array starts on the next iteration's first.
            has_room = either(nested, doubled[Buffering.CHAINS], doubled[Buffering.STREAMS])
            ramp = ramp - (has_room & (own.matrix > 0)) * minimum(own.early_vector, matrix / 2)
        return LoopTiming(steady, ramp / runs, channel, matrix, vector, refilling)

    def _cold(self, own: Busy, inner: LoopTiming, runs: Any) -> Any:
        """All the iterations of a loop, if none overlapped the next."""
        wait = self.latency * runs
        starting = 0 if inner is IDLE else inner.ramp * runs
        # The inner loops' first loads do not wait for this computing, nor it for late loads.
        path = total(own.early_vector, own.matrix, inner.steady, starting)
        loading = total(own.early_load, most(path, total(own.late_load, inner.channel)))
        first_wait = when(inner.channel == 0, when(own.early_load > 0, wait))
        return total(loading, first_wait, _finishing(own, wait))

    def _stream(self, own: Busy, wait: Any, doubled: Doubled) -> Any:
        """How long an innermost loop takes, if all that limits it is the refilling of buffers."""
        copies = 1.0 + doubled[Buffering.STREAMS]
        if not self.has_product:
            filling, draining = _awaited(own.early_load, wait), _awaited(own.store, wait)
            if Engine.LOAD in self.stored:
                return total(filling, own.early_vector, own.late_vector, draining) / copies
            contended = minimum(own.early_load, own.store) * (2 - copies)
            moving = most(filling, draining) + contended
            return total(own.early_vector, own.late_vector, moving) / copies
        filling, finishing = _filling(own, wait, self.prepares_in_place), _finishing(own, wait)
        if not is_zero(first := own.chained_matrix):  # no buffer is held through both products
            own = replace(own, matrix=maximum(first, own.matrix - first))
        if not is_zero(staging := total(_awaited(own.staged_load, wait), own.early_vector)):
            filling = maximum(filling, staging - own.matrix)
        if Engine.MATRIX in self.stored:
            contended = when(own.store > 0, STORE_IN_THE_WAY * minimum(own.early_load, own.store))
            return total(own.matrix, most(filling, finishing), contended) / copies
        if Engine.LOAD in self.stored:
            finishing = total(finishing, _awaited(own.late_load, wait))
        return most(total(own.matrix, most(filling, own.late_vector)), finishing) / copies

    def _stalls(
        self, own: Busy, inner: LoopTiming, runs: Any, doubled: Doubled, feeds_a_grid: Any
    ) -> Any:
        """The part of an outer loop's own work that its inner loops must wait for."""
        stalls, is_prefetched = own.matrix, doubled[Buffering.OPERANDS] | (own.matrix > 0)
        if not is_zero(own.early_load):
            reloading = _awaited(own.early_load, inner.ramp * runs)
            stalls = total(stalls, either(is_prefetched, 0, reloading))
        if not is_zero(preparing := total(own.early_vector, when(feeds_a_grid, own.late_vector))):
            is_prepared = is_prefetched & doubled[Buffering.CHAINS] & (inner.vector == 0)
            stalls = total(stalls, either(is_prepared, 0, preparing))
        if not is_zero(finishing := _finishing(own, self.latency * runs)):
            stalls = total(stalls, either(doubled[Buffering.RESULTS] | feeds_a_grid, 0, finishing))
        return stalls


def _stream_keys(own: Busy, wait: Any, doubled: Doubled) -> Any:
    """`_stream` for an online softmax, whose keys and values load beside each other's use."""
    scoring, weighing = own.chained_matrix, own.matrix - own.chained_matrix
    key_load = own.early_load - own.value_load - own.staged_load
    keys = _awaited(key_load, wait)
    scores = total(either(scoring > 0, scoring, keys), own.early_vector, weighing)
    held = most(
        scores,
        total(keys, scoring),
        total(_awaited(own.value_load, wait), weighing),
        total(_awaited(own.staged_load, wait), own.early_vector),
    )
    contended = minimum(key_load, own.value_load)  # single buffers take turns by themselves
    return either(doubled[Buffering.STREAMS], (held + contended) / 2, held)


def _needed_for(step: Step | None) -> set[Step]:
    return {step}.union(*map(_needed_for, step.sources)) if step else set()


def _filling(own: Busy, wait: Any, is_in_place: bool) -> Any:
    """Making the array's operands ready in their buffers."""
    load = own.early_load if is_zero(own.staged_load) else own.early_load - own.staged_load
    parts = _awaited(load, wait), own.early_vector - own.staged_vector
    return total(*parts) if is_in_place else most(*parts)


def _finishing(own: Busy, wait: Any) -> Any:
    return total(own.late_vector, _awaited(own.store, wait))


def _awaited(transfer: Any, wait: Any) -> Any:
    if type(transfer) is not np.ndarray:  # mostly a plain 0
        return transfer + wait if transfer else 0
    return transfer + (transfer > 0) * wait
