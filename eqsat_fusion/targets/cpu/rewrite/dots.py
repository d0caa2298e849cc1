"""Gives integer products the operands that the host's dot products take."""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.basics import padded_axis, rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import depth_axis, is_integer_product
from eqsat_fusion.targets.cpu.rewrite.winograd import by_winograd, suits_winograd
from eqsat_fusion.targets.host import Core

# The terms that one lane adds at once: of unsigned by signed bytes under VNNI, or of 16 bits.
QUADS, PAIRS = 4, 2


def dot_terms(node: Node, core: Core) -> int:
    """For an integer product. Without VNNI a sum of bytes would saturate, so it takes pairs."""
    is_mixed = {x.dtype.name for x in node.inputs} == {"uint8", "int8"}
    return QUADS if core.has_vnni and is_mixed else PAIRS


def in_dot_products(graph: Graph, core: Core) -> Graph:
    """The left operand is widened beforehand, and zeros fill the last pair or quad."""

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if not is_integer_product(node):
            return repeated(node, *operands)
        (left, right), terms = operands, dot_terms(node, core)
        if terms == PAIRS and suits_winograd(node):
            return by_winograd(node, left, right)
        if terms == PAIRS:
            left = left.astype("int16")
        depth = node.description.extents[-1]
        missing = -depth % terms if is_fixed(depth) else 0
        if missing and node.attrs.get("groups", 1) == 1:
            left = padded_axis(left, depth_axis(node, 0), 0, missing, 0)
            right = padded_axis(right, depth_axis(node, 1), 0, missing, 0)
        return repeated(node, left, right)

    return rewritten(primitives(graph), visit)
