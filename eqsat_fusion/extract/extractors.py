"""The extractors by name."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from eqsat_fusion.errors import checked_seconds, unknown
from eqsat_fusion.extract import strategies
from eqsat_fusion.extract.checks import accepted, indexed, require_roots
from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.greedy import greedy, tree
from eqsat_fusion.extract.parts import independent_parts
from eqsat_fusion.extract.problem import Extraction, Problem
from eqsat_fusion.extract.search import Search
from eqsat_fusion.extract.signed import SignedSearch
from eqsat_fusion.extract.simplify import Reduced, reachable, simplified, usable

EXTRACTORS = ("auto", "tree", "greedy", "frontier", "ilp")
OUT_OF_TIME = "out of time"  # in the method of a search that the clock ended

_STRATEGIES = {
    "auto": strategies.auto,
    "frontier": strategies.frontier,
    "ilp": strategies.integer_program,
}


def extract(
    problem: Problem,
    extractor: str | Callable[[Problem], Mapping[int, int]] = "auto",
    time_limit: float = 10.0,
) -> Extraction:
    """Solve `problem` with one of EXTRACTORS, or with a function whose answer is checked.

    The search stops after `time_limit` seconds. The greedy choice that it starts from is always
    completed, so even a limit of 0 gives an answer.
    """
    started = time.monotonic()
    if not callable(extractor) and extractor not in EXTRACTORS:
        raise unknown("extractor", extractor, EXTRACTORS)
    time_limit = checked_seconds(time_limit)
    graph = indexed(problem)
    picks = tree(graph) if extractor == "tree" or callable(extractor) else greedy(graph)
    require_roots(problem, graph, picks)
    bound = None
    if callable(extractor):
        picks, method = accepted(problem, graph, extractor(problem)), "custom"
    elif extractor in _STRATEGIES:
        # No stretch between two looks at the clock takes much longer than twice the work so far.
        deadline = started + time_limit - 2 * (time.monotonic() - started)
        picks, bound, method = _searched(graph, picks, extractor, deadline)
    else:
        method = extractor
    choices = graph.reached(picks)
    cost = math.fsum(graph.cost[node] for node in choices.values())
    bound = None if bound is None else min(bound, cost)
    return Extraction(choices, cost, bound, method, time.monotonic() - started)


def _searched(
    graph: IndexedProblem, start: Picks, name: str, deadline: float
) -> tuple[Picks, float | None, str]:
    """The best picks, a lower bound (infinite if they are optimal), and how they were found."""
    if min(graph.cost, default=0) < 0:
        part = reachable(usable(Reduced.whole(graph)))
        if min(part.graph.cost, default=0) < 0:
            return _searched_signed(part, start, name, deadline)
        graph = replace(graph, cost=list(map(abs, graph.cost)))  # none of those can be chosen
    reduced = simplified(graph, deadline)
    if reduced is None:
        return start, None if name == "frontier" else 0.0, f"{name} (greedy; {OUT_OF_TIME})"
    searches = [Search(part, deadline) for part in independent_parts(reduced)]
    _STRATEGIES[name](searches)
    nodes = reduced.fixed + [node for search in searches for node in search.chosen()]
    picks = min({graph.owner[node]: node for node in nodes}, start, key=graph.total)
    is_exact = all(search.solved for search in searches)
    bound = math.inf if is_exact else math.fsum(search.bound for search in searches)
    method = f"{name} ({_notes(searches)})"
    is_proven = name != "frontier" or all(search.solved or search.is_swept for search in searches)
    return picks, bound if is_proven else None, method


def _searched_signed(
    part: Reduced, start: Picks, name: str, deadline: float
) -> tuple[Picks, float | None, str]:
    owner, nodes = part.graph.owner, set(start.values())
    picks = {owner[node]: node for node, origin in enumerate(part.origin) if origin in nodes}
    search = SignedSearch(part, picks, deadline)
    search.run(name)
    notes = ["exact" if search.solved else "annealing"]
    if search.used_ilp:
        notes.append("with HiGHS")
    if search.timed_out and not search.solved:
        notes.append(OUT_OF_TIME)
    chosen = {eclass: part.origin[node] for eclass, node in search.picks.items()}
    return chosen, search.bound, f"{name} ({'; '.join(notes)})"


def _notes(searches: list[Search]) -> str:
    unsolved = [search for search in searches if not search.solved]
    if all(search.is_swept for search in unsolved):
        notes = ["exact but for shared values" if unsolved else "exact"]
    else:
        width = max(search.width for search in unsolved if not search.is_swept)
        notes = [f"beam of {width}" if width else "greedy"]
    if any(search.used_ilp for search in searches):
        notes.append("with HiGHS")
    if unsolved and any(search.timed_out for search in searches):
        notes.append(OUT_OF_TIME)
    return "; ".join(notes)
