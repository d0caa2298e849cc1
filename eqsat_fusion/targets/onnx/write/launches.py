"""How many nodes that launch work a model has, or an op becomes."""

import functools
from collections.abc import Iterable

from onnx import NodeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.ir.dims import NOMINAL_SIZE, substitute, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.targets.onnx.write.emitter import Emitter
from eqsat_fusion.targets.onnx.write.opsets import Target
from eqsat_fusion.targets.onnx.write.pool import Names
from eqsat_fusion.targets.onnx.write.spellings import spell

_FREE = frozenset({"Constant", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def count_launches(nodes: Iterable[NodeProto]) -> int:
    """The nodes other than constants and views, with those of subgraphs."""
    return sum(
        (node.op_type not in _FREE) + sum(count_launches(g.node) for g in protos.subgraphs(node))
        for node in nodes
    )


def at_nominal_sizes(value: tuple) -> tuple:
    return substitute(value, dict.fromkeys(symbols(value), NOMINAL_SIZE))


@functools.lru_cache(maxsize=4096)
def launches_of(op: str, attrs: Attrs, types: tuple[TensorType, ...], target: Target) -> int | None:
    """The launches that an op of the table is written as; None if it cannot be written."""
    scratch, out = Graph(), Emitter(target, Names())
    for operand in types:
        tensor = scratch.add_input("x", TensorType(at_nominal_sizes(operand.shape), operand.dtype))
        out.bind(tensor, tensor.name)
    sized = dict(zip(attrs, at_nominal_sizes(tuple(attrs.values())), strict=True))
    try:
        spell(out, scratch.add(op, scratch.inputs, sized).producer)
    except Error:
        return None
    return count_launches(out.nodes)
