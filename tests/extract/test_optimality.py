"""Every extractor, and each step of the search alone, against exhaustive search."""

import itertools
import math
import time
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eqsat_fusion.extract import (
    EXTRACTORS,
    Choice,
    Infeasible,
    Problem,
    covers,
    extract,
    frontier,
    ilp,
    route,
    simplify,
    states,
)
from eqsat_fusion.extract.checks import indexed
from eqsat_fusion.extract.search import Search
from eqsat_fusion.extract.simplify import Reduced, reachable, usable
from tests.extract.egraphs import bundle_problem, cost_of, cover_problem, optimum, random_problem


@cache
def cases():
    problems = [random_problem(seed) for seed in range(3000)]
    problems += [cover_problem(seed, 5, 6) for seed in range(150)]
    problems[:0] = [bundle_problem(seed) for seed in range(700)]
    return [(problem, optimum(problem)) for problem in problems]


def feasible(step=1):
    return [(problem, best) for problem, best in cases() if best < math.inf][::step]


def same(cost, best):
    return math.isclose(cost, best, rel_tol=1e-9)


def check(problem, best, result):
    assert result.cost == cost_of(problem, result.choices)
    assert result.cost >= best * (1 - 1e-12)
    assert result.lower_bound is None or result.lower_bound <= best * (1 + 1e-9)


def unsimplified(problem):
    return Search(reachable(usable(Reduced.whole(indexed(problem)))), math.inf)


def test_the_cases_are_hard_enough():
    assert len(feasible()) > 2000
    assert len(cases()) - len(feasible()) > 100
    assert sum(not same(extract(p, "greedy").cost, best) for p, best in feasible()) > 200


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_against_exhaustive_search(extractor):
    for problem, best in cases():
        if best == math.inf:
            with pytest.raises(Infeasible):
                extract(problem, extractor)
            continue
        result = extract(problem, extractor)
        check(problem, best, result)
        if extractor in ("auto", "ilp") or "exact" in result.method:
            assert same(result.cost, best)
            assert result.gap == 0


@pytest.mark.parametrize("extractor", ["auto", "frontier", "ilp"])
def test_bounds_hold_wherever_time_runs_out(extractor, monkeypatch):
    # Each look at this clock takes a second, so the limits below stop the search at every stage.
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    gaps = set()
    for index, (problem, best) in enumerate(feasible(4) + feasible()[-150:]):
        result = extract(problem, extractor, time_limit=index % 43)
        check(problem, best, result)
        assert result.cost <= extract(problem, "greedy").cost
        gaps.add(result.gap == 0)
    assert gaps == {True, False}


def test_highs_alone_finds_the_optimum():
    runs = 0
    for problem, best in feasible(2):
        search = unsimplified(problem)
        ilp.branch(search)
        assert search.solved and same(search.cost, best)
        runs += search.used_ilp
    assert runs > 100


def test_dropping_nodes_by_their_slack_keeps_the_optimum():
    dropped = 0
    for problem, best in feasible(2):
        search = unsimplified(problem)
        before = len(search.graph.owner)
        ascent = search.ascend()
        assert ascent.bound <= best * (1 + 1e-9)
        search.shrink(ascent.bound, ascent.slacks())
        ilp.relax(search)
        assert search.bound <= best * (1 + 1e-9)
        dropped += before - len(search.graph.owner)
        search.sweep(4096)
        ilp.branch(search)
        assert same(search.cost, best)
    assert dropped > 1000


@pytest.mark.parametrize("small_cycle", [1, 3, 10])
@pytest.mark.parametrize("width", [1, 3, 1000])
def test_a_sweep_is_exact_whenever_it_says_so(small_cycle, width, monkeypatch):
    monkeypatch.setattr(route, "SMALL_CYCLE", small_cycle)
    verdicts = set()
    for problem, best in feasible(2):
        search = unsimplified(problem)
        swept = frontier.sweep(search.graph, search.picks, frontier.Breadth(width), math.inf)
        assert not swept.bound or same(search.graph.total(swept.picks), best)
        assert not swept.bound or same(swept.bound, best)
        verdicts.add(swept.bound == best or swept.bound > 0)
    assert True in verdicts
    assert False in verdicts or (small_cycle, width) == (10, 1000)


def test_a_sweep_that_assumes_classes_still_gives_a_true_bound(monkeypatch):
    monkeypatch.setattr(frontier, "CROWDED", 1)
    monkeypatch.setattr(frontier, "LASTING", 1)
    loose = 0
    for problem, best in feasible():
        search = unsimplified(problem)
        scope = frontier.Breadth(1000, allowance=best / 2)
        swept = frontier.sweep(search.graph, search.picks, scope, math.inf)
        assert swept.bound <= best * (1 + 1e-9)
        assert not swept.bound or search.graph.total(swept.picks) <= swept.bound + best * 0.501
        loose += 0 < swept.bound < best * 0.999
    assert loose > 100


def test_a_sweep_without_knots_gives_a_true_bound_and_a_whole_choice(monkeypatch):
    monkeypatch.setattr(route, "SMALL_CYCLE", 1)
    monkeypatch.setattr("eqsat_fusion.extract.knots.SMALL_CYCLE", 1)
    monkeypatch.setattr("eqsat_fusion.extract.search.ALLOWANCE", 0.5)
    bounded = 0
    for problem, best in feasible():
        search = unsimplified(problem)
        search.sweep_without_knots(1000, 1000)
        assert search.bound <= best * (1 + 1e-9) and search.cost >= best * (1 - 1e-9)
        assert same(search.graph.total(search.picks), search.cost)
        bounded += search.bound > 0
    assert bounded > 50


def test_a_cheap_class_that_ties_a_large_cycle_needs_no_solver():
    """Each of the first steps may also store the mask, which every step loads."""
    mask, steps, first = 0, 400, 15
    nodes = [Choice(mask, 10.0, ()), Choice(1, 1000.0, ())]
    for step in range(2, steps + 1):
        nodes += [
            Choice(step, 1000.0, (step - 1, mask)),
            Choice(step, 1990.0, (max(1, step - 2), mask)),
        ]
        if step <= first:
            bundle = steps + step
            nodes += [Choice(bundle, 1002.0, (step - 1,))]
            nodes += [Choice(result, 0.0, (bundle,)) for result in (step, mask)]
    result = extract(Problem(nodes, (steps,)))
    assert "exact" in result.method and "HiGHS" not in result.method and result.gap < 1e-4
    assert result.cost == extract(Problem(nodes, (steps,)), "ilp").cost


def test_roots_that_tie_a_large_cycle_in_each_layer_are_swept_exactly():
    """A layer's kernel may store its keys and load its values, or the reverse."""
    nodes, roots, x = [Choice(0, 1.0, ())], [], 0
    for _ in range(40):
        keys, values, y = x + 1, x + 2, x + 15
        nodes += [Choice(keys, 30.0, (x,)), Choice(values, 30.0, (x,))]
        nodes += [Choice(y, 100.0, (keys, values))]
        for bundle in range(x + 3, y):
            stored, loaded = (keys, values) if bundle % 2 else (values, keys)
            nodes += [Choice(bundle, 105.0 + bundle - x, (x, loaded))]
            nodes += [Choice(result, 0.0, (bundle,)) for result in (y, stored)]
        roots, x = [*roots, keys, values], y
    result = extract(Problem(nodes, (x, *roots)))
    assert (result.method, result.cost) == ("auto (exact)", 1 + 40 * (108 + 30))


@given(
    st.lists(st.sets(st.integers(0, 7)), min_size=1, max_size=300),
    st.integers(1, 300),
    st.sampled_from([1, 9, 64]),
)
@settings(derandomize=True, database=None, deadline=None)
def test_dominance_at_any_length_of_state(sets, limit, spacing):
    # Even members are owed and odd ones are grants that a state lacks.
    sets = list(dict.fromkeys(map(frozenset, sets)))
    grants = sum(1 << spacing * bit for bit in (1, 3, 5, 7))
    masks = {each: sum(1 << spacing * bit for bit in each) ^ grants for each in sets}
    expected = [masks[a] for i, a in enumerate(sets) if not any(b <= a for b in sets[:i])]
    for many in (0, math.inf):
        with patch.multiple(states, _MANY=many, _BATCH=3):
            assert states.undominated(list(masks.values()), grants, limit, int) == expected[:limit]


@pytest.mark.parametrize("block", [1, 2, 4096])
def test_every_covering_landmark_is_needed(block, monkeypatch):
    monkeypatch.setattr(covers, "BLOCK", block)
    count = 0
    for problem, _ in feasible(2):
        graph = unsimplified(problem).graph
        for landmark in covers.covering_landmarks(graph):
            others = [node for node in range(len(graph.owner)) if node not in landmark]
            without = Reduced.whole(graph).keeping(others).graph
            assert not set(without.obtainable).issuperset(graph.roots)
            count += 1
    assert count > 1000


def test_reductions_keep_the_optimum_when_their_tables_are_split(monkeypatch):
    monkeypatch.setattr(simplify, "NEEDS_BLOCK", 4)
    monkeypatch.setattr(simplify, "NEEDS_ROUNDS", 2)
    for problem, best in feasible(2):
        assert same(extract(problem).cost, best)
