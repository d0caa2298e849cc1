"""RotaryEmbedding, as ONNX and as ONNX Runtime define it."""

from collections.abc import Sequence

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.fused import converts_fused, counting, wide
from eqsat_fusion.frontends.onnx.importer.scope import Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.dims import is_nonnegative
from eqsat_fusion.ir.ops.attention import heads_back, heads_first, turned
from eqsat_fusion.ir.tensor import Tensor


def rotated(
    x: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor | None, is_interleaved: int
) -> Tensor:
    """x is [batch, heads, length, width], of which twice the tables' width is turned.

    The cosines and sines are looked up at `positions`, or else are by batch and length already.
    """
    rows = (t if positions is None else t.apply("Gather", positions, axis=0) for t in tables)
    cos, sin = (wide(each)[:, None] for each in rows)
    half, width = cos.shape[-1], x.shape[3]
    if cos.ndim != 4 or not isinstance(half, int) or not is_nonnegative(width - 2 * half):
        raise Error(f"the table {tables[0].type} does not fit heads of width {width}")
    part = wide(x[..., : 2 * half])
    if is_interleaved:
        pairs = part.reshape(*x.shape[:3], half, 2)
        y = turned(pairs[..., :1], pairs[..., 1:], cos[..., None], sin[..., None])
        y = y.reshape(*y.shape[:3], 2 * half)
    else:
        y = turned(part[..., :half], part[..., half:], cos, sin)
    y = y.astype(x.dtype)
    return y if 2 * half == width else y.apply("Concat", x[..., 2 * half :], axis=3)


@converts_fused("RotaryEmbedding")
def _standard(
    site: Site,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Tensor]:
    heads = num_heads if x.ndim == 3 else 0
    apart = heads_first(x, heads)
    site.require(
        2 * cos.shape[-1] == (rotary_embedding_dim or apart.shape[3]),
        "its tables are not half as wide as what it turns",
    )
    return [heads_back(rotated(apart, (cos, sin), positions, interleaved), heads)]


@converts_fused(f"{ORT_DOMAIN}.RotaryEmbedding", is_packed_batching=0, scale=1.0)
def _onnxruntime(
    site: Site,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Sequence[Tensor | None]:
    if positions.ndim < 2:  # that of the first token
        positions = positions.reshape(1, 1) + counting(x.graph, x.shape[-2])
    if x.ndim == 3 and not num_heads:
        hidden, half = x.shape[2], cos.shape[-1]
        if not (isinstance(hidden, int) and isinstance(half, int) and half):
            raise Error("it names no number of heads, and has no fixed widths that give it")
        num_heads = hidden // (2 * half)
    attrs = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return _standard(site, x, cos, sin, positions, interleaved=interleaved, **attrs)
