"""Landmarks of the form "some chosen node covers this class".

The zone of a class is everything that is built on it, so its landmark holds the nodes that take the
class in: its own, and those that skip over it. Any zone with a root in it gives a true landmark, so
the guesses here about what is built on what can only affect how strong the rows are.
"""

from eqsat_fusion.extract.graph import IndexedProblem

# Zones are made for this many classes at a time, and hold all that lies twice as far above.
BLOCK = 4096
# Where a node would be in more landmarks than this on average, only some are made.
ENTRIES_PER_NODE = 16
EVERY_ZONE = -1


def covering_landmarks(graph: IndexedProblem) -> list[tuple[int, ...]]:
    bundles = graph.bundles
    supports, order = _supports(graph, bundles)
    rank = {eclass: index for index, eclass in enumerate(order)}
    starting: list[list[int]] = [[] for _ in range(0, len(order), BLOCK)]
    for node, children in enumerate(graph.children):
        lowest = min(rank[graph.owner[node]], max(map(rank.__getitem__, children), default=0))
        starting[max(0, lowest // BLOCK - 1)].append(node)

    # Bit i of a class's mask: it is in the zone of the block's i-th class.
    zones = [EVERY_ZONE] * graph.class_count
    nodes: list[int] = []
    landmarks: list[tuple[int, ...]] = []
    for start in range(0, len(order), BLOCK):
        window = order[start : start + 2 * BLOCK]
        for index, eclass in enumerate(window):
            mask = 1 << index if index < BLOCK and eclass not in bundles else 0
            for child in supports[eclass]:
                mask |= zones[child]
            zones[eclass] = mask
        # A landmark with a free node proves nothing, so that node's child joins the zone.
        for eclass in reversed(window):
            for node in graph.members[eclass]:
                if not graph.cost[node] and len(graph.children[node]) == 1:
                    child = graph.children[node][0]
                    zones[child] |= zones[eclass] if rank[child] >= start else 0
        nodes = [n for n in nodes if rank[graph.owner[n]] >= start] + starting[start // BLOCK]
        landmarks += _landmarks(graph, zones, nodes)
        for eclass in window[:BLOCK]:
            zones[eclass] = 0
    return list(dict.fromkeys(landmarks))


def _supports(graph: IndexedProblem, bundles: set[int]) -> tuple[dict[int, list[int]], list[int]]:
    """What each class is built on, and the classes by their height on those supports.

    A bundle needs the inputs of all its results, so it says little about any one of them.
    """
    supports: dict[int, list[int]] = {}
    heights: dict[int, int] = {}
    for eclass in graph.bottom_up:
        earlier = [child for child in graph.below[eclass] if child in heights]
        supports[eclass] = [child for child in earlier if child not in bundles] or earlier
        heights[eclass] = 1 + max(map(heights.__getitem__, supports[eclass]), default=0)
    return supports, sorted(heights, key=heights.__getitem__)


def _landmarks(graph: IndexedProblem, zones: list[int], nodes: list[int]) -> list[tuple[int, ...]]:
    rooted = 0
    for root in graph.roots:
        rooted |= zones[root]
    rooted &= (1 << BLOCK) - 1
    entered = []
    for node in nodes:
        mask = zones[graph.owner[node]] & rooted
        for child in graph.children[node]:
            mask &= ~zones[child]
        entered.append(mask)
    stride = 1 + sum(map(int.bit_count, entered)) // (ENTRIES_PER_NODE * len(nodes) + 1)
    sample = sum(1 << index for index in range(0, rooted.bit_length(), stride))
    landmarks: dict[int, list[int]] = {}
    for node, mask in zip(nodes, entered, strict=True):
        mask &= sample
        while mask:
            index = mask.bit_length() - 1
            landmarks.setdefault(index, []).append(node)
            mask ^= 1 << index
    return [tuple(landmark) for landmark in landmarks.values()]
