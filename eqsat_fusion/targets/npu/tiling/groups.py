"""A grouped convolution as a batch of dense ones, for groups that are too large for SRAM.

A grouped Conv's tile takes whole groups. With the groups on an axis of their own, a tile may take
a part of one, and its input channels may stream.
"""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.tensor import Tensor


def with_groups_as_batches(graph: Graph) -> Graph | None:
    """A graph of primitives with its grouped convolutions batched; None if it has none."""
    grouped = [
        node
        for node in graph.nodes
        if node.attrs.get("groups", 1) > 1 and f"Batched{node.op}" in OPS
    ]

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node not in grouped:
            return repeated(node, *operands)
        (x, w), groups = operands, node.attrs["groups"]
        x, w = x.reshape(x.shape[0], groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
        y = x.apply(f"Batched{node.op}", w, **node.attrs.replace(groups=1))
        return y.reshape(node.output.shape)

    return copy_graph(graph, Graph(graph.name), visit) if grouped else None
