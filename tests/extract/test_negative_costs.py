"""Costs of both signs, against a search of every choice that the roots reach."""

import itertools
import math
import random
import time
from functools import cache

import pytest

from eqsat_fusion.extract import EXTRACTORS, Choice, Problem, extract, read_gym, write_gym
from tests.extract.egraphs import cost_of, random_problem


def optimum(problem):
    members = {}
    for node in problem.nodes:
        members.setdefault(node.eclass, []).append(node)

    def is_acyclic(chosen):
        built = set()
        while more := {c for c, n in chosen.items() if built.issuperset(n.children)} - built:
            built |= more
        return len(built) == len(chosen)

    def best(chosen, owed):
        if not (owed := owed - chosen.keys()):
            return math.fsum(n.cost for n in chosen.values()) if is_acyclic(chosen) else math.inf
        nodes = members.get(min(owed), ())
        costs = (best(chosen | {n.eclass: n}, owed | {*n.children}) for n in nodes)
        return min(costs, default=math.inf)

    return best({}, set(problem.roots))


@cache
def cases():
    found = []
    for seed in range(300):
        problem, rng = random_problem(seed, 7), random.Random(seed)
        share = rng.choice([0.1, 0.5, 1])
        nodes = [n._replace(cost=-n.cost) if rng.random() < share else n for n in problem.nodes]
        problem = Problem(nodes, problem.roots)
        if (best := optimum(problem)) < math.inf:
            found.append((problem, best))
    return found


def check(problem, best, result):
    slack = 1e-9 * max(abs(node.cost) for node in problem.nodes)
    assert result.cost == cost_of(problem, result.choices) >= best - slack
    if result.lower_bound is not None:
        assert result.lower_bound <= best + slack and 0 <= result.gap <= 2
        assert result.gap or result.cost <= best + slack


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_against_exhaustive_search(extractor):
    for problem, best in cases()[:: 3 if extractor == "frontier" else 1]:
        result = extract(problem, extractor)
        check(problem, best, result)
        assert result.gap == 0 or extractor not in ("auto", "ilp")


def test_highs_alone_finds_the_optimum(monkeypatch):
    monkeypatch.setattr("eqsat_fusion.extract.annealing.MOST_MOVES", 0)
    for problem, best in cases():
        result = extract(problem, "ilp")
        check(problem, best, result)
        assert result.gap == 0
    assert sum(extract(problem, "greedy").cost > best for problem, best in cases()) > 30


def test_bounds_hold_wherever_time_runs_out(monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    for index, (problem, best) in enumerate(cases()):
        check(problem, best, extract(problem, time_limit=index % 23))


def test_a_gain_that_the_roots_do_not_reach_is_none():
    # Classes 2 and 3 could keep each other in use, but only in a cycle.
    nodes = [Choice(0, 1, ()), Choice(0, 30, (2,)), Choice(1, -50, ())]
    nodes += [Choice(2, -9, (3,)), Choice(3, -9, (2,)), Choice(3, 0, ())]
    result = extract(Problem(nodes, (0,)))
    assert (result.choices, result.cost, result.gap) == ({0: 0}, 1, 0)


def test_a_maximum_cut_in_the_gym_s_encoding(tmp_path):
    # Each side of a vertex satisfies one of the two clauses of each of its edges.
    edges = [(vertex, (vertex + 1) % 7) for vertex in range(7)]
    nodes = [Choice(0, 0, tuple(range(1, 8)))]
    for vertex, side in itertools.product(range(7), (0, 1)):
        clauses = [8 + 2 * index + side for index, edge in enumerate(edges) if vertex in edge]
        nodes.append(Choice(1 + vertex, 0, tuple(clauses)))
    nodes += [Choice(clause, -1, ()) for clause in range(8, 22)]
    write_gym(Problem(nodes, (0,)), tmp_path / "cut.json")
    result = extract(read_gym(tmp_path / "cut.json"))
    assert (result.cost, result.lower_bound) == (-13, -13)
