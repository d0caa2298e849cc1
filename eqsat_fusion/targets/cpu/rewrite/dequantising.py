"""Puts the dequantisation of a product's weights right before it, so that it can be inlined."""

import math

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS
from eqsat_fusion.targets.cpu.rewrite.basics import padded_axis, rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import is_conversion, is_matmul
from eqsat_fusion.targets.cpu.rewrite.views import base_of, restrided


def with_blocks_as_windows(graph: Graph) -> Graph:
    """x @ reshape(dequantise(q)) sums over blocks, and within each.

    The op with two such axes is a Conv whose one window holds all the blocks.
    """

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if not is_matmul(node) or not (order := _blocked_order(operands[1])):
            return repeated(node, *operands)
        x, source = operands[0], base_of(operands[1])
        weights = _rearranged(source, source.ndim, order)
        _, size, blocks = weights.type.sizes
        x = padded_axis(x, x.ndim - 1, 0, size * blocks - x.type.sizes[-1], 0)
        x = x.reshape(-1, blocks, size).transpose(0, 2, 1)
        y = x.apply(
            "Conv", weights, groups=1, strides=(1,), dilations=(1,), before=(0,), after=(0,)
        )
        return y.reshape(node.output.shape)

    return rewritten(primitives(graph), visit)


def _is_dequantised(x: Tensor) -> bool:
    node = x.producer
    if node is not None and is_conversion(node):
        return x.dtype in FLOATS and _is_dequantised(node.inputs[0])
    return node is not None and node.spec.unpacks


def _blocked_order(weights: Tensor) -> list[int] | None:
    """The axes of a dequantised tensor that are the columns, those in a block, and the blocks."""
    source = base_of(weights)
    is_matrix = weights.ndim == 2 and weights.type.is_static and source.type.is_static
    if not is_matrix or not _is_dequantised(source):
        return None
    dense = Strided.dense(source.type.sizes)
    long = [axis for axis, size in enumerate(dense.shape) if size > 1]
    if len(long) not in (2, 3) or (view := restrided(weights, dense)) is None:
        return None
    for *depths, columns in (long, [*long[1:], long[0]]):
        strides = dense.strides[depths[-1]], dense.strides[columns]
        missing = math.prod(dense.shape[axis] for axis in depths) - view.shape[0]
        spare = dense.shape[depths[-1]] if depths[1:] else 1  # the last block may be cut short
        is_whole = view.shape[1] == dense.shape[columns] and 0 <= missing < spare
        if is_whole and (view.strides, view.offset) == (strides, 0):
            return [columns, *reversed(depths)]
    return None


def _rearranged(x: Tensor, rank: int, order: list[int]) -> Tensor:
    """`x`, which broadcasts to `rank` axes, with three in `order`. The views go on its sources."""
    if (node := x.producer) is not None and node.spec.kind is Kind.ELEMENTWISE:
        return repeated(node, *(_rearranged(operand, rank, order) for operand in node.inputs))
    x = x.reshape(*[1] * (rank - x.ndim), *x.shape)
    x = x.transpose(*order, *(axis for axis in range(rank) if axis not in order))
    return x.reshape((*x.shape, 1)[:3])
