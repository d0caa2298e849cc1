"""A lower bound by dual ascent over landmarks.

Take any set of classes (a zone) that holds a root. The chosen class of the zone that is computed
first needs nothing in the zone. So every choice includes a node of the zone with no child in it:
those nodes are a landmark. Charging a landmark's nodes an equal share of their costs adds that
share to the bound.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from eqsat_fusion.extract.graph import IndexedProblem

# A run of landmarks, each given by the nodes that join and leave the one before it.
Chain = list[tuple[list[int], list[int]]]
SHORTFALL = 1e-3


@dataclass
class Ascent:
    graph: IndexedProblem
    residual: list[float]
    bound: float = 0.0
    passes: int = 0
    chains: list[Chain] = field(default_factory=list)

    def slacks(self) -> list[float]:
        """For each node, how far above the bound any choice that includes it must cost."""
        graph, residual = self.graph, self.residual
        heights = self._heights()
        slacks = [math.inf] * len(residual)
        depths = dict.fromkeys(graph.roots, 0.0)
        heap = sorted((0.0, root) for root in graph.roots)
        while heap:
            depth, eclass = heapq.heappop(heap)
            if depth > depths[eclass]:
                continue
            for node in graph.members[eclass]:
                through, tallest = depth + residual[node], 0.0
                for child in graph.children[node]:
                    if heights[child] > tallest:
                        tallest = heights[child]
                    if through < depths.get(child, math.inf):
                        depths[child] = through
                        heapq.heappush(heap, (through, child))
                slacks[node] = through + tallest
        return slacks

    def climb(self) -> float:
        """One linear pass along the dearest uncharged paths. Returns what it adds to the bound."""
        heights = self._heights()
        visited: set[int] = set()
        gain = 0.0
        for root in sorted(self.graph.roots, key=heights.__getitem__):
            if heights[root] > 0 and root not in visited:
                gain += self._grow(root, heights, visited)
        self.bound += gain
        self.passes += 1
        return gain

    def _heights(self) -> list[float]:
        """The uncharged cost of the dearest path in the best derivation of each class."""
        graph, residual = self.graph, self.residual
        owner, users = graph.owner, graph.users
        waiting = [len(children) for children in graph.children]
        heights = [math.inf] * graph.class_count
        for node, count in enumerate(waiting):
            if not count and residual[node] < heights[owner[node]]:
                heights[owner[node]] = residual[node]
        heap = [(height, eclass) for eclass, height in enumerate(heights) if height < math.inf]
        heapq.heapify(heap)
        while heap:
            height, eclass = heapq.heappop(heap)
            if height > heights[eclass]:
                continue
            for user in users[eclass]:
                waiting[user] -= 1
                if not waiting[user] and height + residual[user] < heights[owner[user]]:
                    heights[owner[user]] = height + residual[user]
                    heapq.heappush(heap, (height + residual[user], owner[user]))
        return heights

    def _grow(self, root: int, heights: list[float], visited: set[int]) -> float:
        """Grow a zone from `root`: when a node is paid off, its highest child joins the zone."""
        graph, residual = self.graph, self.residual
        zone: set[int] = set()
        due: dict[int, float] = {}
        heap: list[tuple[float, int]] = []
        chain: Chain = []
        joined: dict[int, None] = {}
        left: list[int] = []
        now = 0.0
        eclass = root
        while eclass not in visited and heights[eclass] > 0:
            zone.add(eclass)
            visited.add(eclass)
            for user in graph.users[eclass]:
                if user in due:
                    residual[user] = due.pop(user) - now
                    if user in joined:
                        del joined[user]
                    else:
                        left.append(user)
            for node in graph.members[eclass]:
                if zone.isdisjoint(graph.children[node]):
                    due[node] = now + residual[node]
                    joined[node] = None
                    heapq.heappush(heap, (due[node], node))
            while heap[0][1] not in due:
                heapq.heappop(heap)
            paid, node = heap[0]
            if paid > now:
                chain.append((list(joined), left))
                now, joined, left = paid, {}, []
            if not graph.children[node]:
                break
            eclass = max(graph.children[node], key=heights.__getitem__)
        for node, paid in due.items():
            residual[node] = paid - now
        if chain:
            self.chains.append(chain)
        return now


def unmet(chains: list[Chain], values: Sequence[float]) -> list[list[int]]:
    """The landmarks whose nodes' `values` add up to less than one; of a level run, the first."""
    landmarks = []
    for chain in chains:
        nodes: dict[int, None] = {}
        total = 0.0
        for joined, left in chain:
            change = sum(map(values.__getitem__, joined)) - sum(map(values.__getitem__, left))
            total += change
            is_first = not nodes
            nodes.update(dict.fromkeys(joined))
            for node in left:
                del nodes[node]
            if total < 1 - SHORTFALL and (is_first or abs(change) > SHORTFALL):
                landmarks.append(list(nodes))
    return landmarks
