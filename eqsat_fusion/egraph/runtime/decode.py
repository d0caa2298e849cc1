"""The saturated terms as e-classes: those that the graph's tensors reach, operands first."""

from eqsat_fusion.egraph.snapshot import EClass, ENode, Snapshot
from eqsat_fusion.egraph.store.terms import Terms
from eqsat_fusion.ir.tensor import Tensor


def snapshot_of(terms: Terms, term_of: dict[Tensor, int], snapshot: Snapshot) -> None:
    """Fill in the snapshot's classes."""
    number_of: dict[int, int] = {}
    for leader in _reached(terms, list(term_of.values())):
        number_of[leader] = len(snapshot.classes)
        snapshot.classes.append(EClass(terms[leader].type))
    for leader, number in number_of.items():
        eclass = snapshot.classes[number]
        if (leaf := _leaf(terms, leader)) is not None:
            eclass.input, eclass.constant = terms[leaf].input, terms[leaf].constant
            eclass.term = leaf
            continue
        distinct: dict[object, ENode] = {}
        for member in sorted(terms.members(leader)):
            term = terms[member]
            children = tuple(number_of[terms.find(child)] for child in term.children)
            key = (term.op or "", term.attrs, children)
            if number not in children and key not in distinct:
                node = distinct[key] = ENode(*key, number, term.source, term.rules, born=term.born)
                node.terms = (member, *term.children)
        eclass.nodes = list(distinct.values())
    for tensor, term_number in term_of.items():
        snapshot.class_of[tensor] = number_of[terms.find(term_number)]
        snapshot.classes[snapshot.class_of[tensor]].tensors.append(tensor)
    snapshot.terms, snapshot.term_of = terms, term_of


def _leaf(terms: Terms, leader: int) -> int | None:
    return min(
        (member for member in terms.members(leader) if terms[member].op is None), default=None
    )


def _reached(terms: Terms, roots: list[int]) -> list[int]:
    def operands(leader: int) -> list[int]:
        if _leaf(terms, leader) is not None:
            return []
        members = sorted(terms.members(leader))
        return [terms.find(child) for member in members for child in terms[member].children]

    order: list[int] = []
    seen: set[int] = set()
    stack = [(-1, iter([terms.find(root) for root in roots]))]
    while stack:
        child = next((child for child in stack[-1][1] if child not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(operands(child))))
    return order[:-1]
