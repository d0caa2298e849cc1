"""What the laws ask of an op, all derived from its entry in the op table."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from eqsat_fusion.egraph.store.terms import Term, Terms
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape, exact_quotient
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.moves import repeats_in_order
from eqsat_fusion.ir.passes.primitives import add_primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, Attrs, TensorType
from eqsat_fusion.kernel.description import MEAN, SUM, AccessMap, Description, identity


class Application(NamedTuple):
    """An op with its types, which is all that its description depends on."""

    op: str
    attrs: Attrs
    result: TensorType
    operands: tuple[TensorType, ...]

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind

    @property
    def description(self) -> Description:
        shapes = (each.shape for each in (self.result, *self.operands))
        return OPS[self.op].describe(self.attrs, *shapes)


def application(terms: Terms, term: int) -> Application | None:
    """None for a leaf, an opaque op, and an op on a tensor that is empty or of unknown type."""
    node: Term = terms[term]
    if node.kind is None:
        return None
    types = tuple([terms[child].type for child in node.children])
    if not all(each.is_regular and 0 not in each.shape for each in (node.type, *types)):
        return None
    return Application(node.op or "", node.attrs, node.type, types)


@lru_cache(maxsize=4096)
def parts(applied: Application, of_users: bool = False) -> tuple[Graph, Tensor] | None:
    """A composite op in primitives. `of_users` also takes the body of a user's op apart."""
    scratch, spec = Graph(), OPS[applied.op]
    inputs = [scratch.add_input("x", each) for each in applied.operands]
    try:
        if of_users and spec.digest and spec.decompose:
            return scratch, spec.decompose(applied.attrs, *inputs)
        result = add_primitives(scratch, applied.op, inputs, applied.attrs)
    except Error:
        return None
    return None if [node.op for node in scratch.nodes] == [applied.op] else (scratch, result)


def applied_in(tensor: Tensor) -> Application:
    node = tensor.producer
    return Application(node.op, node.attrs, tensor.type, tuple(x.type for x in node.inputs))


def is_plain(access: AccessMap, description: Description) -> bool:
    """Whether the operand's coordinate is just the output's index. So is a window of one tap."""
    has_taps = access.reduced is not None and description.extents[access.reduced] != 1
    bare = access._replace(reduced=None, dilation=1)
    return access.axis is not None and not has_taps and bare == AccessMap(access.axis)


def broadcasts(applied: Application) -> bool:
    """Whether an operand may have size 1 where the result has a symbolic size."""
    # By name: an access map shows a broadcast only where the size is known to be 1.
    return applied.kind is Kind.ELEMENTWISE or applied.op in ("MatMul", "Expand")


class Formula(NamedTuple):
    """A scalar body as a tree of +, −, · and /. A leaf is an operand's place, or a number."""

    operation: str
    arguments: tuple[Any, ...]


class _Traced:
    """An element, or the primitives of a body. Anything but arithmetic raises an error."""

    def __init__(self, formula: Formula | int | None = None) -> None:
        self.formula = formula

    def __add__(self, other: _Traced) -> _Traced:
        return _Traced(Formula("+", (self.formula, other.formula)))

    def __neg__(self) -> _Traced:
        return _Traced(Formula("−", (self.formula,)))

    def __sub__(self, other: _Traced) -> _Traced:
        return self + -other

    def __mul__(self, other: _Traced) -> _Traced:
        return _Traced(Formula("·", (self.formula, other.formula)))

    def divide(self, a: _Traced, b: _Traced) -> _Traced:
        return _Traced(Formula("/", (a.formula, b.formula)))


@lru_cache(maxsize=4096)
def formula(applied: Application) -> Formula | None:
    """An element-wise op's body, if that is only arithmetic on its operands."""
    try:
        found = applied.description.body(_Traced(), *map(_Traced, range(len(applied.operands))))
    except (AttributeError, TypeError):
        return None
    return (
        found.formula if isinstance(found, _Traced) and isinstance(found.formula, Formula) else None
    )


def _linear_places(tree: Formula | int) -> set[int]:
    if isinstance(tree, int):
        return {tree}
    arguments = tree.arguments[:1] if tree.operation == "/" else tree.arguments
    return set().union(*map(_linear_places, arguments))


@lru_cache(maxsize=4096)
def linear_operands(applied: Application) -> frozenset[int]:
    """The places of the operands in which the op is linear, or would be without a term added."""
    if applied.result.dtype not in FLOATS or OPS[applied.op].internal:
        return frozenset()
    if found := parts(applied, of_users=True):
        scratch, result = found
        if any(node.spec.internal for node in scratch.nodes):
            return frozenset()
        reached = {result}
        for node in reversed(scratch.nodes):
            if node.output in reached and len(set(node.inputs)) == len(node.inputs):
                reached.update(node.inputs[at] for at in linear_operands(applied_in(node.output)))
        return frozenset(at for at, x in enumerate(scratch.inputs) if x in reached)
    if OPS[applied.op].description is None or OPS[applied.op].digest:
        return frozenset()
    if applied.kind is Kind.ELEMENTWISE:
        tree = formula(applied)
        return frozenset(_linear_places(tree) if tree else ())
    described = applied.description
    is_weighted_copy = described.body is identity and described.reducer in (None, SUM, MEAN)
    if described.fill != 0 or not (is_weighted_copy or described.is_sum_of_products):
        return frozenset()
    return frozenset(range(1 if applied.kind is Kind.GATHER else len(applied.operands)))


@lru_cache(maxsize=4096)
def repeat_counts(applied: Application) -> Shape | None:
    """How often in a row each element comes along each axis, if the op does nothing but that."""
    (x, *_), shape = (each.shape for each in applied.operands), applied.result.shape
    # By name: the access maps of a Resize only bound which element it takes.
    if applied.op == "Resize" and applied.attrs["mode"] == "nearest":
        counts = tuple(map(exact_quotient, shape, x))
        is_even = all(map(_takes_in_order, [applied] * len(x), range(len(x)), counts))
        return counts if is_even else None  # type: ignore[return-value]
    if applied.op == "Expand":
        before = (*[1] * (len(shape) - len(x)), *x)
        return tuple(new if old == 1 else 1 for old, new in zip(before, shape, strict=True))
    return None


def _takes_in_order(resize: Application, axis: int, count: Any) -> bool:
    size, attrs = resize.operands[0].shape[axis], resize.attrs
    is_whole = isinstance(count, int) and attrs["scales"][axis] == count
    return is_whole and repeats_in_order(attrs, size, count)


def with_result_shape(attrs: Attrs, shape: Shape) -> Attrs:
    """The attributes of an op whose result has other sizes along axes that it passes through."""
    return attrs.replace(**{key: shape for key in ("shape", "sizes") if key in attrs})
