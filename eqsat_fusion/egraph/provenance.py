"""What a choice of e-nodes stands for, and what it relies on."""

from collections.abc import Mapping

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.ir.graph import Node


def origins(snapshot: Snapshot, chosen: Mapping[int, ENode]) -> dict[ENode, tuple[str, ...]]:
    """The names of the input nodes that each chosen e-node stands for, in the graph's order.

    An e-node whose value the input graph never held, such as a norm's statistics, stands for what
    its consumers stand for.
    """
    place = {node: index for index, node in enumerate(snapshot.graph.nodes)}
    covered = {node: _replaced(snapshot, chosen, node) for node in chosen.values()}
    for node in [node for node, found in covered.items() if found]:
        stack, seen = list(node.children), set()
        while stack:
            child = stack.pop()
            is_new = child in chosen and not snapshot.classes[child].tensors
            if is_new and child not in seen and not chosen[child].is_foreign:
                seen.add(child)
                covered[chosen[child]] |= covered[node]
                stack += chosen[child].children
    return {
        node: tuple(
            dict.fromkeys(
                name for each in sorted(found, key=place.__getitem__) for name in each.origins
            )
        )
        for node, found in covered.items()
    }


def _replaced(snapshot: Snapshot, chosen: Mapping[int, ENode], node: ENode) -> set[Node]:
    if node.source is not None and node.is_foreign:
        return {node.source}
    found: set[Node] = set()
    stack = list(snapshot.classes[node.eclass].tensors)
    while stack:
        producer = stack.pop().producer
        if producer is not None and producer.foreign is None and producer not in found:
            found.add(producer)
            stack += [
                tensor
                for tensor in producer.inputs
                if snapshot.class_of[tensor] not in chosen
                and snapshot.classes[snapshot.class_of[tensor]].constant is None
            ]
    return found


def rules_used(snapshot: Snapshot, chosen: Mapping[int, ENode]) -> set[str]:
    """The rules that made the chosen e-nodes, or let one stand where another operand was."""
    used = {rule for node in chosen.values() for rule in node.rules}
    outputs = [tensor for _, tensor in snapshot.graph.outputs if tensor in snapshot.term_of]
    uses = [(snapshot.term_of[tensor], snapshot.class_of[tensor]) for tensor in outputs]
    for node in chosen.values():
        uses += zip(node.terms[1:], node.children, strict=False)
    for term, eclass in uses:
        is_computed = eclass in chosen and chosen[eclass].terms
        other = chosen[eclass].terms[0] if is_computed else snapshot.classes[eclass].term
        if other is not None:
            used.update(snapshot.terms.reasons.between(term, other))
    return used
