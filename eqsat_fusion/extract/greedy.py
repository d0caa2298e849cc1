"""Bottom-up extraction: settle the cheapest class first, so no cycle can be chosen."""

import heapq
from collections.abc import Callable, Iterator

from eqsat_fusion.extract.graph import Graph, Picks

# Sharing is tracked among this many of the latest classes, which keeps the work linear.
WINDOW = 8192


def settle(graph: Graph, price: Callable[[int], float]) -> Iterator[tuple[int, int, float]]:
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


def tree(graph: Graph) -> Picks:
    """The cheapest choice if a class were paid for at each use."""
    values = [0.0] * graph.class_count

    def price(node: int) -> float:
        return graph.cost[node] + sum(values[child] for child in graph.children[node])

    picks = {}
    for eclass, node, value in settle(graph, price):
        picks[eclass], values[eclass] = node, value
    return picks


def greedy(graph: Graph) -> Picks:
    """Each class takes the node that is cheapest for it alone, shared classes counted once."""
    values = [0.0] * graph.class_count
    ranks = [0] * graph.class_count
    # Bit i of a class's cone: it needs the class that was settled i steps before it.
    cones = [0] * graph.class_count
    costs: list[float] = []
    window = (1 << WINDOW) - 1

    def cone_now(eclass: int) -> int:
        age = len(costs) - ranks[eclass]
        return cones[eclass] << age if age < WINDOW else 0

    def price(node: int) -> float:
        children = graph.children[node]
        if len(children) < 2:
            return graph.cost[node] + (values[children[0]] if children else 0.0)
        dearest = max(children, key=values.__getitem__)
        value = graph.cost[node] + values[dearest]
        counted = cone_now(dearest)
        for child in children:
            extra = cone_now(child) & ~counted
            counted |= extra
            while extra:
                age = extra.bit_length() - 1
                value += costs[-age]
                extra ^= 1 << age
        return value

    picks = {}
    for eclass, node, value in settle(graph, price):
        cone = 1 if graph.cost[node] else 0
        for child in graph.children[node]:
            cone |= cone_now(child)
        picks[eclass], values[eclass] = node, value
        ranks[eclass], cones[eclass] = len(costs), cone & window
        costs.append(graph.cost[node])
    return picks
