"""Constant weights, in their own width, laid out in the order in which a tile reads them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD
from eqsat_fusion.targets.cpu.schedule.splits import AxisSplit

WORD = np.dtype("uint32")


def in_words(nibbles: np.ndarray) -> np.ndarray:
    """The elements of 4 bits in row-major order, the first in the lowest bits of its word."""
    codes = nibbles.reshape(-1).view(np.uint8) & 15
    codes = np.pad(codes, (0, -codes.size % NIBBLES_IN_A_WORD))
    return (codes[::2] | codes[1::2] << 4).view(WORD)


class Packing(NamedTuple):
    """For each index of the first `batch` of the axes `others`, one panel after another. In each,
    the rest of those axes and then the panel's columns.

    A column holds `depth` neighbours along the last of the `others` side by side.
    """

    source: Strided
    columns: AxisSplit  # of an axis of the source
    others: tuple[int, ...]
    depth: int = 1
    batch: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        sizes, columns = self.source.shape, self.columns
        assert columns.axis is not None
        *outer, last = [sizes[axis] for axis in self.others] or [1]
        panels, steps = columns.pieces(sizes[columns.axis]), ceil_div(last, self.depth)
        panels *= math.prod(outer[: self.batch])
        return panels, *outer[self.batch :], steps, columns.runs, columns.width, self.depth

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def locate(self, index: Sequence[Any], panel: Any, vector: Any, lane: Any) -> tuple[Any, ...]:
        *outer, last = [index[axis] for axis in self.others] or [0]
        assert self.columns.axis is not None
        stride = self.columns.pieces(self.source.shape[self.columns.axis])
        for axis in reversed(self.others[: self.batch]):
            panel, stride = panel + index[axis] * stride, stride * self.source.shape[axis]
        return panel, *outer[self.batch :], last // self.depth, vector, lane, last % self.depth

    def packed(self, storage: np.ndarray) -> np.ndarray:
        columns, steps = self.columns, self.shape[-4]
        assert columns.axis is not None
        plain = storage.view(f"u{storage.itemsize}")
        source = self.source.of(plain).transpose(columns.axis, *self.others)
        size, outer = len(source), source.shape[1:-1]
        panels = columns.pieces(size)
        source = source.reshape(size, *outer, -1)
        if missing := steps * self.depth - source.shape[-1]:
            source = np.pad(source, [*[(0, 0)] * (source.ndim - 1), (0, missing)])
        source = np.moveaxis(source.reshape(size, *outer, steps, self.depth), 0, -2)
        result = np.empty(self.shape, plain.dtype)
        apart = result.reshape(*outer[: self.batch], panels, *self.shape[1:])
        by_panel = np.moveaxis(apart, self.batch, 0)
        for panel in range(panels):
            for vector in range(columns.runs):
                first = columns.start(size, panel, vector, min)
                by_panel[panel, ..., vector, :, :] = source[..., first : first + columns.width, :]
        return result.view(storage.dtype)
