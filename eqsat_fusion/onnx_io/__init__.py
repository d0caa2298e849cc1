"""Reads ONNX models into graphs, and writes graphs as ONNX."""

from eqsat_fusion.onnx_io.foreign import dump_foreign, restore_foreign
from eqsat_fusion.onnx_io.load import load_graph
from eqsat_fusion.onnx_io.model import Model, read_model

__all__ = ["Model", "dump_foreign", "load_graph", "read_model", "restore_foreign"]
