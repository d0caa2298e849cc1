"""The result types of ONNX Runtime's own ops, so that what follows one can be optimized."""

from eqsat_fusion.frontends.onnx.importer.scope import Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.types import FLOAT32, TensorType

_LIKE_THE_INPUT = {
    "": ("LayerNormalization", "SimplifiedLayerNormalization"),
    ORT_DOMAIN: (
        "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding", "SkipLayerNormalization",
        "SkipSimplifiedLayerNormalization",
    ),
}  # fmt: skip


def contrib_type(site: Site) -> TensorType | None:
    """The type of the node's first output, or None if this is not such an op."""
    if not site.operands or not site.x.type.is_regular or not site.x.ndim:
        return None
    x, w = site.x, site.input(1)
    if site.op in _LIKE_THE_INPUT.get(site.proto.domain, ()):
        # In the standard domain, a scale of another type would decide the result's.
        return (
            x.type
            if site.proto.domain or (w is not None and w.type.known_dtype == x.dtype)
            else None
        )
    if site.proto.domain != ORT_DOMAIN:
        return None
    if site.op == "MatMulNBits" and isinstance(site.attrs.get("N"), int):
        return TensorType((*x.shape[:-1], site.attrs["N"]), x.dtype)
    if site.op == "DynamicQuantizeMatMul" and w is not None and len(w.type.known_shape or ()) == 2:
        return TensorType((*x.shape[:-1], w.shape[1]), FLOAT32)
    return None
