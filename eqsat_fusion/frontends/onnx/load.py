"""Imports a model in one walk that infers shapes and folds constants together."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import onnx
from onnx import GraphProto, ModelProto, NodeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.convert import CONVERTERS
from eqsat_fusion.frontends.onnx.file.model import Dims, Model, Shapes, Source, read_model
from eqsat_fusion.frontends.onnx.file.structure import ordered_nodes
from eqsat_fusion.frontends.onnx.fitting import fitted
from eqsat_fusion.frontends.onnx.importer.control import ControlFlow
from eqsat_fusion.frontends.onnx.importer.folding import MAX_SIZES
from eqsat_fusion.frontends.onnx.importer.opaque import import_opaque
from eqsat_fusion.frontends.onnx.importer.rebuild import rebuilt
from eqsat_fusion.frontends.onnx.importer.scope import (
    NOT_IN_TABLE,
    Import,
    Inexpressible,
    Scope,
    Site,
)
from eqsat_fusion.frontends.onnx.limits import MAX_NODES
from eqsat_fusion.ir.dims import Dim, Symbolic, symbol, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType

_CONTROL_FLOW = ("If", "Loop", "Scan")


def load_graph(
    source: Source, dims: Dims = None, shapes: Shapes = None, nominal: bool = False
) -> Graph:
    """The model at these sizes. Unbound dimensions take nominal sizes, or else stay symbolic."""
    model = read_model(source)
    if nominal:
        return load_near(model, dims, shapes, model.unbound(dims, shapes))[0]
    return _loaded(model, dims, shapes)


def load_for_native(model: Model, dims: Dims = None, shapes: Shapes = None) -> Graph:
    """`load_graph`, in which ops on symbolic sizes become ops of the table, by way of Iota."""
    return _loaded(model, dims, shapes, is_native=True)


def _loaded(model: Model, dims: Dims, shapes: Shapes, is_native: bool = False) -> Graph:
    sizes = model.sizes(dims, shapes)
    with _naming_the_file(model):
        if isinstance(model.content, Graph):
            return rebuilt(model.content, sizes)
        types = model.bound_types(sizes, shapes)
        return _imported(model, model.content, sizes, types, is_native=is_native)


def load_for_export(model: Model, dims: Dims = None, shapes: Shapes = None) -> Graph:
    """`load_graph`, with a symbol of its own for each unbound axis of an ONNX model's inputs.

    Runtimes do not hold axes of one name to one size, and files rely on that. They also match
    quantised ops as they stand, and have kernels for the fused ones, so those stay opaque.
    """
    if isinstance(model.content, Graph):
        return load_graph(model, dims, shapes)
    sizes = model.sizes(dims, shapes)
    types = model.bound_types(sizes, shapes)
    axes = Counter(dim for declared in types.values() for dim in declared.known_shape or ())
    taken = symbols(tuple(axes))

    def apart(name: str, axis: int, dim: Dim) -> Dim:
        if not isinstance(dim, Symbolic) or axes[dim] == 1:
            return dim
        own = f"{name}:{axis}"
        while own in taken:
            own += "'"
        return symbol(own)

    for name, declared in types.items():
        if declared.known_shape is not None:
            shape = tuple(apart(name, *entry) for entry in enumerate(declared.shape))
            types[name] = TensorType(shape, declared.dtype)
    with _naming_the_file(model):
        return _imported(model, model.content, sizes, types, is_export=True)


@contextmanager
def _naming_the_file(model: Model) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{model.path}: {error}" if model.path else str(error)) from None


def load_near(
    model: Model, dims: Dims, shapes: Shapes, wanted: dict[str, int]
) -> tuple[Graph, dict[str, int]]:
    """The model with its unbound dimensions at `wanted`, or at the nearest sizes that it takes."""
    try:
        return load_graph(model, {**(dims or {}), **wanted}, shapes), wanted
    except Error:
        if not wanted:
            raise
    sizes = fitted(load_graph(model, dims, shapes), wanted)
    try:
        return load_graph(model, {**(dims or {}), **sizes}, shapes), sizes
    except Error as error:
        listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
        advice = f"with the nominal sizes {listed}; give real ones with --dim or --shape"
        raise Error(f"{error} ({advice})") from None


def _imported(
    model: Model,
    proto: ModelProto,
    sizes: dict[str, int],
    types: dict[str, TensorType],
    is_export: bool = False,
    is_native: bool = False,
) -> Graph:
    graph = Graph(proto.graph.name)
    graph.source, graph.defaults = model, dict(model.defaults)
    named = symbols(tuple(declared.known_shape for declared in types.values()))
    run = Import(model, sizes, named, is_export, is_native)
    scope = Scope(run, graph)
    for value in (value for value in proto.graph.input if value.name in types):
        tensor = scope.tensors[value.name] = graph.add_input(value.name, types[value.name])
        run.note_container(tensor, value.type)
    for value, tensor in zip(proto.graph.output, _walk(scope, proto.graph), strict=True):
        graph.output(value.name, tensor)
        declared = value.type.tensor_type.elem_type
        dtype = tensor.type.known_dtype
        if declared and dtype is not None and protos.numpy_dtype(declared) != dtype:
            wanted = protos.numpy_dtype(declared)
            raise Error(f"the output {value.name!r} is declared {wanted}, but comes out {dtype}")
    return graph


def _walk(scope: Scope, proto: GraphProto) -> list[Tensor]:
    """Import a graph's initializers and nodes, and give its outputs. Its inputs are in scope."""
    entries, weights = ordered_nodes(proto), scope.run.model.weights
    scope.run.nodes_read += len(entries) + 1
    if scope.run.nodes_read > 4 * MAX_NODES:
        raise Error("its nested loops change their shapes too often to follow; unroll some")
    scope.used = {name for _, reads in entries for name in reads} | {v.name for v in proto.output}
    scope.reserved = {name for node, _ in entries for name in node.output}
    scope.reserved |= {*protos.given_names(proto), *scope.outer_names}
    scope.declared = {value.name: value.type for value in (*proto.value_info, *proto.output)}
    inputs = {value.name for value in proto.input if value.name in scope.tensors}
    for name, tensor in protos.initializers(proto).items():
        if name not in inputs:
            scope.add_constant(_text(name), weights.constant(tensor))
    node_names = {node.name for node, _ in entries}
    for position, (node, _) in enumerate(entries):
        name = node.name or f"{node.op_type}_{position}"
        while not node.name and name in node_names:
            name += "_"
        try:
            _import_node(scope, node, _text(name))
        except Error as error:
            raise Error(f"{protos.describe(node)}: {error}") from None
    return [scope.lookup(value.name) for value in proto.output]


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise Error(f"the name {name!r} is not UTF-8 text; the file is damaged")
    return name


def _import_node(scope: Scope, node: NodeProto, name: str) -> None:
    key = _folding_key(scope, node)
    if key in scope.run.folded:
        scope.add_constant(_text(node.output[0]), scope.run.folded[key])
        return
    is_standard = _check_node(scope, node)
    if not any(node.output):
        return
    site = Site(scope, node, name)
    results: Tensor | Sequence[Tensor | None]
    try:
        op = site.op if is_standard else f"{node.domain}.{site.op}"
        site.require(is_standard or op in CONVERTERS, "ONNX does not define it")
        results = _converted(site, op)
    except Inexpressible as kept:
        results = import_opaque(site, kept.reason, kept.types)
    tensors = [results] if isinstance(results, Tensor) else results
    for output, tensor in zip(node.output, tensors, strict=False):
        if not output or tensor is None:
            continue
        scope.tensors[_text(output)] = tensor
        if output in scope.graph.tensors or output in scope.outer_names:
            continue
        scope.graph.tensors[output] = tensor
        if tensor in site.made:  # it has had a stand-in name so far
            site.made.remove(tensor)
            del scope.graph.tensors[tensor.name]
            tensor.name = output
            if key is not None and tensor.constant is not None and tensor.type.size <= MAX_SIZES:
                scope.run.folded[key] = tensor.constant


def _folding_key(scope: Scope, node: NodeProto) -> Hashable:
    """All that the node's value depends on, if that is known: layers repeat their shape sums."""
    op, outputs, key = node.op_type, node.output, list[Hashable]()
    if len(outputs) != 1 or not outputs[0] or node.domain or op in _CONTROL_FLOW:
        return None
    for name in node.input:
        tensor = scope.tensors.get(name)
        if tensor is None or (tensor.constant is None and op != "Shape"):
            return None
        key.append(tensor.constant or tensor.type)
    for attribute in node.attribute:
        if math.prod(attribute.t.dims) > MAX_SIZES:
            return None
        key.append(attribute.SerializeToString())
    return op, *key


def _converted(site: Site, op: str) -> Tensor | Sequence[Tensor | None]:
    try:
        if site.op in _CONTROL_FLOW:
            return ControlFlow(site, _walk).convert()
        site.require(op in CONVERTERS, NOT_IN_TABLE)
        return CONVERTERS[op](site)
    except (Error, ValueError, TypeError, LookupError, OverflowError) as error:
        # Python's own errors come from operands of a rank, length or type that the op forbids.
        if site.scope.is_speculative and site.op not in _CONTROL_FLOW:
            raise Inexpressible("its shapes do not fit at these sizes") from None
        if isinstance(error, Error):
            raise
        listed = ", ".join(str(tensor.type) for tensor in site.operands)
        raise Error(f"its attributes and its inputs ({listed}) do not fit: {error}") from error


def _check_node(scope: Scope, node: NodeProto) -> bool:
    """Check a node against its schema, and say whether it is a standard op."""
    domain = "" if node.domain in protos.STANDARD_DOMAINS else _text(node.domain)
    opsets = scope.run.model.opsets
    if domain not in opsets:
        raise Error(f"the model imports no opset for its domain {node.domain!r}")
    if not _text(node.op_type):
        raise Error("it has no op type")
    schema = None if domain else protos.schema_of(node.op_type, opsets[domain])
    if schema is None:
        return False
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise Error(f"it has {len(node.input)} inputs, which {node.op_type} does not take")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise Error(f"it has {len(node.output)} outputs, which {node.op_type} does not give")
    if "" in node.input[: schema.min_input] and node.op_type != "Loop":
        formal = schema.inputs[min(list(node.input).index(""), len(schema.inputs) - 1)]
        if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise Error(f"its input {formal.name} is missing")
    kinds, required = protos.attribute_kinds(node.op_type, opsets[domain])
    for attribute in node.attribute:
        if kinds.get(attribute.name) != attribute.type or attribute.ref_attr_name:
            raise Error(
                f"its attribute {attribute.name!r} is unknown or of the wrong type at opset "
                f"{opsets[domain]}; it takes {', '.join(sorted(kinds)) or 'none'}"
            )
    if missing := required and required - {attribute.name for attribute in node.attribute}:
        raise Error(f"its attribute {min(missing)} is missing")
    return True
