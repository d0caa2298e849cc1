"""`extract` as a user calls it: known answers, bad input, their own extractor, large graphs."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from eqsat_fusion.errors import Error
from eqsat_fusion.extract import EXTRACTORS, Choice, Infeasible, Problem, extract
from tests.extract.egraphs import chain_problem, cost_of, cover_problem, layered_problem

# Classes 1 and 2 cost 4 each alone, or 1 each from class 0, which costs 5.
SHARED = Problem(
    [
        Choice(0, 5, ()),
        Choice(1, 4, ()),
        Choice(1, 1, (0,)),
        Choice(2, 4, ()),
        Choice(2, 1, (0,)),
        Choice(3, 0, (1, 2)),
        Choice(0, 0, (3,)),
    ],
    roots=(3,),
)


@pytest.mark.parametrize(
    ("extractor", "cost", "gap"),
    [("tree", 8, None), ("greedy", 8, None), ("frontier", 7, 0), ("ilp", 7, 0), ("auto", 7, 0)],
)
def test_only_the_searches_pay_for_a_class_that_two_can_share(extractor, cost, gap):
    result = extract(SHARED, extractor)
    assert (result.cost, result.gap) == (cost, gap)


def test_greedy_counts_a_shared_class_once_and_tree_twice():
    nodes = [Choice(0, 5, ()), Choice(1, 0, (0,)), Choice(2, 0, (0, 1)), Choice(2, 8, ())]
    assert extract(Problem(nodes, (2,)), "tree").cost == 8
    assert extract(Problem(nodes, (2,)), "greedy").cost == 5


def test_tree_costs_beyond_any_float_still_tell_nodes_apart():
    nodes = [Choice(0, 1, ())]
    for top in range(2, 4001, 2):
        nodes.append(Choice(top - 1, 1, (top - 2,)))
        nodes += [Choice(top, cost, (top - 1, top - 2)) for cost in (0.75, 0.5)]
    assert extract(Problem(nodes, (4000,)), "tree").cost == 1 + 2000 * 1.5


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_no_roots_need_nothing(extractor):
    result = extract(Problem([], ()), extractor)
    assert (result.choices, result.cost) == ({}, 0)


def test_the_frontier_says_whether_it_was_exact():
    assert extract(SHARED, "frontier").method == "frontier (exact)"
    beam = extract(cover_problem(0, 60, 80), "frontier", time_limit=1)
    assert "exact" not in beam.method
    assert beam.gap is None


def test_a_users_answer_is_trimmed_ordered_and_priced():
    result = extract(SHARED, lambda problem: {3: 5, 2: np.int64(3), 1: 1, 0: 0})
    assert list(result.choices.items()) == [(1, 1), (2, 3), (3, 5)]
    assert (result.cost, result.gap, result.method) == (8, None, "custom")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "returned a NoneType"),
        ({3: 5, 1: 1}, "no node for class 2"),
        ({3: 7}, "chose 7 for class 3"),
        ({3: -2}, "chose -2 for class 3"),
        ({3: "5"}, "chose '5' for class 3"),
        ({3: 1}, "belongs to class 1"),
        ({3: 5, 1: 2, 2: 3, 0: 6}, "a cycle, through the classes 3, 1, 0"),
    ],
)
def test_a_users_wrong_answer_is_named(answer, message):
    with pytest.raises(Error, match=message):
        extract(SHARED, lambda problem: answer)


@pytest.mark.parametrize("cost", [-math.inf, math.nan, math.inf, None, "1", True, 10**400])
def test_a_bad_cost_is_named(cost):
    with pytest.raises(Error, match=r"node 0 \(Relu\) costs"):
        extract(Problem([Choice(0, cost, (), "Relu")], (0,)))


@pytest.mark.parametrize("eclass", [-1, 10**12, "a", 0.5])
def test_a_bad_class_id_is_named(eclass):
    with pytest.raises(Error, match="is no class id"):
        extract(Problem([Choice(0, 1, (eclass,))], (0,)))


def test_bad_options_are_named():
    with pytest.raises(Error, match="expected one of: auto, tree"):
        extract(SHARED, "best")
    for limit in (-1, math.nan, "soon"):
        with pytest.raises(Error, match="the time limit is"):
            extract(SHARED, time_limit=limit)


@pytest.mark.parametrize(
    ("last", "cause"), [([], "class 1 has no node"), ([Choice(1, 0, (2,))], "class 2 needs itself")]
)
def test_an_infeasible_root_is_named_with_its_cause(last, cause):
    with pytest.raises(Infeasible, match=cause) as caught:
        extract(Problem([Choice(0, 1, ()), Choice(2, 1, (0, 1)), *last], (0, 2)))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.eclass, str(copy)) == (2, str(caught.value))


def test_a_long_network_is_solved_exactly_without_recursion():
    problem = chain_problem(10_000)
    results = {name: extract(problem, name, math.inf) for name in ("tree", "greedy", "auto")}
    assert all(result.cost == cost_of(problem, result.choices) for result in results.values())
    assert results["auto"].gap == 0
    assert results["auto"].cost < results["greedy"].cost


@pytest.mark.parametrize(("outputs", "layer_cost"), [(False, 210_000), (True, 219_000)])
def test_one_sweep_proves_a_network_with_bundles_and_side_outputs(outputs, layer_cost):
    result = extract(layered_problem(200, outputs), time_limit=math.inf)
    assert (result.cost, result.method) == (1 + 200 * layer_cost, "auto (exact)")


@pytest.mark.parametrize("extractor", ["auto", "frontier"])
def test_values_that_all_layers_share_do_not_widen_the_sweep(extractor):
    problem = layered_problem(200, tables=25)
    result = extract(problem, extractor, math.inf)
    assert result.method == f"{extractor} (exact but for shared values)"
    assert result.lower_bound <= extract(problem, "ilp", math.inf).cost <= result.cost
    assert result.gap < 0.001


def test_a_long_cycle_is_cut_at_its_best_entry():
    size = 5000
    nodes = [Choice(eclass, 1, ((eclass + 1) % size,)) for eclass in range(size)]
    nodes += [Choice(size - 1, 1, ()), Choice(10, size, ())]
    assert extract(Problem(nodes, (0,)), time_limit=math.inf).cost == size


def test_auto_proves_its_target_on_a_wide_graph_and_agrees_with_the_ilp():
    problem = cover_problem(1, 70, 80)
    auto, ilp = (extract(problem, name, math.inf) for name in ("auto", "ilp"))
    assert ilp.gap == 0
    assert auto.gap <= 0.01
    assert auto.lower_bound <= ilp.cost <= auto.cost


def test_another_process_makes_the_same_choices():
    code = (
        "from eqsat_fusion.extract import extract; from tests.extract.egraphs import cover_problem;"
        "print(extract(cover_problem(2, 40, 50), time_limit=500).choices)"
    )
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed.strip() == str(extract(cover_problem(2, 40, 50), time_limit=100).choices)
