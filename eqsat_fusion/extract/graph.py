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
class Graph:
    """Parallel lists by node. No node lists a child twice."""

    class_count: int
    owner: list[int]
    cost: list[float]
    children: list[tuple[int, ...]]
    roots: tuple[int, ...]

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
