"""Splitting a graph into parts that share no class."""

from eqsat_fusion.extract.graph import IndexedProblem
from eqsat_fusion.extract.simplify import Reduced


def independent_parts(reduced: Reduced) -> list[Reduced]:
    """The connected parts, smallest first, each with its classes numbered from 0."""
    graph = reduced.graph
    neighbours = [list(children) for children in graph.below]
    for eclass, children in enumerate(graph.below):
        for child in children:
            neighbours[child].append(eclass)
    roots = set(graph.roots)
    new_id = [-1] * graph.class_count
    parts = []
    for root in graph.roots:
        if new_id[root] >= 0:
            continue
        new_id[root] = 0
        classes = [root]
        for eclass in classes:
            for neighbour in neighbours[eclass]:
                if new_id[neighbour] < 0:
                    new_id[neighbour] = len(classes)
                    classes.append(neighbour)
        nodes = [node for eclass in classes for node in graph.members[eclass]]
        part = IndexedProblem(
            len(classes),
            [new_id[graph.owner[node]] for node in nodes],
            [graph.cost[node] for node in nodes],
            [tuple(map(new_id.__getitem__, graph.children[node])) for node in nodes],
            tuple(new_id[eclass] for eclass in classes if eclass in roots),
            graph.levels and [graph.levels[eclass] for eclass in classes],
        )
        parts.append(Reduced(part, [reduced.origin[node] for node in nodes], []))
    return sorted(parts, key=lambda part: len(part.origin))
