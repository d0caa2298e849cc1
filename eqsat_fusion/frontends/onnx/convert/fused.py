"""Reads a fused op as a formula on tensors. An export keeps the node, for its own kernel."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.importer.scope import Inexpressible, Site
from eqsat_fusion.frontends.onnx.protos import nested_nodes
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import INT64, widened

Formula: TypeAlias = Callable[..., Sequence[Tensor | None]]

_FUSED: set[str] = set()


class Misfit(Error):
    """Operands that no runtime takes. A formula's other errors only keep the node opaque."""


def converts_fused(op: str, **unread: Any) -> Callable[[Formula], Formula]:
    """A formula takes the site, the inputs by position and the attributes by keyword.

    A node with any others stays opaque, unless they are attributes at their values in `unread`.
    """

    def register(formula: Formula) -> Formula:
        @converts(op)
        def convert(site: Site) -> Sequence[Tensor | None]:
            site.require(not site.run.is_export, "runtimes have a kernel for it")
            try:
                return _imported(site, *_drafted(site, formula, unread))
            except Inexpressible as kept:  # its types are those of a part
                raise Inexpressible(kept.reason) from None
            except Misfit:
                raise
            except Error as error:
                raise Inexpressible(f"its operands have no form that is read: {error}") from None

        _FUSED.add(op.rpartition(".")[2])
        return formula

    return register


def is_fused(node: NodeProto | None) -> bool:
    return node is not None and node.op_type in _FUSED


def holds_fused(model: Model) -> bool:
    nodes = nested_nodes(model.content.graph.node) if isinstance(model.content, ModelProto) else ()
    return any(map(is_fused, nodes))


def _drafted(
    site: Site, formula: Formula, unread: dict[str, Any]
) -> tuple[Graph, list[Tensor | None]]:
    """The formula in a graph of its own, so that a refusal leaves nothing behind."""
    draft, parameters = Graph(), list(inspect.signature(formula).parameters.values())[1:]
    slots = [each for each in parameters if each.kind is each.POSITIONAL_ONLY]
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    attrs = {key: value for key, value in site.attrs.items() if value != unread.get(key)}
    for key in attrs:
        site.require(key in keywords, f"its attribute {key} is not read")
    for at in range(len(slots), len(site.inputs)):
        site.require(site.inputs[at] is None, f"its input number {at} is not read")
    operands = [site.input(at) for at in range(len(slots))]
    given = {*attrs, *(each.name for each, x in zip(slots, operands, strict=True) if x is not None)}
    for each in parameters:
        site.require(each.default is not each.empty or each.name in given, f"it has no {each.name}")
    inputs = [None if x is None else draft.add_input(x.name, x.type) for x in operands]
    results = dict(enumerate(formula(site, *inputs, **attrs)))
    used = [name in site.scope.used for name in site.proto.output]
    for at, is_used in enumerate(used):
        site.require(not is_used or results.get(at) is not None, f"its output number {at} is used")
    return draft, [results[at] if is_used else None for at, is_used in enumerate(used)]


def _imported(site: Site, draft: Graph, results: list[Tensor | None]) -> list[Tensor | None]:
    """Parts that an earlier node has too are shared: all layers have one mask."""
    copies, shared = dict(zip(draft.inputs, site.operands, strict=True)), site.scope.shared

    def once(key: Hashable, make: Callable[..., Tensor], *operands: Any, **attrs: Any) -> Tensor:
        if key not in shared:
            shared[key] = [make(*operands, **attrs)]
        return shared[key][0]

    def copy(x: Tensor) -> Tensor:
        if x.constant is None:
            return copies[x]
        return once((x.type, x.constant.value().tobytes()), site.constant, x.constant)

    draft.outputs = [(x.name, x) for x in results if x is not None]
    for node in draft.live_nodes():
        operands = [copy(x) for x in node.inputs]
        key = (node.op, node.attrs, *operands)
        copies[node.output] = once(key, site.add, node.op, *operands, **node.attrs)
    return [None if x is None else copy(x) for x in results]


def wide(x: Tensor) -> Tensor:
    """A fused op in half precision rounds only its results."""
    return x.astype(widened(x.dtype))


def counting(graph: Graph, count: Dim, start: Dim = 0) -> Tensor:
    """So many whole numbers, from `start` on."""
    step = graph.add_constant(None, Constant.of(np.array(1, INT64)))
    return step.apply("Iota", start=start, size=count)
