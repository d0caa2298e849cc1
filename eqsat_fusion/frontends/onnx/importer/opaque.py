"""Imports a node that the table cannot express, with all that can be known of its types."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.frontends.onnx.importer.contrib import contrib_type
from eqsat_fusion.frontends.onnx.importer.folding import FOLDED_FOREIGN
from eqsat_fusion.frontends.onnx.importer.scope import Site, short_constant
from eqsat_fusion.ir.dims import Dim, Symbolic, symbol
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import DTYPES, TensorType

RANDOM_OPS = frozenset({
    "Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
})  # fmt: skip
# Runtimes drop a last window that starts in the padding. ONNX's inference does so only from here.
_CEIL_MODE_MENDED = 22


def draws_randomly(node: NodeProto) -> bool:
    return any(inner.op_type in RANDOM_OPS for inner in protos.nested_nodes([node]))


def foreign_for(site: Site, kind: type[OnnxOp] = OnnxOp, **fields: Any) -> OnnxOp:
    """The site's op. Kinds that hold their bodies as graphs drop them from the message."""
    proto = NodeProto()
    proto.CopyFrom(site.proto)
    if proto.domain in protos.STANDARD_DOMAINS:
        proto.ClearField("domain")
    if kind is not OnnxOp:
        for attribute in [a for a in proto.attribute if a.type == AttributeProto.GRAPH]:
            proto.attribute.remove(attribute)
    site.run.model.weights.embed(protos.stored_tensors(proto))
    return kind(proto, site.run.model.opsets, draws_randomly(site.proto), **fields)


def add_foreign(
    site: Site,
    foreign: OnnxOp,
    inputs: Sequence[Tensor],
    types: Sequence[TensorType],
    bodies: Sequence[Graph] = (),
) -> list[Tensor | None]:
    """`types`, and the result, have an entry for each output of the message, omitted ones too."""
    containers = site.run.container_types
    foreign.container_types = {at: containers[t] for at, t in enumerate(inputs) if t in containers}
    names = [name and site.scope.fresh(name) for name in foreign.proto.output]
    results = site.scope.graph.add_foreign(
        foreign.proto.op_type,
        inputs,
        foreign.present(list(zip(names, types, strict=False))),
        foreign,
        bodies=bodies,
        name=site.node_name(),
        origins=(site.name,),
    )
    results[0].producer.source = site.proto
    site.made += results
    remaining = iter(results)
    return [next(remaining) if name else None for name in names]


def _inferred(site: Site) -> tuple[dict[str, TypeProto], dict[str, Dim]]:
    """The types that ONNX infers for the outputs, and the sizes behind the names in them."""
    domain = "" if site.proto.domain in protos.STANDARD_DOMAINS else site.proto.domain
    opsets = site.run.model.opsets
    version = opsets[domain]
    if not domain and site.attrs.get("ceil_mode"):
        version = max(version, _CEIL_MODE_MENDED)
    schema = protos.schema_of(site.op, version, domain)
    types, data, dims = {}, {}, dict[str, Dim]()
    for name, tensor in zip(filter(None, site.proto.input), site.operands, strict=True):
        types[name] = site.run.container_types.get(tensor) or protos.type_proto(tensor.type)
        dims |= {repr(d): d for d in tensor.type.known_shape or () if isinstance(d, Symbolic)}
        if (value := short_constant(tensor)) is not None:
            data[name] = numpy_helper.from_array(value)
    is_typed = all(proto.WhichOneof("value") for proto in types.values())
    if site.op == "STFT" and len(site.x.type.known_shape or ()) == 2:  # as PyTorch writes it
        types[site.proto.input[0]].tensor_type.shape.dim.add(dim_value=1)
    if schema is None or not is_typed or any(True for _ in protos.subgraphs(site.proto)):
        return {}, {}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    # Inference refuses some constants and ranks that runtimes take, so it is told less and less.
    shapeless = {name: copy.deepcopy(proto) for name, proto in types.items()}
    for proto in shapeless.values():
        if proto.HasField("tensor_type"):
            proto.tensor_type.ClearField("shape")
    for given, known in ((types, data), (types, {}), (shapeless, {})):
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, site.proto, given | {"": TypeProto()}, known, opset_imports=imports
            ), dims
        except (InferenceError, ValidationError, ValueError) as error:
            reason = protos.first_line(error)
    if site.scope.is_speculative:
        return {}, {}
    raise Error(reason)


def declared_type(site: Site, name: str) -> TensorType:
    """The type that the file declares for an op that ONNX does not know."""
    run = site.run

    def named(_: int, dim: str) -> Dim:
        if dim in run.sizes:
            return run.sizes[dim]
        return symbol(dim) if dim in run.input_symbols else run.unknown_size()

    proto = site.scope.declared.get(name, TypeProto())
    result = protos.tensor_type(proto, named)
    # Files whose inputs were made dynamic by hand often keep their old, static annotations.
    is_dynamic = not all(declared.is_static for declared in run.model.input_types.values())
    names_a_size = any(not dim.HasField("dim_value") for dim in proto.tensor_type.shape.dim)
    if result.known_shape and is_dynamic and not names_a_size:
        return TensorType(tuple(map(run.unknown_size, result.shape)), result.dtype)
    return result


def output_types(site: Site) -> tuple[list[TensorType], list[TypeProto | None]]:
    inferred, dims = _inferred(site)

    def named(_: int, dim: str) -> Dim:
        return dims[dim] if dim in dims else site.run.unknown_size()

    types = []
    for name in site.proto.output:
        if name in inferred and inferred[name].WhichOneof("value"):
            found = protos.tensor_type(inferred[name], named)
            if found.known_shape is None and (declared := declared_type(site, name).known_shape):
                found = TensorType(tuple(map(site.run.unknown_size, declared)), found.known_dtype)
            types.append(found)
        else:
            is_first = name == site.proto.output[0]
            types.append((is_first and contrib_type(site)) or declared_type(site, name))
    return types, [
        inferred.get(name) or site.scope.declared.get(name) for name in site.proto.output
    ]


def _identity(tensor: Tensor | None) -> Any:
    if tensor is None or not tensor.type.is_regular:
        return tensor
    if (value := short_constant(tensor)) is not None:
        return tensor.type, value.tobytes()
    return tensor


def _is_ordinary(tensor_type: TensorType) -> bool:
    return tensor_type.is_regular and tensor_type.dtype in DTYPES


def import_opaque(
    site: Site, reason: str, known_types: Sequence[TensorType] = ()
) -> Sequence[Tensor | None]:
    foreign = foreign_for(site, reason=reason)
    is_plain = not foreign.proto.domain and site.op in (*FOLDED_FOREIGN, "Slice", "Shape")
    key = None
    if is_plain:
        key = (site.op, foreign.settings(), *map(_identity, site.inputs))
        if key in site.scope.shared:
            return site.scope.shared[key]
    types, messages = (list(known_types), []) if known_types else output_types(site)
    constants = [tensor.constant for tensor in site.operands if tensor.constant is not None]
    is_foldable = is_plain and site.op in FOLDED_FOREIGN and len(constants) == len(site.operands)
    if is_foldable and all(map(_is_ordinary, (types[0], *(c.type for c in constants)))):
        folded = site.run.folder.foreign_op(foreign, constants, types[0])
        if folded is not None:
            return [site.constant(folded)]
    captured = map(site.scope.lookup, protos.captured_names(site.proto))
    results = add_foreign(site, foreign, [*site.operands, *captured], types)
    for tensor, message in zip(results, messages, strict=False):
        site.run.note_container(tensor, message)
    if key is not None:
        site.scope.shared[key] = [tensor for tensor in results if tensor is not None]
    return results
