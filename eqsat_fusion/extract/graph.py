"""The indexed form of a problem, which the searches work on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

# A node for each class that has one; classes that the roots do not reach may be present.
Picks = dict[int, int]


class Cycle(Exception):
    """The picked nodes of `classes` need each other."""

    def __init__(self, classes: list[int]) -> None:
        self.classes = classes


@dataclass(frozen=True)
class IndexedProblem:
    """Parallel lists by node. No node lists a child twice."""

    class_count: int
    owner: list[int]
    cost: list[float]
    children: list[tuple[int, ...]]
    roots: tuple[int, ...]
    # By class, if known: its place in an order, children first, of a graph with more edges.
    levels: list[int] | None = None

    @cached_property
    def members(self) -> list[list[int]]:
        """The nodes of each class."""
        members: list[list[int]] = [[] for _ in range(self.class_count)]
        for node, eclass in enumerate(self.owner):
            members[eclass].append(node)
        return members

    @cached_property
    def users(self) -> list[list[int]]:
        """The nodes that need each class."""
        users: list[list[int]] = [[] for _ in range(self.class_count)]
        for node, children in enumerate(self.children):
            for child in children:
                users[child].append(node)
        return users

    @cached_property
    def bundles(self) -> set[int]:
        """The classes that stand for a node with several results, each taken out of it for free."""
        takers = {node for node, cost in enumerate(self.cost) if not cost}
        takers = {node for node in takers if len(self.children[node]) == 1}
        return {
            eclass
            for eclass, users in enumerate(self.users)
            if len(users) > 1 and takers.issuperset(users)
        }

    def reached(self, picks: Mapping[int, int], roots: Iterable[int] | None = None) -> Picks:
        """The picks that the roots need, children first. Raises Cycle, or KeyError for a gap."""
        done: Picks = {}
        path: dict[int, None] = {}
        stack = list(self.roots if roots is None else roots)[::-1]
        while stack:
            eclass = stack.pop()
            if eclass < 0:
                path.popitem()
                done[~eclass] = picks[~eclass]
            elif eclass in path:
                classes = list(path)
                raise Cycle(classes[classes.index(eclass) :])
            elif eclass not in done:
                path[eclass] = None
                stack.append(~eclass)
                stack.extend(self.children[picks[eclass]][::-1])
        return done

    def total(self, picks: Mapping[int, int]) -> float:
        return math.fsum(self.cost[node] for node in self.reached(picks).values())

    @cached_property
    def below(self) -> list[list[int]]:
        """The classes that some node of each class needs."""
        children = self.children
        return [
            list({child: None for node in nodes for child in children[node]})
            for nodes in self.members
        ]

    @cached_property
    def components(self) -> list[list[int]]:
        """The strongly connected components that the roots reach, children first (Tarjan)."""
        closed = self.class_count + 1
        low = [0] * self.class_count
        pending: list[int] = []
        components = []
        for root in self.roots:
            if low[root]:
                continue
            pending.append(root)
            low[root] = len(pending)
            path = [(root, len(pending), iter(self.below[root]))]
            while path:
                eclass, height, rest = path[-1]
                for child in rest:
                    if not low[child]:
                        pending.append(child)
                        low[child] = len(pending)
                        path.append((child, len(pending), iter(self.below[child])))
                        break
                    if low[child] < low[eclass]:
                        low[eclass] = low[child]
                else:
                    path.pop()
                    if low[eclass] < height:
                        low[path[-1][0]] = min(low[path[-1][0]], low[eclass])
                        continue
                    components.append(pending[height - 1 :])
                    del pending[height - 1 :]
                    for member in components[-1]:
                        low[member] = closed
        return components

    @cached_property
    def component_of(self) -> list[int]:
        """The index in `components` of each class, or -1 if the roots do not reach it."""
        result = [-1] * self.class_count
        for index, component in enumerate(self.components):
            for eclass in component:
                result[eclass] = index
        return result

    @cached_property
    def obtainable(self) -> list[int]:
        """The classes that have an acyclic choice, each after the children of one of its nodes."""
        owner, users = self.owner, self.users
        waiting = [len(children) for children in self.children]
        order = list({owner[node]: None for node, count in enumerate(waiting) if not count})
        found = set(order)
        for eclass in order:
            for user in users[eclass]:
                waiting[user] -= 1
                if not waiting[user] and owner[user] not in found:
                    found.add(owner[user])
                    order.append(owner[user])
        return order

    @cached_property
    def bottom_up(self) -> list[int]:
        """The obtainable classes that the roots reach; children first, except in cycles."""
        return sorted(
            (eclass for eclass in self.obtainable if self.component_of[eclass] >= 0),
            key=self.component_of.__getitem__,
        )
