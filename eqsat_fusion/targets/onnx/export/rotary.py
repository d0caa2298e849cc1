"""x · cos + concat(−x₂, x₁) · sin, where x₁ and x₂ are the halves of x, as RotaryEmbedding."""

import numpy as np

from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, HALVES, TensorType
from eqsat_fusion.targets.onnx.export.building import NodeBuilder, is_op, may_be_equal
from eqsat_fusion.targets.onnx.export.rewriter import Rewriter

OPSET = 23  # of RotaryEmbedding and Attention
HEADS_FIRST = (0, 2, 1, 3)
DTYPES = (FLOAT32, HALVES[0])
_MAX_STEPS = 8


def rotary_embedding(rewriter: Rewriter, node: Node) -> Tensor | None:
    if node.op != "Add" or node.output.ndim != 4 or node.output.dtype not in DTYPES:
        return None
    products = [found for x in node.inputs if (found := rewriter.inner(x, "Mul"))]
    if len(products) != 2 or 0 in node.output.shape:
        return None
    for straight, crossed in (products, products[::-1]):
        for x, cos in (straight.inputs, straight.inputs[::-1]):
            for turned, sin in (crossed.inputs, crossed.inputs[::-1]):
                covered = _half_turn(rewriter, turned, x)
                if covered and may_be_equal(x.shape, node.output.shape):
                    build = rewriter.builder([*covered, *products, node])
                    return _embedded(rewriter, build, node.output, x, cos, sin)
    return None


def _half_turn(rewriter: Rewriter, turned: Tensor, x: Tensor) -> list[Node]:
    """The nodes by which `turned` is concat(−x₂, x₁), if it is."""
    concat = rewriter.inner(turned, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attrs["axis"] != 3 or x.ndim != 4:
        return []
    negation, first = rewriter.inner(concat.inputs[0], "Neg"), concat.inputs[1]
    if negation and _is_half(first, x, 0) and _is_half(negation.inputs[0], x, 1):
        return [first.producer, negation.inputs[0].producer, negation, concat]
    return []


def _is_half(part: Tensor, x: Tensor, which: int) -> bool:
    node, width = part.producer, x.shape[3]
    if node is None or node.inputs[:1] != (x,) or not isinstance(width, int) or width % 2:
        return False
    if part.type.known_shape != (*x.shape[:3], width // 2):
        return False
    if isinstance(node.foreign, OnnxOp):
        return node.op == "Split" and node.outputs[which:][:1] == (part,) and len(node.outputs) == 2
    starts, steps = node.attrs.get("starts"), node.attrs.get("steps")
    return node.op == "Slice" and starts == (0, 0, 0, which * width // 2) and steps == (1,) * 4


def _repeats(table: Tensor, steps: int = _MAX_STEPS) -> bool:
    """Whether the two halves of the last axis are equal."""
    if table.shape[-1:] in ((), (1,)):
        return True
    if table.constant is not None:
        first, second = np.array_split(table.constant.value(), 2, -1)
        return np.array_equal(first, second)
    node = table.producer
    if node is None or node.foreign is not None or not steps:
        return False
    if node.op == "Concat":
        return node.attrs["axis"] == table.ndim - 1 and node.inputs == (node.inputs[0],) * 2
    if node.op == "Gather":
        return node.attrs["axis"] < node.inputs[0].ndim - 1 and _repeats(node.inputs[0], steps - 1)
    keeps_rows = node.op in ("Reshape", "Expand") and node.inputs[0].shape[-1:] == table.shape[-1:]
    is_pointwise = node.spec.kind is Kind.ELEMENTWISE or keeps_rows
    return is_pointwise and all(_repeats(operand, steps - 1) for operand in node.inputs)


def _embedded(
    rewriter: Rewriter, build: NodeBuilder, old: Tensor, x: Tensor, *tables: Tensor
) -> Tensor | None:
    shapes = [(1,) * (4 - table.ndim) + table.shape for table in tables]
    if any(shape[3] != x.shape[3] for shape in shapes) or not all(map(_repeats, tables)):
        return None
    # The tables are the same for all heads, whose axis is 1 or 2.
    axis = next((a for a in (1, 2) if all(shape[a] == 1 for shape in shapes)), None)
    if axis is None or not isinstance(x.shape[axis], int):
        return None
    batch, heads, length, width = x.shape[0], x.shape[axis], x.shape[3 - axis], x.shape[3]
    caches = []
    for table, shape in zip(tables, shapes, strict=True):
        if (table, batch, length) not in rewriter.shared:
            rows = build.reshaped(table, (shape[0], shape[3 - axis], width))
            sizes = (*rows.shape[:2], width // 2)
            half = build.add("Slice", rows, starts=(0, 0, 0), sizes=sizes, steps=(1, 1, 1))
            rewriter.shared[table, batch, length] = build.expanded(half, (batch, length, sizes[2]))
        caches.append(rewriter.shared[table, batch, length])
    if axis == 1 and not (is_op(x, "Transpose") and x.producer.attrs["perm"] == HEADS_FIRST):
        return build.foreign("RotaryEmbedding", [x, *caches], [old.type], OPSET)[0]
    # Ahead of the Transpose, which an Attention can then take in.
    flat = build.reshaped(x.producer.inputs[0] if axis == 1 else x, (batch, length, heads * width))
    leading = old.shape[0], old.shape[3 - axis]
    result = TensorType((*leading, heads * width), x.dtype)
    (y,) = build.foreign("RotaryEmbedding", [flat, *caches], [result], OPSET, num_heads=heads)
    y = build.reshaped(y, (*leading, heads, width))
    return build.transposed(y, HEADS_FIRST) if axis == 1 else y
