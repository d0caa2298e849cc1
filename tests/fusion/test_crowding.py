"""More equal forms in the e-graph never give a plan with more cycles."""

from dataclasses import replace

import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.extract import extract
from tests.checks import assert_right, kernel_ops
from tests.disguises import disguise
from tests.terms import op, to_onnx


def encoder(rows, width):
    """Residuals and biases meet before each norm, where `ac` finds many ways to add them."""
    g = Builder("encoder")

    def weight(*shape):
        return g.random_weight(f"w{len(g.tensors)}", *shape)

    def dense(x, size):
        return x @ weight(x.shape[1], size) + weight(size)

    def norm(x):
        return ops.layer_norm(x) * weight(width) + weight(width)

    x = g.input("x", (rows, width))
    x = norm(dense(ops.relu(x), width) + x)
    g.output("y", norm(dense(ops.gelu(dense(x, 4 * width)), width) + x))
    return g


@pytest.mark.parametrize(("rows", "width"), [(128, 384), (128, 256), (64, 64)])
def test_associativity_costs_no_cycles(rows, width):
    graph = encoder(rows, width)
    plain, more = ef.optimize(graph), ef.optimize(graph, rules=["ac"], time_limit=600)
    assert more.saturated.stop_reason == "saturated"
    assert more.saturated.node_count > plain.saturated.node_count
    assert more.cost.cycles <= plain.cost.cycles
    assert_right(more, graph)


def test_a_sweep_gives_the_same_plan():
    graph = encoder(64, 64)
    table = ef.sweep([graph], rule_sets={"ac": {"rules": ["ac"]}})
    assert table.rows[0]["cycles"] == ef.optimize(graph, rules=["ac"]).cost.cycles


def test_a_search_that_stops_short_falls_back_on_the_plain_candidates(monkeypatch):
    graph, problems = encoder(64, 64), []
    plain = ef.optimize(graph)

    def poor_at_first(problem, extractor, time_limit):
        problems.append(problem)
        if len(problems) > 1:
            return extract(problem, extractor, time_limit)
        unfused = [node._replace(cost=node.cost + 1e9 * ("+" in node.op)) for node in problem.nodes]
        return replace(extract(replace(problem, nodes=unfused), "greedy"), lower_bound=0.0)

    monkeypatch.setattr("eqsat_fusion.fusion.planner.extract", poor_at_first)
    result = ef.optimize(graph, rules=["ac"], time_limit=600)
    assert result.cost.cycles <= plain.cost.cycles
    assert_right(result, graph)


@pytest.mark.parametrize("seed", [52, 62, 111, 117, 133, 141])
def test_two_equal_programs_in_one_graph_cost_what_the_better_does_alone(seed, tmp_path):
    either = tmp_path / "either.egg"  # true here, where the Max is of equal values
    either.write_text(
        '(rule ((= y (Max a b))) ((union y a) (union y b)) :name "either" :ruleset exact)'
    )
    pair = disguise(seed)
    both = to_onnx(op("Max", pair.cheap, pair.disguised))
    # The laws would derive other forms from the two together than from each.
    result = ef.optimize(both, rules=[either], without=["laws"], time_limit=600)
    alone = min(ef.optimize(model, without=["laws"]).cost.cycles for model in pair.models())
    # Only so many cuts are priced for each tensor, so a near tie may go to the other program.
    assert result.cost.cycles <= 1.005 * alone, kernel_ops(result)
    assert_right(result, both)
