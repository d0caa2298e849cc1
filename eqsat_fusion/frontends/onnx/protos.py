"""Between ONNX's messages and ours: types, attributes, and the names that a graph uses."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
)

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, Symbolic
from eqsat_fusion.ir.types import TensorType

UNKNOWN = TensorType(None, None)
STANDARD_DOMAINS = ("", "ai.onnx")
ORT_DOMAIN = "com.microsoft"
ALLOWZERO_OPSET = 14  # from here, a Reshape can be given a size of 0
ENDLESS = (1 << 31) - 1  # exporters write this, or more, for a bound that is none


def numpy_dtype(code: int) -> np.dtype:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise Error(f"{code} is no element type of onnx {onnx.__version__}") from None


def onnx_dtype(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tensor_type(proto: TypeProto, named: Callable[[int, str], Dim]) -> TensorType:
    """`named(axis, name)` gives each dimension that is not a number; the name may be empty."""
    if not proto.HasField("tensor_type") or not proto.tensor_type.elem_type:
        return UNKNOWN
    dtype = numpy_dtype(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return TensorType(None, dtype)
    shape = (
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else named(axis, dim.dim_param)
        for axis, dim in enumerate(proto.tensor_type.shape.dim)
    )
    return TensorType(tuple(shape), dtype)


def type_proto(of: TensorType, name: Callable[[Symbolic], str | None] = repr) -> TypeProto:
    if of.known_dtype is None:
        return TypeProto()
    shape = None
    if of.known_shape is not None:
        shape = [name(dim) if isinstance(dim, Symbolic) else int(dim) for dim in of.shape]
    return helper.make_tensor_type_proto(onnx_dtype(of.dtype), shape)


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        values[attribute.name] = tuple(value) if isinstance(value, list) else value
    return values


@functools.lru_cache(maxsize=4096)
def schema_of(op: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, "" if domain in STANDARD_DOMAINS else domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def attribute_kinds(op: str, opset: int) -> tuple[dict[str, int], frozenset[str]]:
    """The type of each attribute of a standard op, and the names of the required ones."""
    declared: dict[str, Any] = onnx.defs.get_schema(op, opset).attributes
    kinds = {name: int(attribute.type) for name, attribute in declared.items()}
    return kinds, frozenset(name for name, attribute in declared.items() if attribute.required)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, each followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def nested_graphs(graph: GraphProto) -> list[GraphProto]:
    """The subgraphs at any depth, each before those inside it."""
    return [inner for node in nested_nodes(graph.node) for inner in subgraphs(node)]


def stored_tensors(holder: GraphProto | NodeProto) -> Iterator[TensorProto]:
    """Every tensor in it, at any depth, with the two parts of each sparse one."""
    inner: Iterable[GraphProto | NodeProto]
    if isinstance(holder, GraphProto):
        yield from holder.initializer
        sparse, inner = list(holder.sparse_initializer), holder.node
    else:
        sparse, inner = [], subgraphs(holder)
        for attribute in holder.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            is_single = attribute.HasField("sparse_tensor")
            sparse += [attribute.sparse_tensor] if is_single else attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
    for each in inner:
        yield from stored_tensors(each)


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def given_names(graph: GraphProto) -> list[str]:
    """The names that a graph has before its first node."""
    return [*(value.name for value in graph.input), *initializers(graph)]


def captured_names(node: NodeProto) -> list[str]:
    """The outer names that the node's subgraphs read, in order of first use."""
    captured: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {"", *given_names(graph), *(name for inner in graph.node for name in inner.output)}
        used = [name for inner in graph.node for name in (*inner.input, *captured_names(inner))]
        used += [value.name for value in graph.output]
        captured.update((name, None) for name in used if name not in own)
    return list(captured)


def describe(node: NodeProto) -> str:
    if node.name:
        return f"node {node.name!r} ({node.op_type})"
    return f"the {node.op_type} node that gives {', '.join(map(repr, node.output)) or 'nothing'}"


def first_line(error: Exception) -> str:
    """The gist of a library's error."""
    detail = error.args[0] if error.args else ""
    text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
    return (text.strip().splitlines() or [type(error).__name__])[0][:400]
