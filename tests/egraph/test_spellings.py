"""Spellings that the generator does not make, each with the ops of its shortest form."""

import math

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.egraph import prove, saturate_graph
from eqsat_fusion.ops import erf, exp, reduce_max, reduce_mean, reduce_sum, relu, sigmoid, sqrt
from tests.egraph.forms import assert_forms_agree, smallest_ops
from tests.egraph.test_recognition import gelu, layer_norm
from tests.egraph.test_saturation import weights

SHAPE = (2, 6, 512)
ROOT = math.sqrt(2)


def rms(x):
    return sqrt(reduce_mean(x * x, -1, keepdims=True) + 1e-6)


def over_rows(op, x):
    return x.apply(op, axes=(2,), keepdims=True)


def softmax_as_in_jax(x, _):
    e = exp(x - ef.ops.maximum(reduce_max(x, -1, keepdims=True), -np.inf))
    return e / reduce_sum(e, -1, keepdims=True)


def layer_norm_with_expands(x, _):
    centred = x - ef.ops.expand(reduce_mean(x, -1, keepdims=True), SHAPE)
    return centred / ef.ops.expand(rms(centred), SHAPE)


def group_norm_as_in_keras(x, _):
    normalised = layer_norm(x.reshape(2, 2, 3, 512), (2, 3))
    return (normalised * weights(2, 3, 1) + weights(1, 2, 3, 1)).reshape(SHAPE)


def half_statistics(x, _):
    half = x.astype("float16")
    return half / rms(half.astype("float32")).astype("float16")


SPELLINGS = {
    "Gelu": [
        lambda x, _: x * np.full(SHAPE, 0.5) * (np.ones(SHAPE) + erf(x / ROOT)),
        lambda x, _: x / 2 * (1 + erf(-(-((x * 3 / 5 * 7 / 3 * 5 / 7) / 2) * ROOT))),
        lambda x, _: x - x * 0.5 * (1 - erf(x / ROOT)),
    ],
    "Gelu Mul": [lambda x, _: x * 3 * 0.5 * (1 + erf(x * (3 / ROOT)))],
    "Swish": [lambda x, _: x / (1 + 1 / exp(x)), lambda x, _: x / (1 + math.e**-x)],
    "HardSwish": [lambda x, _: x * (relu(x + 3) - relu(x - 3)) / 6],
    "Mish": [lambda x, _: x * ef.ops.tanh(-ef.ops.log(sigmoid(-x)))],
    "Softmax": [
        softmax_as_in_jax,
        lambda x, _: exp(x - over_rows("ReduceLogSumExp", x)),
        lambda x, _: exp(x * 1) / reduce_sum(exp(1 * x), -1, keepdims=True),
    ],
    "Mul Softmax": [lambda x, _: exp(x * 2) / reduce_sum(exp(x / 0.5), -1, keepdims=True)],
    "LayerNormalization": [layer_norm_with_expands, lambda x, _: (layer_norm(x) + 1) * 2 - 3],
    "RMSNormalization": [
        lambda x, _: x / sqrt(over_rows("ReduceSumSquare", x) / 512 + 1e-6),
        lambda x, _: x / (over_rows("ReduceL2", x) / math.sqrt(512)) * weights(512),
    ],
    "Cast RMSNormalization": [half_statistics],
    "GroupNormalization": [group_norm_as_in_keras],
    "Mul Swish Swish": [lambda x, g: x * g * sigmoid(x) * sigmoid(g)],
    "Gelu Mul Swish": [lambda x, g: gelu(g) * x * sigmoid(x)],
    "Mul RMSNormalization Swish": [lambda x, g: x / rms(x) * weights(512) * sigmoid(g) * g],
    "Add MatMul": [lambda x, _: (x * weights(512) - 1) @ (weights(512, 4) - 1) + 2],
}
CASES = [(names, spelling) for names, some in SPELLINGS.items() for spelling in some]


@pytest.mark.parametrize(("names", "spelling"), CASES, ids=[names for names, _ in CASES])
def test_a_spelling(names, spelling):
    graph = ef.Graph()
    graph.output("y", spelling(graph.input("x", SHAPE), graph.input("g", SHAPE)))
    snapshot = saturate_graph(graph, fusion=False)
    assert [op for op in smallest_ops(snapshot) if op != "Reshape"] == names.split()
    x, g = np.random.default_rng(0).normal(0, 2, (2, *SHAPE)).astype("float32")
    assert_forms_agree(snapshot, {"x": x, "g": g})


def test_commuted_operands_are_one_class():
    graph = ef.Graph()
    x, y = graph.input("x", (4,)), graph.input("y", (4,))
    graph.output("z", x)
    saturated = ef.saturate(graph)
    assert saturated.equal(exp(x + y) * y, y * exp(y + x))
    assert not saturated.equal(x - y, y - x)


@pytest.mark.parametrize(
    ("sides", "is_equal"),
    [
        (lambda x, y: (x * 2, x + x), True),
        (lambda x, y: ((x + y) + exp(x), y + (exp(x) + x)), True),
        (lambda x, y: (exp((x + y) ** 2), exp(x * x + 2 * y * x + y * y)), True),
        (lambda x, y: (x / (y + 1) / 3, x * (1 / 3) / (1 + y)), True),
        (lambda x, y: (x * 2, x + y), False),
        (lambda x, y: (x * 2.001, x + x), False),
        (lambda x, y: (x + x, x * np.full((3, 4), 2)), False),
        (lambda x, y: (sqrt(x * x), x), False),
    ],
)
def test_equality_modulo_the_laws_of_sums_and_products(sides, is_equal):
    graph = ef.Graph()
    tensors = sides(graph.input("x", (4,)), graph.input("y", (4,)))
    for name, tensor in zip("ab", tensors, strict=True):
        graph.output(name, tensor)
    for level, expected in (("reassociate", is_equal), ("exact", False)):
        snapshot = saturate_graph(graph, math=level, fusion=False)
        assert (prove(snapshot, *tensors) is not None) == expected


def test_a_half_precision_softmax_keeps_the_shift_that_saves_it_from_overflow():
    graph = ef.Graph()
    x = graph.input("x", (1, 2), "float16")
    graph.output("y", ef.ops.softmax((x - reduce_max(x, -1, keepdims=True)) * 100))
    snapshot = saturate_graph(graph, fusion=False)
    outputs = assert_forms_agree(snapshot, {"x": np.array([[1000, 999]], "float16")})
    assert outputs["y"].tolist() == [[1, 0]]
