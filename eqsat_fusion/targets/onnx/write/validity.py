"""Holds an exported model to each level of onnx's checker that its input passes."""

from collections.abc import Mapping

from onnx import ModelProto, checker, shape_inference

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.file.weights import add_initializer
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import conflict
from eqsat_fusion.ir.graph import Graph

_READ_ELEMENTS = 1 << 10  # inference reads shapes, axes and pads, but no weights


def require_valid(proto: ModelProto, constants: Mapping[str, Constant], graph: Graph) -> None:
    """`proto` is `graph` without its `constants`. It loses annotations that onnx disputes."""
    if not _complaint(proto, constants, is_full=True):
        return
    levels = [is_full for is_full in (True, False) if _input_passes(graph, is_full)]
    if not levels or not _complaint(proto, constants, levels[0]):
        return
    _drop_annotations(proto, graph)
    if complaint := _complaint(proto, constants, levels[0]):
        raise Error(
            f"onnx's checker refuses the optimized model ({complaint}); "
            "try another --opset, or --math exact"
        )


def _input_passes(graph: Graph, is_full: bool) -> bool:
    model = graph.source
    if not isinstance(model, Model) or not isinstance(model.content, ModelProto):
        return True
    proto = ModelProto()
    proto.CopyFrom(model.content)
    constants = {t.name: model.weights.constant(t) for t in model.content.graph.initializer}
    proto.graph.ClearField("initializer")
    model.weights.embed(protos.stored_tensors(proto.graph))
    return not _complaint(proto, constants, is_full)


def _complaint(proto: ModelProto, constants: Mapping[str, Constant], is_full: bool) -> str:
    """Weights stand in as inputs, so that they are neither read nor copied."""
    light = ModelProto()
    light.CopyFrom(proto)
    inputs = {value.name for value in light.graph.input}
    for name, constant in constants.items():
        if constant.type.size <= _READ_ELEMENTS:
            add_initializer(light.graph, name, constant)
        elif name not in inputs:
            light.graph.input.add(name=name, type=protos.type_proto(constant.type))
    try:
        checker.check_model(light, full_check=is_full)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return protos.first_line(error)
    return ""


def _drop_annotations(proto: ModelProto, graph: Graph) -> None:
    """ONNX's inference is wrong on some sizes, such as a ceil_mode pool's, and files repeat it."""
    bodies = protos.nested_graphs(proto.graph)
    for each in (proto.graph, *bodies):
        each.ClearField("value_info")
    for value in (value for body in bodies for value in (*body.input, *body.output)):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    for value, (_, tensor) in zip(proto.graph.output, graph.outputs, strict=True):
        sizes = tensor.type.known_shape or ()
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
            if dim.HasField("dim_value") and conflict(dim.dim_value, size):
                dim.Clear()
