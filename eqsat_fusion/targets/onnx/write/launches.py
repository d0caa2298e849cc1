"""How many nodes that launch work a model has, and which nodes an op becomes."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import NodeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.ir.dims import Dim, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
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


class Written(NamedTuple):
    """What an op of the table becomes in a file."""

    steps: tuple[Node, ...]  # the ops of the table that each became a node
    helpers: int  # the other nodes; a vector of symbolic sizes counts as one, as layers share them


class _Draft(Emitter):
    def __init__(self, target: Target) -> None:
        super().__init__(target, Names())
        self.steps: list[Node] = []
        self._count = 0

    def bind(self, tensor: Tensor, name: str) -> None:
        super().bind(tensor, name)
        if tensor.producer is not None and len(self.nodes) > self._count:
            self.steps.append(tensor.producer)
            self._count = len(self.nodes)

    def shape(self, dims: Sequence[Dim]) -> str:
        return self.emit("Shape", "x") if symbols(tuple(dims)) else super().shape(dims)


@functools.lru_cache(maxsize=4096)
def written(op: str, attrs: Attrs, types: tuple[TensorType, ...], target: Target) -> Written | None:
    """None if the op cannot be written."""
    scratch, out = Graph(), _Draft(target)
    for operand in types:
        tensor = scratch.add_input("x", operand)
        out.bind(tensor, tensor.name)
    try:
        result = scratch.add(op, scratch.inputs, attrs)
        out.bind(result, spell(out, result.producer))
    except Error:
        return None
    return Written(tuple(out.steps), len(out.nodes) - len(out.steps))
