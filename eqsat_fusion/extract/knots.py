"""The classes that tie large cycles, which no sweep can search exactly.

Any kernel of a network's first layer may also store the attention mask, and any may load it. One
attention kernel stores the keys and loads the values, and another does the reverse. Such cycles
come apart once no node needs the mask, the keys or the values.
"""

import math
from dataclasses import replace

from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.route import SMALL_CYCLE

MOST_TRIED = 64  # of the knots, by how many nodes use them; each takes a walk over the picks


def knots(graph: IndexedProblem) -> list[int]:
    """The classes of large cycles that are roots, or that are used outside their cycle."""
    home, users, roots = graph.component_of, graph.users, set(graph.roots)
    return [
        eclass
        for classes in graph.components
        if len(classes) > SMALL_CYCLE
        for eclass in classes
        if eclass in roots or any(home[graph.owner[user]] > home[eclass] for user in users[eclass])
    ]


def affordable(
    graph: IndexedProblem, classes: list[int], picks: Picks, allowance: float
) -> list[int]:
    """Those that `picks` obtains, all together, within the allowance."""
    found: list[int] = []
    paid: set[int] = set()
    for eclass in sorted(classes, key=lambda eclass: -len(graph.users[eclass]))[:MOST_TRIED]:
        nodes = paid.union(graph.reached(picks, [eclass]).values())
        if math.fsum(graph.cost[node] for node in nodes) <= allowance:
            found.append(eclass)
            paid = nodes
    return found


def with_free(graph: IndexedProblem, free: set[int]) -> IndexedProblem:
    """The graph in which no node needs these classes. Its optimum is no dearer."""
    children = list(graph.children)
    for node in {node for eclass in free for node in graph.users[eclass]}:
        children[node] = tuple([child for child in children[node] if child not in free])
    return replace(graph, children=children)


def nodes_around(graph: IndexedProblem, classes: list[int]) -> list[int]:
    """Those that may help to obtain these classes, or take a result from a bundle that may."""
    below, seen = list(classes), set(classes)
    for eclass in below:
        below += [child for child in graph.below[eclass] if child not in seen]
        seen.update(graph.below[eclass])
    takers = [node for bundle in graph.bundles & seen for node in graph.users[bundle]]
    return takers + [node for eclass in below for node in graph.members[eclass]]
