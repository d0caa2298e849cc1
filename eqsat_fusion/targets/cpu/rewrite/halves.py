"""Computes half precision in float32, from a kernel's loads to its stores."""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, HALVES, widened
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import is_conversion

COPYING = (Kind.VIEW, Kind.MOVE, Kind.GATHER)
# By name: a body does not show that it jumps, so that the last bit of an operand matters.
STEPPED = ("Floor", "Ceil", "Round", "Sign", "Mod")


def in_single_precision(graph: Graph, is_exact: bool) -> Graph:
    """Only Casts, stores and decisions then round. If `is_exact`, each op's result does."""
    unrounded: dict[Tensor, Tensor] = {}  # by the tensors of `graph`

    def visit(node: Node, *operands: Tensor) -> Tensor:
        dtype = node.output.dtype
        # A decision must come out the same on a stored value and on one that is computed again.
        decides = dtype not in FLOATS or node.op in STEPPED
        precise = operands if decides else [*map(unrounded.get, node.inputs, operands)]
        if is_conversion(node):
            return precise[0].astype(dtype)
        is_copy = node.spec.kind in COPYING and not any(x in unrounded for x in node.inputs)
        # A user's function may name the dtypes that it was given.
        if is_copy or node.spec.digest or not any(x.dtype in HALVES for x in operands):
            return repeated(node, *operands)
        single = repeated(node, *(x.astype(widened(x.dtype)) for x in precise))
        if dtype in HALVES and not is_exact:
            unrounded[node.output] = single
        return single.astype(dtype)

    # The parts of a composite op round as the op table says.
    return rewritten(primitives(graph) if is_exact else graph, visit)
