"""Reductions that keep the optimum. Each maps a `Reduced` to a smaller one."""

from collections.abc import Iterable
from dataclasses import dataclass

from eqsat_fusion.extract.graph import Graph, Picks
from eqsat_fusion.extract.greedy import settle

# A node is compared with this many cheaper ones of its class, so a huge class stays linear.
RIVALS = 64
# Which class needs which is a square table; it is made for this many classes at a time.
NEEDS_BLOCK = 16384
NEEDS_ROUNDS = 20
# A zero-cost class is replaced by its children only if they are this few.
INLINE_CHILDREN = 8

# A node as a reduction rewrites it: its position in the graph, its cost and its children.
Rewritten = tuple[int, float, tuple[int, ...]]


@dataclass(frozen=True)
class Reduced:
    """`origin` gives each node's index in the problem, and `fixed` the nodes already decided."""

    graph: Graph
    origin: list[int]
    fixed: list[int]

    @staticmethod
    def whole(graph: Graph) -> "Reduced":
        return Reduced(graph, list(range(len(graph.owner))), [])

    def keeping(self, nodes: Iterable[int]) -> "Reduced":
        cost, children = self.graph.cost, self.graph.children
        return self.rewritten([(node, cost[node], children[node]) for node in nodes])

    def rewritten(
        self, nodes: list[Rewritten], fixed: Picks | None = None, roots: Iterable[int] | None = None
    ) -> "Reduced":
        old = self.graph
        graph = Graph(
            old.class_count,
            [old.owner[node[0]] for node in nodes],
            [node[1] for node in nodes],
            [node[2] for node in nodes],
            old.roots if roots is None else tuple(dict.fromkeys(roots)),
        )
        decided = [self.origin[node] for node in (fixed or {}).values()]
        return Reduced(graph, [self.origin[node[0]] for node in nodes], self.fixed + decided)


def simplified(reduced: Reduced) -> Reduced:
    for reduction in (
        usable,
        without_free,
        undominated,
        without_detours,
        inlined,
        with_forced,
        undominated,
    ):
        reduced = reduction(reduced)
    return reduced


def usable(reduced: Reduced) -> Reduced:
    """Drop the nodes that need their own class, or one that cannot be had."""
    graph = reduced.graph
    obtainable = {eclass for eclass, _, _ in settle(graph, lambda _: 0.0)}
    return reduced.keeping(
        node
        for node, children in enumerate(graph.children)
        if obtainable.issuperset(children) and graph.owner[node] not in children
    )


def reachable(reduced: Reduced) -> Reduced:
    graph = reduced.graph
    return reduced.keeping(
        node for node, eclass in enumerate(graph.owner) if graph.component_of[eclass] >= 0
    )


def without_free(reduced: Reduced) -> Reduced:
    """Decide the classes that can be had for nothing; no node needs to mention them again."""
    graph = reduced.graph
    free: Picks = {}
    for eclass, node, price in settle(graph, graph.cost.__getitem__):
        if price:
            break
        free[eclass] = node
    nodes = [
        (node, graph.cost[node], tuple([child for child in children if child not in free]))
        for node, children in enumerate(graph.children)
        if graph.owner[node] not in free
    ]
    return reduced.rewritten(nodes, free, (root for root in graph.roots if root not in free))


def undominated(reduced: Reduced) -> Reduced:
    """Drop a node if a sibling costs no more and needs no more, or if the roots cannot reach it."""
    graph = reduced.graph
    cost, children = graph.cost, graph.children
    kept = []
    seen = set(graph.roots)
    queue = list(graph.roots)
    for eclass in queue:
        rivals: list[set[int]] = []
        for node in sorted(graph.members[eclass], key=lambda n: (cost[n], len(children[n]))):
            needs = set(children[node])
            if any(map(needs.issuperset, rivals)):
                continue
            kept.append(node)
            if len(rivals) < RIVALS:
                rivals.append(needs)
            if not needs <= seen:
                queue += sorted(needs - seen)
                seen |= needs
    return reduced.keeping(kept)


def _needs(graph: Graph, classes: list[int]) -> dict[int, int]:
    """For each class, a mask over `classes` of those that every way to obtain it includes."""
    bits = {eclass: 1 << index for index, eclass in enumerate(classes)}
    everything = (1 << len(classes)) - 1
    needs = dict.fromkeys(classes, everything)
    stale = set(classes)
    for _ in range(NEEDS_ROUNDS):
        for eclass in classes:
            if eclass not in stale:
                continue
            stale.remove(eclass)
            common = everything
            for node in graph.members[eclass]:
                mask = 0
                for child in graph.children[node]:
                    mask |= needs.get(child, 0)
                common &= mask
            common |= bits[eclass]
            if common != needs[eclass]:
                needs[eclass] = common
                stale.update(graph.owner[user] for user in graph.users[eclass])
        if stale.isdisjoint(bits):
            return needs
    # The masks shrink towards the truth, so those of an unfinished search prove nothing.
    return bits


def _bottom_up(graph: Graph) -> list[int]:
    rank = {eclass: index for index, (eclass, _, _) in enumerate(settle(graph, lambda _: 0.0))}
    return [c for component in graph.components for c in sorted(component, key=rank.__getitem__)]


def without_detours(reduced: Reduced) -> Reduced:
    """Drop a node if one of its children cannot be had without the node's own class."""
    graph = reduced.graph
    cyclic = [c for c in _bottom_up(graph) if len(graph.components[graph.component_of[c]]) > 1]
    dropped = set()
    for start in range(0, len(cyclic), NEEDS_BLOCK):
        classes = cyclic[start : start + NEEDS_BLOCK]
        needs = _needs(graph, classes)
        for index, eclass in enumerate(classes):
            for node in graph.members[eclass]:
                if any(needs.get(child, 0) >> index & 1 for child in graph.children[node]):
                    dropped.add(node)
    if not dropped:
        return reduced
    return undominated(reduced.keeping(n for n in range(len(graph.owner)) if n not in dropped))


def inlined(reduced: Reduced) -> Reduced:
    """Fold a class with one node into its users, if it costs nothing or has a single user."""
    graph = reduced.graph
    cost, children = list(graph.cost), list(graph.children)
    roots = set(graph.roots)
    fixed: Picks = {}

    def fold(node: int) -> None:
        if not any(child in fixed for child in children[node]):
            return
        needs: list[int] = []
        for child in children[node]:
            if child in fixed:
                cost[node] += cost[fixed[child]]
                needs += children[fixed[child]]
            else:
                needs.append(child)
        children[node] = tuple(dict.fromkeys(needs))

    singles = {c: nodes[0] for c, nodes in enumerate(graph.members) if len(nodes) == 1}
    user_classes = [len({graph.owner[n] for n in nodes}) for nodes in graph.users]
    for eclass in _bottom_up(graph):
        if eclass not in singles:
            continue
        node = singles[eclass]
        fold(node)
        private = user_classes[eclass] == 1
        if (
            eclass not in roots
            and len(children[node]) <= INLINE_CHILDREN
            and (private or not cost[node])
        ):
            fixed[eclass] = node
    kept = [node for node, eclass in enumerate(graph.owner) if eclass not in fixed]
    for node in kept:
        fold(node)
    return reduced.rewritten([(node, cost[node], children[node]) for node in kept], fixed)


def with_forced(reduced: Reduced) -> Reduced:
    """Make a root of each class that every choice includes. Its users then need not mention it,
    unless they share a cycle with it."""
    graph = reduced.graph
    order = _bottom_up(graph)
    forced = set(graph.roots)
    for end in range(len(order), 0, -NEEDS_BLOCK // 2):
        classes = order[max(0, end - NEEDS_BLOCK) : end]
        needs = _needs(graph, classes)
        mask = 0
        for eclass in forced.intersection(classes):
            mask |= needs[eclass]
        forced.update(c for index, c in enumerate(classes) if mask >> index & 1)
    component_of = graph.component_of
    nodes = []
    for node, children in enumerate(graph.children):
        home = component_of[graph.owner[node]]
        kept = [child for child in children if child not in forced or component_of[child] == home]
        nodes.append((node, graph.cost[node], tuple(kept)))
    return reduced.rewritten(nodes, roots=(eclass for eclass in order if eclass in forced))
