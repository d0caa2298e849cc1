"""A sweep from the roots to the leaves over the sets of classes still owed."""

from typing import Any

from eqsat_fusion.extract.graph import Graph, Picks


def sweep(graph: Graph, start: Picks, width: int) -> tuple[Picks, bool]:
    """The best picks found, and whether they are proven optimal."""
    rank = {eclass: index for index, eclass in enumerate(start)}
    position: dict[int, int] = {}
    seen = set()
    stack = list(graph.roots)
    while stack:
        eclass = stack.pop()
        if eclass < 0:
            if all(child in position for child in graph.children[start[~eclass]]):
                position[~eclass] = len(position)
            else:
                position = rank
                break
        elif eclass not in seen:
            seen.add(eclass)
            stack.append(~eclass)
            below = {c for n in graph.members[eclass] for c in graph.children[n] if c in rank}
            stack.extend(sorted(below, key=rank.__getitem__))
    exact = True
    states: dict[int, tuple[float, Any]] = {sum(1 << position[r] for r in graph.roots): (0, None)}
    for eclass in reversed(position):
        bit = 1 << position[eclass]
        options = []
        for node in graph.members[eclass]:
            if all(child in position for child in graph.children[node]):
                mask = sum(1 << position[child] for child in graph.children[node])
                if mask < bit:
                    options.append((mask, graph.cost[node], node))
                else:
                    exact = False
        for owed in [owed for owed in states if owed & bit]:
            paid, trail = states.pop(owed)
            for mask, cost, node in options:
                after = owed ^ bit | mask
                if after not in states or paid + cost < states[after][0]:
                    states[after] = (paid + cost, (node, trail))
        kept: dict[int, tuple[float, Any]] = {}
        for owed, state in sorted(states.items(), key=lambda item: (item[1][0], item[0])):
            if len(kept) == width:
                exact = False
                break
            if all(other & owed != other for other in kept):
                kept[owed] = state
        states = kept
    picks, trail = {}, states[0][1]
    while trail:
        node, trail = trail
        picks[graph.owner[node]] = node
    return min(picks, start, key=graph.total), exact
