"""Element-wise ops on every dtype, at the values where generated code goes wrong."""

import math

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import BOOL, DTYPES, FLOATS
from tests.cpu.plans import run_as_one_kernel

FORMULAS = [
    spec
    for spec in OPS.values()
    if spec.kind is Kind.ELEMENTWISE and not (spec.internal or spec.is_quantised)
]
LOGICAL = {"And", "Or", "Xor", "Not"}
VARIANTS = {
    "Mod": [{"fmod": 0}, {"fmod": 1}],
    "Clip": [{"min": 1, "max": 6}],
    "Gelu": [{"approximate": "none"}, {"approximate": "tanh"}],
    "BitShift": [{"direction": "LEFT"}, {"direction": "RIGHT"}],
}
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "float64": 1e-13}


def hard_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0.0, 1e-40, 1e-7, 0.3, 0.5, 1, 2, 2.5, 3, 7.7, 20, 88.5, 100, 1e4, 3e38, math.inf]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *(-size for size in sizes), math.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 33, 70, -1, -2, -7, limits.min, limits.max - 1, limits.max]
    return np.array([value for value in values if value >= limits.min], dtype)


def applies(op, dtype):
    if op == "Where" or op == "Equal":
        return True
    if dtype == BOOL or op in LOGICAL:
        return dtype == BOOL and op in LOGICAL
    if op.startswith("Bit"):
        return dtype.kind in ("u" if op == "BitShift" else "iu")
    return op != "Cast"


def assert_as_reference(graph, inputs, floor=0.0):
    actual, expected = run_as_one_kernel(graph, inputs), evaluate(graph, inputs)
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype
        if wanted.dtype in FLOATS:
            tolerance = TOLERANCES[wanted.dtype.name]
            pair = actual[name].astype(float), wanted.astype(float)
            np.testing.assert_allclose(*pair, tolerance, tolerance * floor + 3e-45, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def stacked(graph, results):
    """One output for each dtype, since every output is a pipeline to compile."""
    for dtype in {result.dtype for result in results}:
        graph.output(f"y {dtype}", ef.ops.concat([r[None] for r in results if r.dtype == dtype]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_agrees_with_numpy(dtype):
    values = hard_values(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    graph = ef.Graph()
    x, y = graph.input("x", a.shape, dtype), graph.input("y", a.shape, dtype)
    mask = graph.input("mask", a.shape, bool)
    results = []
    for spec in (spec for spec in FORMULAS if applies(spec.name, dtype)):
        operands = {"Where": (mask, x, y), "Dropout": (x, mask)}.get(spec.name, (x, y))
        if spec.name == "Pow" and dtype not in FLOATS:
            operands = (x % 5, y % 4)
        for attrs in VARIANTS.get(spec.name, [{}]):
            try:
                results.append(graph.add(spec.name, operands[: spec.arity[0]], attrs))
            except ef.Error:
                assert dtype not in FLOATS
    stacked(graph, results)
    assert_as_reference(graph, {"x": a, "y": b, "mask": np.arange(a.size) % 3 == 0}, floor=2)


@pytest.mark.parametrize("source", ["float32", "bfloat16", "int64", "uint8", "bool"])
def test_casts(source):
    graph, dtype = ef.Graph(), next(dtype for dtype in DTYPES if dtype.name == source)
    values = hard_values(dtype)
    x = graph.input("x", values.shape, dtype)
    for target in DTYPES:
        # What a float outside an integer's range becomes is not defined.
        is_defined = dtype not in FLOATS or target.kind not in "iu"
        inside = x if is_defined else ef.ops.where(abs(x) <= 100, abs(x), 0)
        graph.output(target.name, inside.apply("Cast", to=target.name))
    assert_as_reference(graph, {"x": values})


def test_a_cast_keeps_its_sign_in_integer_arithmetic():
    graph = ef.Graph()
    x = graph.input("x", (3,))
    for dtype in ("int8", "int16", "int32", "int64"):
        graph.output(dtype, x.astype(dtype) * 3)
    assert_as_reference(graph, {"x": np.array([-2.7, -100, 5.5], "f")})


def test_constant_powers():
    graph, values = ef.Graph(), hard_values(np.dtype("float32"))
    x = graph.input("x", values.shape)
    stacked(graph, [x**power for power in (0, 1, 2, 3, 8, -1, -2, 0.5, -0.5, 1.7, 11)])
    actual = run_as_one_kernel(graph, {"x": values})["y float32"]
    with np.errstate(all="ignore"):
        powers = np.array([0, 1, 2, 3, 8, -1, -2, 0.5, -0.5, 1.7, 11], "f").astype(float)
        expected = np.power(np.tile(values.astype(float), (11, 1)).T, powers).T.astype("f")
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize(
    ("op", "exact", "span"),
    [("Exp", math.exp, 87), ("Erf", math.erf, 5), ("Tanh", math.tanh, 11), ("Log", math.log, 0)],
)
def test_functions_are_accurate(op, exact, span):
    small = np.geomspace(1e-30, 1, 10_000)
    points = (
        [np.linspace(-span, span, 50_001), small] if span else [small**1.4, 1 / small, 1 + small]
    )
    values = np.concatenate(points).astype("f")
    graph = ef.Graph()
    graph.output("y", graph.input("x", values.shape).apply(op))
    actual = run_as_one_kernel(graph, {"x": values})["y"]
    np.testing.assert_allclose(actual, [exact(value) for value in values.tolist()], 5e-7)


@pytest.mark.parametrize(("op", "exact"), [("Sin", np.sin), ("Cos", np.cos)])
def test_waves_are_accurate_at_any_magnitude(op, exact):
    every_exponent, near_zeros = np.geomspace(1e-37, 3e38, 100_000), np.arange(9999) * np.pi / 2
    values = np.concatenate([every_exponent, -every_exponent, near_zeros]).astype("f")
    graph = ef.Graph()
    graph.output("y", graph.input("x", values.shape).apply(op))
    actual = run_as_one_kernel(graph, {"x": values})["y"]
    np.testing.assert_allclose(actual, exact(values.astype(float)), 5e-7)


def test_floats_are_not_reassociated():
    graph = ef.Graph()
    graph.output("y", graph.input("x", (1,)) + 1e8 - 1e8)
    assert run_as_one_kernel(graph, {"x": np.ones(1, "f")})["y"] == 0


def test_a_nan_from_a_product_or_a_root_is_seen():
    graph = ef.Graph()
    x = graph.input("x", (3, 3))
    for name, value in (("product", x @ np.ones((3, 16), "f")), ("root", ef.ops.sqrt(x))):
        graph.output(name, ef.ops.is_nan(value))
        graph.output(f"relu of {name}", ef.ops.relu(value * 2))
    graph.output("softmax", ef.ops.is_nan(ef.ops.softmax(x)))
    graph.output("any", ef.ops.reduce_max(x < 0, 1))
    graph.output("top", ef.ops.reduce_max(x, 1))
    values = np.array([[1, math.nan, 1], [math.inf, -math.inf, 1], [1, -1, 1]], "f")
    assert_as_reference(graph, {"x": values})
