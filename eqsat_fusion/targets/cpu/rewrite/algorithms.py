"""Puts the fast algorithms that a plan has chosen in the place of a kernel's products."""

from collections.abc import Mapping, Sequence

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops.norms import per_channel
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.cpu.rewrite.bilinear import Bilinear
from eqsat_fusion.targets.cpu.rewrite.strassen import Strassen
from eqsat_fusion.targets.cpu.rewrite.winograd import Winograd

# By the names that rules give them, and then by op.
ALGORITHMS: Mapping[tuple[str, str], Sequence[Bilinear]] = {
    ("winograd", "Conv"): [Winograd(*tile) for tile in ((2, 2), (4, 2), (2, 4), (4, 4))],
    ("strassen", "MatMul"): [Strassen()],
}


def by_algorithms(graph: Graph, chosen: tuple[tuple[int, Bilinear], ...]) -> Graph:
    """For the nodes at these places. Their prepared weights are further inputs, in that order."""
    result = Graph()
    copies = {x: result.add_input(x.name, x.type) for x in graph.inputs}
    replaced = {}
    for place, algorithm in chosen:
        weights = graph.nodes[place].inputs[1]
        types = (TensorType(shape, weights.dtype) for shape in algorithm.shapes(weights.type.sizes))
        replaced[graph.nodes[place]] = algorithm, [result.add_input("w", each) for each in types]

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node not in replaced:
            return repeated(node, *operands)
        (algorithm, prepared), (x, _, *bias) = replaced[node], operands
        y = algorithm.product(node, x, *prepared)
        return y + per_channel(y, *bias)[0] if bias else y

    return copy_graph(graph, result, visit, copies)
