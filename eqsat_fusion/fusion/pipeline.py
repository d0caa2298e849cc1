"""Predicts a kernel's cycles for a grid of tilings, from how its engines overlap.

Each loop is a pipeline. Its period is set by the busiest of the channel, the array and the vector
unit, or by how long a buffer is held. Its first iteration runs through every stage in turn.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum

from eqsat_fusion.fusion.loops import LoopTree, either
from eqsat_fusion.fusion.nest import Engine, LoopKind
from eqsat_fusion.fusion.slots import Buffering, Slot, needed_early
from eqsat_fusion.fusion.spans import NO_LOOP
from eqsat_fusion.fusion.workload import Work, Workload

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


class Timing(NamedTuple):
    """A loop with those inside it, over all its iterations."""

    steady: Any = 0
    ramp: Any = 0  # what one cold start adds
    channel: Any = 0
    matrix: Any = 0
    vector: Any = 0
    refilling: Any = 0  # the cycles that the innermost loops' buffers alone would need


IDLE = Timing()


@dataclass(frozen=True)
class Prediction:
    cycles: Any
    dram_bytes: Any
    channel_cycles: Any
    iterations: Any  # of the busiest loop
    doubled: Doubled


def _coarsest(fits: np.ndarray, workload: Workload) -> tuple[np.ndarray, ...]:
    """The knob settings that fit. Of too many, those with the fewest tiles."""
    found = np.flatnonzero(fits)
    if len(found) > MOST_TILINGS:
        loops = zip(workload.nest.loops, workload.trips, strict=True)
        trips = [count for loop, count in loops if loop.kind is not LoopKind.SLIVER]
        tiles = np.broadcast_to(math.prod(trips), fits.shape).take(found)
        found = found[tiles <= np.partition(tiles, MOST_TILINGS)[MOST_TILINGS]]
    return np.unravel_index(found, fits.shape)


class Pipeline:
    def __init__(self, workload: Workload, slots: list[Slot], capacity: int) -> None:
        self.workload = workload
        self.nest = workload.nest
        self.capacity = capacity
        self.latency = workload.hardware.dram.latency_cycles
        self.early = needed_early(self.nest)
        sizes = [workload.tile_bytes(slot.steps[0]) for slot in slots]
        needed = np.array(sum(sizes), ndmin=3)  # with single buffers
        self.least_sram_bytes = int(needed.min())
        # From here on, an array has one entry for each tiling that fits: these knob settings.
        self.settings = _coarsest(np.broadcast_to(needed <= capacity, workload.shape), workload)
        self._indices: dict[tuple[int, ...], np.ndarray] = {}
        self.sram_bytes = self._fitting(needed)
        self.slots = [(slot, self._fitting(size)) for slot, size in zip(slots, sizes, strict=True)]
        self.trips = list(map(self._fitting, workload.trips))
        self.has_product = any(step.product for step in self.nest.steps)
        self.has_chained_products = any(step.product for step in self.early)
        # Whose buffers are worked on in place until they are stored.
        self.stored = {slot.steps[0].engine for slot in slots if Engine.STORE in slot.engines}

    def _fitting(self, values: Any) -> Any:
        if not getattr(values, "ndim", 0):
            return values
        if values.shape not in self._indices:
            self._indices[values.shape] = np.ravel_multi_index(self.settings, values.shape, "clip")
        return values.take(self._indices[values.shape])

    @functools.cached_property
    def _work(self) -> dict[tuple[frozenset[int], frozenset[int], str], Work]:
        """Steps that run equally often, in the same place and part of the pipeline, add up."""
        groups: dict[tuple[frozenset[int], frozenset[int], str], Work] = {}
        for step in self.nest.steps:
            part = step.engine.value
            if step.engine in (Engine.LOAD, Engine.VECTOR):
                part = f"{'early' if step in self.early else 'late'}_{part}"
            for loops, work in self.workload.work(step):
                key = (loops, step.loops.union(step.own_loops), part)
                if before := groups.get(key):
                    work = Work(before.cycles + work.cycles, before.dram_bytes + work.dram_bytes)
                groups[key] = work
        return {key: Work(*map(self._fitting, work)) for key, work in groups.items()}

    def predict(self, order: tuple[int, ...], naive: bool) -> Prediction:
        tree = LoopTree(self.nest, order, self.trips)
        doubled = self._doubled(tree, -1 if naive else self.capacity)
        busy: dict[int, Busy] = defaultdict(Busy)
        dram_bytes = 0
        for (loops, place, part), work in self._work.items():
            cycles = tree.count(loops) * work.cycles
            if part.endswith(("load", "store")):
                dram_bytes = dram_bytes + tree.count(loops) * work.dram_bytes
            for loop, there in tree.homes(place):
                setattr(
                    busy[loop],
                    part,
                    getattr(busy[loop], part) + (cycles if there is True else cycles * there),
                )
        timings: dict[int, Timing] = {}
        for loop in reversed(tree.runs):
            timings[loop] = self._inside(loop, tree, timings)
            if loop in busy and loop != NO_LOOP:
                timings[loop] = self._loop(loop, tree, busy[loop], timings[loop], doubled)
        inner, once = timings[NO_LOOP], busy[NO_LOOP]
        cycles = self._cold(once, inner, 1) + self.workload.hardware.launch_cycles
        channel = inner.channel + once.early_load + once.late_load + once.store
        iterations = functools.reduce(maximum, tree.runs.values())
        return Prediction(cycles, dram_bytes, channel, iterations, doubled)

    def _doubled(self, tree: LoopTree, capacity: int) -> Doubled:
        extra: dict[Buffering, Any] = defaultdict(int)
        for slot, size in self.slots:
            if slot.gains_from_a_copy and (loops := slot.steps[0].loops):
                streamed = tree.is_streamed(loops)
                extra[Buffering.STREAMS] = extra[Buffering.STREAMS] + size * streamed
                if slot.level:
                    held = (tree.count(loops) > 1) & ~streamed
                    extra[slot.level] = extra[slot.level] + size * held
        doubled, spare = {}, capacity - self.sram_bytes
        for level in Buffering:
            doubled[level] = extra[level] <= spare
            if level in extra:
                spare = spare - extra[level] * doubled[level]
        return doubled

    def _inside(self, parent: int, tree: LoopTree, timings: dict[int, Timing]) -> Timing:
        """The loops inside `parent`, which run one after another."""
        found = [
            timings[loop] if there is True else Timing(*(part * there for part in timings[loop]))
            for loop, there in tree.children[parent]
            if timings[loop] is not IDLE
        ]
        if len(found) < 2:
            return found[0] if found else IDLE
        steady, ramps, *others = zip(*found, strict=True)
        return Timing(sum(steady), functools.reduce(maximum, ramps), *map(sum, others))

    def _loop(
        self, loop: int, tree: LoopTree, own: Busy, inner: Timing, doubled: Doubled
    ) -> Timing:
        runs, nested = tree.runs[loop], tree.has_inner[loop]
        transfers = own.early_load + own.late_load + own.store
        channel, matrix = transfers + inner.channel, own.matrix + inner.matrix
        vector = own.early_vector + own.late_vector + inner.vector
        held = refilling = 0 if nested.all() else self._stream(own, runs, doubled)
        if nested.any():
            delayed = inner.refilling + PARTS_IN_THE_WAY * transfers
            stalls = self._stalls(own, inner, runs, doubled, tree.has_inner_grid[loop])
            held = either(nested, maximum(inner.steady, delayed) + stalls, held)
            refilling = either(nested, delayed, refilling)
        steady = maximum(maximum(channel, held), maximum(matrix, vector))
        ramp = (self._cold(own, inner, runs) - steady) / runs
        return Timing(steady, ramp, channel, matrix, vector, refilling)

    def _cold(self, own: Busy, inner: Timing, runs: Any) -> Any:
        """All the iterations of a loop, if none overlapped the next."""
        wait = self.latency * runs
        computing = own.early_vector + own.matrix
        # The inner loops' first loads do not wait for this computing, nor it for late loads.
        path = computing + inner.steady + inner.ramp * runs
        loading = own.early_load + maximum(path, own.late_load + inner.channel)
        waits = ((own.early_load > 0) & (inner.channel == 0)) * 1 + (own.store > 0)
        return loading + own.late_vector + own.store + wait * waits

    def _stream(self, own: Busy, runs: Any, doubled: Doubled) -> Any:
        """How long an innermost loop takes, if all that limits it is the refilling of buffers."""
        wait, copies = self.latency * runs, 1 + doubled[Buffering.STREAMS]
        filling = own.early_load + wait * (own.early_load > 0)
        draining = own.store + wait * (own.store > 0)
        if self.has_product:
            filling, finishing = filling + own.early_vector, own.late_vector + draining
            if Engine.MATRIX in self.stored:
                contended = STORE_IN_THE_WAY * minimum(own.early_load, own.store)
                return (own.matrix + maximum(filling, finishing) + contended) / copies
            if Engine.LOAD in self.stored:
                finishing = finishing + own.late_load + wait * (own.late_load > 0)
            held = maximum(own.matrix + maximum(filling, own.late_vector), finishing)
        elif Engine.LOAD in self.stored:
            held = filling + own.early_vector + own.late_vector + draining
        else:
            contended = minimum(own.early_load, own.store) * (2 - copies)
            held = own.early_vector + own.late_vector + maximum(filling, draining) + contended
        return held / copies

    def _stalls(
        self, own: Busy, inner: Timing, runs: Any, doubled: Doubled, feeds_a_grid: Any
    ) -> Any:
        """The part of an outer loop's own work that its inner loops must wait for."""
        is_prefetched = doubled[Buffering.OPERANDS] | (own.matrix > 0)
        reloading = own.early_load + (inner.ramp * runs) * (own.early_load > 0)
        is_prepared = is_prefetched & doubled[Buffering.CHAINS] & (inner.vector == 0)
        preparing = own.early_vector + own.late_vector * feeds_a_grid
        is_deferred = doubled[Buffering.RESULTS] | feeds_a_grid
        draining = own.late_vector + own.store + (self.latency * runs) * (own.store > 0)
        stalls = either(is_prefetched, 0, reloading) + either(is_prepared, 0, preparing)
        return own.matrix + stalls + either(is_deferred, 0, draining)
