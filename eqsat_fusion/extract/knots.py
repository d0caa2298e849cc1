"""Cheap classes that tie a large cycle, which no sweep can search exactly.

Any kernel of a network's first layer may also store the attention mask, and any may load it. That
makes the whole layer one cycle, which comes apart once the mask is taken to be free.
"""

import math
from dataclasses import replace

from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.route import SMALL_CYCLE

MOST_TRIED = 64  # of the classes, by how many nodes use them; each takes a walk over the picks


def knots(graph: IndexedProblem, picks: Picks, allowance: float) -> list[int]:
    """Classes of large cycles that others use too, and which `picks` has within the allowance."""
    home, users, roots = graph.component_of, graph.users, set(graph.roots)
    shared = [
        eclass
        for classes in graph.components
        if len(classes) > SMALL_CYCLE
        for eclass in classes
        # Simplification has made a root of a class that others must use, and dropped their edges.
        if eclass in roots or any(home[graph.owner[user]] > home[eclass] for user in users[eclass])
    ]
    found: list[int] = []
    paid: set[int] = set()
    for eclass in sorted(shared, key=lambda eclass: -len(users[eclass]))[:MOST_TRIED]:
        nodes = paid.union(graph.reached(picks, [eclass]).values())
        if math.fsum(graph.cost[node] for node in nodes) <= allowance:
            found.append(eclass)
            paid = nodes
    return found


def with_free(graph: IndexedProblem, classes: list[int]) -> IndexedProblem:
    """The graph in which no node needs these classes. Its optimum is no dearer."""
    free, children = set(classes), list(graph.children)
    for node in {node for eclass in classes for node in graph.users[eclass]}:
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
