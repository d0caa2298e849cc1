"""Replaces the nodes of a graph that a pattern matches, in one walk."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.onnx_io.write.opsets import Target
from eqsat_fusion.simplify.building import Builder, is_op

Pattern: TypeAlias = Callable[["Rewriter", Node], Tensor | None]


class Rewriter:
    """A pattern sees each node of the table, and may give a new tensor for its output."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.shared: dict[Any, Any] = {}  # what one match made that the next can use
        self.uses: Counter[Tensor] = Counter()
        self._place: dict[Node, int] = {}

    def run(self, pattern: Pattern) -> None:
        graph, replaced = self.graph, dict[Tensor, Tensor]()
        nodes, graph.nodes = graph.live_nodes(), []
        self.uses = Counter(tensor for node in nodes for tensor in node.inputs)
        self.uses.update(tensor for _, tensor in graph.outputs)
        self._place = {node: place for place, node in enumerate(nodes)}
        self.shared = {}
        for node in nodes:
            node.inputs = tuple(replaced.get(tensor, tensor) for tensor in node.inputs)
            graph.nodes.append(node)
            count = len(graph.nodes)
            result = None if node.foreign else pattern(self, node)
            if result is None or result is node.output:
                continue
            self.uses.update(tensor for new in graph.nodes[count:] for tensor in new.inputs)
            self.uses[result] += self.uses[node.output]
            replaced[node.output] = result
            if result.producer in graph.nodes[count:]:
                result.name = node.output.name
        graph.outputs = [(name, replaced.get(tensor, tensor)) for name, tensor in graph.outputs]
        graph.nodes = graph.live_nodes()

    def inner(self, x: Tensor, *ops: str, uses: int = 1) -> Node | None:
        """The node that computes x, if it is one of `ops` and nothing else reads it."""
        return x.producer if is_op(x, *ops) and self.uses[x] == uses else None

    def builder(self, nodes: Iterable[Node]) -> Builder:
        """For what replaces these nodes."""
        ordered = sorted(nodes, key=lambda node: self._place.get(node, -1))
        origins = tuple(dict.fromkeys(name for node in ordered for name in node.origins))
        return Builder(self.graph, origins[-1] if origins else ordered[-1].name, origins)
