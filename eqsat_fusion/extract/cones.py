"""What a set of classes costs under given picks, with each shared class counted once."""

from array import array
from collections.abc import Iterable

import numpy as np

from eqsat_fusion.extract.graph import IndexedProblem

# Sharing is tracked among this many of the latest classes, which keeps the work linear.
WINDOW = 4096
WINDOW_MASK = (1 << WINDOW) - 1
# From this many bits on, numpy sums a mask faster than a loop.
_DENSE = 48


class Cones:
    """A stack of picked nodes, children first. Bit i of a mask is the i-th node from the top."""

    def __init__(self, graph: IndexedProblem) -> None:
        self._graph = graph
        self._costs = array("d")
        self._heights = [0] * graph.class_count
        self._cones = [0] * graph.class_count

    def push(self, node: int) -> None:
        graph = self._graph
        cone = self.union(graph.children[node]) << 1 | (graph.cost[node] != 0)
        self._costs.append(graph.cost[node])
        self._heights[graph.owner[node]] = len(self._costs)
        self._cones[graph.owner[node]] = cone & WINDOW_MASK

    def pop(self) -> None:
        self._costs.pop()

    def union(self, classes: Iterable[int]) -> int:
        """The mask of all that `classes` need, themselves included."""
        mask, top = 0, len(self._costs)
        for eclass in classes:
            age = top - self._heights[eclass]
            if age < WINDOW:
                mask |= self._cones[eclass] << age
        return mask

    def weight(self, mask: int) -> float:
        if mask.bit_count() > _DENSE:
            length = mask.bit_length()
            octets = np.frombuffer(mask.to_bytes((length + 7) // 8, "little"), np.uint8)
            bits = np.unpackbits(octets, count=length, bitorder="little")
            return float((np.frombuffer(self._costs[-length:])[::-1] * bits).sum())
        total, costs = 0.0, self._costs
        while mask:
            length = mask.bit_length()
            total += costs[-length]
            mask ^= 1 << length - 1
        return total
