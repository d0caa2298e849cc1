"""Builds expressions in a normal form: numbers outermost, sums flat, and each node one op."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eqsat_fusion.egraph.laws.linear.axes import (
    NO_AXES,
    Axes,
    Axis,
    Group,
    Layout,
    Slide,
    extent,
    flat,
    is_cut,
    is_static,
)
from eqsat_fusion.egraph.laws.linear.expressions import (
    Broadcast,
    Concatenation,
    Contraction,
    Expression,
    Indicator,
    Mapped,
    Operand,
    Scaled,
    Shared,
    Sum,
    seen_through,
)
from eqsat_fusion.egraph.store.terms import require

MAX_FACTOR = 1e9  # a number that is moved beyond this, or its reciprocal, could overflow


def unscaled(x: Expression) -> tuple[float, Expression]:
    return (x.factor, x.operand) if isinstance(x, Scaled) else (1.0, x)


def scaled(factor: float, x: Expression) -> Expression:
    if factor == 1:
        return x
    if isinstance(x, Sum):
        return Sum(tuple(scaled(factor, term) for term in x.terms))
    own, x = unscaled(x)
    factor *= own
    require(1 / MAX_FACTOR < abs(factor) < MAX_FACTOR, "the factor could overflow")
    return x if abs(factor - 1) < 1e-12 else Scaled(x, factor)


def unrepeated(x: Expression) -> Expression:
    factor, inner = unscaled(x)
    return scaled(factor, inner.operand) if isinstance(inner, Broadcast) else x


def spanning(x: Expression, axes: Iterable[Axis]) -> Expression:
    """x, repeated along those of the axes that it lacks."""
    wanted = x.axes.union(axes)
    if wanted == x.axes:
        return x
    factor, x = unscaled(unrepeated(x))
    return scaled(factor, Broadcast(x, wanted - x.axes))


def is_divisor(x: Expression | None) -> bool:
    return isinstance(x, Operand) and x.is_inverted and not x.is_constant


def _require_tensors(operands: Iterable[Expression]) -> None:
    require(not any(is_divisor(unscaled(unrepeated(x))[1]) for x in operands), "it is a divisor")


def total(terms: Iterable[Expression]) -> Expression:
    """Constants come last, and are added up where that makes none of them larger."""
    given = list(terms)
    _require_tensors(given)
    axes = NO_AXES.union(*[term.axes for term in given])
    flattened: list[Expression] = []
    for term in map(unrepeated, given):
        flattened += term.terms if isinstance(term, Sum) else [term]
    constants: list[list[Expression]] = []
    for term in sorted((t for t in flattened if t.is_constant), key=lambda term: -term.size):
        holder = next((group for group in constants if term.axes <= group[0].axes), None)
        if holder is None:
            constants.append(holder := [])
        holder += term.terms if isinstance(term, Sum) else [term]
    kept = [term for term in flattened if not term.is_constant]
    kept += [group[0] if len(group) == 1 else Sum(tuple(group)) for group in constants]
    return spanning(kept[0] if len(kept) == 1 else Sum(tuple(kept)), axes)


def contraction(
    left: Expression,
    right: Expression | None,
    summed: Axes = NO_AXES,
    slides: Sequence[Slide] = (),
    loops: Axes = NO_AXES,
) -> Expression:
    """It may lack axes along which it does not vary. Raises Refused if no op computes it."""
    factor, left = unscaled(left)
    if right is not None:
        other_factor, right = unscaled(right)
        factor *= other_factor
    slides = tuple(s for s in slides if not (s.keeps_constants and left.axes.isdisjoint(s.source)))
    left = spanning(left, flat(slide.source for slide in slides))
    taps, others = frozenset(flat(s.taps for s in slides)), right.axes if right else NO_AXES
    if is_cut(slides) and (right or summed) and not _is_strided(slides, right, summed):
        left, slides = Contraction(left, None, NO_AXES, slides), ()
    targets, seen = flat(s.target for s in slides), seen_through(left.axes, slides)
    require((summed | others).isdisjoint(targets), "no op varies its weights by position")
    require(len({s.is_transposed for s in slides}) <= 1, "no op has both kinds of window")
    absent = [axis for axis in summed - seen - others if not axis.is_averaged]
    averaged = [axis for axis in summed & seen & others if axis.is_averaged]
    require(is_static([*absent, *averaged]), "the count of the terms is symbolic")
    factor *= extent(absent)
    alone = (summed & seen) - others - taps
    if alone and (right or slides):
        left, summed = contraction(left, None, alone), summed - alone
    if right and (alone := (summed & others) - seen):
        right, summed = contraction(right, None, alone), summed - alone
    if right and (alone := taps - others):
        right = contraction(right, Indicator((tuple(sorted(alone)),), (0,)))
    return scaled(factor, _one_op(left, right, summed & seen, slides, loops))


def _is_strided(slides: Sequence[Slide], right: Expression | None, summed: Axes) -> bool:
    """Whether a 1×1 Conv would take these for its strides."""
    is_dense = right is not None and bool(summed & right.axes)
    return is_dense and all(slide.stride > 1 and slide.before >= 0 for slide in slides)


def _one_op(
    left: Expression, right: Expression | None, summed: Axes, slides: tuple[Slide, ...], loops: Axes
) -> Expression:
    if right is None and not summed and not slides:
        return left
    require(right or not any(slide.is_transposed for slide in slides), "no op pools that way")
    if right and not slides and _rank(right) < _rank(left):
        left, right = right, left
    # A reciprocal could overflow where the quotient does not.
    is_quotient = not summed and not slides
    require(not is_divisor(left) and (is_quotient or not is_divisor(right)), "it is a divisor")
    return Contraction(left, right, summed, slides, loops)


def _rank(x: Expression) -> tuple[bool, bool, int]:
    return is_divisor(x), x.is_constant, min((leaf.term for leaf in x.leaves), default=0)


def mapped(like: Mapped, x: Expression) -> Expression:
    factor, x = unscaled(x)
    _require_tensors([x])
    if x.axes.isdisjoint(flat(like.sources)):
        return scaled(factor, spanning(x, flat(like.targets)))
    return scaled(factor, replace(like, operand=spanning(x, flat(like.sources))))


def concatenation(parts: Sequence[Expression], sources: Layout, target: Group) -> Expression:
    _require_tensors(parts)
    shared = NO_AXES.union(*[part.axes for part in parts]).difference(flat(sources))
    whole = (spanning(part, shared.union(own)) for part, own in zip(parts, sources, strict=True))
    return Concatenation(tuple(whole), sources, target)


def unshared(x: Expression, depth: int) -> Expression:
    """x with copies of its own of the shared parts that lie at most so many ops down."""
    if isinstance(x, Shared):
        return x.inner
    if x.is_constant or not (depth or isinstance(x, Scaled)):
        return x
    children = tuple(unshared(child, max(0, depth - 1)) for child in x.children)
    return x if children == x.children else with_children(x, children)


def with_children(x: Expression, children: Sequence[Expression]) -> Expression:
    """The same op on other operands, with all the axes that x has."""
    first, *rest = children
    if isinstance(x, Contraction):
        found = contraction(first, rest[0] if rest else None, x.summed, x.slides, x.loops)
    elif isinstance(x, Sum):
        found = total(children)
    elif isinstance(x, Concatenation):
        found = concatenation(children, x.sources, x.target)
    elif isinstance(x, Mapped):
        found = mapped(x, first)
    else:
        found = scaled(x.factor, first) if isinstance(x, Scaled) else first
    return spanning(found, x.axes)
