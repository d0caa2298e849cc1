"""Named axes. A Reshape or a Transpose only regroups them, so in index notation it vanishes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from eqsat_fusion.ir.dims import Dim, product

_numbers = itertools.count(1)


class Axis(int):
    """An index. It is a number only so that sets of them are quick, and sort by age."""

    size: Dim
    extent: int  # its nominal size
    is_averaged: bool  # a sum over it is a mean

    def __new__(cls, size: Dim, extent: int = 0, is_averaged: bool = False) -> Axis:
        axis = super().__new__(cls, next(_numbers))
        axis.size, axis.is_averaged = size, is_averaged
        axis.extent = size if isinstance(size, int) else extent
        return axis


Axes: TypeAlias = frozenset[Axis]
Group: TypeAlias = tuple[Axis, ...]  # one axis of a tensor, outermost first; empty if its size is 1
Layout: TypeAlias = tuple[Group, ...]
NO_AXES: Axes = frozenset()


def flat(layout: Iterable[Group]) -> Group:
    return tuple([axis for group in layout for axis in group])


def extent(axes: Iterable[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def size_of(axes: Iterable[Axis]) -> Dim:
    return product(axis.size for axis in axes)


def is_static(axes: Iterable[Axis]) -> bool:
    return all(isinstance(axis.size, int) for axis in axes)


def only(group: Iterable[Axis], kept: Collection[Axis]) -> Group:
    return tuple([axis for axis in group if axis in kept])


def merged(group: Group) -> Group:
    """One new axis, the size of these."""
    return (Axis(size_of(group), extent(group)),) if group else ()


class Slide(NamedTuple):
    """A window on one axis, as in a Conv: source = target · stride + tap · dilation − before.

    Zeros lie outside the source. With no tap it is a Slice or a Pad, and a negative pad crops.
    If it is transposed, source and target change places in that equation.
    """

    source: Group
    target: Group
    tap: Axis | None = None
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    is_transposed: bool = False

    @property
    def taps(self) -> Group:
        return (self.tap,) if self.tap else ()

    @property
    def width(self) -> int:
        return (extent(self.taps) - 1) * self.dilation + 1

    @property
    def keeps_constants(self) -> bool:
        return not self.is_transposed and self.before <= 0 and self.after <= 0


def is_cut(slides: Collection[Slide]) -> bool:
    """Whether a Pad and a Slice can do what these do."""
    return bool(slides) and not any(slide.tap or slide.is_transposed for slide in slides)
