import subprocess
import sys

import numpy as np
import pytest

import eqsat_fusion as ef
from bench.saturation import long_sum, node_count, recognised, residual_stack
from eqsat_fusion import ops
from eqsat_fusion.egraph import Limits, origins, rules_used, saturate_graph
from eqsat_fusion.frontends.onnx.load import load_graph
from tests.egraph.forms import (
    all_ops,
    assert_forms_agree,
    output_ops,
    smallest_choice,
    smallest_ops,
)
from tests.egraph.test_recognition import gelu, graph_of, layer_norm
from tests.egraph.test_soundness import TRAPS


def weights(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype("float32")


def test_a_deep_stack_saturates_in_as_many_rounds_and_nodes_a_layer_as_a_shallow_one():
    shallow, deep = (saturate_graph(residual_stack(layers)) for layers in (20, 200))
    assert deep.stop_reason == "saturated"
    assert recognised(deep) == {"Gelu": 200, "LayerNormalization": 200}
    assert len(deep.iterations) == len(shallow.iterations)
    assert node_count(deep) == 10 * node_count(shallow) < 2 * len(deep.graph.nodes)
    assert len(deep.paired) < 15 * len(shallow.paired)


def test_a_long_sum_explodes_only_under_plain_associativity():
    assert node_count(saturate_graph(long_sum(64))) == 63
    plain = saturate_graph(long_sum(5), rules=["ac"])
    assert node_count(plain) == 3**5 - 2**6 + 1
    assert saturate_graph(long_sum(12), rules=["ac"]).stop_reason == "node_limit"


CHAINS = {
    "scales and offsets": lambda x, i: x * weights(8) ** 0.01 + 1,
    "after a Conv": lambda x, i: (
        x * weights(8, 1) ** 0.01 + 1 if i else ops.conv(x, weights(8, 8, 1))
    ),
    "clips": lambda x, i: ops.clip(x, i - 999, 999 - i),
    "transposes": lambda x, i: x.transpose([(1, 2, 0), (0, 2, 1)][i % 2]),
    "products": lambda x, i: x @ weights(8, 8),
}


@pytest.mark.parametrize("name", CHAINS)
def test_long_chains_stay_small(name):
    graph = ef.Graph()
    x = graph.input("x", (4, 8, 8))
    for i in range(100):
        x = CHAINS[name](x, i)
    graph.output("y", x)
    snapshot = saturate_graph(graph)
    assert snapshot.stop_reason == "saturated"
    assert node_count(snapshot) <= 5 * len(graph.nodes)
    assert len(smallest_ops(snapshot)) <= (100 if name == "products" else 2)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(nodes=10), "node_limit"),
        (Limits(iterations=1), "iteration_limit"),
        (Limits(seconds=0), "time_limit"),
    ],
)
def test_a_limit_leaves_a_correct_graph_with_its_fusion_facts(limits, reason):
    graph = residual_stack(2)
    snapshot = saturate_graph(graph, limits=limits)
    assert snapshot.stop_reason == reason
    assert "post-op" in snapshot.fusible.values()
    assert_forms_agree(snapshot, {"x": weights(4, 16)})


def test_a_limit_must_be_a_number():
    with pytest.raises(ef.Error, match="limit on seconds"):
        Limits(seconds=float("nan"))


def test_each_math_level_adds_its_rules():
    def gelus(math):
        snapshot = saturate_graph(graph_of(gelu), math=math)
        nodes = [node for eclass in snapshot.classes for node in eclass.nodes]
        return {node.attrs["approximate"] for node in nodes if node.op == "Gelu"}

    assert gelus("exact") == set()
    assert gelus("reassociate") == {"none"}
    assert gelus("approximate") == {"none", "tanh"}
    with pytest.raises(ef.Error, match="unknown math level 'fast'"):
        gelus("fast")


@pytest.mark.parametrize("name", ["gelu-erf", "gelu", "gelu.egg"])
def test_without_takes_a_rule_or_a_file(name):
    assert "Gelu" not in all_ops(saturate_graph(graph_of(gelu), without=[name]))


def test_without_a_fusion_rule_its_facts_are_gone():
    graph = graph_of(lambda x: ops.relu(x @ weights(8, 8)))
    assert list(saturate_graph(graph).fusible.values()) == ["post-op"]
    assert not saturate_graph(graph, without=["post-op"]).fusible
    with pytest.raises(ef.Error, match="post-op"):
        saturate_graph(graph, without=["post_op"])


def test_a_function_stands_for_the_nodes_that_it_replaced():
    graph = graph_of(lambda x: ops.relu(gelu(x)))
    snapshot = saturate_graph(graph)
    chosen = smallest_choice(snapshot)
    names = tuple(node.name for node in graph.nodes)
    found = {node.op: covered for node, covered in origins(snapshot, chosen).items()}
    assert found == {"Gelu": names[:-1], "Relu": names[-1:]}
    assert rules_used(snapshot, chosen) == {"gelu-erf"}


def test_a_plan_relies_on_the_rules_behind_the_rules_that_made_it():
    snapshot = saturate_graph(graph_of(layer_norm))
    nodes = [node for eclass in snapshot.classes for node in eclass.nodes]
    halves = {node.eclass: node for node in nodes if node.op in ("Moments", "Normalize")}
    assert rules_used(snapshot, halves) == {"layer-norm", "split-norm"}
    assert all(origins(snapshot, halves).values())


@pytest.mark.parametrize(
    ("function", "rules"),
    [
        (lambda x: layer_norm(x) * weights(8) + 2, {"layer-norm", "norm-scale", "norm-bias"}),
        (lambda x: ops.conv(x, weights(8, 8, 1)) * 2 + 3, {"conv-scale", "conv-bias"}),
        (lambda x: x / (1 + ops.exp(-x)), {"sigmoid", "swish"}),
    ],
)
def test_a_rule_relies_on_those_that_made_what_it_matched(function, rules):
    snapshot = saturate_graph(graph_of(function, (2, 8, 8)))
    assert rules_used(snapshot, smallest_choice(snapshot)) == rules


def test_a_plan_relies_on_a_rule_that_only_removed_a_node():
    snapshot = saturate_graph(graph_of(lambda x: ops.relu(ops.tanh(x) + 0)))
    assert smallest_ops(snapshot) == ["Relu", "Tanh"]
    assert rules_used(snapshot, smallest_choice(snapshot)) == {"plus-zero"}


def test_two_runs_give_the_same_snapshot():
    def listing():
        snapshot = saturate_graph(residual_stack(3))
        nodes = [(n.op, n.attrs, n.children, n.rules) for c in snapshot.classes for n in c.nodes]
        return nodes, [(a.eclass, a.op, b.eclass, b.op) for a, b in snapshot.paired]

    assert listing() == listing()


def test_bodies_are_saturated():
    (path,) = (path for path in TRAPS if path.stem == "if_gelu_outer_constants")
    snapshot = saturate_graph(load_graph(path))
    (branch,) = (node for eclass in snapshot.classes for node in eclass.nodes if node.bodies)
    assert sorted("Gelu" in output_ops(body) for body in branch.bodies) == [False, True]


def test_batch_norm_and_pad_fold_into_a_conv():
    def block(x):
        y = ops.conv(ops.pad(x, [(1, 1)]), weights(6, 4, 3))
        return ops.batch_norm(y, weights(6), weights(6) + 1, weights(6) + 2, weights(6) + 3)

    assert smallest_ops(saturate_graph(graph_of(block, (2, 4, 8)))) == ["Conv"]


def test_query_key_and_value_are_slices_of_one_product_with_the_scale_inside():
    def attention(x):
        q, k, v = (x @ (weights(8, 8) + i) + weights(8) * i for i in (1, 2, 3))
        return (
            ops.softmax(q.reshape(2, 2, 8) @ k.reshape(2, 2, 8).transpose(0, 2, 1) / 3).reshape(
                2, 4
            )
            @ v
        )

    graph = graph_of(attention)
    snapshot = saturate_graph(graph, without=["laws"])
    slices = [node for eclass in snapshot.classes for node in eclass.nodes if node.op == "Slice"]
    assert len(slices) == 3 and len({node.children for node in slices}) == 1
    assert "Div" not in smallest_ops(snapshot)
    assert_forms_agree(snapshot, {"x": weights(4, 8) / 100})


def test_large_weights_are_not_read():
    def unreadable():
        raise AssertionError("saturation read the weights")

    graph = graph_of(lambda x: (x @ weights(8, 1024)) * 0.5 + ops.relu(x @ (weights(8, 1024) + 1)))
    for tensor in graph.tensors.values():
        if tensor.constant is not None and tensor.ndim == 2:
            tensor.constant.load = unreadable
    assert "Slice" in all_ops(saturate_graph(graph))


def test_names_in_a_model_never_reach_egglog():
    graph = ef.Graph()
    x = graph.input('x") (panic "', ('n")\t(', 8))
    graph.output("y;", gelu(x.reshape(-1, 2, 4)))
    assert "Gelu" in output_ops(saturate_graph(graph))


def test_egglog_is_imported_only_to_saturate():
    code = "import sys, eqsat_fusion.cli; assert 'egglog' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_time_of_each_rule_is_recorded():
    first = saturate_graph(graph_of(gelu)).iterations[0]
    assert first.matches["gelu-erf"] == 1 and first.seconds["gelu-erf"] > 0
    assert 0 < first.seconds["polynomials"] < 1  # which only egglog times


def test_a_divisor_whose_reciprocal_overflows_is_left_alone():
    graph = ef.Graph()
    x = graph.input("x", (4,), "float64")
    graph.output("y", x * ops.sigmoid(x) / 1e-320)
    assert saturate_graph(graph).stop_reason == "saturated"
