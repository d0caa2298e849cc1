"""Reductions that keep the optimum. Each maps a `Reduced` to a smaller one."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.greedy import settle
from eqsat_fusion.extract.order import class_levels

# A node is compared with this many cheaper ones of its class, so a huge class stays linear.
RIVALS = 64
# Which class needs which is a square table; it is made for this many classes at a time.
NEEDS_BLOCK = 16384
NEEDS_ROUNDS = 20
# A class is folded into its users only if it has this few children.
INLINE_CHILDREN = 8


@dataclass(frozen=True)
class Reduced:
    """`origin` gives each node's index in the problem, and `fixed` the nodes already decided."""

    graph: IndexedProblem
    origin: list[int]
    fixed: list[int]

    @staticmethod
    def whole(graph: IndexedProblem) -> "Reduced":
        return Reduced(graph, list(range(len(graph.owner))), [])

    def keeping(self, nodes: Iterable[int]) -> "Reduced":
        kept, old = list(nodes), self.graph
        if len(kept) == len(old.owner):
            return self
        graph = replace(
            old,
            owner=[old.owner[node] for node in kept],
            cost=[old.cost[node] for node in kept],
            children=[old.children[node] for node in kept],
        )
        return Reduced(graph, [self.origin[node] for node in kept], self.fixed)

    def deciding(self, picks: Picks, graph: IndexedProblem) -> "Reduced":
        """Fix `picks` and go on with `graph`, which has the same nodes but needs none of them."""
        fixed = self.fixed + [self.origin[node] for node in picks.values()]
        return Reduced(graph, self.origin, fixed).keeping(
            node for node, eclass in enumerate(graph.owner) if eclass not in picks
        )


def simplified(graph: IndexedProblem, deadline: float) -> Reduced | None:
    """The graph after every reduction, or None at the deadline."""
    reduced = Reduced.whole(graph)
    reductions = (
        usable,
        without_free,
        undominated,
        without_detours,
        inlined,
        with_forced,
        undominated,
    )
    for reduction in reductions:
        if time.monotonic() >= deadline:
            return None
        reduced = reduction(reduced)
    return reduced


def usable(reduced: Reduced) -> Reduced:
    """Drop the nodes that need their own class, or one that cannot be had."""
    graph = reduced.graph
    obtainable = set(graph.obtainable)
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
    children = [tuple([c for c in needs if c not in free]) for needs in graph.children]
    roots = tuple(root for root in graph.roots if root not in free)
    return reduced.deciding(free, replace(graph, children=children, roots=roots))


def undominated(reduced: Reduced) -> Reduced:
    """Drop a node if a sibling costs no more and needs no more, or if the roots cannot reach it."""
    graph = reduced.graph
    cost, children = graph.cost, graph.children
    merit = list(zip(cost, map(len, children), strict=True))
    kept = []
    seen = set(graph.roots)
    queue = list(graph.roots)
    for eclass in queue:
        rivals: list[set[int]] = []
        for node in sorted(graph.members[eclass], key=merit.__getitem__):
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


def _needs(graph: IndexedProblem, classes: list[int]) -> dict[int, int]:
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


def without_detours(reduced: Reduced) -> Reduced:
    """Drop a node if one of its children cannot be had without the node's own class."""
    graph = reduced.graph
    cyclic = [c for c in graph.bottom_up if len(graph.components[graph.component_of[c]]) > 1]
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
    """Fold a class with one node into its users, if it costs nothing or one class uses it."""
    graph = reduced.graph
    cost, children = list(graph.cost), list(graph.children)
    roots = set(graph.roots)
    folded: Picks = {}

    def absorb(node: int) -> None:
        if folded.keys().isdisjoint(children[node]):
            return
        needs: list[int] = []
        for child in children[node]:
            if child in folded:
                cost[node] += cost[folded[child]]
                needs += children[folded[child]]
            else:
                needs.append(child)
        children[node] = tuple(dict.fromkeys(needs))

    for eclass in graph.bottom_up:
        if len(graph.members[eclass]) == 1 and eclass not in roots:
            node = graph.members[eclass][0]
            absorb(node)
            is_private = len({graph.owner[user] for user in graph.users[eclass]}) == 1
            if len(children[node]) <= INLINE_CHILDREN and (is_private or not cost[node]):
                folded[eclass] = node
    if not folded:
        return reduced
    for node, eclass in enumerate(graph.owner):
        if eclass not in folded:
            absorb(node)
    return reduced.deciding(folded, replace(graph, cost=cost, children=children))


def with_forced(reduced: Reduced) -> Reduced:
    """Make a root of each class that every choice includes."""
    graph = reduced.graph
    order = graph.bottom_up
    forced = set(graph.roots)
    for end in range(len(order), 0, -NEEDS_BLOCK // 2):
        classes = order[max(0, end - NEEDS_BLOCK) : end]
        needs = _needs(graph, classes)
        mask = 0
        for eclass in forced.intersection(classes):
            mask |= needs[eclass]
        forced.update(c for index, c in enumerate(classes) if mask >> index & 1)
    return without_roots(reduced, [eclass for eclass in order if eclass in forced])


def without_roots(reduced: Reduced, roots: list[int]) -> Reduced:
    """Set the roots. As they are had anyway, only nodes in a cycle with one need to mention it."""
    graph, component_of = reduced.graph, reduced.graph.component_of
    certain = set(roots)
    children = list(graph.children)
    for node, needs in enumerate(graph.children):
        if not certain.isdisjoint(needs):
            home = component_of[graph.owner[node]]
            children[node] = tuple(
                [c for c in needs if c not in certain or component_of[c] == home]
            )
    # The edges that go are still the best guide to an order.
    levels = graph.levels or class_levels(graph)
    graph = replace(graph, children=children, roots=tuple(dict.fromkeys(roots)), levels=levels)
    return replace(reduced, graph=graph)
