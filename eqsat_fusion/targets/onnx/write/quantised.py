"""Writes a builder's quantisations, whose scales broadcast, as ONNX's: by tensor, axis or block."""

from typing import Any

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor


def granularity(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The shape that ONNX wants of the scale and the zero point, and the attributes that say so."""
    shape, parameters = node.output.shape, node.inputs[1:]
    varying = {
        axis
        for parameter in parameters
        for axis, size in enumerate(parameter.shape, len(shape) - parameter.ndim)
        if size != 1
    }
    if not varying:
        return (), {}
    if len(varying) == 1:
        return (shape[min(varying)],), {"axis": min(varying)}
    fixed = (a for a, size in enumerate(shape) if a not in varying and isinstance(size, int))
    axis = max(fixed, key=node.output.type.sizes.__getitem__, default=None)
    if axis is None:
        return shape, {"axis": 0, "block_size": 1}
    return (*shape[:axis], 1, *shape[axis + 1 :]), {"axis": axis, "block_size": shape[axis]}


def laid_out(parameter: Tensor, shape: tuple[Any, ...]) -> Tensor:
    if len(shape) < 2:
        parameter = parameter.reshape([size for size in parameter.shape if size != 1])
    return parameter if parameter.shape == shape else parameter.apply("Expand", shape=shape)
