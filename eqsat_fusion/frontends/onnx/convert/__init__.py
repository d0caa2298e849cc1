"""From ONNX's ops, each with the meaning of its opset, to the op table."""

from eqsat_fusion.frontends.onnx.convert import (  # noqa: F401
    arithmetic,
    layout,
    ort_quantised,
    quantised,
    recurrent,
    windows,
)
from eqsat_fusion.frontends.onnx.convert.registry import CONVERTERS

__all__ = ["CONVERTERS"]
