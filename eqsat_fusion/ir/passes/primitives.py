"""Expands composite ops (Gemm, Softmax, the norms, a Conv's bias) into primitive ones."""

from collections.abc import Sequence

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.passes.copying import copy_graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs


def add_primitives(graph: Graph, op: str, inputs: Sequence[Tensor], attrs: Attrs) -> Tensor:
    """Append `op` to the graph as ops that have a description of their own."""
    first = len(graph.nodes)
    result = OPS[op].expand(attrs, *inputs)
    if result is None:
        return graph.add(op, inputs, attrs)
    # The expansion may hold composite ops in turn.
    drafted = graph.nodes[first:]
    del graph.nodes[first:]
    final: dict[Tensor, Tensor] = {}
    for node in drafted:
        operands = [final.get(tensor, tensor) for tensor in node.inputs]
        final[node.output] = add_primitives(graph, node.op, operands, node.attrs)
    return final.get(result, result)


def primitives(graph: Graph) -> Graph:
    """A graph of table ops, in primitives. Its inputs and outputs keep their names and order."""
    result = Graph(graph.name)

    def visit(node: Node, *operands: Tensor) -> Tensor:
        copy = add_primitives(result, node.op, operands, node.attrs)
        return copy if node.output.name in result.tensors else copy.named(node.output.name)

    return copy_graph(graph, result, visit)
