"""Writes Attention and RotaryEmbedding, with their masks and tables as runtimes need them.

ONNX's Attention gives zeros for a row that is masked throughout, or NaN in older runtimes, where
Softmax gives NaN for -inf and equal weights for a finite mask. What is written keeps the model's.
"""

import ml_dtypes
import numpy as np

from eqsat_fusion.ir.dims import Shape, symbols
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops.attention import HEADS_FIRST, key_heads, table_shape
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, broadcast_shapes
from eqsat_fusion.targets.onnx.write.emitter import Emitter

_MAX_MASK_NODES = 64
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_CHOOSING = ("Where", "Cast", "Reshape", "Expand", "Transpose", "Slice", "Gather", "Concat")


def _extremes(x: Tensor, known: dict[Tensor, np.ndarray | None]) -> np.ndarray | None:
    """A mask's least and greatest values, finite and not; None if it may hold anything."""
    if x in known or len(known) > _MAX_MASK_NODES:
        return known.get(x)
    known[x], node = None, x.producer
    if x.dtype not in FLOATS:
        values = np.array([0.0, 1.0])
    elif x.constant is not None:
        values = x.constant.value().ravel()
    elif node and node.foreign is None and node.op in (*_ARITHMETIC, *_CHOOSING):
        operands = [t for t in node.inputs if t.dtype in FLOATS or node.op == "Cast"]
        parts = [part for t in operands if (part := _extremes(t, known)) is not None]
        if len(parts) < len(operands):
            return None
        combine = _ARITHMETIC.get(node.op)
        with np.errstate(all="ignore"):
            values = combine.outer(*parts).ravel() if combine else np.concatenate(parts)
            values = values.astype(x.dtype)
    else:
        return None
    groups = (group for group in (values, values[np.isfinite(values)]) if group.size)
    known[x] = np.array([end for group in groups for end in (group.min(), group.max())], float)
    return known[x]


def may_empty_a_row(mask: Tensor) -> bool:
    """Whether a row of the mask may be -inf throughout. Only a guarded Attention can take it."""
    if mask.constant is not None and mask.ndim:
        return not np.isfinite(mask.constant.value().max(-1)).all()
    ends = _extremes(mask, {})
    return ends is None or not np.isfinite(ends).all()


def _bias(out: Emitter, mask: Tensor) -> str:
    """ONNX Runtime takes the lowest number for -inf. The next one swamps a score just as well."""
    name, ends, lowest = out.name(mask), _extremes(mask, {}), ml_dtypes.finfo(mask.dtype).min
    if ends is not None and not np.any(np.isfinite(ends) & (ends < lowest / 4)):
        return name
    above = out.constant(np.nextafter(lowest, lowest.dtype.type(0)), mask.dtype)
    return out.once("Where", out.once("Equal", name, out.constant(lowest, mask.dtype)), above, name)


def _broadcast(out: Emitter, name: str, old: Shape, new: Shape) -> str:
    padded, new = (1,) * (len(new) - len(old)) + old, broadcast_shapes(old, new)
    grown = [1 if size == given else size for size, given in zip(new, padded, strict=True)]
    if padded != new:
        return out.once("Expand", name, out.shape(grown))
    axes = range(len(new) - len(old))
    return out.once("Unsqueeze", name, out.constant(axes)) if axes else name


def write_attention(out: Emitter, node: Node) -> str | None:
    """None if the node cannot give what the model does for a row that is masked throughout."""
    (q, k, v, *masks), y, heads = node.inputs, node.output, node.attrs["heads"]
    has_empty_rows = any(map(may_empty_a_row, masks))
    if has_empty_rows and not node.attrs["guarded"]:
        return None
    # If their batches come from different inputs, one may serve all of another.
    is_one_batch = set.intersection(*(symbols(x.shape[0]) for x in (q, k, v)))
    batch = (1 if is_one_batch else y.shape[0], *[1] * (y.ndim - 1))
    operands = [_broadcast(out, out.name(x), x.shape, batch) for x in (q, k, v)]
    for mask in masks:
        padded = broadcast_shapes(mask.shape, (1, 1, 1, 1))
        bias = _broadcast(out, _bias(out, mask), mask.shape, padded)
        operands.append(_broadcast(out, bias, padded, (1, 1, q.shape[-2], v.shape[-2])))
    counts = {"q_num_heads": heads, "kv_num_heads": key_heads(node.attrs, q, k)} if heads else {}
    z = out.emit("Attention", *operands, scale=node.attrs["scale"], **counts)
    if not has_empty_rows:
        return z
    top = out.once("ReduceMax", bias, out.constant([3]))
    empty, zero = out.once("Equal", top, out.constant(-np.inf, y.dtype)), out.constant(0, y.dtype)
    if not heads:
        return out.emit("Where", empty, zero, z)
    if padded[1] == 1:
        return out.emit("Where", out.once("Squeeze", empty, out.constant([1])), zero, z)
    z = out.emit("Reshape", z, out.constant([0, 0, heads, -1]))
    z = out.emit("Where", out.once("Transpose", empty, perm=HEADS_FIRST), zero, z)
    return out.emit("Reshape", z, out.constant([0, 0, -1]))


def write_rotary(out: Emitter, node: Node) -> str:
    (x, *tables), caches = node.inputs, []
    for table in tables:
        half = table_shape(table)[2] // 2
        name = out.once("Slice", out.name(table), *(out.constant([n]) for n in (0, half, -1)))
        shape = (*table.shape[:-1], half)
        if table.ndim > 2:  # without the axis for the heads
            axis = shape[-3:].index(1) - 3
            name = out.once("Squeeze", name, out.constant([axis]))
            shape = (*shape[:axis], *shape[axis + 1 :])
        caches.append(_broadcast(out, name, shape, (x.shape[0], x.shape[-2], half)))
    return out.emit(node.op, x, *caches, num_heads=node.attrs["heads"] or None)
