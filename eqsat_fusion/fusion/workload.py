"""What each step of a nest holds, moves and computes, for a whole grid of tilings at once.

Every quantity is a number, or an array with one axis for each knob. Bytes are exact.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.fusion.choices import Knob
from eqsat_fusion.fusion.nest import Engine, Nest, Step
from eqsat_fusion.fusion.spans import NO_LOOP, Access, Span, measure
from eqsat_fusion.hardware import Hardware, rates
from eqsat_fusion.hardware.rates import ceil_div


class Lengths(NamedTuple):
    total: Any
    longest: Any
    pieces: Any
    mean: Any


class Work(NamedTuple):
    """One run of a step, on average."""

    cycles: Any
    dram_bytes: Any = 0


def along(knob: Knob, values: Any) -> Any:
    """One value for each of the knob's settings, as an array on its axis; or one number."""
    if min(values) == max(values):
        return values[0]
    return np.array(values, float).reshape([-1 if axis == knob.axis else 1 for axis in range(3)])


@functools.lru_cache(1 << 14)
def _lengths(span: Span, knob: Knob, unit: int) -> Lengths:
    measured = zip(*(measure(span, split, unit) for split in knob.splits), strict=True)
    total, longest, pieces = (along(knob, values) for values in measured)
    return Lengths(total, longest, pieces, total / pieces)


@functools.lru_cache(1 << 12)
def _trips(knob: Knob) -> Any:
    return along(knob, [split.pieces for split in knob.splits])


class Workload:
    def __init__(
        self, nest: Nest, knobs: list[Knob], hardware: Hardware, on_chip: frozenset[int]
    ) -> None:
        self.nest = nest
        self.knobs = knobs
        self.hardware = hardware
        self.on_chip = on_chip
        settings = {knob.axis: len(knob.splits) for knob in knobs}
        self.shape = tuple(settings.get(axis, 1) for axis in range(3))
        self.trips = list(map(_trips, knobs))
        self._known: dict[tuple[Span, int], Lengths] = {}
        self._means: dict[tuple[Access, int], Any] = {}
        self._longest: dict[Access, Any] = {}

    def lengths(self, span: Span, unit: int = 1) -> Lengths:
        if span.loop == NO_LOOP:
            length = ceil_div(span.high - span.low, unit)
            return Lengths(length, length, 1, length)
        if (span, unit) not in self._known:
            self._known[span, unit] = _lengths(span, self.knobs[span.loop], unit)
        return self._known[span, unit]

    def _mean(self, spans: Access, unit: int = 1) -> Any:
        if (mean := self._means.get((spans, unit))) is None:
            mean = self._means[spans, unit] = _product([self.lengths(s, unit).mean for s in spans])
        return mean

    def tile_bytes(self, step: Step) -> Any:
        if (longest := self._longest.get(step.access)) is None:
            longest = _product([self.lengths(span).longest for span in step.access])
            self._longest[step.access] = longest
        return longest * rates.itemsize(self.hardware, step.dtype)

    def work(self, step: Step) -> list[tuple[frozenset[int], Work]]:
        """Its parts, each done once whenever one of some loops moves. Own loops are summed up."""
        if step.view is not None:
            return [(step.loops, self._transfer(step))]
        if step.engine is Engine.MATRIX:
            return self._array_work(step)
        node = step.node
        assert node is not None
        taps = node.spec.taps(node.attrs, *(x.type.sizes for x in (node.output, *node.inputs)))
        cycles = rates.vector_cycles(self.hardware, node.op, self._mean(step.access) * taps)
        return [(step.loops, Work(cycles))]

    def _transfer(self, step: Step) -> Work:
        assert step.view is not None
        if step.is_in_place:
            return Work(0)
        if step.port in self.on_chip:
            return Work(rates.on_chip_cycles(self.hardware, self._mean(step.access)))
        size = rates.itemsize(self.hardware, step.tensor.dtype)
        strides = step.view.strides
        if step.engine is Engine.LOAD and step.node is not None:
            # A gather fetches a run for each index, along the axes that it does not index.
            elements = self._mean(step.access)
            kept = zip(step.operands[0].access, indexed_axes(step), strict=True)
            longest = [1 if indexed else self.lengths(span).longest for span, indexed in kept]
        else:
            moved = tuple(span for span, stride in zip(step.access, strides, strict=True) if stride)
            elements = self._mean(moved)
            if len(moved) < len(strides):
                elements = elements * self._share_not_empty(step)
            longest = [self.lengths(span).longest for span in step.access]
        run, amount = np.maximum(rates.contiguous_run(longest, strides), 1), elements * size
        return Work(rates.channel_cycles(self.hardware, amount, run * size), amount)

    def _share_not_empty(self, step: Step) -> Any:
        """A broadcast axis adds no bytes, but a tile that is empty along it is not loaded."""
        assert step.view is not None
        axes = zip(step.access, step.view.strides, strict=True)
        return self._mean(tuple(span for span, stride in axes if not stride), 1 << 60)

    def _array_work(self, step: Step) -> list[tuple[frozenset[int], Work]]:
        product = step.product
        assert product is not None
        rows = tuple(step.access[axis] for axis in product.rows)
        others = [a for a in range(len(step.access)) if a not in (*product.rows, product.columns)]
        batch = tuple(step.access[axis] for axis in others)
        folds = self._mean(batch) * self._column_folds(step)
        chunks = self.trips[step.own_loops[0]] if step.own_loops else 1
        fill = rates.fill_cycles(self.hardware)
        # A tile that has the array to itself stays in it from one uOp to the next.
        is_alone = not any(source.product for source in _upstream(step))
        if rates.holds_outputs(self.hardware):
            folds = folds * self._row_folds(rows)
            if is_alone:
                chunks = np.where(folds <= 1, 1, chunks)
            return [(step.loops, Work(folds * (fill * chunks + product.depth)))]
        folds = folds * self._depth_folds(step)
        weights = step.operands[1].step
        if weights is None or sum(bool(other.product) for other in self.nest.steps) > 1:
            return [(step.loops, Work(folds * (fill + self._mean(rows))))]
        stays = folds <= math.prod(self.trips[loop] for loop in step.own_loops)
        streaming = Work(folds * (fill * (1 - stays) + self._mean(rows)))
        return [(step.loops, streaming), (weights.loops, Work(fill * stays))]

    def _column_folds(self, step: Step) -> Any:
        assert step.product is not None
        if step.product.columns is None:
            return 1
        span, group = step.written[step.product.columns], step.product.group
        if group:
            return self._mean((span,)) / group * ceil_div(group, self.hardware.array.cols)
        slivers = self.trips[span.loop] if span.loop in step.own_loops else 1
        return self._mean((span,), self.hardware.array.cols) * slivers

    def _row_folds(self, rows: Access) -> Any:
        height = self.hardware.array.rows
        moving = [span for span in rows if span.high - span.low > 1]
        if len(moving) < 2:
            return self._mean(tuple(moving), height)
        # Several axes flatten into the rows. Take each to have the two lengths around its mean.
        options = []
        for span in moving:
            mean = self._mean((span,))
            options.append([(mean // 1, 1 - mean % 1), (mean // 1 + 1, mean % 1)])
        return sum(
            ceil_div(math.prod(length for length, _ in lengths), height)
            * math.prod(share for _, share in lengths)
            for lengths in itertools.product(*options)
        )

    def _depth_folds(self, step: Step) -> Any:
        assert step.product is not None
        height = self.hardware.array.rows
        if not step.own_loops:
            return ceil_div(step.product.depth, height)
        span = self.nest.loops[step.own_loops[0]].span
        taps = step.product.depth // span.high
        if taps == 1:
            return self.lengths(span, height).total
        return ceil_div(self._mean((span,)) * taps, height) * self.lengths(span).pieces


def _product(factors: list[Any]) -> Any:
    """Plain numbers first, which spares operations on arrays."""
    arrays = [factor for factor in factors if type(factor) is np.ndarray]
    number = math.prod([factor for factor in factors if type(factor) is not np.ndarray])
    return math.prod(arrays[1:], start=arrays[0] * number) if arrays else number


def indexed_axes(gather: Step) -> list[bool]:
    node = gather.node
    assert node is not None and node.spec.regions is not None
    regions = node.spec.regions(node.attrs, *(x.type.sizes for x in (node.output, *node.inputs)))
    return [reach.axis is None for reach in regions[0]]


def _upstream(step: Step) -> set[Step]:
    """The steps that run inside its own loops."""
    found: set[Step] = set()
    pending = step.sources
    while pending:
        source = pending.pop()
        if source not in found and not source.loops.isdisjoint(step.own_loops):
            found.add(source)
            pending += source.sources
    return found
