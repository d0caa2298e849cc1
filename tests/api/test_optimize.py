import gc
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.extract import EXTRACTORS, extract, read_gym
from tests.checks import assert_right, kernel_ops, parsed, stored

DYNAMIC = """
dynamic (float[batch, seq, 4] x) => (float[batch, seq, 4] y) {
    e = Exp(x)
    y = Relu(e)
}"""


def one_op():
    graph = ef.Graph()
    graph.output("y", graph.input("a", (32, 32)) @ graph.input("b", (32, 32)))
    return graph


def test_the_mlp_on_tile32():
    graph = ef.examples.load("mlp")
    result = ef.optimize(graph, "tile32", keep=["h1", "h2"])
    assert kernel_ops(result) == [("MatMul", "Relu"), ("MatMul", "Relu"), ("MatMul",)]
    assert [kernel.inputs for kernel in result.kernels] == [("x", "w1"), ("h1", "w2"), ("h2", "w3")]
    assert (result.baseline.launches, result.cost.launches) == (5, 3)
    naive = [str(uop) for uop in result.lower("naive")]
    assert len(naive) == 624
    assert naive[:6] == [
        *("LOAD x(0, 0)", "LOAD w1(0, 0)", "EXEC (0,0,0)"),
        *("LOAD x(0, 1)", "LOAD w1(1, 0)", "EXEC (0,0,1)"),
    ]
    best = assert_right(result, graph)
    assert best.peak_sram_bytes <= 0x8000
    assert best.dram_bytes <= 0.7 * result.simulate(schedule="naive").dram_bytes


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x * 0.5 * (1 + ops.erf(x / math.sqrt(2))),
        lambda x: x * (1 + ops.erf(x / math.sqrt(2))) * 0.5,
    ],
)
def test_gelu_in_two_bracketings(spelling):
    graph = ef.Graph()
    graph.output("y", spelling(graph.input("x", (64, 64))))
    result = ef.optimize(graph)
    assert kernel_ops(result) == [("Gelu",)]
    assert set(result.kernels[0].origins) == {node.name for node in graph.nodes}
    assert result.recognised == {"Gelu": 1}
    assert "reassociate" in result.rules.values()
    assert "Gelu" not in ef.optimize(graph, math="exact").kernels[0].ops


def test_nothing_to_do():
    result = ef.optimize(one_op())
    assert not result.changed
    assert (result.cost, result.gap, result.rules) == (result.baseline, 0.0, {})


def test_outputs_that_need_no_kernel():
    graph = ef.Graph()
    x = graph.input("x", (2, 3))
    graph.output("same", x)
    graph.output("flat", x.reshape(6))
    graph.output("ones", graph.constant("c", np.ones(2, "f")))
    result = ef.optimize(graph)
    assert (result.kernels, result.changed, result.cost.cycles) == ([], False, 0)
    inputs = {"x": np.zeros((2, 3), "f")}
    assert_right(result, graph, inputs)
    for value in result.run(inputs).values():
        value += 1
    assert not inputs["x"].any() and (result.run(inputs)["ones"] == 1).all()


def test_the_input_is_not_modified_and_may_change_later():
    graph = ef.examples.load("matmul_silu")
    before = str(graph)
    result = ef.optimize(graph)
    assert str(graph) == before
    graph.output("late", graph.tensors["h"])
    assert [output.name for output in result.to_onnx().graph.output] == ["y"]


def test_unbound_sizes_are_nominal_and_other_sizes_still_run():
    model = parsed(DYNAMIC)
    result = ef.optimize(model)
    assert "batch=1, seq=128" in str(result)
    assert "nominal" not in str(ef.optimize(model, dims={"batch": 2, "seq": 3}))
    for shape in ((1, 128, 4), (3, 5, 4), (2, 0, 4)):
        assert_right(result, model, {"x": np.ones(shape, "f")})
    with pytest.raises(ef.Error, match="'x' is float32"):
        ef.optimize(model, dims={"batch": 2}).run({"x": np.ones((3, 5, 4), "f")})


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_every_extractor_gives_a_right_plan_no_better_than_the_bound(extractor, encoder):
    graph, saturated = encoder
    best, result = saturated.extract(), saturated.extract(extractor=extractor)
    assert best.gap <= 0.01
    assert best.cost.cycles * (1 - best.gap) - 10 <= result.cost.cycles <= result.baseline.cycles
    assert (result.gap is None) == (extractor in ("tree", "greedy"))
    assert_right(result, graph)


@pytest.fixture(scope="module")
def encoder():
    graph = ef.examples.load("encoder")
    return graph, ef.saturate(graph)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"time_limit": 0}, "time"),
        ({"node_limit": 1}, "node"),
        ({"iteration_limit": 1}, "iteration"),
    ],
)
def test_a_run_that_hits_a_limit_is_still_right(limit, reason, encoder):
    graph, _ = encoder
    saturated = ef.saturate(graph, **limit)
    assert saturated.stop_reason == f"{reason}_limit"
    result = saturated.extract(time_limit=0)
    assert result.cost.cycles < result.baseline.cycles
    assert "lack of time" in result.method
    assert_right(result, graph)


def test_the_same_input_gives_the_same_plan_and_bytes(encoder):
    graph, saturated = encoder
    first, second = saturated.extract(time_limit=100), ef.optimize(graph, time_limit=100)
    assert repr(first.kernels) == repr(second.kernels)
    assert first.to_onnx().SerializeToString() == second.to_onnx().SerializeToString()


def test_the_plan_does_not_depend_on_the_order_of_hashes():
    code = """
import hashlib, eqsat_fusion as ef
result = ef.optimize(ef.examples.load("encoder"), time_limit=100)
print(result.kernels, hashlib.sha256(result.to_onnx().SerializeToString()).hexdigest())"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    assert first == second


def test_a_cost_function_steers_the_plan():
    graph = ef.examples.load("mlp")
    fewest = ef.optimize(graph, cost=lambda kernel: 1)
    assert len(fewest.kernels) == 2
    singles = ef.optimize(graph, cost=lambda kernel: 1 if len(kernel.ops) == 1 else math.inf)
    assert len(singles.kernels) == 5
    assert_right(singles, graph)


def test_an_extractor_function_and_the_gym_format_see_the_same_candidates(tmp_path):
    seen = []

    def mine(problem):
        seen.append(problem)
        return extract(problem, "ilp").choices

    graph = ef.examples.load("mlp")
    result = ef.optimize(graph, extractor=mine)
    assert (result.cost, result.gap) == (ef.optimize(graph).cost, None)
    result.save_egraph(tmp_path / "mlp.json")
    problem = read_gym(tmp_path / "mlp.json")
    assert len(problem.nodes) == len(seen[0].nodes)
    assert extract(problem).cost == pytest.approx(result.cost.cycles, abs=1)


def test_a_plan_worse_than_the_baseline_is_not_returned(monkeypatch):
    def dearest(problem, *_):
        nodes = [node._replace(cost=1e9 - node.cost) for node in problem.nodes]
        return extract(type(problem)(nodes, problem.roots), "greedy")

    graph = ef.Graph()
    h = graph.input("x", (256, 512)) @ graph.input("u", (512, 512))
    graph.output("y", (h + 1) @ graph.input("v", (512, 512)))
    monkeypatch.setattr("eqsat_fusion.fusion.planner.extract", dearest)
    monkeypatch.setattr("eqsat_fusion.fusion.candidates.Enumeration._apart", lambda *_: 1e18)
    result = ef.optimize(graph, "tile32")
    assert result.cost == result.baseline
    assert "baseline" in result.method


def test_more_cuts_never_lose_the_single_ops():
    graph = ef.examples.load("conv_add_relu")
    assert not ef.optimize(graph, cuts=0).changed
    assert stored(ef.optimize(graph, cuts=1)) == {"y"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": ["nothing"]}, "unknown tensor or node 'nothing'"),
        ({"keep": 3}, "keep is 3"),
        ({"inline": ["y"]}, "an output of its graph"),
        ({"inline": ["x"]}, "an input or a constant"),
        ({"inline": ["h1"], "keep": ["h1"]}, "also in keep"),
        ({"inline": ["h1"], "without": ["pre-op"]}, "'h1' on chip"),
        ({"extractor": "best"}, "unknown extractor"),
        ({"math": "fast"}, "'fast'"),
        ({"time_limit": -1}, "time limit"),
        ({"time_limit": "soon"}, "time limit"),
        ({"cuts": 1.5}, "cuts is 1.5"),
        ({"hardware": "gpu"}, "no file and no preset"),
        ({"dims": {"batch": 1}}, "unknown dimension"),
        ({"cost": 3}, "cost is 3"),
        ({"cost": lambda kernel: -1}, "cost function gave -1"),
        ({"cost": lambda kernel: math.inf}, "forbids every way"),
        ({"extractor": lambda problem: {}}, "extractor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ef.Error, match=message):
        ef.optimize(ef.examples.load("mlp"), **arguments)


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold()
    ef.optimize(ef.examples.load("gelu"))
    with pytest.raises(ef.Error):
        ef.optimize(ef.examples.load("gelu"), keep=["nothing"])
    assert gc.get_threshold() == before
