"""Boxes of a tensor, and views of its storage as an offset and strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.ir.dims import Symbolic

Box: TypeAlias = tuple[tuple[int, int], ...]  # a half-open range for each axis


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([high - low for low, high in box])


def volume(box: Box) -> int:
    return math.prod([high - low for low, high in box])


def slices(box: Box, within: Box) -> tuple[slice, ...]:
    """The index of `box` in an array that holds `within`."""
    return tuple(
        slice(low - origin, high - origin)
        for (low, high), (origin, _) in zip(box, within, strict=True)
    )


def reshape_groups(
    before: Sequence[int], after: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes with equal products on both sides. Axes of size 1 are left out."""
    if Symbolic in map(type, (*before, *after)):
        yield from _symbolic_groups(before, after)
        return
    old = [axis for axis, size in reversed(list(enumerate(before))) if size != 1]
    new = [axis for axis, size in reversed(list(enumerate(after))) if size != 1]
    while old:
        left, right = [old.pop()], [new.pop()]
        while difference := math.prod(before[a] for a in left) - math.prod(after[a] for a in right):
            if difference < 0:
                left.append(old.pop())
            else:
                right.append(new.pop())
        yield left, right


def _symbolic_groups(
    before: Sequence[int], after: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """A run ends where all that lies before it, or all that follows, is known to be equal."""
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    first = other = 0
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        sides = (before[: old[i]], after[: new[j]]), (before[old[i] :], after[new[j] :])
        if i > first and j > other and any(math.prod(a) == math.prod(b) for a, b in sides):
            yield old[first:i], new[other:j]
            first, other = i, j
    if old and new:
        yield old[first:], new[other:]


class Strided(NamedTuple):
    """Element (i, j, …) is at `offset + i·strides[0] + j·strides[1] + …` of flat storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Strided:
        return cls(tuple(shape), tuple(math.prod(shape[a + 1 :]) for a in range(len(shape))))

    def crop(self, box: Box) -> Strided:
        skipped = sum([low * stride for (low, _), stride in zip(box, self.strides, strict=True)])
        return Strided(box_shape(box), self.strides, self.offset + skipped)

    def transpose(self, perm: Sequence[int]) -> Strided:
        shape = tuple(self.shape[axis] for axis in perm)
        return Strided(shape, tuple(self.strides[axis] for axis in perm), self.offset)

    def reshape(self, shape: Sequence[int]) -> Strided | None:
        """None where the merged axes are not adjacent in storage."""
        strides = [0] * len(shape)
        for old, new in reshape_groups(self.shape, shape):
            if any(
                self.strides[outer] != self.strides[inner] * self.shape[inner]
                for outer, inner in itertools.pairwise(old)
            ):
                return None
            stride = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis] = stride
                stride *= shape[axis]
        return Strided(tuple(shape), tuple(strides), self.offset)

    def bounds(self) -> tuple[int, int]:
        """The lowest and highest element touched."""
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (
            self.offset + sum(step for step in steps if step < 0),
            self.offset + sum(step for step in steps if step > 0),
        )

    @property
    def span(self) -> int:
        """The elements from the first to the last, where no stride is negative."""
        steps = zip(self.shape, self.strides, strict=True)
        return sum(((size - 1) * stride for size, stride in steps), 1)

    def of(self, storage: np.ndarray) -> np.ndarray:
        """This view of a contiguous array. numpy refuses one that leaves it."""
        size = storage.itemsize
        strides = [stride * size for stride in self.strides]
        flat = storage.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, storage.dtype, flat, self.offset * size, strides)
