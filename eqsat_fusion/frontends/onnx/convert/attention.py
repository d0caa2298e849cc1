"""ONNX's Attention and ONNX Runtime's MultiHeadAttention, and the parts of any attention.

Those parts take tensors of [batch, heads, length, width].
"""

import functools
import operator
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.fused import Misfit, converts_fused, counting, wide
from eqsat_fusion.frontends.onnx.importer.scope import DISPUTED, Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN, numpy_dtype
from eqsat_fusion.ir.dims import Dim, Symbolic, conflict, symbols
from eqsat_fusion.ir.ops.attention import heads_back, heads_first, repeated_heads
from eqsat_fusion.ir.ops.tensor_math import tanh, where
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, FLOAT32, FLOAT64, INT64

_MILD_FILTER = -1e30  # a mask of more than this cannot sink a score to the lowest float


def scores_of(q: Tensor, k: Tensor, scale: float, cap: float = 0.0) -> Tensor:
    """A scale of 0 stands for the usual one, and a cap of 0 for none."""
    keys = repeated_heads(wide(k), q.shape[1]).transpose(0, 1, 3, 2)
    scores = wide(q) @ keys * (scale or q.shape[3] ** -0.5)  # type: ignore[operator]
    return tanh(scores / cap) * cap if cap > 0 else scores


def masked(scores: Tensor, conditions: Sequence[Tensor]) -> Tensor:
    if not conditions:
        return scores
    return where(functools.reduce(operator.and_, conditions), scores, -np.inf)


def softmax(scores: Tensor) -> Tensor:
    return scores.apply("Softmax", axes=(3,))


def mixed(weights: Tensor, v: Tensor) -> Tensor:
    return weights @ repeated_heads(v.astype(weights.dtype), weights.shape[1])


def places(q: Tensor, first: Tensor | Dim) -> Tensor:
    """Each query's place among the keys, as a column. `first` may differ by batch."""
    if isinstance(first, Tensor):
        return first.reshape(first.shape[0], 1, 1, 1) + places(q, 0)
    return counting(q.graph, q.shape[2], first)[:, None]


def band(keys: Tensor, queries: Tensor, before: int = -1, after: int = -1) -> list[Tensor]:
    """The conditions that a key's place is so near to a query's. A negative reach has no end."""
    conditions = []
    if after >= 0:
        conditions.append(keys <= (queries + after if after else queries))
    if before >= 0:
        conditions.append(keys >= queries - before)
    return conditions


def cache_for(site: Site, index: int, past: Tensor | None, new: Tensor) -> Tensor | None:
    """`past`, the input of that number, with the new tokens' heads and width; None if empty."""
    if past is None or (given := site.input(index)) is None:
        return None
    (_, heads, _, width), shape = new.shape, past.shape
    if len(shape) != 4 or conflict(shape[1], heads) or conflict(shape[3], width):
        raise Misfit(f"the cache {given.name!r} is {past.type}, and the new tokens are {new.type}")
    if symbols(shape[1::2]):  # nothing reads this, but the nominal sizes are fitted to it
        site.add("Expand", given, shape=(heads, 1, width))
    return None if shape[2] == 0 else past.reshape(shape[0], heads, shape[2], width)


def _extended(site: Site, index: int, past: Tensor | None, new: Tensor) -> Tensor:
    past = cache_for(site, index, past, new)
    return new if past is None else past.apply("Concat", new, axis=2)


def _for_keys(mask: Tensor, count: Dim) -> Tensor:
    """The mask, which has to have a column for each key, with that count as its last size."""
    if not mask.ndim or (isinstance(count, Symbolic) and isinstance(mask.shape[-1], int)):
        raise Error(f"the mask {mask.type} may not cover {count} keys")
    return mask.reshape(*mask.shape[:-1], count)


@converts_fused("Attention")
def _standard(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,  # of the fourth output, which is not read
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Tensor]:
    site.require((scale is None or scale > 0) and softcap >= 0, DISPUTED)
    site.require(lengths is None or past_key is None, DISPUTED)
    site.require(
        numpy_dtype(softmax_precision) in (FLOAT32, FLOAT64, query.dtype),
        "its Softmax is less precise than its operands",
    )
    heads, key_heads = (q_num_heads, kv_num_heads) if query.ndim == 3 else (0, 0)
    q, new_keys = heads_first(query, heads), heads_first(key, key_heads)
    k = _extended(site, 4, past_key, new_keys)
    v = _extended(site, 5, past_value, heads_first(value, key_heads))
    keys, first = counting(q.graph, k.shape[2]), k.shape[2] - new_keys.shape[2]
    queries = places(q, first if lengths is None else lengths - counting(q.graph, 1, q.shape[2]))
    conditions = band(keys, queries, left_window_size, 0 if is_causal else right_window_size)
    if lengths is not None:
        conditions.append(keys < lengths[:, None, None, None])
    scores, bias = scores_of(q, k, scale or 0.0, softcap), None
    if mask is not None and mask.dtype == BOOL:
        conditions.append(_for_keys(mask, k.shape[2]))
    elif mask is not None:
        bias = _for_keys(mask, k.shape[2]).astype(scores.dtype)
        scores = scores + bias
    y = mixed(softmax(masked(scores, conditions)), v)
    outruns_keys = left_window_size >= 0 and q.shape[2] != new_keys.shape[2]
    if mask is not None or lengths is not None or outruns_keys:
        # A row without a key gives zeros. ONNX Runtime takes the lowest number for -inf there.
        whole = masked(y.lift(0) if bias is None else bias, conditions)
        best = whole.apply("ReduceMax", axes=(whole.ndim - 1,), keepdims=True)
        y = where(best <= float(ml_dtypes.finfo(query.dtype).min), y.lift(0), y)
    return [heads_back(y.astype(query.dtype), heads), k, v]


def _unpadded(mask: Tensor, keys: Tensor, batch: Dim) -> Tensor:
    """MultiHeadAttention's mask is a length for each of the batch, or a flag for each key."""
    if mask.shape == (batch,):
        return keys < mask.astype(INT64)[:, None, None, None]
    if mask.ndim not in (2, 3):
        raise Error(f"the mask {mask.type} holds neither lengths nor flags")
    flags = _for_keys(mask, keys.shape[0]) > 0
    return flags[:, None] if mask.ndim == 3 else flags[:, None, None]


@converts_fused(f"{ORT_DOMAIN}.MultiHeadAttention")
def _multi_head(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    /,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    site.require(key.ndim == 3 or past_key is None, "it has two caches")

    def apart(x: Tensor, offset: Dim) -> Tensor:
        if x.ndim == 4:  # a cache, which has its bias already
            return heads_first(x, 0)
        if bias is not None:
            x = x + bias.apply("Slice", starts=(offset,), sizes=x.shape[-1:], steps=(1,))
        return heads_first(x, num_heads)

    hidden = query.shape[-1]
    site.require(bias is None or bias.type.is_static, "its bias has no fixed size")
    q, new_keys = apart(query, 0), apart(key, hidden)
    k = _extended(site, 6, past_key, new_keys)
    v = _extended(site, 7, past_value, apart(value, 2 * hidden))
    scores, keys = scores_of(q, k, scale), counting(q.graph, k.shape[2])
    conditions, terms = [], []
    if unidirectional and q.shape[2] != 1:
        site.require(q.shape[2] == new_keys.shape[2], "it is causal over keys of another length")
        conditions = band(keys, places(q, k.shape[2] - q.shape[2]), after=0)
    if padding is not None:
        terms.append(where(_unpadded(padding, keys, q.shape[0]), scores.lift(0), mask_filter_value))
    if conditions and (attention_bias is not None or mask_filter_value < _MILD_FILTER):
        # Its causal mask is the lowest float, which differs from -inf beside others as low.
        kept = terms.pop() if terms else scores.lift(0)
        terms.append(where(conditions.pop(), kept, np.finfo(scores.dtype).min))
    if attention_bias is not None:
        terms.append(wide(_for_keys(attention_bias, k.shape[2])))
    if terms:
        scores = scores + functools.reduce(operator.add, terms)
    y = mixed(softmax(masked(scores, conditions)), v)
    return [heads_back(y.astype(query.dtype), num_heads), k, v]
