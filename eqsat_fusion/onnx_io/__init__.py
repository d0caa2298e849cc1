"""Reads ONNX models into graphs, and writes graphs as ONNX."""

from eqsat_fusion.onnx_io.check import check_export, check_runner, read_inputs, reference_outputs
from eqsat_fusion.onnx_io.comparison import Comparison, coarsest_float, compare
from eqsat_fusion.onnx_io.export import to_model
from eqsat_fusion.onnx_io.foreign import dump_foreign, restore_foreign
from eqsat_fusion.onnx_io.load import load_for_export, load_graph, load_near
from eqsat_fusion.onnx_io.model import Model, read_model
from eqsat_fusion.onnx_io.samples import sample_inputs
from eqsat_fusion.onnx_io.saving import save_model

__all__ = [
    "Comparison",
    "Model",
    "check_export",
    "check_runner",
    "coarsest_float",
    "compare",
    "dump_foreign",
    "load_for_export",
    "load_graph",
    "load_near",
    "read_inputs",
    "read_model",
    "reference_outputs",
    "restore_foreign",
    "sample_inputs",
    "save_model",
    "to_model",
]
