"""The products for which the rules allow a fast algorithm, and the target finds it cheaper."""

from eqsat_fusion.egraph.functions.rounding import smooth
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import Refused
from eqsat_fusion.fusion.target import Shortcut, Target


def shortcuts(snapshot: Snapshot, target: Target) -> dict[ENode, tuple[Shortcut, str]]:
    """Each with the rule that allows it."""
    found = {}
    for node, allowed in snapshot.algorithms.items():
        operands = [snapshot.classes[child] for child in node.children]
        if len(operands) < 2 or operands[1].constant is None:
            continue
        types = [operand.type for operand in operands]
        for algorithm, rule in allowed.items():
            shortcut = target.shortcut(algorithm, node.op, node.attrs, types)
            if shortcut and _may_round_otherwise(snapshot, node):
                found[node] = shortcut, rule
    return found


def _may_round_otherwise(snapshot: Snapshot, node: ENode) -> bool:
    """A sum of positive terms can come out just below zero, and a whole number just beside one."""
    try:
        smooth(snapshot.terms, node.terms[0])
    except Refused:
        return False
    return True
