"""Linear algebra in index notation, each form with an estimate of its time.

A node is immutable and knows no layout. Build nodes with `building.py`, which keeps them normal.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.egraph.laws.linear.axes import (
    NO_AXES,
    Axes,
    Axis,
    Group,
    Layout,
    Slide,
    extent,
    flat,
)
from eqsat_fusion.ir.dims import Dim
from eqsat_fusion.ir.types import Attrs

# Time is counted in multiplications. It only guides the search: each target prices what that finds.
MOVED, CALL = 12, 64  # to read or write an element, and to start an op


@dataclass(eq=False, repr=False)
class Expression:
    def __post_init__(self) -> None:
        children = self.children
        self.key = (type(self), *map(vars(self).get, self.__dataclass_fields__))
        self._hash = hash(self.key)
        self.axes: Axes = self._axes()
        self.size: int = extent(self.axes)
        self.is_constant: bool = self._is_constant()
        self.leaves: frozenset[Operand] = frozenset().union(*[x.leaves for x in children])
        # A constant is folded beforehand. `weights` are the largest constant parts.
        self.weights: frozenset[Expression] = frozenset([self])
        self.cost: float = 0
        if not self.is_constant:
            self.weights = frozenset().union(*[child.weights for child in children])
            self.cost = self._own_cost() + sum([child.cost for child in children])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (self._hash == hash(other) and self.key == other.key)

    @property
    def children(self) -> tuple[Expression, ...]:
        return ()

    def _axes(self) -> Axes:
        return NO_AXES.union(*[child.axes for child in self.children])

    def _is_constant(self) -> bool:
        return all(child.is_constant for child in self.children)

    def _own_cost(self) -> float:
        return 0


@dataclass(eq=False, repr=False)
class Operand(Expression):
    """A tensor from outside the region, or its reciprocal."""

    term: int
    layout: Layout
    is_stored: bool  # a constant
    is_inverted: bool = False
    sizes: tuple[tuple[Axis, Dim], ...] = ()  # where its own symbols differ from the axes'

    def __post_init__(self) -> None:
        super().__post_init__()
        self.leaves = frozenset([self])

    def _axes(self) -> Axes:
        return frozenset(flat(self.layout))

    def _is_constant(self) -> bool:
        return self.is_stored


@dataclass(eq=False, repr=False)
class Indicator(Expression):
    """1 where the indices, times their coefficients, add up to `total`, and 0 elsewhere."""

    layout: Layout
    coefficients: tuple[int, ...]
    total: int = 0

    def _axes(self) -> Axes:
        return frozenset(flat(self.layout))


@dataclass(eq=False, repr=False)
class Shared(Expression):
    """A part that has several readers, each of which pays its share while it stays as it is."""

    inner: Expression
    uses: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.leaves, self.weights = self.inner.leaves, self.inner.weights

    def _axes(self) -> Axes:
        return self.inner.axes

    def _is_constant(self) -> bool:
        return False

    def _own_cost(self) -> float:
        return self.inner.cost / self.uses


@dataclass(eq=False, repr=False)
class Unary(Expression):
    operand: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.operand,)


@dataclass(eq=False, repr=False)
class Scaled(Unary):
    """A number times the operand. It is taken to be free, since it usually joins some weights."""

    factor: float


@dataclass(eq=False, repr=False)
class Broadcast(Unary):
    added: Axes

    def _axes(self) -> Axes:
        return self.operand.axes | self.added

    def _is_constant(self) -> bool:
        return False

    def _own_cost(self) -> float:
        return CALL + MOVED * (self.operand.size + self.size)


@dataclass(eq=False, repr=False)
class Mapped(Unary):
    """A linear op that mixes only some axes, and keeps a constant as it is: a Resize, a Gather."""

    op: str
    attrs: Attrs
    others: tuple[int, ...]  # its further operands
    rank: int  # of its operand
    places: tuple[int, ...]  # of the sources there
    sources: Layout
    targets: Layout

    def _axes(self) -> Axes:
        return self.operand.axes.difference(flat(self.sources)).union(flat(self.targets))

    def _is_constant(self) -> bool:
        return self.operand.is_constant and not self.others

    def _own_cost(self) -> float:
        read = min(self.operand.size, self.size) if self.others else self.operand.size
        return CALL + MOVED * (read + self.size)


@dataclass(eq=False, repr=False)
class Contraction(Expression):
    """Σ over `summed` of left · right, with the left seen through `slides`. No right counts as 1.

    So it is a MatMul, a Conv, a Mul, a sum, a mean, an AveragePool, a Slice or a Pad.
    """

    left: Expression
    right: Expression | None
    summed: Axes
    slides: tuple[Slide, ...] = ()
    loops: Axes = NO_AXES  # batch axes, along which the operand that lacks them is read again

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.left,) if self.right is None else (self.left, self.right)

    def _axes(self) -> Axes:
        others = NO_AXES if self.right is None else self.right.axes
        return (seen_through(self.left.axes, self.slides) | others) - self.summed

    def _own_cost(self) -> float:
        products = float(self.size * extent(self.summed))
        for slide in self.slides:
            products /= slide.stride if slide.is_transposed else 1
        left, right = self.left, self.right
        if right and right.is_constant and not self.summed and self.size == left.size:
            return CALL + MOVED * right.size  # a scale joins weights, or another op's kernel
        read = [min(x.size * extent(self.loops - x.axes), products) for x in self.children]
        return CALL + products + MOVED * (sum(read) + self.size)


def seen_through(axes: Axes, slides: tuple[Slide, ...]) -> Axes:
    for slide in slides:
        axes = axes.difference(slide.source).union(slide.target, slide.taps)
    return axes


@dataclass(eq=False, repr=False)
class Sum(Expression):
    terms: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.terms

    def _own_cost(self) -> float:
        """The smallest terms first. A bias joins a product's kernel, or else the smallest term."""
        variables = sorted((t for t in self.terms if not t.is_constant), key=lambda t: t.size)
        cost, axes = 0, variables[0].axes
        for term in variables[1:]:
            cost += CALL + MOVED * (extent(axes) + term.size + extent(axes | term.axes))
            axes |= term.axes
        for bias in (term for term in self.terms if term.is_constant):
            holders = (0 if is_product(t) else t.size for t in variables if bias.axes <= t.axes)
            cost += CALL + MOVED * (bias.size + 2 * min(holders, default=self.size))
        return cost


def is_product(x: Expression) -> bool:
    x = x.operand if isinstance(x, Scaled) else x
    return isinstance(x, Contraction) and x.right is not None


@dataclass(eq=False, repr=False)
class Concatenation(Expression):
    parts: tuple[Expression, ...]
    sources: Layout  # the joined axis in each part
    target: Group

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.parts

    def _axes(self) -> Axes:
        return super()._axes().difference(flat(self.sources)).union(self.target)

    def _own_cost(self) -> float:
        return CALL + MOVED * 2 * self.size


def renamed(value: Any, name: Callable[[Axis], Any]) -> Any:
    """An expression, or any part of one, with other axes."""
    if isinstance(value, Axis):
        return name(value)
    if isinstance(value, Expression):
        return type(value)(*[renamed(field, name) for field in value.key[1:]])
    if isinstance(value, Slide):
        return Slide(*[renamed(field, name) for field in value])
    if isinstance(value, frozenset):
        return frozenset([renamed(item, name) for item in sorted(value)])
    if type(value) is tuple:
        return tuple([renamed(item, name) for item in value])
    return value
