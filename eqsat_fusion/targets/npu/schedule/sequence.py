"""The order in which a tiled nest runs its steps.

A step runs when a reader needs it and one of its loops has moved since it last ran, so a tile
that is still resident is not loaded or computed again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from eqsat_fusion.targets.npu.tiling.bands import kept_chunks
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP
from eqsat_fusion.targets.npu.tiling.nest import Step
from eqsat_fusion.targets.npu.tiling.search import Tiling


def sequence(tiling: Tiling) -> np.ndarray:
    """A row for each run of a step: the iteration of every loop, and then the step's number."""
    walk = _Walk(tiling)
    band = tiling.nest.band
    if band is None:
        return walk.whole()
    # Each tile of rows counts its own chunks from 0, and stops after its last.
    _, counts = kept_chunks(band, tiling.split(band.rows), tiling.split(band.keys))
    walk.stops[band.keys.loop] = counts.max()
    rows = walk.whole()
    tiles = 0 if band.rows.loop == NO_LOOP else rows[:, band.rows.loop]
    return rows[rows[:, band.keys.loop] < counts[tiles]]


class _Walk:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.stops: dict[int, int] = {}  # of a loop that ends early
        self.trips = [split.pieces for split in tiling.splits]
        self.numbers = {step: number for number, step in enumerate(tiling.nest.steps)}
        self.iteration = [0] * len(self.trips)
        self.moved_at = [0] * len(self.trips)
        self.clock = itertools.count(1)
        self.computed_at: dict[Step, int] = {}

    def whole(self) -> np.ndarray:
        return self.iterate(self.tiling.order, lambda: self.run(self.tiling.nest.steps[-1]))

    def iterate(self, loops: Sequence[int], body: Callable[[], np.ndarray]) -> np.ndarray:
        if not loops:
            return body()
        loop, trips, blocks = loops[0], self.stops.get(loops[0], self.trips[loops[0]]), []
        for iteration in range(min(2, trips)):
            self.iteration[loop], self.moved_at[loop] = iteration, next(self.clock)
            blocks.append(self.iterate(loops[1:], body))
        if trips > 2:
            # Every later iteration runs the same steps as the second.
            blocks.append(np.tile(blocks[1], (trips - 2, 1)))
            blocks[2][:, loop] = np.arange(2, trips).repeat(len(blocks[1]))
        if loop in self.stops:
            self.iteration[loop] = 0  # what follows the loop belongs to none of its iterations
        return np.concatenate(blocks)

    def run(self, step: Step) -> np.ndarray:
        blocks = [block for source in step.sources for block in self._demand(source)]
        return np.concatenate([*blocks, self._row(step)])

    def _demand(self, step: Step) -> list[np.ndarray]:
        now = max((self.moved_at[loop] for loop in step.loops if self.trips[loop] > 1), default=0)
        if self.computed_at.get(step) == now:
            return []
        self.computed_at[step] = now
        block = self.iterate(step.own_loops, lambda: self.run(step))
        return [block] if step.store is None else [block, self._row(step.store)]

    def _row(self, step: Step) -> np.ndarray:
        return np.array([[*self.iteration, self.numbers[step]]], np.int32)
