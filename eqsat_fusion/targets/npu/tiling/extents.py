"""The sizes of tiles over a grid of tilings, and what copying them costs.

Kernels that differ by a few element-wise ops have the same knobs, and so share these figures.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.tiling.choices import Knob
from eqsat_fusion.targets.npu.tiling.intervals import (
    NO_LOOP,
    Access,
    Interval,
    cut,
    measure,
    usual_lengths,
)

T = TypeVar("T")


class Lengths(NamedTuple):
    total: Any
    longest: Any
    pieces: Any
    mean: Any


def _along(knob: Knob, values: Any) -> Any:
    """One value for each of the knob's settings, as an array on its axis; or one number."""
    if min(values) == max(values):
        return values[0]
    return knob.on_its_axis(np.array(values, float))


@functools.lru_cache(1 << 14)
def _lengths(interval: Interval, knob: Knob, unit: int) -> Lengths:
    measured = zip(*(measure(interval, split, unit) for split in knob.splits), strict=True)
    total, longest, pieces = (_along(knob, values) for values in measured)
    return Lengths(total, longest, pieces, total / pieces)


@functools.lru_cache(1 << 12)
def _trips(knob: Knob) -> Any:
    return _along(knob, [split.pieces for split in knob.splits])


@functools.lru_cache(64)
def extents_of(knobs: tuple[Knob, ...], hardware: Hardware) -> Extents:
    return Extents(knobs, hardware)


def _remembered(method: Callable[..., T]) -> Callable[..., T]:
    def recall(extents: Extents, *arguments: Any) -> T:
        if (found := extents.known.get(key := (method, arguments))) is None:
            found = extents.known[key] = method(extents, *arguments)
        return found

    return recall


class Extents:
    def __init__(self, knobs: tuple[Knob, ...], hardware: Hardware) -> None:
        self.knobs = knobs
        self.hardware = hardware
        settings = {knob.axis: len(knob.splits) for knob in knobs}
        self.shape = tuple(settings.get(axis, 1) for axis in range(3))
        self.trips = list(map(_trips, knobs))
        self.known: dict[tuple[Any, ...], Any] = {}

    @_remembered
    def lengths(self, interval: Interval, unit: int = 1) -> Lengths:
        if interval.loop == NO_LOOP:
            length = ceil_div(interval.high - interval.low, unit)
            return Lengths(length, length, 1, length)
        return _lengths(interval, self.knobs[interval.loop], unit)

    @_remembered
    def mean(self, access: Access, unit: int = 1) -> Any:
        return _product([self.lengths(interval, unit).mean for interval in access])

    @_remembered
    def largest(self, access: Access) -> Any:
        return _product([self.lengths(interval).longest for interval in access])

    @_remembered
    def mixture(self, interval: Interval) -> list[tuple[Any, Any]]:
        """Its usual lengths, each with its share of the pieces. Empty pieces are left out."""
        if interval.loop == NO_LOOP:
            return [(interval.high - interval.low, 1)]
        knob = self.knobs[interval.loop]
        ranked = zip(*(usual_lengths(interval, split) for split in knob.splits), strict=True)
        columns = [[*zip(*entries, strict=True)] for entries in ranked]
        return [
            (_along(knob, sizes), _along(knob, shares)) for sizes, shares in columns if any(shares)
        ]

    def outer_pairs(self, interval: Interval) -> tuple[Any, Any]:
        """The length of the first two pieces of a loop's own interval, and that of the last two."""
        knob = self.knobs[interval.loop]
        first = [cut(interval.high, split, 2) for split in knob.splits]
        last = [
            interval.high - cut(interval.high, split, max(0, split.pieces - 2))
            for split in knob.splits
        ]
        return _along(knob, first), _along(knob, last)

    @_remembered
    def copy(
        self, access: Access, strides: tuple[int, ...], itemsize: float, layout: rates.Layout
    ) -> tuple[Any, Any]:
        """The channel's cycles and the bytes, for an average tile."""
        axes = list(zip(access, strides, strict=True))
        amount = self.mean(tuple(interval for interval, stride in axes if stride)) * itemsize
        if not all(strides):
            # A broadcast axis adds no bytes, but a tile that is empty along it is not loaded.
            amount = amount * self.mean(
                tuple(interval for interval, stride in axes if not stride), 1 << 60
            )
        return self.channel_cycles(amount, access, strides, itemsize, layout), amount

    def channel_cycles(
        self,
        amount: Any,
        access: Access,
        strides: tuple[int, ...],
        itemsize: float,
        layout: rates.Layout,
    ) -> Any:
        lengths = [*map(self._usual_length, access)]
        run = np.maximum(rates.contiguous_run(lengths, strides, layout), 1)
        return rates.channel_cycles(self.hardware, amount, run * itemsize)

    @_remembered
    def _usual_length(self, interval: Interval) -> Any:
        """The longest; but a halo that reaches both ends of its axis does so in only some tiles."""
        _, longest, _, mean = self.lengths(interval)
        if interval.region is None or interval.region.width <= interval.region.scale:
            return longest
        return np.where(longest == interval.size, np.floor(mean), longest)


def _product(factors: list[Any]) -> Any:
    """Plain numbers first, which spares operations on arrays."""
    arrays = [factor for factor in factors if type(factor) is np.ndarray]
    number = math.prod([factor for factor in factors if type(factor) is not np.ndarray])
    return math.prod(arrays[1:], start=arrays[0] * number) if arrays else number
