"""Law 3, backward: maps that are added or concatenated become one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from eqsat_fusion.egraph.laws.linear.association import Move
from eqsat_fusion.egraph.laws.linear.axes import (
    Axes,
    Axis,
    extent,
    flat,
    is_static,
    size_of,
)
from eqsat_fusion.egraph.laws.linear.branches import is_same_tensor, isolated, one_map, variables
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
    Sum,
    renamed,
)
from eqsat_fusion.egraph.store.terms import require

MAX_TERMS = 12  # of a sum, each pair of which is tried

Comparison: TypeAlias = Callable[[Expression, Expression], bool]


def moves(x: Expression, are_equal: Comparison) -> Iterator[Move]:
    if isinstance(x, Concatenation):
        yield from _joined_parts(x, are_equal)
    if not isinstance(x, Sum):
        return
    if x.terms[-1].is_constant:
        yield from _bias_into_map(x)
    variable = [term for term in x.terms if not term.is_constant][:MAX_TERMS]
    contexts = [list(_contexts(term, x.axes)) for term in variable]
    for (i, one), (j, other) in itertools.combinations(enumerate(variable), 2):
        rest = list(x.terms)
        rest.remove(one)
        rest.remove(other)
        builds = [
            partial(_under_one_op, a, b, are_equal)
            for a, b in itertools.product(contexts[i], contexts[j])
            if a.key == b.key
        ]
        if variables(one) & variables(other):
            pairs = itertools.product(isolated(one), isolated(other))
            builds += [partial(one_map, a, b) for a, b in pairs if is_same_tensor(a, b)]
        for build in builds:
            yield "distribute", partial(among, rest, 1, build)


def _bias_into_map(x: Sum) -> Iterator[Move]:
    """Such a map keeps a constant as it is, so the bias may be added before it."""
    *terms, bias = x.terms
    for place, (factor, term) in enumerate(map(unscaled, terms)):
        if isinstance(term, Mapped) and bias.axes.isdisjoint(flat(term.targets)):
            inside = partial(_with_bias, term, factor, bias)
            yield "distribute", partial(among, terms[:place] + terms[place + 1 :], 1, inside)


def _with_bias(x: Mapped, factor: float, bias: Expression) -> Expression:
    return mapped(x, total([scaled(factor, x.operand), bias]))


class Context(NamedTuple):
    """An op and all its operands but one.

    Equal keys mean equal but for the names of bound axes, and the values of the weights.
    """

    key: Any
    operand: Expression  # the one left out, with the op's factor
    weights: Expression | None
    bound: tuple[Axis, ...]
    around: Callable[[Expression], Expression]  # the op, on another operand

    def operand_as_in(self, other: Context, are_equal: Comparison) -> Expression:
        names = dict(zip(self.bound, other.bound, strict=True))
        if self.weights and other.weights and self is not other:
            own = _with_free_axes(self.weights, names)
            keys = [_anonymous(each, other.weights.axes, {}) for each in (own, other.weights)]
            require(keys[0] == keys[1] or are_equal(own, other.weights), "the weights differ")
        return _with_free_axes(self.operand, names)


def _with_free_axes(x: Expression, given: dict[Axis, Axis]) -> Expression:
    """An axis that is bound inside gets a new name: the op around it may bind its old one."""
    names = {axis: given.get(axis, axis) for axis in x.axes}
    return renamed(x, lambda a: names.setdefault(a, Axis(a.size, a.extent, a.is_averaged)))


def _contexts(term: Expression, free: Axes) -> Iterator[Context]:
    factor, x = unscaled(term)

    def context(operand: Expression, fields: Any, other: Expression | None, around: Any) -> Context:
        weights, bound = other if other and other.is_constant else None, dict[Axis, int]()
        key = _anonymous((fields, weights.axes if weights else other), free, bound)
        return Context(key, scaled(factor, operand), weights, tuple(bound), around)

    if isinstance(x, Mapped):
        yield context(x.operand, x.key[2:], None, partial(mapped, x))
    elif isinstance(x, Sum) and x.terms[-1].is_constant:
        yield context(total(x.terms[:-1]), Sum, x.terms[-1], lambda y: total([y, x.children[-1]]))
    elif isinstance(x, Contraction) and (x.right or x.slides):
        left, right, geometry = x.left, x.right, (x.slides, x.summed)
        # A variable names the summed axes by its layout, so it comes first in the key.
        # So does a mere scale, whose values are not worth reading.
        named = [y if not (y and y.is_constant and x.summed) else None for y in (right, left)]
        fields: Any = (named[0], *geometry)
        yield context(left, fields, right, lambda y: contraction(y, right, *geometry[::-1]))
        if right:
            fields = (named[1], *geometry, *([0] if x.slides else []))
            yield context(right, fields, left, lambda y: contraction(left, y, *geometry[::-1]))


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


def _under_one_op(one: Context, other: Context, are_equal: Comparison) -> Expression:
    return one.around(total([one.operand, other.operand_as_in(one, are_equal)]))


def _joined_parts(x: Concatenation, are_equal: Comparison) -> Iterator[Move]:
    if any(isinstance(part, Sum) and part.terms[-1].is_constant for part in x.parts):
        yield "distribute", partial(_biases_apart, x)
    # Each part's own axis counts as free, so a context that mentions it equals no other.
    free = x.axes.union(flat(x.sources))
    contexts: list[Any] = [{each.key: each for each in _contexts(part, free)} for part in x.parts]
    for start, own in enumerate(contexts):
        for key in (key for key in own if not start or key not in contexts[start - 1]):
            run = list(itertools.takewhile(bool, (each.get(key) for each in contexts[start:])))
            if len(run) > 1:
                yield "distribute", partial(_one_part, x, start, run, are_equal)


def _biases_apart(x: Concatenation) -> Expression:
    products, biases = [], []
    for part, own in zip(x.parts, x.sources, strict=True):
        has_bias = isinstance(part, Sum) and part.children[-1].is_constant
        products.append(total(part.children[:-1]) if has_bias else part)
        biases.append(part.children[-1] if has_bias else Indicator((own,), (0,), total=1))
        require(biases[-1].axes == set(own) and is_static(own), "it is no bias of the joined axis")
    return total(concatenation(each, x.sources, x.target) for each in (products, biases))


def _one_part(
    x: Concatenation, start: int, run: Sequence[Context], are_equal: Comparison
) -> Expression:
    end, first = start + len(run), run[0]
    sources = x.sources[start:end]
    is_all = len(run) == len(x.parts)
    size = sum(map(size_of, sources))
    target = x.target if is_all else (Axis(size, sum(map(extent, sources))),)
    joined = concatenation([each.operand_as_in(first, are_equal) for each in run], sources, target)
    part = spanning(first.around(joined), target)
    if is_all:
        return part
    parts = (*x.parts[:start], part, *x.parts[end:])
    return concatenation(parts, (*x.sources[:start], target, *x.sources[end:]), x.target)
