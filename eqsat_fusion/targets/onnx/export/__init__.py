"""Extracts the form of a saturated graph that suits an ONNX runtime."""

from eqsat_fusion.targets.onnx.export.selection import runtime_graph

__all__ = ["runtime_graph"]
