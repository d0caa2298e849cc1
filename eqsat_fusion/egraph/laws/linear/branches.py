"""L(x) + M(x) = (L + M)(x), where the two maps may differ in windows, groups and depth."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress

from eqsat_fusion.egraph.laws.linear.association import Factored, axes_of, paired, sides
from eqsat_fusion.egraph.laws.linear.axes import (
    Axis,
    Group,
    Slide,
    flat,
    is_static,
    merged,
)
from eqsat_fusion.egraph.laws.linear.building import (
    contraction,
    scaled,
    total,
    unscaled,
)
from eqsat_fusion.egraph.laws.linear.expressions import (
    Contraction,
    Expression,
    Indicator,
    Operand,
    renamed,
)
from eqsat_fusion.egraph.laws.linear.windows import is_same_window, side_by_side
from eqsat_fusion.egraph.store.terms import Refused, require

ONE = Indicator((), ())


def variables(x: Expression) -> set[int]:
    return {leaf.term for leaf in x.leaves if not leaf.is_constant}


def isolated(term: Expression) -> list[Factored]:
    """The term as one map of each tensor that it is linear in, with all its weights composed."""
    factor, x = unscaled(term)
    found = [Factored(x)] if isinstance(x, Operand) and not x.is_constant else []
    for side in sides(x) if isinstance(x, Contraction) else ():
        for inner in isolated(side.left):
            if inner.right is None or side.right is None or side.right.is_constant:
                with suppress(Refused):
                    found.append(inner.then(side))
    if factor == 1:
        return found
    return [each._replace(right=scaled(factor, each.right or ONE)) for each in found]


def is_same_tensor(one: Factored, other: Factored) -> bool:
    """Two maps without weights, such as the Slices of a difference, are cheaper than a product."""
    a, b = one.left, other.left
    assert isinstance(a, Operand) and isinstance(b, Operand)
    has_weights = any(each.summed & axes_of(each.right) for each in (one, other))
    return a.term == b.term and not (a.is_inverted or b.is_inverted) and has_weights


def one_map(one: Factored, other: Factored) -> Expression:
    """x under two maps as x under the sum of their weights, each laid out like the other."""
    assert isinstance(one.left, Operand) and isinstance(other.left, Operand)
    both = [_Branch(one), _Branch(other)]
    layout, slides, summed = [], [], set[Axis]()
    for groups in zip(one.left.layout, other.left.layout, strict=True):
        if any(branch.slide(group) for branch, group in zip(both, groups, strict=True)):
            slides.append(_common_slide(both, groups))
            layout.append(slides[-1].source)
            summed.update(slides[-1].taps)
            continue
        pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*groups, strict=False))
        shared = tuple(axis for axis, _ in pairs)
        rest = merged(groups[0][len(shared) :])
        for branch, group in zip(both, groups, strict=True) if rest else ():
            branch.reindex(group[len(shared) :], rest)
        layout.append((*shared, *rest))
        summed.update(rest, one.summed.intersection(shared))
    known = flat(layout)
    sizes = tuple(pair for pair in one.left.sizes if pair[0] in known)
    x = Operand(one.left.term, tuple(layout), False, sizes=sizes)
    weights = total(branch.weights() for branch in both)
    return contraction(x, weights, frozenset(summed), slides)


def _common_slide(both: Sequence[_Branch], groups: Sequence[Group]) -> Slide:
    own = [b.slide(group) or Slide(group, group) for b, group in zip(both, groups, strict=True)]
    slide, indicators = side_by_side(*own)
    for branch, each, indicator in zip(both, own, indicators, strict=False):
        if is_same_window(each, slide):
            branch.reindex(each.taps, slide.taps)
        else:
            branch.multiply(indicator, each.taps)
    return slide._replace(source=merged(groups[0]))


class _Branch:
    """The weights of one map, as they are brought to other axes."""

    def __init__(self, given: Factored) -> None:
        self._given, self._weights, self._summed = given, given.right, given.summed

    def slide(self, group: Group) -> Slide | None:
        found = next((s for s in self._given.slides if not set(s.source).isdisjoint(group)), None)
        require(found is None or found.source == group, "the window is on a part of the axis")
        return found

    def multiply(self, indicator: Indicator, old: Group) -> None:
        self._weights = paired(self._weights, indicator, self._summed.intersection(old))
        self._summed = self._summed.difference(old)

    def reindex(self, old: Group, new: Group) -> None:
        if len(old) == 1 and old[0] in self._summed and not old[0].is_averaged:
            self._weights = renamed(self._weights, lambda axis: new[0] if axis == old[0] else axis)
            self._summed = self._summed.difference(old)
        else:
            require(is_static(old), "no constant has a symbolic size")
            self.multiply(Indicator((new, old), (1, -1)), old)

    def weights(self) -> Expression:
        """Any sum over axes that x lacks is taken here."""
        return contraction(self._weights or ONE, None, self._summed - self._given.left.axes)
