"""The e-nodes that kernels are built from, in order, and who reads each class."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.extract import Choice, Problem, extract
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
    """By name: rules split this half off a norm, and the other half reads its operand again."""
    return node.op == "Moments"


class Forms:
    """`nodes` lists each class that the roots may need, children first as far as cycles allow."""

    def __init__(self, snapshot: Snapshot, roots: Iterable[int]) -> None:
        self.snapshot = snapshot
        self.roots = tuple(root for root in dict.fromkeys(roots) if snapshot.classes[root].nodes)
        self._shortest = _shortest_forms(snapshot, self.roots)
        usable = self._reachable()
        self.position = {eclass: at for at, eclass in enumerate(_ordered(usable))}
        self.nodes = {eclass: usable[eclass] for eclass in self.position}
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

    def _reachable(self) -> dict[int, list[ENode]]:
        usable: dict[int, list[ENode]] = {}
        stack = list(self.roots)
        while stack:
            eclass = stack.pop()
            if eclass not in usable and self.snapshot.classes[eclass].nodes:
                usable[eclass] = self._without_spelled_out(eclass)
                stack += [child for node in usable[eclass] for child in node.children]
        return usable

    def _without_spelled_out(self, eclass: int) -> list[ENode]:
        """The class's nodes, less the formulas that spell out a function which was recognised."""
        classes, shortest = self.snapshot.classes, self._shortest.get(eclass)
        distinct: dict[Any, ENode] = {}
        for node in [*filter(None, [shortest]), *classes[eclass].nodes]:
            # By name: a scalar body does not say that it commutes.
            operands = sorted(node.children) if node.op in ("Add", "Mul") else node.children
            distinct.setdefault((node.op, node.attrs, *operands), node)
        nodes = [node for node in distinct.values() if eclass not in node.children]
        functions = [node for node in nodes if node.op in FUNCTIONS]
        if not functions and shortest is not None and shortest.source is None:
            functions = [
                n for c in shortest.children for n in classes[c].nodes if n.op in FUNCTIONS
            ]
            functions += [shortest] * bool(functions)
        if not functions:
            return nodes
        arguments = {child for function in functions for child in function.children}
        names = {function.op for function in functions}

        def is_operand(child: int) -> bool:
            forms = classes[child].nodes
            return child in arguments or not forms or any(node.op in names for node in forms)

        return [
            node
            for node in nodes
            if node is shortest
            or node.source is None
            or kind_of(node) is not Kind.ELEMENTWISE
            or all(map(is_operand, node.children))
        ]


def _shortest_forms(snapshot: Snapshot, roots: tuple[int, ...]) -> dict[int, ENode]:
    """A program of few ops, which keeps to the input's own nodes where it can."""
    classes = snapshot.classes
    nodes = [node for eclass in classes for node in eclass.nodes]
    choices = [
        Choice(
            node.eclass,
            (0.25 if is_alias(node) else 1) + 0.01 * (node.source is None),
            tuple(child for child in node.children if classes[child].nodes),
        )
        for node in nodes
    ]
    if not roots:
        return {}
    chosen = extract(Problem(choices, roots), "greedy").choices
    return {eclass: nodes[index] for eclass, index in chosen.items()}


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
