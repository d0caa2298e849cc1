"""ONNX Runtime's GroupQueryAttention, whose cache is a buffer with a length for each sequence."""

from typing import NamedTuple

from eqsat_fusion.frontends.onnx.convert.attention import (
    band,
    cache_for,
    masked,
    mixed,
    places,
    scores_of,
    softmax,
)
from eqsat_fusion.frontends.onnx.convert.fused import converts_fused, counting, wide
from eqsat_fusion.frontends.onnx.convert.rotary import rotated
from eqsat_fusion.frontends.onnx.importer.opaque import declared_type
from eqsat_fusion.frontends.onnx.importer.scope import AT_RUN_TIME, DISPUTED, Inexpressible, Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.dims import Dim, call, conflict, product, symbols
from eqsat_fusion.ir.ops.attention import heads_back, heads_first
from eqsat_fusion.ir.ops.tensor_math import maximum, minimum, where
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, INT64

_LAST, _TOTAL = 5, 6  # the inputs seqlens_k and total_sequence_length


class _Lengths(NamedTuple):
    """Tensors hold a value for each of the batch."""

    capacity: Dim  # of the cache that comes out
    first: Tensor | Dim  # the place of the first new token
    end: Tensor  # of the keys
    is_prompt: Tensor
    may_be_padded: bool  # whether new tokens may lie behind the end, as in a prompt


def _known(site: Site, index: int) -> Dim | None:
    """The one number or symbolic size that an input holds throughout."""
    tensor = site.input(index)
    values = None if tensor is None else site.values(tensor)
    found = set() if values is None else set(values.flat)
    return found.pop() if len(found) == 1 else None


def _declared_capacity(site: Site) -> Dim:
    """Where the total length is data, so is the cache's size, unless the file declares it."""
    shapes = [declared_type(site, name).known_shape for name in site.proto.output[1:2]]
    shape = next(filter(None, shapes), ())
    site.require(len(shape) == 4 and symbols(shape[2]) <= site.run.input_symbols, AT_RUN_TIME)
    return shape[2]


def _lengths(site: Site, count: Dim, held: Dim, last: Tensor, total: Tensor) -> _Lengths:
    """For `count` new tokens, and a cache that comes in with room for `held`."""

    def size(dim: Dim) -> Tensor:
        return counting(last.graph, 1, dim)

    known = _known(site, _TOTAL)
    capacity = _declared_capacity(site) if known is None else call("max", known, held)
    total = total.astype(INT64).reshape(1) if known is None else size(known)
    is_prompt = total.apply("Equal", size(count))
    if known is not None and _known(site, _LAST) == known - 1:
        return _Lengths(capacity, known - count, size(known), is_prompt, False)
    last = last.astype(INT64).reshape(product(last.shape))
    first = where(is_prompt, last.lift(0), last + 1 - size(count))
    fits = (last >= 0) & (first >= 0) & (first <= size(held))
    if known is None:
        fits &= maximum(total, size(held)).apply("Equal", size(capacity))
    # By a look-up, so that lengths which do not fit the cache are an error.
    end = counting(last.graph, capacity, 1).apply("Gather", where(fits, last, size(capacity)))
    if known == count:
        return _Lengths(capacity, 0, end, is_prompt, count != 1)
    first = where(is_prompt, end.lift(0), end - size(count))
    may_be_prompt = known is None or not conflict(known, count)
    return _Lengths(capacity, first, end, is_prompt, may_be_prompt and count != 1)


def _padded(x: Tensor, axis: int, length: Dim) -> Tensor:
    after = tuple(length - size if at == axis else 0 for at, size in enumerate(x.shape))
    return x.apply("Pad", before=(0,) * x.ndim, after=after) if any(after) else x


def _updated(past: Tensor | None, new: Tensor, lengths: _Lengths) -> Tensor:
    """The cache up to the first new token, then the new ones, and zeros behind them."""
    (batch, heads, count, width), first, graph = new.shape, lengths.first, new.graph
    if past is None or (isinstance(first, int) and first == 0):
        return _padded(new, 2, lengths.capacity)
    if not isinstance(first, Tensor):
        return _padded(_padded(past, 2, first).apply("Concat", new, axis=2), 2, lengths.capacity)
    token = counting(graph, lengths.capacity) - first[:, None, None]
    if count != 1:
        row = counting(graph, batch * heads).reshape(batch, heads, 1) * counting(graph, 1, count)
        inside = minimum(maximum(token, 0), counting(graph, 1, count - 1))
        new = new.reshape(batch * heads * count, width).apply("Gather", row + inside)
    token = token[..., None]
    behind = where(token < counting(graph, 1, count), new, 0)
    return where(token < 0, _padded(past, 2, lengths.capacity), behind)


def _positions(q: Tensor, given: Tensor | None, lengths: _Lengths) -> Tensor:
    """By batch and token. In a prompt, only the very first of those given counts."""
    if given is None:
        own = places(q, lengths.first)
        return own.reshape(product(own.shape[:-2]), q.shape[2])
    counted = given.apply("Slice", starts=(0, 0), sizes=(1, 1), steps=(1, 1))
    counted = counted + counting(q.graph, q.shape[2])
    return where(lengths.is_prompt, counted, given)


@converts_fused(
    f"{ORT_DOMAIN}.GroupQueryAttention",
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
    qk_output=0,
    sliding_window_cache=0,
)
def _grouped(
    site: Site,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last: Tensor | None = None,
    total: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    if last is None or total is None or (do_rotary and (cos is None or sin is None)):
        raise Inexpressible("its lengths or its rotary tables are missing")
    site.require(local_window_size == -1 or (causal and local_window_size > 0), DISPUTED)
    if key is None or value is None:  # packed; rules split a product by Slices of its last axis
        width = heads_first(query, num_heads + 2 * kv_num_heads).shape[3]
        keys_at, values_at = width * num_heads, width * (num_heads + kv_num_heads)
        key, value = query[..., keys_at:values_at], query[..., values_at:]
        query = query[..., :keys_at]
    q = heads_first(query, num_heads)
    k, v = (
        heads_first(x.reshape(*query.shape[:2], x.shape[-1]), kv_num_heads) for x in (key, value)
    )
    count = q.shape[2]
    lengths = _lengths(site, count, 0 if past_key is None else past_key.shape[2], last, total)
    if do_rotary and cos is not None and sin is not None:
        at = _positions(q, positions, lengths)
        q, k = (rotated(x, (cos, sin), at, rotary_interleaved) for x in (q, k))
    k = _updated(cache_for(site, 3, past_key, k), k, lengths)
    v = _updated(cache_for(site, 4, past_value, v), v, lengths)

    keys, queries = counting(q.graph, lengths.capacity), places(q, lengths.first)
    end, has_sink = lengths.end[:, None, None, None], sink is not None or smooth_softmax == 1
    # Only padding lies behind the end. ONNX Runtime's plain kernel gives it the last token's
    # window, and its tiled one lets the window move on until it is empty.
    is_tiled = query.dtype == FLOAT32 and not (has_sink or softcap)
    may_empty = lengths.may_be_padded and local_window_size > 0
    conditions = [keys < end] if lengths.may_be_padded or not causal else []
    if causal:
        own = minimum(queries, end - 1) if may_empty and not is_tiled else queries
        conditions += band(keys, own, local_window_size - 1, 0)
    if causal and isinstance(lengths.first, Tensor) and count != 1:
        # This follows from the others. It needs no data, so it shows which blocks are masked.
        conditions += band(keys, places(q, lengths.capacity - count), after=0)

    scores = scores_of(q, k, scale, softcap)
    if bias is not None:
        scores = scores + _padded(wide(bias), 3, lengths.capacity)
    scores = masked(scores, conditions)
    if has_sink:
        y = mixed(_beside(scores, scores.lift(0) if sink is None else wide(sink)), v)
    else:
        y = mixed(softmax(scores), v)
    if may_empty and is_tiled:
        y = where(queries - (local_window_size - 1) < end, y, 0)
    return [heads_back(y.astype(query.dtype), num_heads), k, v]


def _beside(scores: Tensor, sink: Tensor) -> Tensor:
    """The weights, where each head has one more score that belongs to no key."""
    column = sink.reshape(product(sink.shape), 1, 1).apply("Expand", shape=(*scores.shape[:3], 1))
    weights = softmax(scores.apply("Concat", column, axis=3))
    return weights.apply("Slice", starts=(0,) * 4, sizes=scores.shape, steps=(1,) * 4)
