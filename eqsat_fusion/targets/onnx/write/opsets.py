"""What each opset holds, and how far a node can move between opsets."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.foreign import Lstm, OnnxOp
from eqsat_fusion.frontends.onnx.limits import OLDEST_OPSET
from eqsat_fusion.ir.dims import Shape, Symbolic
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.types import FLOAT64, HALVES
from eqsat_fusion.targets.onnx.write.quantised import granularity

NEWEST_OPSET = onnx.defs.onnx_opset_version()
DIALECTS = ("standard", "onnxruntime")
_BUILDER_OPSET = 13
_SOFTMAX_AS_FUNCTION = 13
_SWISH_OPSET = 24  # the only one at which ONNX Runtime has Swish

Opset: TypeAlias = int | Literal["keep"] | None

# The ops for which the opset is raised unasked; bench/opsets.py has their gains. Up to 21, ONNX
# Runtime has every op at every opset. From 22 it lacks RoiAlign, the random ops and others.
WORTH_A_RAISE = {"HardSwish": 14, "LayerNormalization": 17, "Gelu": 20}
# Written only at an opset that was asked for: slower than their parts, or not in every runtime.
_ON_REQUEST = ("GroupNormalization", "RMSNormalization", "Swish")
_HAVE_PARTS = (*WORTH_A_RAISE, *_ON_REQUEST, "Mish", "Dropout")
_AVERAGE_POOL_REWRITTEN = 19  # from here, older ONNX Runtimes average a partial window otherwise

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset from which these attributes are inputs, in order after the first.
BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "TopK": (10, ("k",)),
}
# The opsets at which an op changed its meaning. A node outside the table does not cross them.
_BREAKS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13,)),
    "BatchNormalization": (9, 14),
    "DFT": (20,),
    "Dropout": (10, 12),
    "GridSample": (20,),
    "GroupNormalization": (21,),
    "Resize": (11, 13),
    "RoiAlign": (16,),
    "Scan": (9,),
    "Scatter": (11,),
    "Upsample": (9, 10),
}


class Target(NamedTuple):
    opset: int
    dialect: str
    is_asked_for: bool = True  # by its number
    in_parts: tuple[str, ...] = ()  # the ops that are spelled out unless the input had them


def check_options(opset: Any, dialect: str) -> None:
    if dialect not in DIALECTS:
        raise unknown("dialect", dialect, DIALECTS)
    is_whole = isinstance(opset, int | np.integer)
    if opset not in (None, "keep") and not (is_whole and OLDEST_OPSET <= opset <= NEWEST_OPSET):
        raise Error(
            f'the opset is {opset!r}; choose one from {OLDEST_OPSET} to {NEWEST_OPSET}, or "keep"'
        )


@functools.cache
def holds(op: str, dtypes: tuple[np.dtype | None, ...], opset: int) -> bool:
    """Whether the opset has this op, for leading inputs of these types."""
    schema = protos.schema_of(op, opset)
    if schema is None or schema.deprecated:
        return False
    return all(
        dtype is None or _type_name(dtype) in formal.types
        for formal, dtype in zip(schema.inputs, dtypes, strict=False)
    )


def _type_name(dtype: np.dtype) -> str:
    return f"tensor({TensorProto.DataType.Name(protos.onnx_dtype(dtype)).lower()})"


def first_to_fill(dtype: np.dtype) -> int:
    """The first opset whose ConstantOfShape makes this type."""
    return 20 if dtype.name == "bfloat16" else 9


def operand_dtypes(node: Node) -> tuple[np.dtype | None, ...]:
    return tuple(tensor.type.known_dtype for tensor in node.inputs)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The live nodes that are written, with those of their bodies."""
    for node in graph.live_nodes():
        yield node
        for body in () if isinstance(node.foreign, Lstm) else node.bodies:
            yield from all_nodes(body)


def breaks(node: NodeProto, is_nested: bool = False) -> Iterator[int]:
    """The opsets that a node kept as it is cannot cross."""
    if node.domain in protos.STANDARD_DOMAINS:
        yield from _BREAKS.get(node.op_type, ())
        if is_nested and node.op_type in BECAME_INPUTS:
            yield BECAME_INPUTS[node.op_type][0]
            yield from (18,) * (node.op_type == "Split")
    for graph in protos.subgraphs(node):
        for inner in graph.node:
            yield from breaks(inner, is_nested=True)


def _foreign_ops(graph: Graph) -> list[OnnxOp]:
    return [node.foreign for node in all_nodes(graph) if isinstance(node.foreign, OnnxOp)]


def imported_opsets(graph: Graph) -> dict[str, int]:
    """The opsets that the graph came with."""
    opsets = dict(graph.source.opsets) if isinstance(graph.source, Model) else {}
    for foreign in _foreign_ops(graph):
        for domain, version in foreign.opsets.items():
            opsets[domain] = max(version, opsets.get(domain, 0))
    return {"": _BUILDER_OPSET} | opsets


def _highest_opset(graph: Graph) -> int:
    """The newest opset that every node of the graph survives."""
    source = source_proto(graph)
    if source is not None and source.functions:  # these were not inlined, and name their opset
        return imported_opsets(graph)[""]
    highest = NEWEST_OPSET
    for foreign in _foreign_ops(graph):
        stops = list(breaks(foreign.proto))
        for node in protos.nested_nodes([foreign.proto]):
            if node.op_type == "AveragePool" and protos.attributes(node).get("ceil_mode"):
                stops.append(_AVERAGE_POOL_REWRITTEN)
        own = foreign.opsets.get("", NEWEST_OPSET)
        highest = min([highest, *(stop - 1 for stop in stops if stop > own)])
    return highest


def source_proto(graph: Graph) -> ModelProto | None:
    content = graph.source.content if isinstance(graph.source, Model) else None
    return content if isinstance(content, ModelProto) else None


def target_for(graph: Graph, opset: Opset, dialect: str, offered: Iterable[str] = ()) -> Target:
    """Where the graph is written. `offered` are ops that may yet be chosen for it."""
    check_options(opset, dialect)
    if opset is not None and opset != "keep":
        return Target(int(opset), dialect)
    versions = [imported_opsets(graph)[""]]
    in_parts: tuple[str, ...] = _ON_REQUEST
    if _has_sequences(graph):  # OpenVINO knows no type for what follows one, and its Gelu needs it
        in_parts += ("Gelu",)
    if opset is None:
        nodes = [node for node in all_nodes(graph) if node.foreign is None]
        wanted = {*offered, *(node.op for node in nodes if not _loses_precision(node))}
        # ONNX Runtime runs a half-precision Softmax of a later opset in pieces.
        if any(node.op == "Softmax" and node.output.dtype in HALVES for node in nodes):
            wanted = wanted if versions[0] >= _SOFTMAX_AS_FUNCTION else set()
        versions += [WORTH_A_RAISE[op] for op in wanted & WORTH_A_RAISE.keys() - set(in_parts)]
        if source_proto(graph) is None:  # a builder's graph takes the opset that its nodes need
            versions += [_first_native(node) for node in nodes if node.op not in _HAVE_PARTS]
    highest = max(_highest_opset(graph), versions[0])
    return Target(
        max(version for version in versions if version <= highest), dialect, False, in_parts
    )


def _has_sequences(graph: Graph) -> bool:
    nodes = protos.nested_nodes(foreign.proto for foreign in _foreign_ops(graph))
    return any("Sequence" in node.op_type for node in nodes)


def _first_native(node: Node) -> int:
    opsets = range(_BUILDER_OPSET, NEWEST_OPSET + 1)
    return next((opset for opset in opsets if is_native(node, opset)), _BUILDER_OPSET)


def may_hold_zero(old: Shape, new: Shape) -> bool:
    """Whether a Reshape needs `allowzero`: a computed size of zero would mean "as the input"."""
    symbolic = [(at, dim) for at, dim in enumerate(new) if isinstance(dim, Symbolic)]
    return len(symbolic) > 1 and any(old[at : at + 1] != (dim,) for at, dim in symbolic)


def _attributes_need(node: Node) -> int:
    """The first opset in which one node of this op says what the attributes say."""
    attrs, x = node.attrs, node.inputs[0]
    match node.op:
        case "Reshape" if 0 in attrs["shape"] or (
            node.source is None and may_hold_zero(x.shape, attrs["shape"])
        ):
            return protos.ALLOWZERO_OPSET
        case "Softmax" | "LogSoftmax" if attrs["axes"] != trailing(x.ndim, attrs["axes"]):
            return 13
        case "MaxPool" | "AveragePool" if max(attrs["dilations"]) > 1:
            return 10 if node.op == "MaxPool" else 19
        case "Slice" if set(attrs["steps"]) - {1}:
            return 10
        case "Resize" if not is_upsample(node):
            return 11
        case "Max" | "Min" if x.shape != node.inputs[1].shape:
            return 8
        case "Gemm" if len(node.inputs) == 2:
            return 11
        case "BatchNormalization" if len(node.inputs) == 3:
            return 14
        case "QuantizeLinear" | "DequantizeLinear" if settings := granularity(node)[1]:
            return 21 if "block_size" in settings else 13
        case "GroupNormalization":
            return 21
    return OLDEST_OPSET


def has_exact_scales(node: Node) -> bool:
    """Whether a Resize's scales give its sizes, as a runtime rounds them."""
    axes = zip(node.inputs[0].shape, node.attrs["scales"], node.attrs["sizes"], strict=True)
    return all(
        isinstance(old, Symbolic) or int(np.float32(old) * np.float32(scale)) == new
        for old, scale, new in axes
    )


def is_upsample(node: Node) -> bool:
    """Whether a Resize is one that the opsets before 11 have."""
    is_plain = (node.attrs["coordinates"], node.attrs["rounding"]) == ("asymmetric", "floor")
    return is_plain and min(node.attrs["scales"], default=1) >= 1 and has_exact_scales(node)


def is_written_in_parts(node: Node, target: Target) -> bool:
    """Whether an op that the input did not have is spelled out, though the opset may have it."""
    if not _is_new(node):
        return False
    if node.op == "GroupNormalization" and target.dialect == "onnxruntime":
        return True
    return _loses_precision(node) or node.op in target.in_parts


def _loses_precision(node: Node) -> bool:
    """ONNX's norms keep their statistics in float32, whatever their input."""
    is_norm = node.op in ("GroupNormalization", "LayerNormalization", "RMSNormalization")
    return is_norm and node.output.dtype == FLOAT64


def _is_new(node: Node) -> bool:
    return getattr(node.source, "op_type", "") != node.op


def trailing(rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    """As many axes as `axes` has, at the end."""
    return tuple(range(rank - len(axes), rank))


def is_native(node: Node, opset: int) -> bool:
    """Whether the opset has this op of the table, with these attributes and types."""
    if node.op == "Swish" and opset > _SWISH_OPSET and _is_new(node):
        return False
    op = "Upsample" if node.op == "Resize" and opset < 10 else node.op
    return opset >= _attributes_need(node) and holds(op, operand_dtypes(node), opset)
