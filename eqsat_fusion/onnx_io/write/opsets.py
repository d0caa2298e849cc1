"""What each opset holds, and how far a node can move between opsets."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.onnx_io import protos
from eqsat_fusion.onnx_io.foreign import Lstm, OnnxOp
from eqsat_fusion.onnx_io.limits import OLDEST_OPSET
from eqsat_fusion.onnx_io.model import Model

NEWEST_OPSET = onnx.defs.onnx_opset_version()
DIALECTS = ("standard", "onnxruntime")
_BUILDER_OPSET = 13
_SWISH_OPSET = 24  # the newest that a rewrite needs, and the only one where ONNX Runtime has Swish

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
    is_asked_for: bool = True  # rather than the lowest that will do


def check_options(opset: Any, dialect: str) -> None:
    if dialect not in DIALECTS:
        raise unknown("dialect", dialect, DIALECTS)
    is_whole = isinstance(opset, int | np.integer)
    if opset is not None and not (is_whole and OLDEST_OPSET <= opset <= NEWEST_OPSET):
        raise Error(f"the opset is {opset!r}; choose one from {OLDEST_OPSET} to {NEWEST_OPSET}")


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


def highest_opset(graph: Graph) -> int:
    """The newest opset that is of use, and that all the graph's nodes can be moved to."""
    ahead = (
        version - 1
        for foreign in _foreign_ops(graph)
        for version in breaks(foreign.proto)
        if version > foreign.opsets.get("", NEWEST_OPSET)
    )
    return min([*ahead, NEWEST_OPSET, max(_SWISH_OPSET, imported_opsets(graph)[""])])


def _may_hold_zero(node: Node) -> bool:
    """Whether a Reshape's sizes must be computed; a zero among those would mean "as the input"."""
    old = node.inputs[0].shape
    symbolic = [(at, dim) for at, dim in enumerate(node.output.shape) if isinstance(dim, Symbolic)]
    return len(symbolic) > 1 and any(old[at : at + 1] != (dim,) for at, dim in symbolic)


def _attributes_need(node: Node) -> int:
    """The first opset in which one node of this op says what the attributes say."""
    attrs, x = node.attrs, node.inputs[0]
    match node.op:
        case "Reshape" if 0 in attrs["shape"] or (node.source is None and _may_hold_zero(node)):
            return 14
        case "Softmax" | "LogSoftmax" if attrs["axes"] != trailing(x.ndim, attrs["axes"]):
            return 13
        case "MaxPool" | "AveragePool" if max(attrs["dilations"]) > 1:
            return 10 if node.op == "MaxPool" else 19
        case "Slice" if set(attrs["steps"]) - {1}:
            return 10
        case "Resize" if not is_upsample(node):
            return 11
        case "Gemm" if len(node.inputs) == 2:
            return 11
        case "BatchNormalization" if len(node.inputs) == 3:
            return 14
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


def is_slow(node: Node) -> bool:
    """Whether ONNX Runtime runs this op slower than its parts, and the input did not have it."""
    return node.op == "GroupNormalization" and _is_new(node)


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
