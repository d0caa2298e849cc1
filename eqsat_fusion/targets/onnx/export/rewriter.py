"""Replaces the nodes of a graph that a pattern matches, in one walk."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from eqsat_fusion.frontends.onnx.protos import ALLOWZERO_OPSET
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.onnx.export.building import NodeBuilder
from eqsat_fusion.targets.onnx.export.quantised import quantised_tensors
from eqsat_fusion.targets.onnx.write.opsets import Target, may_hold_zero

Pattern: TypeAlias = Callable[["Rewriter", Node], Tensor | None]


class Rewriter:
    """Each pattern in turn sees a node of the table, until one gives a new tensor for it."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self._quantised, nodes = quantised_tensors(graph), graph.live_nodes()
        self.uses = Counter(tensor for node in nodes for tensor in node.inputs)
        self.uses.update(tensor for _, tensor in graph.outputs)
        self.stored = {tensor.constant: tensor for tensor in self.uses}
        self._place = {node: place for place, node in enumerate(nodes)}
        # Of the nodes that one node of the file became, the last with each op.
        self.last_part = {(id(node.source), node.op): node for node in nodes}

    def run(self, patterns: Sequence[Pattern]) -> None:
        graph, replaced = self.graph, dict[Tensor, Tensor]()
        graph.nodes = []
        for node in self._place:
            node.inputs = tuple(replaced.get(tensor, tensor) for tensor in node.inputs)
            graph.nodes.append(node)
            count = len(graph.nodes)
            results = (pattern(self, node) for pattern in (patterns if self._is_free(node) else ()))
            result = next((x for x in results if x is not None), None)
            if result is None:
                continue
            self.uses.update(tensor for new in graph.nodes[count:] for tensor in new.inputs)
            self.uses[result] += self.uses[node.output]
            replaced[node.output] = result
            if result.producer in graph.nodes[count:]:
                result.name = node.output.name
        graph.outputs = [(name, replaced.get(tensor, tensor)) for name, tensor in graph.outputs]
        graph.nodes = graph.live_nodes()

    def inner(self, x: Tensor, *ops: str) -> Node | None:
        """The node that computes x, if it is one of `ops` and nothing else reads it."""
        node = x.producer
        return (
            node if node and node.op in ops and self.uses[x] == 1 and self._is_free(node) else None
        )

    def _is_free(self, node: Node) -> bool:
        return node.foreign is None and self._quantised.isdisjoint((*node.inputs, *node.outputs))

    def can_reshape(self, old: Shape, new: Shape) -> bool:
        """Whether a new Reshape is right for empty tensors too."""
        return self.target.opset >= ALLOWZERO_OPSET or not may_hold_zero(old, new)

    def builder(self, nodes: Iterable[Node]) -> NodeBuilder:
        """For what replaces these nodes."""
        ordered = sorted(nodes, key=lambda node: self._place.get(node, -1))
        origins = tuple(dict.fromkeys(name for node in ordered for name in node.origins))
        return NodeBuilder(self.graph, origins[-1] if origins else ordered[-1].name, origins)
