"""How a nest's loops lie inside each other. Counts are numbers, or arrays over many tilings."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP
from eqsat_fusion.targets.npu.tiling.nest import Banking, Nest
from eqsat_fusion.targets.npu.tiling.spreads import any_of, both, either, negated, settled


class LoopTree:
    """How the loops nest under one order of the grid, and how often each runs.

    An online softmax runs only the share `kept` of the iterations over its keys.
    """

    def __init__(self, nest: Nest, order: tuple[int, ...], trips: list[Any], kept: Any) -> None:
        self.active = [settled(count > 1) for count in trips]
        # Each loop that may lie directly inside another, and under which tilings it does.
        self.children: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        self.runs: dict[int, Any] = {NO_LOOP: 1}
        self.depth = {NO_LOOP: 0}
        self._counts: dict[frozenset[int], Any] = {}
        self._homes: dict[frozenset[int], list[tuple[int, Any]]] = {}
        self._trips = [*trips]
        if nest.band:
            self._trips[nest.band.keys.loop] = trips[nest.band.keys.loop] * kept
        self._chain(order, frozenset(), [(NO_LOOP, True)])
        for step in reversed(nest.steps):
            if nest.banking and step is nest.banking.step:  # always beside the strips that drain it
                self._chain(step.own_loops, step.loops, [(nest.banking.columns, True)])
            elif step.own_loops:
                self._chain(step.own_loops, step.loops, self.homes(step.loops))
        self.has_inner: dict[int, Any] = {}
        for loop in reversed(self.runs):
            inner = [
                both(any_of(self.active[child], self.has_inner[child]), there)
                for child, there in self.children[loop]
            ]
            self.has_inner[loop] = settled(any_of(*inner))
        self.has_inner_grid: dict[int, Any] = defaultdict(bool)
        for outer, loop in reversed(list(itertools.pairwise(order))):
            self.has_inner_grid[outer] = any_of(self.active[loop], self.has_inner_grid[loop])

    def _chain(
        self, loops: Sequence[int], outer: frozenset[int], homes: list[tuple[int, Any]]
    ) -> None:
        runs = self.count(outer)
        depth = max((self.depth[loop] for loop in outer), default=0)
        for loop in loops:
            for parent, there in homes:
                self.children[parent].append((loop, there))
            self.depth[loop] = depth = depth + 1
            self.runs[loop] = runs = runs * self._trips[loop]
            homes = [(loop, True)]

    def count(self, loops: frozenset[int]) -> Any:
        """How often a step runs: whenever the innermost of its loops that iterates moves on."""
        if loops not in self._counts:
            count: Any = 1
            for loop in sorted(loops, key=self.depth.__getitem__):
                count = either(self.active[loop], self.runs[loop], count)
            self._counts[loops] = count
        return self._counts[loops]

    def homes(self, loops: frozenset[int]) -> list[tuple[int, Any]]:
        """Each loop in whose body such a step may sit, and under which tilings it does."""
        if loops not in self._homes:
            found = self._homes[loops] = []
            unplaced: Any = True
            for loop in [*sorted(loops, key=self.depth.__getitem__, reverse=True), NO_LOOP]:
                active = loop == NO_LOOP or self.active[loop]
                if (there := settled(both(unplaced, active))) is not False:
                    found.append((loop, there))
                    unplaced = both(unplaced, negated(active))
        return self._homes[loops]

    def turns_back(self, banking: Banking, has_two_copies: Any) -> Any:
        """Whether every other block of columns takes the chunks backward."""
        loops = (banking.columns, banking.depth, banking.micro_panels)
        result = both(banking.held is not None, has_two_copies)
        return functools.reduce(both, (self.active[loop] for loop in loops), result)

    def is_streamed(self, loops: frozenset[int]) -> Any:
        return any_of(*(both(self.active[loop], negated(self.has_inner[loop])) for loop in loops))
