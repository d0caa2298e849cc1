"""Checks a written model, or a compiled or simulated program, against the input model."""

from eqsat_fusion.onnx_io.check.given import read_inputs
from eqsat_fusion.onnx_io.check.trials import reference_outputs
from eqsat_fusion.onnx_io.check.verdict import check_export, check_runner

__all__ = ["check_export", "check_runner", "read_inputs", "reference_outputs"]
