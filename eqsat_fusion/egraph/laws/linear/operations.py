"""Single ops of the table on values with named axes, each with the views that it needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from eqsat_fusion.egraph.laws.linear import products
from eqsat_fusion.egraph.laws.linear.axes import (
    Axes,
    Layout,
    Slide,
    flat,
)
from eqsat_fusion.egraph.laws.linear.folding import applied
from eqsat_fusion.egraph.laws.linear.layouts import (
    Value,
    arranged,
    moved,
    refined,
    restricted,
    separated,
    value_of,
)
from eqsat_fusion.egraph.store.terms import Terms, require


class Operations:
    def __init__(self, terms: Terms, dtype: Any) -> None:
        self._terms, self._dtype = terms, dtype

    def apply(self, op: str, operands: Sequence[Value], layout: Layout, **attrs: Any) -> Value:
        term = applied(self._terms, op, [value.term for value in operands], **attrs)
        return value_of(self._terms, term, layout, *operands)

    def unary(self, op: str, value: Value) -> Value:
        return self.apply(op, [value], value.layout)

    def times(self, value: Value, factor: float) -> Value:
        if math.isclose(abs(factor), 1, rel_tol=1e-12):
            return value if factor > 0 else self.unary("Neg", value)
        number = Value(self._terms.scalar(factor, self._dtype), (), {})
        return self.apply("Mul", [value, number], value.layout)

    def is_stored(self, value: Value) -> bool:
        return self._terms[value.term].constant is not None

    def transposed_elements(self, value: Value, layout: Layout) -> int:
        return 0 if self.is_stored(value) else moved(value.order, layout)

    def _common(self, values: Sequence[Value], hint: Layout) -> Layout:
        """The layout of all their axes that is cheapest to bring them to, and then to the hint."""
        axes = frozenset(flat(value.order for value in values))
        layouts = []
        for layout in (*(v.layout for v in sorted(values, key=self.is_stored)), hint):
            missing = axes.difference(flat(layout))
            others = (g for value in values for g in restricted(value.layout, missing) if g)
            extra = tuple((axis,) for axis in dict.fromkeys(flat(others)))
            layouts.append((*extra, *restricted(layout, axes)))

        def cost(layout: Layout) -> tuple[int, bool]:
            work = moved(flat(layout), hint) + sum(
                self.transposed_elements(value, layout) for value in values
            )
            return work, layout not in (hint, *(value.layout for value in values))

        return min(layouts, key=cost)

    def elementwise(self, op: str, a: Value, b: Value, hint: Layout) -> Value:
        def kind(axis: Any) -> Any:
            is_loose = axis in a.order and axis in b.order and a.size(axis) != b.size(axis)
            return -axis if is_loose else (axis in a.order, axis in b.order)

        layout, operands = refined(self._common([a, b], hint), kind), []
        for value, other in ((a, b), (b, a)):
            own = restricted(layout, frozenset(value.order))
            if self.is_stored(value) and not self.is_stored(other):
                own = own[next((at for at, group in enumerate(own) if group), len(own)) :]
            operands.append(arranged(self._terms, value, own))
        return self.apply(op, operands, layout)

    def reduced(self, value: Value, summed: Axes, averaged: Axes, hint: Layout) -> Value:
        for op, axes in (("ReduceMean", averaged), ("ReduceSum", summed - averaged)):
            if axes:
                value = arranged(self._terms, value, refined(value.layout, axes.__contains__))
                places = tuple(at for at, g in enumerate(value.layout) if g and g[0] in axes)
                keeps = len(hint) >= len(value.layout)
                groups = enumerate(value.layout)
                layout = tuple(
                    () if at in places else g for at, g in groups if keeps or at not in places
                )
                value = self.apply(op, [value], layout, axes=places, keepdims=keeps)
        return value

    def cut(self, value: Value, slides: Sequence[Slide]) -> Value:
        """Windows without taps: a Pad, then a Slice."""
        layout = value.layout
        for slide in slides:
            layout = separated(layout, slide.source)
        value, by_source = arranged(self._terms, value, layout), {s.source: s for s in slides}
        own = [by_source.get(group) or Slide(group, group) for group in layout]
        before, after = tuple(max(s.before, 0) for s in own), tuple(max(s.after, 0) for s in own)
        term, shape = value.term, self._terms.shape(value.term)
        if any(before + after):
            term = applied(self._terms, "Pad", [term], before=before, after=after)
        pairs = zip(shape, own, strict=True)
        sizes = tuple((dim + s.before + s.after - 1) // s.stride + 1 for dim, s in pairs)
        starts, steps = tuple(max(-s.before, 0) for s in own), tuple(s.stride for s in own)
        if sizes != self._terms.shape(term):
            term = applied(self._terms, "Slice", [term], starts=starts, sizes=sizes, steps=steps)
        return value_of(self._terms, term, [slide.target for slide in own], value)

    def laid_out(self, option: products.Arrangement) -> Value:
        operands = [arranged(self._terms, value, layout) for value, layout in option.operands]
        term, shape = operands[0].term, self._terms.shape(operands[0].term)
        crops = [(0, 0), (0, 0), *map(_crop, option.slides, shape[2:])]
        if any(map(any, crops)):
            starts, steps = tuple(low for low, _ in crops), (1,) * len(shape)
            sizes = tuple(dim - sum(crop) for dim, crop in zip(shape, crops, strict=True))
            term = applied(self._terms, "Slice", [term], starts=starts, sizes=sizes, steps=steps)
            operands[0] = operands[0]._replace(term=term)
        return self.apply(option.op, operands, option.result, **option.attrs)


def _crop(slide: Slide, size: Any) -> tuple[int, int]:
    """What a negative pad takes off each end, unless the windows end before it anyway."""
    if slide.is_transposed:
        require(slide.before >= 0 and slide.after > -slide.stride, "no ConvTranspose pads so much")
        return 0, 0
    room = size + slide.before - slide.width
    is_unused = slide.after >= 0 or room // slide.stride == (room + slide.after) // slide.stride
    return max(-slide.before, 0), 0 if is_unused else -slide.after
