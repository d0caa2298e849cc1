"""The searching extractors: which steps each takes, and when it stops.

Only the deadline reads the clock. Every other decision rests on counts and gaps, so a search that
ends in time always ends the same way.
"""

import math
from collections.abc import Callable, Iterable

from eqsat_fusion.extract import ilp
from eqsat_fusion.extract.search import Search

TARGET_GAP = 0.01
# With no more nodes than this after simplification, `auto` goes on to the optimum.
SMALL = 400
# Wide beams and branching are slow, so a part of more than LARGE nodes gets them only while its
# gap is above FAR times its target.
LARGE = 2000
FAR = 3
# `auto` gives HiGHS this many branches, divided by the number of nodes.
BRANCH_WORK = 200_000

FIRST_WIDTH = 64
EXACT_WIDTH = 4096
# The beam that finishes a first sweep which turned out too wide to be exact.
FALLBACK_WIDTH = 16
# This bounds a sweep's memory.
MAX_WIDTH = 16384


def frontier(searches: list[Search]) -> None:
    width = FIRST_WIDTH // 4
    while width <= MAX_WIDTH:
        for search in searches:
            if search.can_widen and search.is_open():
                search.sweep(width)
        width *= 4


def integer_program(searches: list[Search]) -> None:
    _run(searches, (_start, _prune, ilp.relax, ilp.branch), 0.0)


def auto(searches: list[Search]) -> None:
    if sum(len(search.graph.owner) for search in searches) <= SMALL:
        integer_program(searches)
    else:
        _run(searches, (_start, _prune, ilp.relax, _widen, _branch_briefly), TARGET_GAP)


def _run(searches: list[Search], steps: Iterable[Callable[[Search], None]], target: float) -> None:
    """Take each step in each open part, until the whole is within `target` of its bound."""
    for step in steps:
        cost = math.fsum(search.cost for search in searches)
        gap = math.fsum(search.cost - search.bound for search in searches)
        if gap <= target * cost:
            return
        # What the solved parts do not need of the target is left to the others.
        solved_cost = math.fsum(search.cost for search in searches if search.solved)
        unsolved_cost = math.fsum(search.cost for search in searches if not search.solved)
        for search in searches:
            search.target = target * (1 + solved_cost / unsolved_cost)
            if search.is_open():
                step(search)


def _start(search: Search) -> None:
    if search.target:  # it is no help where only the optimum will do
        search.sweep_without_knots(EXACT_WIDTH, FALLBACK_WIDTH)
    if search.is_open():
        search.sweep(EXACT_WIDTH, FALLBACK_WIDTH)


def _prune(search: Search) -> None:
    ascent = search.ascend()
    if search.is_open():
        search.shrink(ascent.bound, ascent.slacks())


def _is_worth_it(search: Search) -> bool:
    is_far = search.gap > search.target * FAR
    return search.is_open() and (is_far or len(search.graph.owner) <= LARGE)


def _widen(search: Search) -> None:
    """Widen the beam until two sweeps in a row find nothing better."""
    width, failures = FIRST_WIDTH, 0
    while failures < 2 and width <= MAX_WIDTH and search.can_widen and _is_worth_it(search):
        failures = 0 if search.sweep(width) else failures + 1
        width *= 2


def _branch_briefly(search: Search) -> None:
    if _is_worth_it(search):
        ilp.branch(search, 1 + BRANCH_WORK // len(search.graph.owner))
