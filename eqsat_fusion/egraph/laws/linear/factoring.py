"""Law 3, backward: maps that are added or concatenated become one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from eqsat_fusion.egraph.laws.linear.association import Factored, Move, axes_of, paired, sides
from eqsat_fusion.egraph.laws.linear.axes import (
    Axes,
    Axis,
    Group,
    Slide,
    extent,
    flat,
    is_static,
    merged,
    size_of,
)
from eqsat_fusion.egraph.laws.linear.building import (
    concatenation,
    contraction,
    mapped,
    scaled,
    spanning,
    total,
    unscaled,
)
from eqsat_fusion.egraph.laws.linear.distribution import among
from eqsat_fusion.egraph.laws.linear.expressions import (
    Concatenation,
    Contraction,
    Expression,
    Indicator,
    Mapped,
    Operand,
    Sum,
    renamed,
)
from eqsat_fusion.egraph.laws.linear.windows import is_same_window, side_by_side
from eqsat_fusion.egraph.store.terms import Refused, require

MAX_TERMS = 12  # of a sum, each pair of which is tried
ONE = Indicator((), ())


def moves(x: Expression) -> Iterator[Move]:
    if isinstance(x, Concatenation):
        yield from _joined_parts(x)
    if not isinstance(x, Sum):
        return
    variable = [term for term in x.terms if not term.is_constant][:MAX_TERMS]
    contexts = [list(_contexts(term, x.axes)) for term in variable]
    for (i, one), (j, other) in itertools.combinations(enumerate(variable), 2):
        rest = list(x.terms)
        rest.remove(one)
        rest.remove(other)
        builds = [
            partial(_under_one_op, a, b)
            for a, b in itertools.product(contexts[i], contexts[j])
            if a.key == b.key
        ]
        if _variables(one) & _variables(other):
            pairs = itertools.product(_isolated(one), _isolated(other))
            builds += [partial(_one_map, a, b) for a, b in pairs if _is_same_tensor(a, b)]
        for build in builds:
            yield "distribute", partial(among, rest, 1, build)


class Context(NamedTuple):
    """An op and all its operands but one. Equal keys mean equal but for the names of bound axes."""

    key: Any
    whole: Expression
    place: int
    operand: Expression  # the one left out, with the op's factor
    bound: tuple[Axis, ...]

    def operand_as_in(self, other: Context) -> Expression:
        names = dict(zip(self.bound, other.bound, strict=True))
        names = {axis: names.get(axis, axis) for axis in self.operand.axes}

        def name(axis: Axis) -> Axis:
            """An axis that is bound inside gets a new name: the other op may bind its old one."""
            return names.setdefault(axis, Axis(axis.size, axis.extent, axis.is_averaged))

        return renamed(self.operand, name)

    def around(self, operand: Expression) -> Expression:
        if isinstance(self.whole, Mapped):
            return mapped(self.whole, operand)
        assert isinstance(self.whole, Contraction)
        left, right = (operand, self.whole.right) if self.place == 0 else (self.whole.left, operand)
        return contraction(left, right, self.whole.summed, self.whole.slides)


def _contexts(term: Expression, free: Axes) -> Iterator[Context]:
    factor, x = unscaled(term)
    for place, child in enumerate(x.children):
        if isinstance(x, Mapped):
            fields: Any = x.key[2:]
        elif isinstance(x, Contraction) and (x.right or x.slides):
            other = x.children[1 - place] if x.right else None
            fields = (other, x.slides, x.summed, bool(x.slides) and place)
        else:
            return
        bound: dict[Axis, int] = {}
        key = _anonymous(fields, free, bound)
        yield Context(key, x, place, scaled(factor, child), tuple(bound))


def _anonymous(value: Any, free: Axes, bound: dict[Axis, int]) -> Any:
    """The value with each bound axis as its number in order of appearance."""
    if isinstance(value, Axis):
        if value in free:
            return int(value)
        return bound.setdefault(value, len(bound)), value.size, value.is_averaged
    if isinstance(value, frozenset):
        return frozenset([_anonymous(item, free, bound) for item in sorted(value)])
    if isinstance(value, Expression):
        value = value.key
    if isinstance(value, tuple):
        return tuple([_anonymous(item, free, bound) for item in value])
    return value


def _under_one_op(one: Context, other: Context) -> Expression:
    return one.around(total([one.operand, other.operand_as_in(one)]))


def _joined_parts(x: Concatenation) -> Iterator[Move]:
    if any(isinstance(part, Sum) and part.terms[-1].is_constant for part in x.parts):
        yield "distribute", partial(_biases_apart, x)
    # Each part's own axis counts as free, so a context that mentions it equals no other.
    free = x.axes.union(flat(x.sources))
    contexts: list[Any] = [{each.key: each for each in _contexts(part, free)} for part in x.parts]
    for start, own in enumerate(contexts):
        for key in (key for key in own if not start or key not in contexts[start - 1]):
            run = list(itertools.takewhile(bool, (each.get(key) for each in contexts[start:])))
            if len(run) > 1:
                yield "distribute", partial(_one_part, x, start, run)


def _biases_apart(x: Concatenation) -> Expression:
    products, biases = [], []
    for part, own in zip(x.parts, x.sources, strict=True):
        has_bias = isinstance(part, Sum) and part.children[-1].is_constant
        products.append(total(part.children[:-1]) if has_bias else part)
        biases.append(part.children[-1] if has_bias else Indicator((own,), (0,), total=1))
        require(biases[-1].axes == set(own) and is_static(own), "it is no bias of the joined axis")
    return total(concatenation(each, x.sources, x.target) for each in (products, biases))


def _one_part(x: Concatenation, start: int, run: Sequence[Context]) -> Expression:
    end, first = start + len(run), run[0]
    sources = x.sources[start:end]
    is_all = len(run) == len(x.parts)
    size = sum(map(size_of, sources))
    target = x.target if is_all else (Axis(size, sum(map(extent, sources))),)
    joined = concatenation([each.operand_as_in(first) for each in run], sources, target)
    part = spanning(first.around(joined), target)
    if is_all:
        return part
    parts = (*x.parts[:start], part, *x.parts[end:])
    return concatenation(parts, (*x.sources[:start], target, *x.sources[end:]), x.target)


def _variables(x: Expression) -> set[int]:
    return {leaf.term for leaf in x.leaves if not leaf.is_constant}


def _isolated(term: Expression) -> list[Factored]:
    """The term as one map of each tensor that it is linear in, with all its weights composed."""
    factor, x = unscaled(term)
    found = [Factored(x)] if isinstance(x, Operand) and not x.is_constant else []
    for side in sides(x) if isinstance(x, Contraction) else ():
        for inner in _isolated(side.left):
            if inner.right is None or side.right is None or side.right.is_constant:
                with suppress(Refused):
                    found.append(inner.then(side))
    if factor == 1:
        return found
    return [each._replace(right=scaled(factor, each.right or ONE)) for each in found]


def _is_same_tensor(one: Factored, other: Factored) -> bool:
    """Two maps without weights, such as the Slices of a difference, are cheaper than a product."""
    a, b = one.left, other.left
    assert isinstance(a, Operand) and isinstance(b, Operand)
    has_weights = any(each.summed & axes_of(each.right) for each in (one, other))
    return a.term == b.term and not (a.is_inverted or b.is_inverted) and has_weights


def _one_map(one: Factored, other: Factored) -> Expression:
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
