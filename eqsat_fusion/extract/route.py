"""What a frontier sweep knows before it starts: its order, and the bundles that it meets.

A bundle is a node with several results. The sweep pays for it at the first result taken and grants
the others. Owing it like any class would hide its cost, and with that which states are dominated.
"""

from functools import cached_property

from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.order import sweep_order

# A cycle of up to this many classes is searched in every order; a larger one in a single order.
SMALL_CYCLE = 10


class Route:
    """`blocks` has the classes, leaves first, and `height` the index of each one's block."""

    def __init__(self, graph: IndexedProblem, guide: Picks) -> None:
        self.graph, self.guide = graph, guide
        self.blocks = sweep_order(graph, guide, SMALL_CYCLE)
        self.height = {c: index for index, block in enumerate(self.blocks) for c in block}
        # For each bundle, the node that takes each result out of it.
        self.results: dict[int, Picks] = {}
        # For each node that takes a result out, the bundle's one node.
        self.sources: dict[int, int] = {}
        for bundle in sorted(graph.bundles.intersection(self.height).difference(graph.roots)):
            takers = {
                graph.owner[n]: n for n in graph.users[bundle] if graph.owner[n] in self.height
            }
            is_alone = len(graph.components[graph.component_of[bundle]]) == 1
            if len(graph.members[bundle]) == 1 and is_alone and graph.bundles.isdisjoint(takers):
                self.results[bundle] = takers
                self.sources.update(dict.fromkeys(graph.users[bundle], graph.members[bundle][0]))

    @cached_property
    def last_use(self) -> dict[int, int]:
        """For each result of a bundle, the height below which nothing can ask for it."""
        graph, height, roots = self.graph, self.height, set(self.graph.roots)
        lowest = height | {
            bundle: min(map(height.__getitem__, takers)) for bundle, takers in self.results.items()
        }
        last_use = {}
        for eclass in set().union(*self.results.values()):
            uses = [lowest.get(graph.owner[user], len(self.blocks)) for user in graph.users[eclass]]
            last_use[eclass] = max(height[eclass], 0 if eclass in roots else min(uses))
        return last_use

    @cached_property
    def prices(self) -> dict[int, float]:
        """No less than what it costs to add each class to any choice."""
        graph = self.graph
        prices: dict[int, float] = {}
        for eclass, node in graph.reached(self.guide, self.height).items():
            prices[eclass] = graph.cost[node] + sum([prices[c] for c in graph.children[node]])
        return prices

    def completed(self, picks: Picks) -> Picks:
        """`picks` with the bundles that it takes from, and all their results."""
        for node in list(picks.values()):
            if (source := self.sources.get(node)) is not None:
                bundle = self.graph.owner[source]
                picks.update({bundle: source, **self.results[bundle]})
        return picks
