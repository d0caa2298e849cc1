"""From ONNX's ops, each with the meaning of its opset, to the op table."""

from eqsat_fusion.frontends.onnx.convert import (  # noqa: F401
    arithmetic,
    attention,
    grouped_attention,
    indexing,
    layout,
    ort_norms,
    ort_quantised,
    quantised,
    recurrent,
    resizing,
    rotary,
    signals,
    windows,
)
from eqsat_fusion.frontends.onnx.convert.registry import CONVERTERS

__all__ = ["CONVERTERS"]
