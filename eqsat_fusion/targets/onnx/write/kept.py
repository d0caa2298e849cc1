"""Writes a node outside the table as it was, moved to the opset in hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS
from eqsat_fusion.targets.onnx.write.emitter import Emitter
from eqsat_fusion.targets.onnx.write.opsets import BECAME_INPUTS, breaks, holds
from eqsat_fusion.targets.onnx.write.pool import Names

_VALUES_SINCE = {
    ("Pad", b"wrap"): 19,
    ("Resize", b"half_pixel_symmetric"): 19,
    **{
        (op, reduction): since
        for op in ("ScatterElements", "ScatterND")
        for reduction, since in ((b"max", 18), (b"min", 18), (b"mean", 29))
    },
}


def write_kept(out: Emitter, node: Node, foreign: OnnxOp, outputs: Sequence[str]) -> NodeProto:
    """Append the node. The caller adds the bodies that it holds as graphs."""
    source, (slots, captured) = foreign.proto, foreign.by_slot(node.inputs)
    opset = foreign.opsets.get("", out.opset)
    low, high = sorted((opset, out.opset))
    if any(low < version <= high for version in breaks(source)):
        raise Error(f"it means something else there than at its own opset, {opset}")
    proto = NodeProto()
    proto.CopyFrom(source)
    proto.input[:] = map(out.name, slots)
    if not source.domain:
        _move(out, proto, slots, opset)
    if node.op == "BatchNormalization" and len(source.output) > 1:
        # ONNX Runtime updates the running statistics in place, so no other node may read them.
        for at, tensor in enumerate(slots[3:], 3):
            if tensor.constant is not None:
                proto.input[at] = out.pool.private(tensor.constant.value(), tensor.name)
    remaining = iter(outputs)
    proto.output[:] = [name and next(remaining) for name in source.output]
    outer = dict(zip(protos.captured_names(source), map(out.name, captured), strict=False))
    for graph in protos.subgraphs(proto):
        _rename(graph, outer, out.names)
    out.nodes.append(proto)
    return proto


def _needed_opset(op: str, attrs: Mapping[str, Any], slots: list[Tensor | None]) -> int:
    """For what an op gained with no new attribute, input or type, which a schema would show."""
    needed = [_VALUES_SINCE.get((op, v), 0) for v in attrs.values() if isinstance(v, bytes)]
    if op in ("QuantizeLinear", "DequantizeLinear") and slots[1] is not None:
        needed.append(0 if slots[1].type.known_shape in ((), (1,)) else 13)  # a scale by axis
    if op == "Mod" and not attrs.get("fmod") and slots[0] is not None:
        needed.append(28 if slots[0].type.known_dtype in FLOATS else 0)
    axes = np.ravel([attrs.get("axis", 0), *attrs.get("axes", ())])
    if axes.min() < 0 and op != "TopK":
        needed.append(11)
    return max(needed, default=0)


def _move(out: Emitter, proto: NodeProto, slots: list[Tensor | None], opset: int) -> None:
    op = proto.op_type
    own, target = protos.schema_of(op, opset), protos.schema_of(op, out.opset)
    if own is None or (target is not None and target.since_version == own.since_version):
        return
    attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
    if out.opset < (needed := _needed_opset(op, attrs, slots)) <= opset:
        raise Error(f"what it does here came with opset {needed}")
    since, moved = BECAME_INPUTS.get(op, (0, ()))
    if out.opset < since <= opset:
        for position, tensor in enumerate(slots[1:]):
            if tensor is not None and (tensor.constant is None or position >= len(moved)):
                raise Error(f"there, it cannot take {tensor.name!r} as an input")
            if tensor is not None and tensor.constant is not None:
                is_scalar = moved[position] in ("min", "max", "value", "k")
                value = tensor.constant.value()
                attrs[moved[position]] = value.item() if is_scalar else value.ravel().tolist()
        slots = slots[:1]
    if op == "Split" and out.opset >= 18 and "split" not in attrs and not any(proto.input[1:]):
        attrs["num_outputs"] = len(proto.output)
    dtypes = tuple(tensor if tensor is None else tensor.type.known_dtype for tensor in slots)
    if target is None or (out.opset < opset and not holds(op, dtypes, out.opset)):
        raise Error(f"that opset has no {op} of these types")
    for key in attrs.keys() & own.attributes.keys() - target.attributes.keys() - set(moved):
        default = own.attributes[key].default_value
        if default.type and helper.get_attribute_value(default) == attrs[key]:
            del attrs[key]
    out.emit(op, *slots, **attrs)
    written = out.nodes.pop()
    if len(written.input) > target.max_input or len(proto.output) > target.max_output:
        raise Error("there, it has fewer inputs or outputs")
    proto.input[:] = written.input
    del proto.attribute[:]
    proto.attribute.extend(written.attribute)


def _rename(graph: GraphProto, outer: Mapping[str, str], names: Names) -> None:
    """Give a subgraph's own values new names, and point the others at what they captured."""
    own = [*protos.given_names(graph), *(name for node in graph.node for name in node.output)]
    renamed = {**outer, **{name: names.fresh(name) for name in dict.fromkeys(own) if name}}
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        for inner in protos.subgraphs(node):
            _rename(inner, renamed, names)
