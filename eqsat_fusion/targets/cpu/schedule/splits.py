"""An axis cut into the pieces that a tile covers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from eqsat_fusion.ir.dims import ceil_div, terms
from eqsat_fusion.targets.cpu.hints import hint, is_fixed


class AxisSplit(NamedTuple):
    """An axis in pieces of some `runs`, each `width` long. The last ones overlap, so all fit."""

    axis: int | None = None
    width: int = 1
    runs: int = 1
    merged: tuple[int, ...] = ()  # outer axes that count as one with `axis`
    widening: int = 1  # of the runs, where an open size turns out long
    grouped: int = 1  # how many panels of the packed weights a piece spans

    @property
    def axes(self) -> tuple[int, ...]:
        return () if self.axis is None else (*self.merged, self.axis)

    def size(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes[axis] for axis in self.axes)

    def pieces(self, size: int) -> int:
        return ceil_div(size, self.width * self.runs)

    def likely_pieces(self, size: int) -> float:
        """Of an open size, the last piece is half full on average, unless its factors fill it."""
        step = self.width * self.runs
        if is_fixed(size):
            return self.pieces(size)
        common = math.gcd(step, *(count for _, count in terms(size)))
        return (hint(size) + (step - common) / 2) / step

    def start(self, size: Any, piece: Any, run: Any, minimum: Any) -> Any:
        """A size that is an expression must hold one run."""
        step = self.width * self.runs
        if not isinstance(size, int):
            return minimum(piece * step + run * self.width, size - self.width)
        if size < step:
            return minimum(run * self.width, size - self.width)
        first = minimum(piece * step, size - step) if size % step else piece * step
        return first + run * self.width

    def within(self, size: int) -> "AxisSplit":
        if not is_fixed(size):
            return self
        width = min(self.width, 1 << size.bit_length() - 1)
        return self._replace(width=width, runs=min(self.runs, ceil_div(size, width)))
