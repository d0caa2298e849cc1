"""The parts of composite ops, and the parameters of norms."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Terms, require
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import exact_quotient, product
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType


@lru_cache(maxsize=256)
def _definition(
    op: str, attrs: Attrs, types: tuple[TensorType, ...]
) -> tuple[Graph, Tensor | None]:
    scratch = Graph()
    try:
        return scratch, OPS[op].expand(attrs, *[scratch.add_input("x", each) for each in types])
    except Error as error:
        raise Refused(f"{op}: {error}") from None


@function(TENSOR)
def expansion(terms: Terms, term: int) -> int:
    """The op written in simpler ops, as the op table defines it."""
    node = terms[term]
    require(node.op in OPS, "only an op of the table has an expansion")
    _, result = _definition(node.op, node.attrs, tuple(terms[c].type for c in node.children))
    if result is None:
        raise Refused(f"this {node.op} is simple already")
    return instantiated(terms, result, node.children)


def instantiated(terms: Terms, result: Tensor, operands: Sequence[int]) -> int:
    """A tensor of another graph as a term, with these operands for that graph's inputs."""
    made = dict(zip(result.graph.inputs, operands, strict=True))
    for step in result.graph.nodes:
        operands = [
            made[tensor] if tensor.constant is None else terms.constant(tensor.constant)
            for tensor in step.inputs
        ]
        made[step.output] = terms.add(step.op, step.attrs, operands)
    return made[result]


@function(TENSOR, TENSOR, "Ints")
def along(terms: Terms, parameter: int, x: int, axes: tuple[int, ...]) -> int:
    """The parameter, if it varies along these axes of x and no others."""
    first = len(terms.shape(x)) - len(terms.shape(parameter))
    varying = [axis for axis, dim in enumerate(terms.shape(parameter), first) if dim != 1]
    require(first >= 0 and set(varying) <= set(axes), "the parameter varies along another axis")
    return parameter


@function(TENSOR, TENSOR)
def or_ones(terms: Terms, scale: int, like: int) -> int:
    """The scale or, if it is absent, ones of the other's type."""
    return terms.filled(1, terms[like].type) if scale == ABSENT else scale


@function(TENSOR, "String")
def cast_if_given(terms: Terms, x: int, to: str) -> int:
    """An optional operand in another dtype, if that holds its every value."""
    if x == ABSENT:
        return x
    if (constant := terms[terms.find(x)].constant) is not None:
        values = np.zeros(()) if constant.absence else constant.value()
        with np.errstate(all="ignore"):
            require(np.array_equal(values.astype(to), values), f"{to} would round the values")
        return terms.apply("Cast", x, to=to)
    for node in terms.nodes(x, "Cast"):  # by name: no other op is undone by a narrower type
        if terms[node.children[0]].type.dtype.name == to:
            return node.children[0]
    raise Refused(f"{to} could round the values")


@function(TENSOR)
def spatial_axes(terms: Terms, x: int) -> tuple[int, ...]:
    """The axes after the batch and the channels."""
    return tuple(range(2, len(terms.shape(x))))


@function(TENSOR, TENSOR, "Ints")
def group_count(terms: Terms, x: int, grouped: int, axes: tuple[int, ...]) -> int:
    """How many groups of x's channels it makes to reduce these last axes of its reshaped copy."""
    shape, inner = terms.shape(x), terms.shape(grouped)
    is_last = bool(axes) and axes == tuple(range(axes[0], len(inner)))
    require(is_last and len(shape) >= 2, "the axes are not the last ones")
    groups = exact_quotient(product(inner[: axes[0]]), shape[0])
    require(isinstance(groups, int) and groups > 0, "the groups cut across the batch")
    assert isinstance(groups, int)
    require(groups != shape[1] or axes[0] == 2 < len(inner), "these are rows, not groups")
    return groups
