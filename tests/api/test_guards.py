"""At the default math level no rewrite takes a guard away, and `rules` names what changed a value.

Each model is checked against ONNX Runtime in every way that a result can run.
"""

import importlib.util
import multiprocessing

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.onnx.write.model import to_model
from tests.checks import parsed
from tests.egraph.forms import assert_forms_agree
from tests.egraph.test_recognition import gelu, graph_of

LOWEST = float(np.finfo("float32").min)
EYE = np.eye(4, dtype="float32")
MEAN = np.array([10000, 10020, 9000, 12000], "float32")
W = np.array([[11, 7], [5, -13], [3, 2], [-4, 6]], "float32") / 1000


def ways(result, inputs):
    yield "run", result.run(inputs)
    yield "simulate", result.simulate(inputs).outputs
    yield "to_onnx", reference_outputs(result.to_onnx(), inputs)
    if importlib.util.find_spec("halide"):
        yield "compile", result.compile(1)(inputs)


def assert_kept(model, inputs, rtol=1e-4, **options):
    if isinstance(model, ef.Graph):
        model = to_model(model)
    (expected,) = reference_outputs(model, inputs).values()
    assert np.isfinite(expected).all()
    result = ef.optimize(model, **options)
    for way, outputs in ways(result, inputs):
        (found,) = outputs.values()
        np.testing.assert_allclose(found, expected, rtol=rtol, err_msg=f"{way}: {result.rules}")


def check(function, x, dtype="float32", **options):
    x = np.array(x, dtype)
    graph = graph_of(function, x.shape, dtype)
    assert_kept(graph, {"x": x}, **options)
    # Another machine could choose another form.
    assert_forms_agree(saturate_graph(graph, fusion=False), {"x": x})


def vector(*values):
    return np.array(values, "float32")


def conv(x, w, *bias):
    return ops.conv(x.reshape(-1, 4, 1), w[..., None], *bias)


# Each is 0 at x = −1, before its epsilon.
GUARDED = {
    "plain": lambda x: (x + 1) / 2 + 1e-8,
    "epsilon first": lambda x: 1e-8 + 0.5 * (1 + x),
    "subtracted": lambda x: (x - -1) * 0.5 - -1e-8,
    "negated": lambda x: -(-x - 1 - 1e-8),
    "scaled afterwards": lambda x: ((x + 1) + 1e-8) * 3 / 7,
    "vectors": lambda x: (x + vector(1, 1, 1, 1)) / vector(2, 3, 4, 5) + vector(1e-8, 1e-7, 1, 2),
    "through views": lambda x: ((x + 1).T / 2 + 1e-8).reshape(8),
    "after a MatMul": lambda x: (x @ EYE + 1) * 0.5 + 1e-8,
    "after a Conv": lambda x: conv(x, EYE, vector(1, 1, 1, 1)) + 1e-8,
    "after a scaled Conv": lambda x: (conv(x, EYE) + 1) / 7 + 1e-8,
    "after a norm": lambda x: (
        ops.layer_norm(x, vector(0, 0, 0, 0), vector(1, 1, 1, 1)) + vector(-1, -1, 0, 0) + 1e-8
    ),
    "a broadcast term": lambda x: x + ops.abs(x[:1, :1]) + 1e-8,
    "inside a formula": lambda x: (x * 0 * (1 + ops.erf(x * 0 / 2**0.5)) + x + 1 + 1e-8) * 0.5,
    "a hard sigmoid": lambda x: ops.clip(x * 3, -3, 3) / 6 + 0.5 + 1e-8,
    "a tanh": lambda x: ((e := ops.exp(x + 1)) - 1 + 1e-8) / (e + 1),
}
USES = {
    "Log": ops.log,
    "Sqrt": lambda p: 1 / ops.sqrt(p),
    "Reciprocal": lambda p: p.apply("Reciprocal"),
    "Pow": lambda p: p**-0.5,
    "far away": lambda p: ops.log(ops.reduce_min(p, -1)),
    "an output": lambda p: p,
}
ROWS = [[-1, -1, 0, 0.5], [-1, 2, 1, -1]]


@pytest.mark.parametrize("use", ["Log", "an output"])
@pytest.mark.parametrize("name", GUARDED)
def test_an_epsilon_stays(name, use):
    if (name, use) == ("vectors", "an output"):
        use = "Reciprocal"  # only its use tells that a vector with ordinary elements is a guard
    check(lambda x: USES[use](GUARDED[name](x)), ROWS)


@pytest.mark.parametrize("use", USES)
def test_whatever_it_guards(use):
    check(lambda x: USES[use](GUARDED["plain"](x)), ROWS)


POOLS = {
    "a pool": lambda p: p.reshape(2, 4, 1).apply("GlobalAveragePool"),
    "a sum": lambda p: p.apply("ReduceSum", axes=(0,)),
    "a product": lambda p: p @ (EYE * 3),
}


@pytest.mark.parametrize("pool", POOLS)
def test_an_epsilon_among_ordinary_elements_guards_a_log_beyond(pool):
    term = vector(1e-8, 0.5, 1, 2)
    check(lambda x: ops.log(POOLS[pool]((x + 1) / 2 + term)), ROWS)


def test_a_tiny_element_of_a_bias_is_merged_ahead_of_a_norm():
    def model(x):
        y = (x + 1) / 2 + vector(1e-8, 0.5, 1, 2)
        return y / ops.sqrt(ops.reduce_mean(y * y, -1, keepdims=True) + 1e-5)

    assert "merge-constants" in ef.saturate(graph_of(model, (2, 4))).rule_matches


@pytest.mark.parametrize("options", [{"rules": ["ac"]}, {"math": "exact"}], ids=str)
def test_under_other_rules(options):
    check(lambda x: ops.log(x + 1 + 1e-8), ROWS, **options)


def test_an_epsilon_in_a_body():
    model = parsed("""g (float[3] x, bool c) => (float[3] y)
        <float one = {1}, float two = {2}, float eps = {1e-8}> {
        y = If (c) <
            then_branch = t () => (float[3] l) {
                a = Add(x, one)  b = Div(a, two)  p = Add(b, eps)  l = Log(p) },
            else_branch = e () => (float[3] n) { n = Neg(x) }>
    }""")
    assert_kept(model, {"x": vector(-1, 0, 0.5), "c": np.array(True)})


def test_a_root_stays_in_its_domain_without_an_epsilon():
    for top in (41, 47, 55, 61, 255):
        check(lambda x, top=top: ops.sqrt(-(x / top * 3) + 3), [0, top])


def test_a_small_probability_stays_above_zero():
    check(lambda x: ops.log((e := ops.exp(x)) / (1 + e)), [-30, -20, -1])


def test_a_norm_keeps_the_smallest_epsilon():
    tiny = float(np.finfo("float32").tiny)
    graph = graph_of(lambda x: x / ops.sqrt(ops.reduce_sum(x * x, -1, keepdims=True) + tiny))
    nodes = ef.optimize(graph).to_onnx().graph.node
    assert all(a.f >= tiny for node in nodes for a in node.attribute if a.name == "epsilon")


CENTRED = {
    "MatMul": lambda x: (x - MEAN) @ W + vector(1e-4, 2e-4),
    "added": lambda x: (-MEAN + x) @ W + vector(0.01, -0.02),
    "standardised": lambda x: (x - MEAN) / 1000 @ W + vector(1e-5, -2e-5),
    "Conv": lambda x: conv((x - MEAN) * 0.001 + vector(1e-5, -1e-5, 0, 0), W.T),
    "scaled twice": lambda x: (x - MEAN) / 700 * 0.3 + vector(1e-5, -1e-5, 0, 0),
    "two terms": lambda x: x + -MEAN + vector(0.003, -0.003, 0.01, 0),
    "after a MatMul": lambda x: (x @ EYE - MEAN) * 0.003,
    "after a Conv": lambda x: (conv(x, EYE) - MEAN[:, None]) * 0.003,
    "a Conv's bias": lambda x: conv(x, EYE, -MEAN) * 0.003,
    "through a view": lambda x: (x @ EYE - MEAN).T * 0.003,
    "a maximum": lambda x: x + -ops.reduce_max(x, 0, keepdims=True) + vector(0.003, -0.003, 0, 0),
}


@pytest.mark.parametrize("name", CENTRED)
def test_a_centring_offset_comes_off_first(name):
    check(CENTRED[name], MEAN + np.array([[0.02, 0.01, 0.05, -0.03], [-0.01, 0.03, 0.02, 0.04]]))


def shifted(x):
    return x - ops.reduce_max(x, -1, keepdims=True)


TEMPERED = {
    "Div": lambda x: ops.softmax(shifted(x) / 0.7),
    "doubled": lambda x: ops.softmax(shifted(x) * 2),
    "shrunk": lambda x: ops.softmax(shifted(x) * 0.3),
    "halved": lambda x: ops.softmax(shifted(x) / 2),
    "LogSoftmax": lambda x: ops.log_softmax(shifted(x) / 0.7),
    "written out": lambda x: (e := ops.exp(shifted(x) / 0.7)) / ops.reduce_sum(e, -1, True),
    "negated": lambda x: ops.softmax((ops.reduce_max(x, -1, keepdims=True) - x) / -0.7),
}


@pytest.mark.parametrize("name", TEMPERED)
def test_a_temperature_stays_after_the_maximum(name):
    check(TEMPERED[name], [[1, 2, 3, 4], [LOWEST] * 4, [1e6, 1e6 + 1, 1e6 + 2, 1e6 + 3]])


def half(*values):
    return np.array(values, "float16")


def wide_norm(x):
    """Rounded to half precision, its scale and its bias would cancel."""
    y = ops.layer_norm(x.astype("float32"), vector(*[1000.2] * 4), vector(*[1000] * 4))
    return y.astype("float16")


SMALL_COLUMN = np.tile(half(1e-4, *[1] * 63), (4, 1))
HALF = {
    "epsilon": (lambda x: ops.log(x + 1 + 1e-4), [[-1, 3, 1, 2]]),
    "a larger epsilon": (lambda x: x + 3 + 0.003, [[-3, 0, 1, 2]]),
    "offset": (lambda x: x - 200 + 0.3, [[200, 201, 199, 200]]),
    "offset of a product": (lambda x: (x @ EYE.astype("float16") - 200) * 0.3, [[201] * 4]),
    "a gate inside": (lambda x: x * ops.exp(x / -128) * 512 * ops.sigmoid(x), [[900] * 4]),
    "one small column": (lambda x: (x * 1e-4) @ SMALL_COLUMN, [[30000] * 4]),
    "a wide scale": (wide_norm, [[-1, 1, -1, 1]]),
    "a scale after a gate": (
        lambda x: ops.rms_norm(x) * (x * 2**-8) * half(*[60000] * 4),
        [[1, 0, 0, 0]],
    ),
}


@pytest.mark.parametrize("name", HALF)
def test_half_precision_overflows_and_rounds_only_where_the_model_does(name):
    check(*HALF[name], "float16", rtol=0.01)


def test_ordinary_constants_still_fold():
    def block(x):
        y = ops.conv(x, W.T[..., None], vector(1e-7, 2e-7))
        return ops.batch_norm(y, vector(2, 5), vector(0.1, 0.2), vector(3, -1), vector(1, 2))

    exported = ef.optimize(graph_of(block, (2, 4, 8))).to_onnx()
    assert [node.op_type for node in exported.graph.node] == ["Conv"]


INEXACT = {
    "congruent": ("merge-constants", lambda x: ops.sin(-ops.sigmoid(x) + 0.25 + 0.75)),
    "between views": ("plus-zero", lambda x: (x.reshape(8, 4) + 0).reshape(2, 16)),
    "between clips": ("plus-zero", lambda x: ops.clip(ops.relu(x) + 0, -1, 3)),
    "a merged clip": (
        "relu-difference",
        lambda x: ops.clip(ops.relu(x + 0.3) - ops.relu(x - 3), 1, 2),
    ),
    "between transposes": ("gelu-erf", lambda x: ops.relu(gelu(x.T)).T),
}


@pytest.mark.parametrize("name", INEXACT)
def test_the_rule_that_changed_a_value_is_named(name):
    rule, function = INEXACT[name]
    assert rule in ef.optimize(graph_of(function)).rules


def test_exact_rules_alone_give_what_the_exact_level_gives():
    steps = [
        *(ops.sigmoid, ops.relu, lambda x: -x, lambda x: x.T, lambda x: x * -1),
        *(lambda x, c=c: x + c for c in (0, 1, 0.1, -0.1, 1e-8)),
        *(lambda x, c=c: x * c for c in (1, 0.3, 1 / 0.3)),
    ]
    random, exact_plans = np.random.default_rng(0), 0
    inputs = {"x": random.normal(0, 9, (4, 8)).astype("float32")}
    for _ in range(60):
        graph = ef.Graph()
        y = graph.input("x", (4, 8))
        for step in random.choice(steps, 4):
            y = step(y)
        graph.output("y", y)
        expected = evaluate(graph, inputs)["y"]
        assert ef.optimize(graph, math="exact").run(inputs)["y"].tobytes() == expected.tobytes()
        result = ef.optimize(graph)
        if set(result.rules.values()) <= {"exact"}:
            exact_plans += 1
            assert result.run(inputs)["y"].tobytes() == expected.tobytes()
    assert 0 < exact_plans < 60


def optimize_and_fork(depth):
    assert ef.optimize(ef.examples.load("gelu")).recognised == {"Gelu": 1}
    if depth:
        child = multiprocessing.get_context("fork").Process(
            target=optimize_and_fork, args=[depth - 1]
        )
        child.start()
        child.join(100 * depth)
        child.kill()
        assert child.exitcode == 0


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_own_child_finish():
    optimize_and_fork(2)
