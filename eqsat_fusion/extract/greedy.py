"""Bottom-up extraction: settle the cheapest class first, so no cycle can be chosen."""

import heapq
from collections.abc import Callable, Iterator

from eqsat_fusion.extract.cones import Cones
from eqsat_fusion.extract.graph import IndexedProblem, Picks

# Tree costs larger than this count as equal, which keeps the memory linear.
TREE_LIMIT = 1 << 16384


def settle(
    graph: IndexedProblem, price: Callable[[int], float]
) -> Iterator[tuple[int, int, float]]:
    """Yield (class, node, price), cheapest first. A node is priced once its children are out."""
    owner, users = graph.owner, graph.users
    waiting = [len(children) for children in graph.children]
    heap = [(price(node), node) for node, count in enumerate(waiting) if not count]
    heapq.heapify(heap)
    settled = [False] * graph.class_count
    while heap:
        value, node = heapq.heappop(heap)
        eclass = owner[node]
        if settled[eclass]:
            continue
        settled[eclass] = True
        yield eclass, node, value
        for user in users[eclass]:
            waiting[user] -= 1
            if not waiting[user] and not settled[owner[user]]:
                heapq.heappush(heap, (price(user), user))


def tree(graph: IndexedProblem) -> Picks:
    """The cheapest choice if a class were paid for at each use."""
    # Such sums double at each residual block. Floats would soon round away the cost of a node.
    ratios = [cost.as_integer_ratio() for cost in graph.cost]
    scale = max((denominator for _, denominator in ratios), default=1)
    costs = [numerator * (scale // denominator) for numerator, denominator in ratios]
    values: list[float] = [0] * graph.class_count

    def price(node: int) -> float:
        total = costs[node] + sum([values[child] for child in graph.children[node]])
        return total if abs(total) < TREE_LIMIT else TREE_LIMIT * (1 if total > 0 else -1)

    picks = {}
    for eclass, node, value in settle(graph, price):
        picks[eclass], values[eclass] = node, value
    return picks


def greedy(graph: IndexedProblem) -> Picks:
    """Each class takes the node that is cheapest for it alone, shared classes counted once."""
    values = [0.0] * graph.class_count
    cones = Cones(graph)

    def price(node: int) -> float:
        children = graph.children[node]
        if len(children) < 2:
            return graph.cost[node] + (values[children[0]] if children else 0.0)
        dearest = max(children, key=values.__getitem__)
        extra = cones.union(children) & ~cones.union((dearest,))
        return graph.cost[node] + values[dearest] + cones.weight(extra)

    picks = {}
    for eclass, node, value in settle(graph, price):
        picks[eclass], values[eclass] = node, value
        cones.push(node)
    return picks
