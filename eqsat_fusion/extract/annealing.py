"""Local search that changes one class's node at a time. It assumes nothing about the costs."""

import math
import random
import statistics
import time

from eqsat_fusion.extract.graph import IndexedProblem, Picks

MOVES_PER_NODE = 400
MOST_MOVES = 100_000
HOTTEST = 0.8  # the first temperature, in units of a usual node's cost


def annealed(graph: IndexedProblem, start: Picks, deadline: float) -> tuple[Picks, bool]:
    """The best picks met, and whether time ran out. `start` has an acyclic pick for each class."""
    walk, noise = _Walk(graph, start), random.Random(0)
    rivals = [node for node, eclass in enumerate(graph.owner) if graph.members[eclass][1:]]
    moves = min(MOVES_PER_NODE * len(rivals), MOST_MOVES)
    usual = statistics.median([abs(cost) for cost in graph.cost if cost])
    above_best, is_late = 0.0, False
    undo: list[int] = []  # the nodes that were replaced since the best picks
    for move in range(moves):
        if is_late := time.monotonic() >= deadline:
            break
        node = noise.choice(rivals)
        old = walk.picks[graph.owner[node]]
        if node == old or walk.closes_a_cycle(node):
            continue
        change = walk.switch(node)
        temperature = HOTTEST * usual * (1 - move / moves)
        if change > -temperature * math.log(1 - noise.random()):
            walk.switch(old)
        elif (above_best := above_best + change) < 0:
            above_best, undo = 0.0, []
        else:
            undo.append(old)
    best = walk.picks | {graph.owner[node]: node for node in reversed(undo)}
    return min(start, best, key=graph.total), is_late


class _Walk:
    """Acyclic picks, with a count of the reached nodes that need each class."""

    def __init__(self, graph: IndexedProblem, picks: Picks) -> None:
        self._graph, self.picks = graph, dict(picks)
        self._uses = [0] * graph.class_count
        self._count(graph.roots, 1)

    def closes_a_cycle(self, node: int) -> bool:
        graph, eclass = self._graph, self._graph.owner[node]
        home, seen, pending = graph.component_of[eclass], set(), [node]
        while pending and eclass not in seen:
            for child in graph.children[pending.pop()]:
                if graph.component_of[child] == home and child not in seen:
                    seen.add(child)
                    pending.append(self.picks[child])
        return eclass in seen

    def switch(self, node: int) -> float:
        """Pick the node, and give the change in the total cost."""
        graph, eclass = self._graph, self._graph.owner[node]
        old, self.picks[eclass] = self.picks[eclass], node
        if not self._uses[eclass]:
            return 0.0
        gained = graph.cost[node] + self._count(graph.children[node], 1)
        return gained - graph.cost[old] - self._count(graph.children[old], -1)

    def _count(self, classes: tuple[int, ...], step: int) -> float:
        """Add or take away a use of each, and give the cost of all that comes or goes."""
        cost, pending, turning = 0.0, list(classes), max(step, 0)
        while pending:
            eclass = pending.pop()
            self._uses[eclass] += step
            if self._uses[eclass] == turning:
                cost += self._graph.cost[self.picks[eclass]]
                pending += self._graph.children[self.picks[eclass]]
        return cost
