"""Computes half precision in float32, in a kernel and from one kernel to the next."""

from typing import NamedTuple

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, FLOATS, HALVES, TensorType, widened
from eqsat_fusion.targets.cpu.rewrite.basics import SharingGraph
from eqsat_fusion.targets.cpu.rewrite.forms import is_conversion

COPYING = (Kind.VIEW, Kind.MOVE, Kind.GATHER)
# By name: a body does not show that it jumps, so that the last bit of an operand matters.
STEPPED = ("Floor", "Ceil", "Round", "Sign", "Mod")


class Unrounded(NamedTuple):
    """By position, a kernel's half-precision inputs that come as float32, and outputs that may."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def in_single_precision(graph: Graph, is_exact: bool, wide: Unrounded) -> Graph:
    """Only Casts, other outputs and decisions then round. If `is_exact`, each op's result does."""
    # The parts of a composite op round as the op table says.
    graph, result = primitives(graph) if is_exact else graph, SharingGraph()
    unrounded: dict[Tensor, Tensor] = {}  # by the tensors of `graph`
    copies: dict[Tensor, Tensor] = {}
    for at, x in enumerate(graph.inputs):
        given = result.add_input(
            x.name, TensorType(x.shape, FLOAT32) if at in wide.inputs else x.type
        )
        copies[x] = given.astype(x.dtype)
        if at in wide.inputs:
            unrounded[x] = given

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

    copy_graph(graph, result, visit, copies)
    for at in wide.outputs:
        name, rounded = result.outputs[at]
        result.outputs[at] = name, unrounded.get(graph.outputs[at][1], rounded)
    return result
