"""Constant weights, laid out in the order in which a register tile reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import widened
from eqsat_fusion.targets.cpu.schedule.tiles import AxisSplit


class Packing(NamedTuple):
    """One panel after another. In each, the axes `others` and then the panel's columns."""

    source: Strided
    columns: AxisSplit  # of an axis of the source
    others: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes, columns = self.source.shape, self.columns
        assert columns.axis is not None
        panels = columns.pieces(sizes[columns.axis])
        return panels, *(sizes[axis] for axis in self.others), columns.runs, columns.width

    def locate(self, index: Sequence[Any], panel: Any, vector: Any, lane: Any) -> tuple[Any, ...]:
        return panel, *(index[axis] for axis in self.others), vector, lane

    def fill(self, target: np.ndarray, storage: np.ndarray) -> None:
        assert self.columns.axis is not None and target.dtype == widened(storage.dtype)
        source = self.source.of(storage).transpose(*self.others, self.columns.axis)
        for panel, packed in enumerate(target.reshape(self.shape)):
            for vector in range(self.columns.runs):
                first = self.columns.start(source.shape[-1], panel, vector, min)
                packed[..., vector, :] = source[..., first : first + self.columns.width]
