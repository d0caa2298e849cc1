"""Attention and RotaryEmbedding, which an export forms.

Their operands are [batch, heads, length, width] or, if the attribute `heads` is not 0,
[batch, length, heads · width].
"""

from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape, Symbolic
from eqsat_fusion.ir.ops.spec import Kind, define, rounding_once
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes, common_dtype

HEADS_FIRST = (0, 2, 1, 3)


def _may_be_equal(one: Shape, other: Shape) -> bool:
    """Whether they differ in symbols alone. A runtime refuses the op if they turn out to."""
    return len(one) == len(other) and all(
        a == b or (isinstance(a, Symbolic) and isinstance(b, Symbolic))
        for a, b in zip(one, other, strict=True)
    )


def _apart(shape: Any, heads: int) -> Any:
    """The shape with an axis for the heads."""
    if len(shape) == 3 and heads > 0 and isinstance(shape[2], int) and shape[2] % heads == 0:
        return shape[0], heads, shape[1], shape[2] // heads
    if heads or len(shape) != 4 or not all(isinstance(n, int) and n for n in shape[1::2]):
        raise Error(f"the shape {list(shape)} holds no fixed number of heads of a fixed width")
    return shape


def _joined(shape: Any, heads: int) -> Shape:
    return (shape[0], shape[2], heads * shape[3]) if heads else shape


def heads_first(x: Any, heads: int) -> Any:
    batch, count, length, width = _apart(x.shape, heads)
    return x.reshape(batch, length, count, width).transpose(HEADS_FIRST) if heads else x


def heads_back(y: Any, heads: int) -> Any:
    return y.transpose(HEADS_FIRST).reshape(_joined(y.shape, heads)) if heads else y


def key_heads(attrs: Attrs, q: Any, k: Any) -> int:
    """The `heads` of the keys and values: each may serve several of the queries' in a row."""
    return attrs["heads"] and k.shape[-1] // max(1, _apart(q.shape, attrs["heads"])[3])


def _attention_type(attrs: Attrs, *types: TensorType) -> TensorType:
    q = _apart(types[0].shape, attrs["heads"])
    k, v = (_apart(x.shape, key_heads(attrs, *types[:2])) for x in types[1:3])
    scores = (broadcast_shapes(q[:1], k[:1], v[:1])[0], *q[1:3], k[2])
    masked = broadcast_shapes(scores, *(mask.shape for mask in types[3:]))
    fits = _may_be_equal((q[0], *k[1:3], q[3]), k) and _may_be_equal(k[:3], v[:3])
    if not (fits and q[1] % k[1] == 0 and _may_be_equal(masked, scores)):
        raise Error(f"the operands {', '.join(map(str, types))} do not fit each other")
    return TensorType(_joined((*masked[:3], v[3]), attrs["heads"]), common_dtype(*types))


def repeated_heads(x: Any, heads: Any) -> Any:
    """So many heads, by taking each of x's several times in a row."""
    batch, count, *rest = x.shape
    if count == heads:
        return x
    wide = x[:, :, None].apply("Expand", shape=(batch, count, heads // count, *rest))
    return wide.reshape(batch, heads, *rest)


def _attention(attrs: Attrs, q: Any, k: Any, v: Any, *mask: Any) -> Any:
    q, shared = heads_first(q, attrs["heads"]), key_heads(attrs, q, k)
    k, v = (repeated_heads(heads_first(x, shared), q.shape[1]) for x in (k, v))
    scores = q @ k.transpose(0, 1, 3, 2) * attrs["scale"]
    weights = sum(mask, scores).apply("Softmax", axes=(3,))
    if attrs["guarded"]:
        weights = weights.apply("IsNaN").apply("Where", weights.lift(0), weights)
    return heads_back(weights @ v, attrs["heads"])


define(
    "Attention",
    Kind.CONTRACTION,
    (3, 4),
    defaults={"scale": 1.0, "guarded": False, "heads": 0},  # guarded: a weight of NaN becomes 0
    infer=_attention_type,
    expand=rounding_once(_attention),
)


def table_shape(table: Any) -> Any:
    """A rotary table as [batch, length, width]. Its axis for the heads, 1 or 2, has size 1."""
    batch, *middle, width = broadcast_shapes(table.shape, (1, 1, 1, 1))
    if len(middle) != 2 or 1 not in middle:
        raise Error(f"the table of shape {list(table.shape)} is not the same for all heads")
    return batch, middle[0] * middle[1], width


def _rotary_type(attrs: Attrs, x: TensorType, *tables: TensorType) -> TensorType:
    shape, rows = _apart(x.shape, attrs["heads"]), list(map(table_shape, tables))
    full = broadcast_shapes(shape, *((batch, 1, *rest) for batch, *rest in rows))
    if shape[3] % 2 or any(row[2] != shape[3] for row in rows) or not _may_be_equal(full, shape):
        raise Error(f"the tables do not fit {x}, or its heads have an odd width")
    return TensorType(_joined(full, attrs["heads"]), common_dtype(x, *tables))


def turned(low: Any, high: Any, cos: Any, sin: Any) -> Any:
    """The points (low, high) after a rotation, side by side on the last axis."""
    return (low * cos - high * sin).apply("Concat", high * cos + low * sin, axis=low.ndim - 1)


def _rotary(attrs: Attrs, x: Any, *tables: Any) -> Any:
    """It reads only the first half of each table."""
    x = heads_first(x, attrs["heads"])
    half = x.shape[3] // 2
    cos, sin = (table.reshape(table_shape(table))[:, None, :, :half] for table in tables)
    return heads_back(turned(x[..., :half], x[..., half:], cos, sin), attrs["heads"])


define(
    "RotaryEmbedding",
    Kind.MOVE,
    3,
    defaults={"heads": 0},
    infer=_rotary_type,
    expand=rounding_once(_rotary),
)
