"""The extractors by name."""

import time
from collections.abc import Callable, Mapping

from eqsat_fusion.errors import unknown
from eqsat_fusion.extract.checks import accepted, indexed, require_roots
from eqsat_fusion.extract.frontier import sweep
from eqsat_fusion.extract.greedy import greedy, tree
from eqsat_fusion.extract.problem import Extraction, Problem

EXTRACTORS = ("auto", "tree", "greedy", "frontier", "ilp")


def extract(
    problem: Problem,
    extractor: str | Callable[[Problem], Mapping[int, int]] = "auto",
    time_limit: float = 10.0,
) -> Extraction:
    """Solve `problem` with a named extractor, or with a function whose answer is checked."""
    started = time.monotonic()
    if not callable(extractor) and extractor not in EXTRACTORS:
        raise unknown("extractor", extractor, EXTRACTORS)
    graph = indexed(problem)
    picks = tree(graph) if extractor == "tree" else greedy(graph)
    require_roots(problem, graph, picks)
    exact, method = False, str(extractor)
    if callable(extractor):
        picks, method = accepted(problem, graph, extractor(problem)), "custom"
    elif extractor not in ("tree", "greedy"):
        picks, exact = sweep(graph, picks, 128)
        method = "frontier (exact)" if exact else "frontier (beam of 128)"
    cost = graph.total(picks)
    bound = cost if exact else None
    return Extraction(graph.reached(picks), cost, bound, method, time.monotonic() - started)
