"""The forms that an integer product leaves no place for in a plan.

They compute the same product on wider operands, and would only crowd its kernels out.
"""

import functools

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.forms import computable, kind_of
from eqsat_fusion.ir.ops import OPS, Kind

MOST_POST_OPS = 4  # between a product and its real value: a correction, a scale, a bias, a Cast


def without_superseded(snapshot: Snapshot, nodes: set[ENode]) -> set[ENode]:
    """Those that stay. All do, if some class could otherwise not be computed from them."""
    kept = nodes - _superseded(snapshot, nodes)
    is_enough = (
        kept == nodes or computable(snapshot, kept).keys() == computable(snapshot, nodes).keys()
    )
    return kept if is_enough else nodes


def _superseded(snapshot: Snapshot, admitted: set[ENode]) -> set[ENode]:
    classes = [[node for node in each.nodes if node in admitted] for each in snapshot.classes]

    @functools.cache
    def is_post_op(node: ENode, depth: int) -> bool:
        """Whether rules made it, and the ops before it, to finish an integer product."""
        if node.source is not None or kind_of(node) is not Kind.ELEMENTWISE or not depth:
            return False
        return any(
            (kind_of(inner) is Kind.CONTRACTION and OPS[inner.op].is_quantised)
            or is_post_op(inner, depth - 1)
            for inner in classes[node.children[0]]
        )

    found: set[ENode] = set()
    for nodes in classes:
        # By name: a requantisation is a dequantisation and this op in one.
        has_one_step = any(node.op == "Requantize" for node in nodes)
        found.update(node for node in nodes if has_one_step and node.op == "QuantizeLinear")
        products = [node for node in nodes if kind_of(node) is Kind.CONTRACTION]
        if products and any(is_post_op(node, MOST_POST_OPS) for node in nodes):
            found.update(products)
    return found
