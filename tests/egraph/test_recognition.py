import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import eqsat_fusion as ef
from bench.speller import FAMILIES, spelling
from eqsat_fusion import ops
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.frontends.onnx.load import load_graph
from tests.egraph.forms import all_ops, assert_forms_agree, output_nodes, output_ops, smallest_ops

families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def saturated(model, **options):
    graph = model if isinstance(model, ef.Graph) else load_graph(model)
    return saturate_graph(graph, fusion=False, **options)


def graph_of(function, shape=(4, 8), dtype="float32"):
    graph = ef.Graph()
    graph.output("y", function(graph.input("x", shape, dtype)))
    return graph


def gelu(x, root=2**0.5):
    return x * 0.5 * (1 + ops.erf(x / root))


def layer_norm(x, axis=-1):
    centred = x - ops.reduce_mean(x, axis, keepdims=True)
    return centred / ops.sqrt(ops.reduce_mean(centred * centred, axis, keepdims=True) + 0.5)


@families
def test_random_spellings_become_the_function(family):
    op, telltales = FAMILIES[family]
    for seed in range(8):
        found = set(smallest_ops(saturated(spelling(family, seed, harsh=seed > 1))))
        assert op in found and not found & telltales, f"seed {seed}: {found}"


@families
def test_near_misses_do_not(family):
    for seed in range(2):
        snapshot = saturated(spelling(family, seed, harsh=seed > 0, near_miss=True))
        assert FAMILIES[family][0] not in all_ops(snapshot)


@pytest.mark.parametrize(
    ("prefix", "op"),
    [
        ("test_gelu_default_1", "Gelu"),
        ("test_gelu_tanh_1", "Gelu"),
        ("test_swish", "Swish"),
        ("test_hardswish", "HardSwish"),
        ("test_mish", "Mish"),
        ("test_softmax_axis_1", "Softmax"),
        ("test_logsoftmax_axis_1", "LogSoftmax"),
        ("test_layer_normalization_4d_axis1", "LayerNormalization"),
        ("test_layer_normalization_3d_axis_negative_1", "LayerNormalization"),
        ("test_rms_normalization_4d_axis2", "RMSNormalization"),
        ("test_group_normalization_example", "GroupNormalization"),
    ],
)
def test_the_standards_own_expansions(expanded_cases, prefix, op):
    cases = [case for case in expanded_cases if case.name.startswith(prefix)]
    # From opset 29, LogSoftmax counts the ties for the maximum. No law of algebra undoes that.
    cases = [case for case in cases if all(n.op_type != "Equal" for n in case.model.graph.node)]
    assert cases
    for case in cases:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        del model.graph.output[1:]
        assert op in smallest_ops(saturated(model)), case.name


@pytest.fixture(scope="module")
def expanded_cases():
    with np.errstate(all="ignore"):
        return [case for case in collect_testcases(None) if "_expanded" in case.name]


@pytest.mark.parametrize(("error", "is_gelu"), [(5e-6, True), (3e-5, False)])
def test_a_constant_matches_within_its_tolerance(error, is_gelu):
    snapshot = saturated(graph_of(lambda x: gelu(x, 2**0.5 * (1 + error))))
    assert ("Gelu" in all_ops(snapshot)) == is_gelu


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_or_within_its_dtypes_rounding(dtype):
    assert smallest_ops(saturated(graph_of(gelu, dtype=dtype))) == ["Gelu"]


def test_symbolic_sizes_do_not_hide_a_norm():
    snapshot = saturated(graph_of(lambda x: layer_norm(x) * np.arange(8), ("batch", "seq", 8)))
    assert smallest_ops(snapshot) == ["LayerNormalization"]


def test_a_norm_keeps_its_axes_and_its_epsilon():
    snapshot = saturated(graph_of(lambda x: layer_norm(x, axis=0)))
    (norm,) = (node for node in output_nodes(snapshot) if node.op == "LayerNormalization")
    assert dict(norm.attrs) == {"axes": (0,), "epsilon": 0.5}
    assert "RMSNormalization" not in all_ops(snapshot)


def test_every_intermediate_may_have_another_use():
    graph = graph_of(lambda x: gelu(layer_norm(x)))
    for node in graph.nodes[:-1]:
        graph.output(f"also_{node.name}", node.output)
    snapshot = saturated(graph)
    assert "Gelu" in output_ops(snapshot) and "LayerNormalization" in all_ops(snapshot)


def test_a_half_precision_norm_loses_its_casts():
    def norm(x):
        wide = x.astype("float32")
        scale = 1 / ops.sqrt(ops.reduce_mean(wide**2, -1, keepdims=True) + 1e-6)
        return (wide * scale).astype("float16") * np.arange(8)

    assert smallest_ops(saturated(graph_of(norm, dtype="float16"))) == ["RMSNormalization"]


def test_a_variable_one_plus_weight_is_the_scale():
    graph = ef.Graph()
    x, weight = graph.input("x", (4, 8)), graph.input("weight", (8,))
    root = ops.sqrt(ops.reduce_mean(x * x, -1, keepdims=True) + 1e-6)
    graph.output("y", (1 + weight) * x / root)
    assert smallest_ops(saturated(graph)) == ["Add", "RMSNormalization"]


def pooled_layer_norm(x):
    centred = x - ops.global_average_pool(x)
    return centred / ops.sqrt(ops.global_average_pool(centred * centred) + 0.5)


def whole_layer_norm(x):
    centred = x - ops.reduce_mean(x, (0, 1, 2))
    return centred / ops.sqrt(ops.reduce_mean(centred * x, (0, 1, 2)) + 0.5)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (pooled_layer_norm, "LayerNormalization"),
        (whole_layer_norm, "LayerNormalization"),
        (lambda x: ops.exp(x) / ops.reduce_sum(ops.exp(x), 0), "Softmax"),
        (lambda x: x * ops.sigmoid(-1.5 * x), "Swish"),
        (lambda x: x * ops.minimum(ops.relu(x + 3) / 6, 1), "HardSwish"),
        (lambda x: x * (6 - ops.relu(6 - ops.relu(x + 3))) / 6, "HardSwish"),
    ],
)
def test_spellings_that_the_speller_does_not_make(function, op):
    snapshot = saturated(graph_of(function, (2, 4, 8)))
    assert smallest_ops(snapshot) == [op]
    assert_forms_agree(snapshot, {"x": np.linspace(-5, 5, 64, dtype="float32").reshape(2, 4, 8)})
