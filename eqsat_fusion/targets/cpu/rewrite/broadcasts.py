"""Makes an Expand of each broadcast that only the sizes at run time decide."""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import is_matmul


def with_explicit_broadcasts(graph: Graph) -> Graph:
    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node.spec.kind is not Kind.ELEMENTWISE and not is_matmul(node):
            return repeated(node, *operands)
        expanded = []
        for x, maps in zip(operands, node.description.maps, strict=True):
            shape = tuple(
                size if access.axis is None else node.output.shape[access.axis]
                for access, size in zip(maps, x.shape, strict=True)
            )
            expanded.append(x if shape == x.shape else x.apply("Expand", shape=shape))
        return repeated(node, *expanded)

    return rewritten(graph, visit)
