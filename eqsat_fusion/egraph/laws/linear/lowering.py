"""Writes an expression as ops of the table, with as few elements transposed as it can.

A hint is the layout that the reader would like. It may leave axes out, and need not be followed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from eqsat_fusion.egraph.functions.views import reshaped
from eqsat_fusion.egraph.laws.descriptions import with_result_shape
from eqsat_fusion.egraph.laws.linear import products
from eqsat_fusion.egraph.laws.linear.axes import (
    NO_AXES,
    Axes,
    Group,
    Layout,
    extent,
    flat,
    is_cut,
    is_static,
    only,
)
from eqsat_fusion.egraph.laws.linear.branches import variables
from eqsat_fusion.egraph.laws.linear.building import is_divisor, scaled, unscaled
from eqsat_fusion.egraph.laws.linear.expressions import (
    Broadcast,
    Concatenation,
    Contraction,
    Expression,
    Indicator,
    Mapped,
    Operand,
    Shared,
    Sum,
    is_product,
)
from eqsat_fusion.egraph.laws.linear.folding import indicator
from eqsat_fusion.egraph.laws.linear.layouts import (
    Value,
    arranged,
    moved,
    replaced,
    restricted,
    separated,
    value_of,
)
from eqsat_fusion.egraph.laws.linear.operations import Operations
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.reindexing.repetition import repeated
from eqsat_fusion.egraph.store.guards import is_offset
from eqsat_fusion.egraph.store.terms import require

Written = Mapping[Expression, Sequence[Value]]


def lowered(program: Program, root: int, x: Expression, layout: Layout, written: Written) -> int:
    """x as a term of the root's type. What is `written` already is used as it stands."""
    terms = program.terms
    value = Lowering(program, terms[root].type.dtype, written).lower(x, layout)
    return reshaped(terms, arranged(terms, value, layout).term, terms.shape(root))


class Lowering:
    """If it is `absolute`, it adds up the sizes of a constant's terms, and not the terms."""

    def __init__(
        self, program: Program, dtype: Any, written: Written, absolute: bool = False
    ) -> None:
        self._program, self._terms, self._dtype = program, program.terms, dtype
        self._ops = Operations(program.terms, dtype)
        self._written, self._is_absolute = written, absolute

    def lower(self, x: Expression, hint: Layout, factor: float = 1) -> Value:
        """factor · x"""
        own, x = unscaled(x)
        factor = abs(factor * own) if self._is_absolute else factor * own
        hint = restricted(hint, x.axes)
        if known := self._written.get(scaled(factor, x)):
            return min(known, key=lambda value: moved(value.order, hint))
        if isinstance(x, Shared):
            return self._ops.times(self.lower(x.inner, hint), factor)
        if isinstance(x, Contraction):
            return self._contraction(x, hint, factor)
        if isinstance(x, Sum):
            return self._sum(x, hint, factor)
        if isinstance(x, Concatenation):
            return self._concatenation(x, hint, factor)
        if isinstance(x, Mapped):
            return self._mapped(x, hint, factor)
        if isinstance(x, Broadcast):
            return self._broadcast(self.lower(x.operand, hint, factor), x.added, hint)
        if isinstance(x, Indicator):
            return self._ops.times(
                Value(indicator(self._terms, x, self._dtype), x.layout, {}), factor
            )
        assert isinstance(x, Operand)
        require(not is_divisor(x), "a reciprocal could overflow")
        value = self._operand(x)
        value = self._ops.unary("Reciprocal", value) if x.is_inverted else value
        return self._ops.times(
            self._ops.unary("Abs", value) if self._is_absolute else value, factor
        )

    def _operand(self, x: Operand) -> Value:
        value = value_of(self._terms, x.term, x.layout, Value(x.term, x.layout, dict(x.sizes)))
        if self._program.is_question:  # its two sides may differ in axes of size 1
            return arranged(self._terms, value, [group for group in x.layout if group])
        return value

    def _takes_a_factor(self, x: Expression) -> bool:
        """Whether a number would fold into weights that nothing else reads."""
        if x.is_constant:
            program, leaves = self._program, [leaf.term for leaf in x.leaves]
            return x.size == 1 or all(
                program.uses(t) == 1 and t not in program.tied for t in leaves
            )
        takers = [self._takes_a_factor(child) for child in x.children]
        return any(takers) if isinstance(x, Contraction) else bool(takers) and all(takers)

    def _sum(self, x: Sum, hint: Layout, factor: float) -> Value:
        numbers = [abs(unscaled(t)[0] * factor) for t in x.terms if not self._takes_a_factor(t)]
        if len(numbers) > 1 and len(set(numbers)) == 1 and not math.isclose(numbers[0], 1):
            return self._ops.times(self._sum(x, hint, factor / numbers[0]), numbers[0])
        terms = sorted(x.terms, key=lambda t: (t.is_constant, t.size, sorted(variables(t))))
        biases: dict[int, list[Expression]] = {}
        for bias in [term for term in terms if term.is_constant and not x.is_constant]:
            self._require_moderate(bias, factor)
            # A bias goes first to a product, into which other rules fold it.
            holders = [t for t in terms if bias.axes <= t.axes and not t.is_constant]
            if holders:
                terms.remove(bias)
                holder = min(holders, key=lambda t: not is_product(t))
                biases.setdefault(terms.index(holder), []).append(bias)
        found: Value | None = None
        for place, term in enumerate(terms):
            is_subtracted = unscaled(term)[0] * factor == -1 and not self._is_absolute
            sign = -1 if found and is_subtracted and place not in biases else 1
            value = self.lower(term, hint, sign * factor)
            for bias in biases.get(place, ()):
                value = self._ops.elementwise(
                    "Add", value, self.lower(bias, hint, factor), value.layout
                )
            op = "Add" if sign > 0 else "Sub"
            found = self._ops.elementwise(op, found, value, hint) if found else value
        assert found is not None
        return found

    def _require_moderate(self, bias: Expression, factor: float) -> None:
        """A folded bias may cancel against the rest, or within itself: its terms' sizes count."""
        own, bias = unscaled(bias)
        if isinstance(bias, Sum | Concatenation):
            inner = [(term, factor * own) for term in bias.children]
        else:
            inner = [(min(bias.children, key=lambda x: x.size), 1)] if bias.children else []
        for part in inner:
            self._require_moderate(*part)
        known = {x: [self._ops.unary("Abs", self.lower(x, ()))] for x in bias.children}
        sizes = Lowering(self._program, self._dtype, known, absolute=True).lower(
            bias, (), factor * own
        )
        constant = self._terms[sizes.term].constant
        require(constant is not None and not is_offset(constant), "the sum would lose its digits")

    def _broadcast(self, value: Value, added: Axes, hint: Layout) -> Value:
        layout = hint
        if len(flat(hint)) < len(value.order) + len(added):
            layout = (*((axis,) for axis in sorted(added)), *value.layout)
        value = arranged(self._terms, value, restricted(layout, frozenset(value.order)))
        pieces = [[(value.size(axis), axis in added) for axis in group] for group in layout]
        return value_of(self._terms, repeated(self._terms, value.term, pieces), layout, value)

    def _concatenation(self, x: Concatenation, hint: Layout, factor: float) -> Value:
        hints = [replaced(hint, [x.target], [own]) for own in x.sources]
        parts = [self.lower(*pair, factor) for pair in zip(x.parts, hints, strict=True)]
        layout = hint
        if len(flat(hint)) < len(x.axes):
            first, own = max(zip(parts, x.sources, strict=True), key=lambda pair: extent(pair[1]))
            layout = replaced(first.layout, [own], [x.target]) if own else (x.target, *first.layout)
        layout = separated(layout, x.target)
        operands = [
            arranged(self._terms, part, replaced(layout, [x.target], [own]))
            for part, own in zip(parts, x.sources, strict=True)
        ]
        return self._ops.apply("Concat", operands, layout, axis=layout.index(x.target))

    def _mapped(self, x: Mapped, hint: Layout, factor: float) -> Value:
        is_in_place = len(x.targets) == len(x.sources)
        wanted = replaced(hint, x.targets, x.sources if is_in_place else [flat(x.sources)])
        value = self.lower(x.operand, wanted, factor)
        value = arranged(self._terms, value, _frame(x, value, wanted))
        layout = list(value.layout)
        if is_in_place:
            for place, target in zip(x.places, x.targets, strict=True):
                layout[place] = target
        else:
            layout[x.places[0] : x.places[-1] + 1] = x.targets
        own = x.attrs.get("sizes") or value.shape(layout)
        shape = [own[at] if at in x.places else dim for at, dim in enumerate(value.shape(layout))]
        operands = [value, *(Value(other, (), {}) for other in x.others)]
        return self._ops.apply(
            x.op, operands, tuple(layout), **with_result_shape(x.attrs, tuple(shape))
        )

    def _contraction(self, x: Contraction, hint: Layout, factor: float) -> Value:
        taps = flat(slide.taps for slide in x.slides)
        if x.right is not None:
            factor /= extent(axis for axis in x.summed if axis.is_averaged)
        else:
            factor *= extent(tap for tap in taps if not tap.is_averaged)
        is_plain_sum = x.right is None and not taps and is_static(x.summed)
        count = extent(axis for axis in x.summed if not axis.is_averaged)
        is_mean = is_plain_sum and math.isclose(abs(factor) * count, 1, rel_tol=1e-7)
        if is_mean:
            factor = math.copysign(1, factor)
        options = [c for c in x.children if not is_divisor(c) and self._takes_a_factor(c)][::-1]
        options += sorted((c for c in x.children if c.size < x.size), key=lambda c: c.size)
        taker = next((x.children.index(c) for c in options if not is_divisor(c)), None)
        hints = [_operand_hint(x, child, hint) for child in x.children]
        left, *rest = [
            self._operand(child)  # type: ignore[arg-type]
            if is_divisor(child)
            else self.lower(child, hints[place], factor if place == taker else 1)
            for place, child in enumerate(x.children)
        ]
        if is_cut(x.slides) and not rest:
            left = self._ops.cut(left, x.slides)
        if rest and not (x.summed or x.slides):
            found = self._ops.elementwise(
                "Div" if is_divisor(x.right) else "Mul", left, rest[0], hint
            )
        elif rest:
            found = self._product(x, left, rest[0], hint, hints[0])
        elif taps:
            require(all(max(s.before, s.after) < s.width for s in x.slides), "no pool pads so much")
            found = self._ops.laid_out(products.pool(left, x.slides))
        else:
            averaged = frozenset(axis for axis in x.summed if is_mean or axis.is_averaged)
            found = self._ops.reduced(left, x.summed, averaged, hint)
        return found if taker is not None else self._ops.times(found, factor)

    def _product(self, x: Contraction, a: Value, b: Value, hint: Layout, like: Layout) -> Value:
        if not x.slides and frozenset(a.order) == frozenset(b.order):
            return self._ops.reduced(
                self._ops.elementwise("Mul", a, b, ()), x.summed, NO_AXES, hint
            )
        if x.slides and set(b.order) <= x.summed - set(a.order):
            channels = products.untouched_channels(a, x.slides)
            if channels and is_static(channels):
                ones = self.lower(Indicator((channels,), (0,)), ())
                b = self._ops.elementwise("Mul", ones, b, ())
        options: list[products.Arrangement] = []
        is_stored = self._ops.is_stored(b)
        if x.slides or (is_stored and not self._ops.is_stored(a)):
            options += products.convolutions(a, b, x.summed, x.slides, [a.layout, like], hint)
        if not x.slides:
            options.insert(0, products.matmul(a, b, x.summed, hint, is_stored))
            if is_stored == self._ops.is_stored(a):
                options.append(products.matmul(b, a, x.summed, hint, is_stored))
        require(options, "no Conv has so many axes")

        def cost(option: products.Arrangement) -> tuple[int, int]:
            work = moved(flat(option.result), hint)
            for value, layout in option.operands:
                # A MatMul reads its operand's last two axes in either order.
                swapped = (*layout[:-2], *layout[:-3:-1]) if option.op == "MatMul" else layout
                work += min(
                    self._ops.transposed_elements(value, layout),
                    self._ops.transposed_elements(value, swapped),
                )
            return work, sum(
                self._ops.transposed_elements(*operand) > 0 for operand in option.operands
            )

        return self._ops.laid_out(min(options, key=cost))


def _operand_hint(x: Contraction, operand: Expression, hint: Layout) -> Layout:
    """The summed axes stand where the other operand's last axis does in the result."""
    if operand is x.left:
        hint = replaced(hint, [s.target for s in x.slides], [s.source for s in x.slides])
    foreign: Group = tuple(axis for axis in flat(hint) if axis not in operand.axes)
    return replaced(hint, [foreign[::-1]], [only(sorted(x.summed), operand.axes)])


def _frame(x: Mapped, value: Value, wanted: Layout) -> Layout:
    """A layout of the op's own rank, with the axes that it mixes in their places."""
    for layout in (value.layout, wanted):
        is_whole = len(layout) == x.rank and len(flat(layout)) == len(value.order)
        if is_whole and tuple(layout[place] for place in x.places) == x.sources:
            return layout
    others = [g for g in restricted(value.layout, x.operand.axes.difference(flat(x.sources))) if g]
    free = [place for place in range(x.rank) if place not in x.places]
    require(free or not others, "the op has no axis for the rest")
    others = [*[()] * (len(free) - len(others)), *others]
    if free:
        others[len(free) - 1 :] = [flat(others[len(free) - 1 :])]
    groups = dict(zip([*free, *x.places], [*others, *x.sources], strict=True))
    return tuple(groups[place] for place in range(x.rank))
