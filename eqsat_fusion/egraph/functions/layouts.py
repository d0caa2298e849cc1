"""Operands in the shapes that Gemm, Attention and RotaryEmbedding take."""

import numpy as np

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.norms import along
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.functions.views import is_elementwise
from eqsat_fusion.egraph.store.terms import Terms, require
from eqsat_fusion.ir.dims import product

MAX_STEPS = 8


@function(TENSOR)
def as_rows(terms: Terms, x: int) -> int:
    """x as a matrix, with its last axis as the columns."""
    shape = terms.shape(x)
    require(len(shape) >= 2, "a vector has no rows")
    return terms.apply("Reshape", x, shape=(product(shape[:-1]), shape[-1]))


@function(TENSOR, TENSOR)
def term_of_rows(terms: Terms, c: int, y: int) -> int:
    """The term c of y + c, for y as a matrix."""
    shape = terms.shape(y)
    if len(shape) == 2:
        return c
    if terms.shape(c) == shape:
        return as_rows(terms, c)
    return terms.apply("Reshape", along(terms, c, y, (len(shape) - 1,)), shape=terms.shape(c)[-1:])


@function(TENSOR)
def join_heads(terms: Terms, x: int) -> int:
    """x with its axes from the third as one."""
    return terms.apply("Reshape", x, shape=(*terms.shape(x)[:2], product(terms.shape(x)[2:])))


@function(TENSOR, "i64")
def split_heads(terms: Terms, x: int, heads: int) -> int:
    """x with its last axis as two, of which the first has this size."""
    require(heads > 0 and terms.shape(x), "there is nothing to split")
    return terms.apply(
        "Reshape", x, shape=(*terms.shape(x)[:-1], heads, terms.shape(x)[-1] // heads)
    )


@function(TENSOR, "i64")
def rotary_table(terms: Terms, table: int, axis: int) -> int:
    """The table, if it is the same along this axis of four, and its two halves are equal."""
    require(terms.shape(table)[axis - 4 : axis - 3] in ((), (1,)), "it differs between heads")
    require(_has_equal_halves(terms, table, MAX_STEPS), "its halves may differ")
    return table


def _has_equal_halves(terms: Terms, table: int, steps: int) -> bool:
    node = terms[terms.find(table)]
    if not (steps and node.type.is_regular):
        return False
    if node.type.shape[-1:] in ((), (1,)):
        return True
    if node.constant is not None and not node.constant.absence:
        first, second = np.array_split(node.constant.value(), 2, -1)
        return np.array_equal(first, second)
    operands = [terms.find(child) for child in node.children]
    # By name: the access maps of a move or a Reshape only bound where an element comes from.
    if node.op == "Concat":
        return node.attrs["axis"] == node.type.rank - 1 and operands == operands[:1] * 2
    if node.op == "Gather" and node.attrs["axis"] < len(terms.shape(operands[0])) - 1:
        operands = operands[:1]
    elif node.op in ("Reshape", "Expand"):
        if terms.shape(operands[0])[-1:] != node.type.shape[-1:]:
            return False
    elif not is_elementwise(node):
        return False
    return all(_has_equal_halves(terms, operand, steps - 1) for operand in operands)
