"""Law 3, forward: a linear map of a sum or a Concat is a sum or a Concat of maps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from eqsat_fusion.egraph.laws.linear.association import Factored, Move, axes_of, sides
from eqsat_fusion.egraph.laws.linear.axes import NO_AXES, Slide, extent, flat, is_static
from eqsat_fusion.egraph.laws.linear.branches import variables
from eqsat_fusion.egraph.laws.linear.building import (
    concatenation,
    contraction,
    mapped,
    scaled,
    spanning,
    total,
    unscaled,
    with_children,
)
from eqsat_fusion.egraph.laws.linear.expressions import (
    Broadcast,
    Concatenation,
    Contraction,
    Expression,
    Mapped,
    Shared,
    Sum,
)
from eqsat_fusion.egraph.store.terms import require


def moves(x: Expression, is_among_terms: bool = False) -> Iterator[Move]:
    if isinstance(x, Sum):
        yield from _in_one_term(x)
    elif isinstance(x, Mapped):
        inner = x.operand
        if isinstance(inner, Sum):
            yield "distribute", lambda: total(mapped(x, term) for term in inner.terms)
        elif isinstance(inner, Concatenation) and set(inner.target).isdisjoint(flat(x.sources)):
            yield "distribute", partial(_map_of_parts, x, inner)
    elif isinstance(x, Contraction):
        for side in sides(x):
            if side.left.is_constant or not (is_among_terms or _may_pay(side)):
                continue
            if isinstance(side.left, Sum):
                yield "distribute", partial(_over_terms, side, side.left)
            elif isinstance(side.left, Concatenation):
                yield "distribute", partial(_over_parts, side, side.left)


def with_biases_last(x: Expression) -> Expression:
    """Before a Resize or after it, a bias costs the same. A normal form must choose."""
    if x.is_constant or not x.children:
        return x
    x = with_children(x, [with_biases_last(child) for child in x.children])
    if isinstance(x, Mapped) and isinstance(x.operand, Sum) and x.operand.terms[-1].is_constant:
        *terms, bias = x.operand.terms
        return spanning(total([mapped(x, total(terms)), mapped(x, bias)]), x.axes)
    return x


def _may_pay(side: Factored) -> bool:
    """A scale needs weights to join, and a product of variables a term that is cheaper alone."""
    parts = [part for part in side.left.children if not part.is_constant]
    has_maps = any(map(_holds_a_map, parts))
    if side.right is not None and not (side.summed or side.slides):
        return side.right.is_constant and has_maps
    if side.right is None or side.right.is_constant or isinstance(side.left, Concatenation):
        return True
    return has_maps or any(part.axes != side.left.axes for part in parts)


def _holds_a_map(x: Expression) -> bool:
    if isinstance(x, Shared):
        return _holds_a_map(x.inner)
    is_map = isinstance(x, Mapped | Broadcast) or (isinstance(x, Contraction) and bool(x.summed))
    return not x.is_constant and (is_map or any(map(_holds_a_map, x.children)))


def _in_one_term(x: Sum) -> Iterator[Move]:
    """Alone this gains nothing, but its new terms may then merge with the others."""
    reads = list(map(variables, x.terms))
    for place, term in enumerate(x.terms):
        others = x.terms[:place] + x.terms[place + 1 :]
        if any(reads[place] & own for at, own in enumerate(reads) if at != place):
            factor, inner = unscaled(term)
            for law, build in () if isinstance(inner, Sum) else moves(inner, is_among_terms=True):
                yield law, partial(among, others, factor, build)


def among(
    terms: Sequence[Expression], factor: float, build: Callable[[], Expression]
) -> Expression:
    return total([*terms, scaled(factor, build())])


def _map_of_parts(x: Mapped, inner: Concatenation) -> Expression:
    return concatenation([mapped(x, part) for part in inner.parts], inner.sources, inner.target)


def _over_terms(side: Factored, inner: Sum) -> Expression:
    return total(contraction(term, *side[1:]) for term in inner.terms)


def _over_parts(side: Factored, inner: Concatenation) -> Expression:
    target = frozenset(inner.target)
    require(target.isdisjoint(flat(s.source for s in side.slides)), "a window spans the parts")
    is_summed, is_weighted = target <= side.summed, target <= axes_of(side.right)
    require(is_summed or target.isdisjoint(side.summed), "the sum takes only some of the axis")
    require(is_weighted or target.isdisjoint(axes_of(side.right)), "the parts cut across groups")
    averaged = [axis for axis in target if axis.is_averaged and is_summed]
    require(is_static(target if is_weighted else averaged), "the sizes of the parts are symbolic")
    results, start = [], 0
    for part, own in zip(inner.parts, inner.sources, strict=True):
        right, after = side.right, extent(target) - start - extent(own)
        if right is not None and is_weighted:
            cut = Slide(inner.target, own, before=-start, after=-after)
            right = spanning(contraction(right, None, NO_AXES, [cut]), own)
        summed = (side.summed - target).union(own) if is_summed else side.summed
        results.append(contraction(part, right, summed, side.slides))
        start += extent(own)
    if is_summed:
        return scaled(1 / extent(averaged), total(results))
    return concatenation(results, inner.sources, inner.target)
