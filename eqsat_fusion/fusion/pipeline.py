"""Predicts a kernel's cycles for a grid of tilings, from how its engines overlap.

Within an innermost loop the engines form a pipeline, whose period is set by the busiest of them
or by how long a buffer is held. Work further out is hidden only if its buffer has a second copy.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import maximum, minimum, where

from eqsat_fusion.fusion.nest import Engine, Nest, Step
from eqsat_fusion.fusion.slots import Slot
from eqsat_fusion.fusion.spans import NO_LOOP
from eqsat_fusion.fusion.workload import Work, Workload


class Buffering(enum.IntEnum):
    """Which buffers have two copies. Each level includes those before it."""

    SINGLE = 0
    STREAMS = 1  # those refilled in an innermost loop
    OPERANDS = 2  # operands held across inner loops
    RESULTS = 3  # accumulators and outputs held across inner loops


def feeds_a_product(nest: Nest) -> set[Step]:
    """The steps that must finish before the array, or an inner loop, can go on."""
    early: set[Step] = set()
    for step in reversed(nest.steps):
        if step in early or step.own_loops or step.engine is Engine.MATRIX:
            early.update(step.sources)
    return early


def held_level(slot: Slot, early: set[Step]) -> Buffering | None:
    """The level from which a slot has two copies when it is held across inner loops."""
    first = slot.steps[0]
    if first.engine is Engine.LOAD and first in early:
        return Buffering.OPERANDS
    if Engine.STORE in slot.engines or (first.engine is Engine.MATRIX and first not in early):
        return Buffering.RESULTS
    return None


class LoopTree:
    """How the loops nest under one order of the grid, and how often each runs."""

    def __init__(self, nest: Nest, order: tuple[int, ...], trips: list[Any]) -> None:
        self.active = [count > 1 for count in trips]
        self.children: dict[int, list[int]] = defaultdict(list)
        self.runs: dict[int, Any] = {NO_LOOP: 1}
        self.depth = {NO_LOOP: 0}
        self._counts: dict[frozenset[int], Any] = {}
        self._trips = trips
        self._chain(order, NO_LOOP, 1)
        for step in reversed(nest.steps):
            if step.own_loops:
                parent = max(step.loops, key=self.depth.__getitem__, default=NO_LOOP)
                self._chain(step.own_loops, parent, self.count(step.loops))
        self.has_inner: dict[int, Any] = {}
        for loop in reversed(self.runs):
            inner = [self.active[child] | self.has_inner[child] for child in self.children[loop]]
            self.has_inner[loop] = functools.reduce(np.logical_or, inner, np.False_)

    def _chain(self, loops: Any, parent: int, runs: Any) -> None:
        for loop in loops:
            self.children[parent].append(loop)
            self.depth[loop] = self.depth[parent] + 1
            self.runs[loop] = runs = runs * self._trips[loop]
            parent = loop

    def count(self, loops: frozenset[int]) -> Any:
        """How often a step runs: whenever the innermost of its loops that iterates moves on."""
        if loops not in self._counts:
            count: Any = 1
            for loop in sorted(loops, key=self.depth.__getitem__):
                count = _either(self.active[loop], self.runs[loop], count)
            self._counts[loops] = count
        return self._counts[loops]

    def homes(self, loops: frozenset[int]) -> list[tuple[int, Any]]:
        """Each loop in whose body such a step may sit, and under which tilings it does."""
        found: list[tuple[int, Any]] = []
        unplaced: Any = True
        for loop in sorted(loops, key=self.depth.__getitem__, reverse=True):
            if self.active[loop] is True:
                return [*found, (loop, unplaced)]
            if self.active[loop] is not False:
                found.append((loop, unplaced & self.active[loop]))
                unplaced = unplaced & ~self.active[loop]
        return [*found, (NO_LOOP, unplaced)]

    def is_streamed(self, loops: frozenset[int]) -> Any:
        innermost = [self.active[loop] & ~self.has_inner[loop] for loop in loops]
        return functools.reduce(np.logical_or, innermost, np.False_)


def _either(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return where(condition, yes, no)
    return yes if condition else no


@dataclass(slots=True)
class Busy:
    """The engines' cycles in one loop's own body, over all its iterations."""

    early_load: Any = 0
    late_load: Any = 0
    early_vector: Any = 0
    matrix: Any = 0
    late_vector: Any = 0
    store: Any = 0


@dataclass(frozen=True)
class Prediction:
    cycles: Any
    dram_bytes: Any
    channel_cycles: Any
    iterations: Any  # of the busiest loop
    buffering: Any
    sram_bytes: Any  # with single buffers; more than the capacity where the tiling cannot be


class Pipeline:
    def __init__(self, workload: Workload, slots: list[Slot], capacity: int) -> None:
        self.workload = workload
        self.nest = workload.nest
        self.capacity = capacity
        self.latency = workload.hardware.dram.latency_cycles
        self.early = feeds_a_product(self.nest)
        self.slots = [(slot, workload.tile_bytes(slot.steps[0])) for slot in slots]
        self.sram_bytes = sum(size for _, size in self.slots)
        early_engines = {step.engine for step in self.early}
        self.has_chained_products = Engine.MATRIX in early_engines

    @functools.cached_property
    def _work(self) -> dict[tuple[frozenset[int], frozenset[int], str], Work]:
        """Steps that run equally often, in the same place and part of the pipeline, add up."""
        groups: dict[tuple[frozenset[int], frozenset[int], str], Work] = {}
        for step in self.nest.steps:
            part = step.engine.value
            if step.engine in (Engine.LOAD, Engine.VECTOR):
                part = f"{'early' if step in self.early else 'late'}_{part}"
            key = (step.loops, step.loops.union(step.own_loops), part)
            work, before = self.workload.work(step), groups.get(key)
            if before is not None:
                work = Work(before.cycles + work.cycles, before.dram_bytes + work.dram_bytes)
            groups[key] = work
        return groups

    def predict(self, order: tuple[int, ...]) -> Prediction:
        tree = LoopTree(self.nest, order, self.workload.trips)
        buffering = self._deepest_buffering(tree)
        busy: dict[int, Busy] = defaultdict(Busy)
        dram_bytes, channel, computing = 0, 0, 0
        for (loops, place, part), work in self._work.items():
            cycles = tree.count(loops) * work.cycles
            if part.endswith(("load", "store")):
                channel = channel + cycles
                dram_bytes = dram_bytes + tree.count(loops) * work.dram_bytes
            else:
                computing = computing + cycles
            for loop, there in tree.homes(place):
                setattr(busy[loop], part, getattr(busy[loop], part) + cycles * there)
        iterations = functools.reduce(maximum, tree.runs.values())
        steady, ramp = self._inner_loops(NO_LOOP, tree, busy, buffering)
        once = busy[NO_LOOP]
        path = steady + ramp + self._serial(once, 1) - once.late_load * tree.has_inner[NO_LOOP]
        floor = channel + 2 * self.latency + computing / iterations
        cycles = maximum(path, floor) + self.workload.hardware.launch_cycles
        return Prediction(cycles, dram_bytes, channel, iterations, buffering, self.sram_bytes)

    def _deepest_buffering(self, tree: LoopTree) -> Any:
        extra: dict[Buffering, Any] = defaultdict(int)
        for slot, size in self.slots:
            if slot.is_shared_by_engines:
                loops = slot.steps[0].loops
                streamed = tree.is_streamed(loops)
                extra[Buffering.STREAMS] = extra[Buffering.STREAMS] + size * streamed
                if level := held_level(slot, self.early):
                    extra[level] = extra[level] + size * ((tree.count(loops) > 1) & ~streamed)
        buffering, needed = 0, self.sram_bytes
        for level in list(Buffering)[1:]:
            needed = needed + extra[level]
            buffering = buffering + (needed <= self.capacity)
        return buffering

    def _serial(self, own: Busy, runs: Any) -> Any:
        loads = own.early_load + own.late_load
        waits = (loads > 0) * 1 + (own.store > 0)
        computing = own.early_vector + own.matrix + own.late_vector
        return loads + computing + own.store + waits * (self.latency * runs)

    def _inner_loops(
        self, parent: int, tree: LoopTree, busy: dict[int, Busy], buffering: Any
    ) -> tuple[Any, Any]:
        """The steady cycles of the loops inside `parent`, and what one cold start of them adds."""
        steady, ramp = 0, 0
        for loop in tree.children[parent]:
            timing = self._inner_loops(loop, tree, busy, buffering)
            if loop in busy:
                own, runs, nested = busy[loop], tree.runs[loop], tree.has_inner[loop]
                outer = self._outer(own, runs, buffering, *timing) if nested.any() else (0, 0)
                inner = outer if nested.all() else self._innermost(own, runs, buffering)
                timing = _either(nested, outer[0], inner[0]), _either(nested, outer[1], inner[1])
            steady, ramp = steady + timing[0], maximum(ramp, timing[1])
        return steady, ramp

    def _innermost(self, own: Busy, runs: Any, buffering: Any) -> tuple[Any, Any]:
        serial = self._serial(own, runs)
        vector = own.early_vector + own.late_vector
        # The queues are in order, so work that goes back and forth between two does not overlap.
        alternates = (own.early_vector > 0) & (self.has_chained_products | (own.late_vector > 0))
        computing = _either(alternates, own.matrix + vector, maximum(own.matrix, vector))
        wait = self.latency * runs
        filling = own.early_load + own.early_vector + wait * (own.early_load > 0)
        draining = own.late_vector + own.store + wait * (own.store > 0)
        held = _either(own.matrix > 0, own.matrix + maximum(filling, draining), serial)
        channel = own.early_load + own.late_load + own.store
        steady = maximum(maximum(channel, computing), held / minimum(buffering + 1, 2))
        return steady, (serial - steady) / runs

    def _outer(
        self, own: Busy, runs: Any, buffering: Any, inner: Any, ramp: Any
    ) -> tuple[Any, Any]:
        wait = self.latency * runs
        draining = own.late_vector + own.store + wait * (own.store > 0)
        prefetched, deferred = buffering >= Buffering.OPERANDS, buffering >= Buffering.RESULTS
        reloading = (own.early_load + (ramp * runs) * (own.early_load > 0)) * ~np.bool_(prefetched)
        blocking = own.late_vector * (own.early_vector > 0)
        exposed = _either(deferred, blocking, draining)
        steady = inner + own.matrix + own.early_vector + reloading + exposed
        steady = maximum(steady, (inner + draining) / 2)
        return steady, ramp + (own.early_load * prefetched + draining - exposed) / runs
