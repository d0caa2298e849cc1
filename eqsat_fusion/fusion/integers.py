"""The forms that an integer product leaves no place for in a plan.

They compute the same product on wider operands, and would only crowd its kernels out.
"""

import functools

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.forms import kind_of
from eqsat_fusion.ir.ops import OPS, Kind

MOST_POST_OPS = 4  # between a product and its real value: a correction, a scale, a bias, a Cast


def superseded(snapshot: Snapshot) -> set[ENode]:
    @functools.cache
    def is_post_op(node: ENode, depth: int) -> bool:
        """Whether rules made it, and the ops before it, to finish an integer product."""
        if node.source is not None or kind_of(node) is not Kind.ELEMENTWISE or not depth:
            return False
        return any(
            (kind_of(inner) is Kind.CONTRACTION and OPS[inner.op].is_quantised)
            or is_post_op(inner, depth - 1)
            for inner in snapshot.classes[node.children[0]].nodes
        )

    found: set[ENode] = set()
    for eclass in snapshot.classes:
        # By name: a requantisation is a dequantisation and this op in one.
        has_one_step = any(node.op == "Requantize" for node in eclass.nodes)
        found.update(node for node in eclass.nodes if has_one_step and node.op == "QuantizeLinear")
        products = [node for node in eclass.nodes if kind_of(node) is Kind.CONTRACTION]
        if products and any(is_post_op(node, MOST_POST_OPS) for node in eclass.nodes):
            found.update(products)
    return found
