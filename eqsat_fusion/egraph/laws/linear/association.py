"""Laws 1, 2 and 5: other orders for two linear maps in a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from eqsat_fusion.egraph.laws.linear.axes import NO_AXES, Axes, Axis, Slide, flat, is_cut, is_static
from eqsat_fusion.egraph.laws.linear.building import contraction, mapped, spanning
from eqsat_fusion.egraph.laws.linear.expressions import (
    Broadcast,
    Contraction,
    Expression,
    Mapped,
    seen_through,
)
from eqsat_fusion.egraph.laws.linear.windows import in_a_row
from eqsat_fusion.egraph.store.terms import require

# The law's name, and a call that builds the equal form or raises Refused.
Move: TypeAlias = tuple[str, Callable[[], Expression]]


class Factored(NamedTuple):
    """A contraction's parts, before they are brought to the normal form."""

    left: Expression
    right: Expression | None = None
    summed: Axes = NO_AXES
    slides: tuple[Slide, ...] = ()

    def then(self, outer: Factored) -> Factored:
        """With the outer map's right operand taken into this one's. Its left is this."""
        sources = flat(slide.source for slide in outer.slides)
        require(axes_of(self.right).isdisjoint(sources), "the weights vary along the window")
        slides, indicators = list(self.slides), []
        for slide in outer.slides:
            inner = next((s for s in slides if not set(s.target).isdisjoint(slide.source)), None)
            if inner is not None:
                require(inner.target == slide.source, "the windows are on different groupings")
                slides.remove(inner)
                slide, indicator = in_a_row(inner, slide)
                indicators += [indicator] if indicator else []
            slides.append(slide)
        seen, summed = seen_through(self.left.axes, tuple(slides)), self.summed | outer.summed
        targets = flat(slide.target for slide in slides)
        require(
            (summed | axes_of(outer.right)).isdisjoint(targets), "it mixes the windows' results"
        )
        old_taps = NO_AXES.union(*[indicator.axes for indicator in indicators]) - seen
        right = paired(self.right, outer.right, summed - seen - old_taps)
        for indicator in indicators:
            right = paired(right, indicator, indicator.axes - seen)
        require(_keeps_its_weights(right, slides, self, outer), "the weights would vary")
        left_over = summed - old_taps if right is None else summed & seen
        taps = flat(slide.taps for slide in slides)
        return Factored(self.left, right, left_over.union(taps), tuple(slides))


def _keeps_its_weights(right: Expression | None, slides: Sequence[Slide], *given: Factored) -> bool:
    """A Conv's weights become variable only if they were so before."""
    were_variable = any(each.slides and each.right and not each.right.is_constant for each in given)
    return not slides or is_cut(slides) or right is None or right.is_constant or were_variable


def axes_of(x: Expression | None) -> Axes:
    return NO_AXES if x is None else x.axes


def paired(a: Expression | None, b: Expression | None, summed: Axes) -> Expression | None:
    first, second = (b, a) if a is None else (a, b)
    if first is None:
        return None
    if second is not None and first.is_constant != second.is_constant:
        weights, scale = (first, second) if first.is_constant else (second, first)
        # Runtimes pack constant weights once. Scaled by a variable, they would not be constant.
        is_scaled = scale.axes.isdisjoint(summed) and len(weights.axes) > 1
        require(not is_scaled or weights.axes <= scale.axes, "the weights would vary")
    return contraction(first, second, summed)


def sides(x: Contraction) -> Iterator[Factored]:
    """x with each of its operands on the left, where the slides allow that."""
    yield Factored(x.left, x.right, x.summed, x.slides)
    if x.right is not None and not x.slides:
        yield Factored(x.right, x.left, x.summed)


def moves(x: Expression) -> Iterator[Move]:
    if isinstance(x, Mapped):
        yield from _into_map(x)
    for outer in sides(x) if isinstance(x, Contraction) else ():
        inner = outer.left
        if inner.is_constant:
            continue
        if isinstance(inner, Mapped):
            yield "commute", partial(_before_map, inner, outer)
        elif isinstance(inner, Broadcast) and outer.slides:
            yield "compose", partial(_after_upsampling, inner, outer)
        for first in sides(inner) if isinstance(inner, Contraction) else ():
            is_scale = not all(each.summed or each.slides for each in (first, outer))
            law = "compose" if _is_on_its_result(first, outer) else "commute"
            yield "factor" if is_scale else law, partial(_composed, first, outer)
            if first.slides or outer.slides or first.right is None:
                yield "factor" if is_scale else "commute", partial(_swapped, first, outer)


def _is_on_its_result(first: Factored, outer: Factored) -> bool:
    """Whether the outer map mixes an axis that the first one makes."""
    made = (axes_of(first.right) - first.left.axes).union(flat(s.target for s in first.slides))
    return not made.isdisjoint(outer.summed.union(flat(s.source for s in outer.slides)))


def _composed(first: Factored, outer: Factored) -> Expression:
    return contraction(*first.then(outer))


def _swapped(first: Factored, outer: Factored) -> Expression:
    """The outer map on the first's left operand, and then the first."""
    sources = frozenset(flat(slide.source for slide in outer.slides))
    touched = sources | outer.summed | axes_of(outer.right)
    is_apart = touched.isdisjoint(flat(slide.target for slide in first.slides))
    require(is_apart and sources.isdisjoint(axes_of(first.right)), "both mix one axis")
    later = axes_of(first.right).union(flat(slide.taps for slide in first.slides))
    summed = first.summed | outer.summed
    inner = contraction(first.left, outer.right, summed - later, outer.slides)
    return contraction(inner, first.right, summed & later, first.slides)


def _after_upsampling(inner: Broadcast, outer: Factored) -> Expression:
    """To repeat each pixel is a transposed window of ones, with which the outer one composes."""
    slides, added = [], inner.added
    for slide in outer.slides:
        *pixels, count = slide.source
        require(pixels and inner.added.intersection(slide.source) == {count}, "it is no upsampling")
        require(is_static([count]), "the count is symbolic")
        tap = Axis(count.size)
        slides.append(Slide(tuple(pixels), slide.source, tap, tap.extent, is_transposed=True))
        added -= {count}
    taps = frozenset(flat(slide.taps for slide in slides))
    return _composed(Factored(spanning(inner.operand, added), None, taps, tuple(slides)), outer)


def _before_map(inner: Mapped, outer: Factored) -> Expression:
    touched = (outer.summed | axes_of(outer.right)).union(flat(s.source for s in outer.slides))
    require(touched.isdisjoint(flat(inner.targets)), "both mix one axis")
    return mapped(inner, contraction(inner.operand, *outer[1:]))


def _into_map(x: Mapped) -> Iterator[Move]:
    inner, sources = x.operand, frozenset(flat(x.sources))
    if isinstance(inner, Mapped) and sources.isdisjoint(flat(inner.targets)):
        yield "commute", lambda: mapped(inner, mapped(x, inner.operand))
    for first in sides(inner) if isinstance(inner, Contraction) and not inner.is_constant else ():
        if sources.isdisjoint(axes_of(first.right).union(flat(s.target for s in first.slides))):
            yield "commute", partial(_after_map, x, first)


def _after_map(outer: Mapped, first: Factored) -> Expression:
    return contraction(mapped(outer, first.left), *first[1:])
