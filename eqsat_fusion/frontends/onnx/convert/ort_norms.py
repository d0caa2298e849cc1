"""ONNX Runtime's norms: its RMS norm, and those that add a residual first."""

from eqsat_fusion.frontends.onnx.convert.fused import converts_fused, wide
from eqsat_fusion.frontends.onnx.importer.scope import Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.ops.norms import EPSILON
from eqsat_fusion.ir.tensor import Tensor

_SKIP_EPSILON = 1e-12


# It stands in the standard domain, whose name is empty, although ONNX does not define it.
@converts_fused(".SimplifiedLayerNormalization", stash_type=1)
def _simplified(
    site: Site, x: Tensor, scale: Tensor, /, *, axis: int = -1, epsilon: float = EPSILON
) -> list[Tensor]:
    axes = tuple(range(x.axis(axis), x.ndim))
    return [x.apply("RMSNormalization", scale, axes=axes, epsilon=epsilon)]


def _after_sum(
    op: str, x: Tensor, terms: list[Tensor | None], parameters: list[Tensor | None], epsilon: float
) -> list[Tensor | None]:
    total = sum((wide(term) for term in terms if term is not None), wide(x))
    given = (wide(each) for each in parameters if each is not None)
    y = total.apply(op, *given, axes=(x.ndim - 1,), epsilon=epsilon)
    return [y.astype(x.dtype), None, None, total.astype(x.dtype)]


@converts_fused(f"{ORT_DOMAIN}.SkipLayerNormalization")
def _skip(
    site: Site,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    /,
    *,
    epsilon: float = _SKIP_EPSILON,
) -> list[Tensor | None]:
    return _after_sum("LayerNormalization", x, [bias, skip], [gamma, beta], epsilon)


@converts_fused(f"{ORT_DOMAIN}.SkipSimplifiedLayerNormalization")
def _skip_simplified(
    site: Site,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    epsilon: float = _SKIP_EPSILON,
) -> list[Tensor | None]:
    return _after_sum("RMSNormalization", x, [bias, skip], [gamma], epsilon)
