"""From ONNX's ops, each with the meaning of its opset, to the op table."""

from eqsat_fusion.onnx_io.convert import arithmetic, layout, recurrent, windows  # noqa: F401
from eqsat_fusion.onnx_io.convert.registry import CONVERTERS

__all__ = ["CONVERTERS"]
