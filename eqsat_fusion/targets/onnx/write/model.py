"""Turns a graph into an ONNX model, keeping all that its source file said about itself."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.file.weights import Sparse, add_initializer
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Symbolic, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.onnx.write import opsets
from eqsat_fusion.targets.onnx.write.emitter import Emitter
from eqsat_fusion.targets.onnx.write.graphs import GraphWriter
from eqsat_fusion.targets.onnx.write.opsets import Opset
from eqsat_fusion.targets.onnx.write.pool import Names
from eqsat_fusion.targets.onnx.write.spellings import is_ort_op
from eqsat_fusion.targets.onnx.write.validity import require_valid

_MODEL_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@dataclass(frozen=True)
class Draft:
    """A model that lacks only its initializers, which are not read until they are written."""

    proto: ModelProto
    constants: dict[str, Constant]


def to_model(graph: Graph, opset: Opset = None, dialect: str = "standard") -> ModelProto:
    """The graph, node for node, at `opset` or at its own, raised for the ops that pay."""
    result = draft(graph, opset, dialect)
    for name, constant in result.constants.items():
        add_initializer(result.proto.graph, name, constant)
    return result.proto


def draft(graph: Graph, opset: Opset, dialect: str) -> Draft:
    if not graph.outputs:
        raise Error("the graph has no outputs; name one with graph.output(name, tensor)")
    target = opsets.target_for(graph, opset, dialect)
    if opset is None and target != (own := opsets.target_for(graph, "keep", dialect)):
        with suppress(Error):  # some node does not survive the raise
            return _drafted(graph, target)
        target = own
    return _drafted(graph, target)


def _drafted(graph: Graph, target: opsets.Target) -> Draft:
    source = opsets.source_proto(graph) or ModelProto()
    proto = _header(source, graph)
    outputs = [name for name, _ in graph.outputs]
    out = Emitter(target, Names([*(tensor.name for tensor in graph.inputs), *outputs]))
    named = {
        dim.dim_param for value in source.graph.input for dim in value.type.tensor_type.shape.dim
    }
    named = named or symbols(tuple(tensor.type.known_shape for tensor in graph.inputs))
    writer = GraphWriter(out, Names(), lambda dim: dim.name if dim.name in named else None)
    for tensor in graph.inputs:
        out.bind(tensor, tensor.name)
    try:
        writer.write(graph, outputs)
    except Error as error:
        advice = "choose another" if target.is_asked_for else "name one with"
        raise Error(f"{error}; {advice} --opset") from None
    writer.write_recipes(outputs)
    needed = writer.needed(outputs)
    _declare(proto.graph, source.graph, graph, named)
    writer.finish(proto.graph)
    _keep_inputs_read(proto.graph, source.graph, needed, out.names)
    versions = opsets.imported_opsets(graph) | {"": target.opset}
    if any(is_ort_op(node, target.dialect) for node in opsets.all_nodes(graph)):
        versions.setdefault(protos.ORT_DOMAIN, 1)
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
    oldest = helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(source.ir_version, oldest, 4)  # from 4, an initializer is no input
    constants = {name: value for name, value in out.pool.constants.items() if name in needed}
    dense = {}
    for name, constant in (graph.defaults | constants).items():
        if isinstance(constant.source, Sparse):
            _add_sparse(proto.graph, name, constant.source)
        elif (
            constant.recipe
            and not constant.type.size
            and target.opset >= opsets.first_to_fill(constant.type.dtype)
        ):
            _add_empty(proto.graph, name, constant.type, out.names)
        else:
            dense[name] = constant
    require_valid(proto, dense, graph)
    return Draft(proto, dense)


def _keep_inputs_read(graph: GraphProto, source: GraphProto, read: set[str], names: Names) -> None:
    """OpenVINO drops an input that no node reads, and then refuses a feed that has it."""
    unread = {value.name for value in graph.input} - read - protos.initializers(source).keys()
    if not unread:
        return
    was_read = {name for node in protos.nested_nodes(source.node) for name in node.input}
    for value in graph.input:
        if value.name in unread & was_read and value.type.HasField("tensor_type"):
            graph.node.add(op_type="Identity", input=[value.name], output=[names.fresh("unused")])


def _add_empty(graph: GraphProto, name: str, of: TensorType, names: Names) -> None:
    """As a computation, like the one that it was folded from: OpenVINO reads data as a scalar."""
    shape = numpy_helper.from_array(np.array(of.sizes, np.int64), names.fresh(f"{name}/shape"))
    zero = numpy_helper.from_array(np.zeros(1, of.dtype))
    graph.initializer.append(shape)
    graph.node.insert(0, helper.make_node("ConstantOfShape", [shape.name], [name], value=zero))


def _add_sparse(graph: GraphProto, name: str, sparse: Sparse) -> None:
    """In the form that it came in: onnx's checker gives the two forms different types."""
    if sparse.is_node:
        graph.node.insert(0, helper.make_node("Constant", [], [name], sparse_value=sparse.proto))
    else:
        graph.sparse_initializer.append(sparse.proto)
        graph.sparse_initializer[-1].values.name = name


def _header(source: ModelProto, graph: Graph) -> ModelProto:
    proto = ModelProto()
    for field in _MODEL_FIELDS:
        if source.HasField(field):  # type: ignore[arg-type]
            setattr(proto, field, getattr(source, field))
    proto.producer_name = proto.producer_name or "eqsat-fusion"
    proto.metadata_props.extend(source.metadata_props)
    proto.functions.extend(source.functions)  # those that could not be inlined
    proto.graph.name = graph.name or "graph"
    if source.graph.doc_string:
        proto.graph.doc_string = source.graph.doc_string
    proto.graph.metadata_props.extend(source.graph.metadata_props)
    proto.graph.quantization_annotation.extend(source.graph.quantization_annotation)
    return proto


def _numbers(of: TensorType) -> list[Dim | None] | None:
    shape = of.known_shape
    return None if shape is None else [None if isinstance(dim, Symbolic) else dim for dim in shape]


def _declare(proto: GraphProto, source: GraphProto, graph: Graph, named: set[str]) -> None:
    """The inputs and outputs as the file declared them, with the sizes that have been bound."""
    declared = {value.name: value for value in (*source.output, *source.input)}
    given = graph.source.input_types if isinstance(graph.source, Model) else {}
    is_resized = any(
        _numbers(t.type) != _numbers(given.get(t.name, protos.UNKNOWN)) for t in graph.inputs
    )

    def described(name: str, tensor: Tensor) -> ValueInfoProto:
        value = ValueInfoProto()
        value.CopyFrom(declared.get(name, ValueInfoProto(name=name)))
        old = value.type.tensor_type.shape.dim
        is_complete = value.type.tensor_type.elem_type and value.type.tensor_type.HasField("shape")
        if tensor.type.known_dtype is None or (is_complete and not is_resized):
            return value
        if is_complete and tensor.type.known_shape is None:
            return value
        if is_complete and len(old) == tensor.ndim:
            for dim, size in zip(old, tensor.shape, strict=True):
                if not isinstance(size, Symbolic):
                    dim.dim_value = size
        else:
            known = protos.type_proto(tensor.type, lambda d: d.name if d.name in named else None)
            value.type.CopyFrom(known)
        return value

    proto.input.extend(described(tensor.name, tensor) for tensor in graph.inputs)
    proto.output.extend(described(name, tensor) for name, tensor in graph.outputs)
