"""Does integer arithmetic in 16 bits where no value can leave them, as on pixels."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import is_clamping, is_conversion

# Their extremes lie at the extremes of their operands, which a body does not show. Div needs both
# to be positive.
MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Max": max,
    "Min": min,
}


class _Small(NamedTuple):
    """`tensor` holds the same numbers in fewer bits."""

    tensor: Tensor
    ends: tuple[int, int]


def narrowed(graph: Graph) -> Graph:
    known: dict[Tensor, _Small] = {}

    def visit(node: Node, x: Tensor, *others: Tensor) -> Tensor:
        result = x.apply(node.op, *others, **node.attrs)
        if is_conversion(node) and x in known:
            result = known[x].tensor.astype(result.dtype)
        if result.dtype.kind not in "iu" or result.dtype.itemsize <= 2:
            return result
        operands = [known.get(operand) or _small(operand) for operand in (x, *others)]
        if None in operands or not (small := _applied(node, *filter(None, operands))):
            return result
        if small.ends[0] < 0 and result.dtype.kind == "u":
            return result  # it wraps
        result = small.tensor.astype(result.dtype)
        known[result] = small
        return result

    return rewritten(graph, visit)


def _small(x: Tensor) -> _Small | None:
    if x.dtype.kind not in "iu":
        return None
    if x.constant is not None and x.type.size == 1:
        number = int(x.constant.value().item())
        return _Small(x, (number, number))
    limits = np.iinfo(x.dtype)
    return _Small(x, (limits.min, limits.max)) if x.dtype.itemsize <= 2 else None


def _applied(node: Node, first: _Small, *others: _Small) -> _Small | None:
    if is_conversion(node):
        return first if first.tensor.dtype.itemsize <= 2 else None
    if node.spec.kind is Kind.VIEW or is_clamping(node):
        return first._replace(tensor=first.tensor.apply(node.op, **node.attrs))
    if node.op not in MONOTONIC or len(others) != 1:
        return None
    (second,) = others
    if node.op == "Div" and (first.ends[0] < 0 or second.ends[0] < 1):
        return None
    ends = [MONOTONIC[node.op](*pair) for pair in itertools.product(first.ends, second.ends)]
    for dtype in ("uint16", "int16"):
        limits = np.iinfo(dtype)
        if all(limits.min <= end <= limits.max for end in (*ends, *first.ends, *second.ends)):
            tensor = first.tensor.astype(dtype).apply(node.op, second.tensor.astype(dtype))
            return _Small(tensor, (min(ends), max(ends)))
    return None
