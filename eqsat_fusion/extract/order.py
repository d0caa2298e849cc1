"""Orders of the classes in which children come before their users, as far as cycles allow."""

from eqsat_fusion.extract.graph import IndexedProblem, Picks


def sweep_order(graph: IndexedProblem, picks: Picks, small_cycle: int) -> list[list[int]]:
    """Blocks of classes, leaves first, in an order that keeps few classes owed at once.

    A block is one class, or all of a cycle of at most `small_cycle` classes. A larger cycle is
    laid out so that `picks`, which covers every class, needs only earlier classes.
    """
    levels = graph.levels or class_levels(graph)
    components = sorted(graph.components, key=lambda component: levels[component[0]])
    chosen = {eclass: rank for rank, eclass in enumerate(graph.reached(picks))}
    blocks: list[list[int]] = []
    for component in components:
        if len(component) == 1:
            blocks.append(component)
        else:
            classes = _unrolled(graph, picks, sorted(component, key=lambda c: chosen.get(c, -1)))
            blocks += [classes] if len(classes) <= small_cycle else [[each] for each in classes]
    return blocks


def class_levels(graph: IndexedProblem) -> list[int]:
    """Each class's place in a narrow order, children first. The classes of a cycle share one."""
    component_of = graph.component_of
    below: list[list[int]] = []
    depth: list[int] = []
    for index, component in enumerate(graph.components):
        lower = {component_of[child] for eclass in component for child in graph.below[eclass]}
        lower.discard(index)
        below.append(sorted(sorted(lower), key=depth.__getitem__))
        depth.append(len(component) + (depth[below[-1][-1]] if lower else 0))
    roots = sorted((component_of[root] for root in graph.roots), key=lambda index: -depth[index])
    places = {index: place for place, index in enumerate(_narrow(below, roots))}
    return [places.get(index, -1) for index in component_of]


def _narrow(below: list[list[int]], roots: list[int]) -> list[int]:
    """A depth-first order from the first root. What the others add is put beside what it needs.

    Were it put on top, an output of every layer would keep every layer owed at once.
    """
    level: dict[int, int] = {}
    seen = [False] * len(below)
    for root in roots:
        added, stack = [], [root]
        while stack:
            index = stack.pop()
            if index < 0:
                added.append(~index)
            elif not seen[index]:
                seen[index] = True
                stack.append(~index)
                stack.extend(below[index])
        start = len(level)
        for index in added:
            level[index] = (
                max([level[child] for child in below[index]], default=-1) if start else -1
            )
        if level[root] < 0:
            level.update((index, start + rank) for rank, index in enumerate(added))
            continue
        # What needs nothing placed waits for its first user.
        loose = {index for index in added if level[index] < 0}
        level.update(dict.fromkeys(loose, level[root]))
        for index in reversed(added):
            for child in loose.intersection(below[index]):
                level[child] = min(level[child], level[index])
    return sorted(level, key=level.__getitem__)


def _unrolled(graph: IndexedProblem, picks: Picks, component: list[int]) -> list[int]:
    """A depth-first order of a cycle that puts off a class while its pick needs an open one."""
    inside = set(component)
    placed: dict[int, None] = {}
    opened: set[int] = set()
    waits_for: dict[int, int] = {}

    def picked(eclass: int) -> list[int]:
        return [c for c in graph.children[picks[eclass]] if c in inside and c not in placed]

    def must_wait(start: int) -> bool:
        path, clear = [(start, picked(start))], {start}
        while path:
            if not path[-1][1]:
                path.pop()
            elif (child := path[-1][1].pop()) in opened or waits_for.get(child) in opened:
                cause = child if child in opened else waits_for[child]
                waits_for.update((eclass, cause) for eclass, _ in path)
                return True
            elif child not in clear:
                clear.add(child)
                path.append((child, picked(child)))
        return False

    # Entries are (class, whether its pick is known to need no open class).
    stack = [(eclass, True) for eclass in component]
    while stack:
        eclass, is_clear = stack.pop()
        if eclass < 0:
            opened.remove(~eclass)
            placed[~eclass] = None
        elif eclass not in placed and eclass not in opened and (is_clear or not must_wait(eclass)):
            opened.add(eclass)
            stack.append((~eclass, True))
            stack += [(child, False) for child in graph.below[eclass] if child in inside]
            stack += [(child, True) for child in picked(eclass)]
    return list(placed)
