"""The e-nodes that kernels are built from, in order, and who reads each class."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.extract import Choice, Infeasible, Problem, extract
from eqsat_fusion.ir.ops import OPS, Kind

# One of these does the work of the formula that it was recognised in, in fewer steps. They go
# by name, since what sets them apart is that rules recognise them, and not what they compute.
FUNCTIONS = frozenset(
    {
        *("Gelu", "Swish", "HardSwish", "Mish", "Sigmoid", "Softplus", "HardSigmoid"),
        *("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"),
        "GroupNormalization",
    }
)


def kind_of(node: ENode) -> Kind | None:
    """None for a foreign op and for its outputs."""
    return OPS[node.op].kind if node.op in OPS and not node.is_foreign else None


def is_reduction(node: ENode) -> bool:
    return kind_of(node) is Kind.REDUCTION


def is_alias(node: ENode) -> bool:
    """A Reshape, which gives its operand's storage another shape."""
    return kind_of(node) is Kind.VIEW and OPS[node.op].keeps_order


def is_statistics(node: ENode) -> bool:
    """By name: the first half of a norm or a quantisation, whose second reads the operand again."""
    return node.op in ("Moments", "DynamicRange")


class Forms:
    """`nodes` lists each class that the roots may need, children first as far as cycles allow.

    They are taken from `admitted`, and none of those of `including` is left out.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        roots: Iterable[int],
        admitted: Collection[ENode],
        including: Forms | None = None,
    ) -> None:
        self.snapshot = snapshot
        self.roots = tuple(root for root in dict.fromkeys(roots) if snapshot.classes[root].nodes)
        self._admitted = computable(snapshot, admitted)
        self._shortest = greedy_program(snapshot, self._admitted, self.roots, _length)
        usable = self._reachable(including.nodes if including else {})
        self.position = {eclass: at for at, eclass in enumerate(_ordered(usable))}
        self.nodes: dict[int, list[ENode]] = {eclass: usable[eclass] for eclass in self.position}
        self.node_set = {node for nodes in self.nodes.values() for node in nodes}
        # Sharing is judged in the shortest program; a class outside it counts all its readers.
        self.readers: dict[int, set[int]] = defaultdict(set)
        for eclass, nodes in self.nodes.items():
            for node in nodes:
                for child in node.children:
                    if self._shortest.get(eclass) is node or child not in self._shortest:
                        self.readers[child].add(eclass)
        self.uses = {eclass: max(1, len(readers)) for eclass, readers in self.readers.items()}
        for root in self.roots:
            self.uses[root] = len(self.readers[root]) + 1
        self.shared = frozenset(eclass for eclass, uses in self.uses.items() if uses > 1)
        self._storage: dict[int, int] = {}
        for eclass, nodes in self.nodes.items():
            for node in nodes:
                if is_alias(node):
                    self._storage[eclass] = self.storage(node.children[0])

    def storage(self, eclass: int) -> int:
        """The class that this one is a Reshape of, or else itself."""
        return self._storage.get(eclass, eclass)

    def is_needed(self, eclass: int) -> bool:
        """Whether the shortest program computes this class."""
        return eclass in self._shortest

    def is_parameter(self, eclass: int) -> bool:
        """Whether it is one number, such as a scale, which costs nothing to compute again."""
        return all(size == 1 for size in self.snapshot.classes[eclass].type.shape)

    def unlike(self, other: Forms) -> set[int]:
        """The classes whose nodes or readers differ there, and those that close a cycle."""
        renewed = {
            eclass
            for eclass, nodes in self.nodes.items()
            if set(nodes) != set(other.nodes.get(eclass, ()))
        }
        return renewed | {
            eclass
            for eclass, nodes in self.nodes.items()
            if self.readers[eclass] != other.readers.get(eclass, set())
            or self.is_needed(eclass) != other.is_needed(eclass)
            or not renewed.isdisjoint(self.readers[eclass])
            or any(
                forms.position.get(child, -1) >= forms.position.get(eclass, 0)
                for forms in (self, other)
                for node in nodes
                for child in node.children
            )
        }

    def recognised(self) -> Counter[str]:
        """The functions that the rules found spelled out, by op."""
        nodes = (node for eclass in self.snapshot.classes for node in eclass.nodes)
        given = {(n.op, n.children[0], n.attrs) for n in nodes if n.source and n.op in FUNCTIONS}
        found = {
            (n.op, n.children[0], n.attrs) for n in self._shortest.values() if n.op in FUNCTIONS
        }
        # By number, since a rule may move one of the model's own to another operand.
        return Counter(sorted(op for op, *_ in found)) - Counter(op for op, *_ in given)

    def depends_on(self, eclass: int, other: int) -> bool:
        floor = self.position[other]
        stack, seen = [eclass], {eclass}
        while stack:
            current = stack.pop()
            if current == other:
                return True
            if self.position.get(current, -1) > floor:
                below = {child for node in self.nodes[current] for child in node.children}
                stack += below - seen
                seen |= below
        return False

    def _reachable(self, included: Mapping[int, list[ENode]]) -> dict[int, list[ENode]]:
        usable: dict[int, list[ENode]] = {}
        stack = list(self.roots)
        while stack:
            eclass = stack.pop()
            if eclass not in usable and self.snapshot.classes[eclass].nodes:
                nodes = [*self._without_spelled_out(eclass), *included.get(eclass, ())]
                usable[eclass] = list(dict.fromkeys(nodes))
                stack += [child for node in usable[eclass] for child in node.children]
        return usable

    def _without_spelled_out(self, eclass: int) -> list[ENode]:
        """The class's nodes, less the formulas that spell out a function which was recognised."""
        admitted, shortest = self._admitted, self._shortest.get(eclass)
        distinct: dict[Any, ENode] = {}
        for node in [*filter(None, [shortest]), *admitted[eclass]]:
            # By name: a scalar body does not say that it commutes.
            operands = sorted(node.children) if node.op in ("Add", "Mul") else node.children
            distinct.setdefault((node.op, node.attrs, *operands), node)
        nodes = [node for node in distinct.values() if eclass not in node.children]
        functions = [node for node in nodes if node.op in FUNCTIONS]
        if not functions and shortest is not None and shortest.source is None:
            functions = [
                n for c in shortest.children for n in admitted.get(c, ()) if n.op in FUNCTIONS
            ]
            functions += [shortest] * bool(functions)
        if not functions:
            return nodes
        arguments = {child for function in functions for child in function.children}
        names = {function.op for function in functions}

        def is_operand(child: int) -> bool:
            forms = admitted.get(child, ())
            return child in arguments or not forms or any(node.op in names for node in forms)

        return [
            node
            for node in nodes
            if node is shortest
            or node.source is None
            or kind_of(node) is not Kind.ELEMENTWISE
            or all(map(is_operand, node.children))
        ]


def _length(node: ENode) -> float:
    """For a program of few ops, which keeps to the input's own nodes where it can."""
    return (0.25 if is_alias(node) else 1) + 0.01 * (node.source is None)


def greedy_program(
    snapshot: Snapshot,
    nodes: Mapping[int, list[ENode]],
    roots: tuple[int, ...],
    cost: Callable[[ENode], float],
) -> dict[int, ENode]:
    """A node for each class that a cheap program needs. Empty if none has a finite cost."""
    classes = snapshot.classes
    costs = ((node, cost(node)) for options in nodes.values() for node in options)
    priced = [(node, price) for node, price in costs if price < math.inf]
    choices = [
        Choice(node.eclass, price, tuple(child for child in node.children if classes[child].nodes))
        for node, price in priced
    ]
    if not roots:
        return {}
    try:
        chosen = extract(Problem(choices, roots), "greedy").choices
    except Infeasible:
        return {}
    return {eclass: priced[index][0] for eclass, index in chosen.items()}


def computable(snapshot: Snapshot, admitted: Collection[ENode]) -> dict[int, list[ENode]]:
    """The admitted nodes by class, less those with an operand that no admitted node can make."""
    nodes = {
        index: [node for node in eclass.nodes if node in admitted]
        for index, eclass in enumerate(snapshot.classes)
        if eclass.nodes
    }
    lost = nodes.keys() - _grounded(nodes)
    return {
        eclass: [node for node in options if lost.isdisjoint(node.children)]
        for eclass, options in nodes.items()
        if eclass not in lost
    }


def _grounded(nodes: dict[int, list[ENode]]) -> list[int]:
    """The classes in an order in which each has some node that reads only earlier ones."""
    missing: dict[ENode, int] = {}
    waiting: dict[int, list[ENode]] = defaultdict(list)
    for eclass in sorted(nodes):
        for node in nodes[eclass]:
            children = {child for child in node.children if child in nodes}
            missing[node] = len(children)
            for child in children:
                waiting[child].append(node)
    ready = deque(node for node, count in missing.items() if not count)
    order: dict[int, None] = {}
    while ready:
        eclass = ready.popleft().eclass
        if eclass not in order:
            order[eclass] = None
            for node in waiting[eclass]:
                missing[node] -= 1
                if not missing[node]:
                    ready.append(node)
    return list(order)


def _ordered(nodes: dict[int, list[ENode]]) -> list[int]:
    """Puts before a class all the children of all its nodes that can be had without it."""
    placed: dict[int, None] = {}

    def is_ready(node: ENode) -> bool:
        return all(child in placed or child not in nodes for child in node.children)

    for start in _grounded(nodes):
        stack, opened = [start], set()
        while stack:
            eclass = stack.pop()
            if eclass < 0:
                if any(map(is_ready, nodes[~eclass])):
                    placed[~eclass] = None
            elif eclass in nodes and eclass not in placed and eclass not in opened:
                opened.add(eclass)
                stack.append(~eclass)
                stack += [child for node in nodes[eclass] for child in node.children]
    return list(placed)
