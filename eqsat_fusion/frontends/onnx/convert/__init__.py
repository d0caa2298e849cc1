"""From ONNX's ops, each with the meaning of its opset, to the op table."""

from eqsat_fusion.frontends.onnx.convert import (  # noqa: F401
    arithmetic,
    indexing,
    layout,
    ort_quantised,
    quantised,
    recurrent,
    resizing,
    signals,
    windows,
)
from eqsat_fusion.frontends.onnx.convert.registry import CONVERTERS

__all__ = ["CONVERTERS"]
