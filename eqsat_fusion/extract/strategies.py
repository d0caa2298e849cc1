"""The searching extractors: which steps each takes, and when it stops."""

import math
from collections.abc import Callable, Iterator

from eqsat_fusion.extract import ilp
from eqsat_fusion.extract.search import Search

TARGET_GAP = 0.01
# With no more nodes than this after simplification, `auto` goes on to the optimum.
SMALL = 400
FIRST_WIDTH = 64
# `frontier` stops widening here, which bounds its memory.
MAX_WIDTH = 16384
# `auto` gives HiGHS this many branches, divided by the number of nodes.
BRANCH_WORK = 200_000


def frontier(searches: list[Search]) -> None:
    width = FIRST_WIDTH
    while width <= MAX_WIDTH:
        for search in searches:
            while search.can_widen and search.width < width and _is_open(search):
                search.sweep(width)
        width *= 4


def integer_program(searches: list[Search]) -> None:
    for search in filter(_is_open, searches):
        search.sweep(FIRST_WIDTH // 4)
    for search in filter(_is_open, searches):
        _prune(search, 0.0)
        ilp.relax(search, 0.0)
    for search in filter(_is_open, searches):
        ilp.branch(search, 0.0)


def auto(searches: list[Search]) -> None:
    is_small = sum(len(search.graph.owner) for search in searches) <= SMALL
    target = 0.0 if is_small else TARGET_GAP * (1 - 1e-9)

    def branch(search: Search, allowance: float) -> None:
        ilp.branch(search, allowance, None if is_small else BRANCH_WORK // len(search.graph.owner))

    for search in filter(_is_open, searches):
        search.sweep(FIRST_WIDTH)
    steps: list[Callable[[Search, float], None]] = [_prune, ilp.relax, _widen, branch]
    for step in steps:
        for search, allowance in _allowances(searches, target):
            step(search, allowance)


def _is_open(search: Search) -> bool:
    return not search.solved and search.seconds_left > 0


def _allowances(searches: list[Search], target: float) -> Iterator[tuple[Search, float]]:
    """The parts worth more work, each with its share of the gap that the whole may keep."""
    unsolved = [search for search in searches if not search.solved]
    open_cost = math.fsum(search.cost for search in unsolved)
    gap = math.fsum(search.cost - search.bound for search in unsolved)
    allowed = target * math.fsum(search.cost for search in searches)
    for search in filter(_is_open, unsolved):
        if target and gap <= allowed:
            return
        gap -= search.cost - search.bound
        yield search, allowed * search.cost / open_cost
        gap += search.cost - search.bound


def _prune(search: Search, allowance: float) -> None:
    ascent = search.ascend(allowance)
    if _is_open(search) and search.cost - search.bound > allowance:
        search.shrink(ascent.bound, ascent.slacks())


def _widen(search: Search, allowance: float) -> None:
    width = FIRST_WIDTH * 4
    while width <= MAX_WIDTH and _is_open(search) and search.cost - search.bound > allowance:
        if not search.can_widen or not search.sweep(width):
            return
        width *= 2
