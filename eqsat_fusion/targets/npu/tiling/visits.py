"""How the online softmax changes the work of a nest's steps, over a grid of tilings."""

import functools
from typing import Any

import numpy as np

from eqsat_fusion.targets.npu.tiling.bands import Band, Factors, kept_share
from eqsat_fusion.targets.npu.tiling.choices import Knob
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Split
from eqsat_fusion.targets.npu.tiling.nest import Engine, Nest, Step
from eqsat_fusion.targets.npu.tiling.spreads import any_of, both, either


class Visits:
    def __init__(self, nest: Nest, knobs: list[Knob], trips: list[Any]) -> None:
        assert nest.online is not None
        self.nest, self.online, self.knobs, self.trips = nest, nest.online, knobs, trips
        self.kept = self._share((), ())  # of the iterations of the loop over the keys

    def scale(self, step: Step) -> Any:
        """What a mean run of the step takes, over what it would with all chunks of every row."""
        online, keys = self.online, self.online.keys
        if step is online.product:
            return self._share(*self._factors(step))
        scale = self._share(*self._factors(step)) / self.kept
        if step.rescales is not None:  # there is nothing to scale before the first chunk
            return scale * (1 - 1 / (self.trips[keys] * self.kept))
        if step.depth == keys:
            return scale / self.trips[keys]
        return either(self._is_inside(step), scale, 1) if online.band else 1

    def _is_inside(self, step: Step) -> Any:
        """Whether it runs again for each chunk of the keys."""
        if self.online.keys in step.loops:
            return True
        owners = ((loop, self.nest.loops[loop].owner) for loop in step.loops)
        return any_of(
            *(both(self.trips[loop] > 1, self._is_inside(owner)) for loop, owner in owners if owner)
        )

    def _factors(self, step: Step) -> tuple[Factors, Factors]:
        if (band := self.online.band) is None:
            return (), ()
        is_copy = step.view is not None and step.engine is Engine.LOAD and step.node is None
        strides = step.view.strides if step.view and is_copy else [1] * len(step.access)
        factors = [*zip(step.access, map(bool, strides), strict=True)]
        if step.depth == band.keys.loop:
            factors.append((band.keys, True))
        by_row, by_key = (
            tuple(
                each for each in factors if each[0].loop == moving.loop and moving.loop != NO_LOOP
            )
            for moving in (band.rows, band.keys)
        )
        return by_row, by_key

    def _share(self, by_row: Factors, by_key: Factors) -> Any:
        if (band := self.online.band) is None:
            return 1
        keys = self.knobs[band.keys.loop]
        rows = (
            self.knobs[band.rows.loop] if band.rows.loop != NO_LOOP else Knob(keys.axis, (Split(),))
        )
        return _shares(band, rows, keys, by_row, by_key)


@functools.lru_cache(1 << 8)
def _shares(band: Band, rows: Knob, keys: Knob, by_row: Factors, by_key: Factors) -> Any:
    (heights, down), (widths, across) = _distinct(rows), _distinct(keys)
    table = [[kept_share(band, r, k, by_row, by_key) for k in widths] for r in heights]
    return np.array(table, float)[down, across]


def _distinct(knob: Knob) -> tuple[list[Split], np.ndarray]:
    """Its splits, and on its axis the place of each setting among them."""
    splits = list(dict.fromkeys(knob.splits))
    places = np.array([splits.index(split) for split in knob.splits])
    return splits, knob.on_its_axis(places)
