"""Integer products, quantised weights and the narrow dtypes, for cores with and without VNNI."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import eqsat_fusion as ef
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.ir.types import HALVES, NARROW, bits
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.cpu.rewrite.winograd import suits_winograd
from eqsat_fusion.targets.host import Core
from tests.cpu.plans import one_kernel, run_as_one_kernel, weights

# The host runs any core's packing and schedule. With a tiny cache, small weights count as large.
CORES = {"pairs": Core(32, 16, 4096, True), "vnni": Core(64, 32, 1 << 20, True, has_vnni=True)}


@pytest.fixture(params=CORES)
def core(request, monkeypatch):
    monkeypatch.setattr(
        "eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: CORES[request.param]
    )


def levels(dtype, *shape, seed=0):
    """Two in three are extreme, so that a sum in 16 bits would saturate."""
    random, limits = np.random.default_rng(seed), ml_dtypes.iinfo(dtype)
    values = random.integers(limits.min, limits.max + 1, shape)
    return np.choose(random.integers(3, size=shape), [values, limits.min, limits.max]).astype(dtype)


def reference(op, *operands, **attrs):
    feeds = {f"x{place}": x for place, x in enumerate(operands)}
    return ReferenceEvaluator(make_node(op, list(feeds), ["y"], **attrs)).run(None, feeds)[0]


def applied(op, inputs, constants, **attrs):
    graph = ef.Graph()
    first, *others = (graph.input(name, x.shape, x.dtype) for name, x in inputs.items())
    others += [graph.constant(f"w{place}", x) for place, x in enumerate(constants)]
    graph.output("y", first.apply(op, *others, **attrs))
    return graph


@pytest.mark.parametrize(
    ("left", "right", "is_constant", "zeros"),
    [
        (("uint8", 13, 64), ("int8", 64, 70), True, 0),
        (("uint8", 1, 37), ("int8", 37, 5), True, 0),
        (("int8", 2, 9, 12), ("uint8", 12, 33), True, 0),
        (("int8", 7, 10), ("int8", 10, 1), True, 0),
        (("uint8", 3, 9, 7), ("int8", 3, 7, 20), False, 0),
        (("uint8", 20, 24), ("uint8", 24, 100), True, 2),
    ],
)
def test_integer_matmul(left, right, is_constant, zeros, core):
    a, b = levels(*left), levels(*right, seed=1)
    points = [levels(a.dtype, seed=2), levels(b.dtype, b.shape[-1], seed=3)][:zeros]
    inputs, constants = ({"a": a}, [b]) if is_constant else ({"a": a, "b": b}, [])
    graph = applied("MatMulInteger", inputs, constants + points)
    expected = reference("MatMulInteger", a, b, *points)
    np.testing.assert_array_equal(run_as_one_kernel(graph, inputs, 2)["y"], expected)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "stride"),
    [(3, 18, 1, 2), (8, 40, 1, 1), (16, 16, 16, 2), (8, 16, 2, 1), (6, 8, 2, 1), (4, 2, 1, 1)],
)
def test_integer_conv(channels, filters, groups, stride, core):
    x, w = levels("uint8", 1, channels, 7, 9), levels("int8", filters, channels // groups, 3, 3)
    geometry = {"strides": (stride, stride), "dilations": (1, 1)}
    graph = applied(
        "ConvInteger",
        {"x": x},
        [w],
        groups=groups,
        before=(1, 0),
        after=(1, 1),
        fill=200,
        **geometry,
    )
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=200)
    expected = reference("ConvInteger", padded, w, group=groups, **geometry)
    np.testing.assert_array_equal(run_as_one_kernel(graph, {"x": x})["y"], expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_winograd_is_exact_up_to_the_largest_sums(dtype, monkeypatch):
    monkeypatch.setattr(
        "eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: CORES["pairs"]
    )
    x, w = levels(dtype, 1, 522, 6, 15), levels("int8", 48, 522, 3, 3)
    x[:, :, :4], w[0], w[1] = 255 if dtype == "uint8" else -128, -128, 127
    geometry = {"strides": (1, 1), "dilations": (1, 1), "before": (1, 1), "after": (1, 0)}
    graph = applied("ConvInteger", {"x": x}, [w], **geometry)
    assert suits_winograd(graph.nodes[-1])
    expected = reference("ConvInteger", x, w, pads=(1, 1, 1, 0))
    np.testing.assert_array_equal(run_as_one_kernel(graph, {"x": x}, 2)["y"], expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int4"])
def test_requantised_levels_are_the_same_to_a_reader_in_the_kernel(dtype):
    totals = np.int32([*range(-600, 600), -(2**31), 2**31 - 1, 2**24 + 1, -(2**23)]).reshape(-1, 4)
    graph = applied(
        "Requantize", {"x": totals}, [np.float32([0.5, 1, 1e30, -0.25]), levels(dtype, 4)], to=dtype
    )
    x, *parameters = graph.nodes[-1].inputs
    again = (x + 0).apply("Requantize", *parameters, to=dtype)
    graph.output("real", again.apply("DequantizeLinear", graph.constant("scale", np.float32(2))))
    found = run_as_one_kernel(graph, {"x": totals})
    for name, expected in evaluate(graph, {"x": totals}).items():
        np.testing.assert_array_equal(found[name].astype("f4"), expected.astype("f4"))


def blocked_product(rows, dtype, depth=64, block=32, columns=70, real="float32"):
    shape = (-(-depth // block), block, columns)
    q = levels(dtype, *shape) if "int" in dtype else (20 * weights(*shape)).astype(dtype)
    zero = levels(dtype, shape[0], 1, columns, seed=1) if "int" in dtype else np.zeros((), dtype)
    inputs = {"x": weights(1, rows, depth).astype(real)}
    scale = weights(shape[0], 1, columns, seed=2).astype(real)
    return applied("MatMulNBits", inputs, [q, scale, zero]), inputs


@pytest.mark.parametrize(
    "case",
    [
        (1, "uint4"),
        (3, "int4", 50, 16),
        (2, "int8", 30, 30),
        (2, "uint4", 24, 12),
        (1, "float4_e2m1fn"),
        (20, "int4"),
        (20, "uint4", 64, 32, 3),
        (1, "uint4", 64, 32, 70, "float16"),
    ],
    ids=str,
)
def test_weights_in_blocks(case, core):
    graph, inputs = blocked_product(*case)
    expected, found = evaluate(graph, inputs)["y"], run_as_one_kernel(graph, inputs, 2)["y"]
    np.testing.assert_allclose(found, expected, atol=4e-3 if found.dtype in HALVES else 2e-5)


def dequantised_transposed(x):
    q = x.graph.constant("q", levels("int4", 96, 256))
    scale = x.graph.constant("scale", weights(96, 1))
    return x @ q.apply("DequantizeLinear", scale).T


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize(
    ("dtype", "build", "width"),
    [
        ("float32", dequantised_transposed, 4),
        (
            "uint8",
            lambda x: x.apply("MatMulInteger", x.graph.constant("w", levels("int8", 256, 96))),
            8,
        ),
        ("float16", lambda x: x @ weights(256, 96), 16),
    ],
)
def test_weights_keep_their_width_in_memory(dtype, build, width, rows):
    graph = ef.Graph()
    graph.output("y", build(graph.input("x", (rows, 256), dtype)))
    program = compile_plan(one_kernel(graph), 1)
    assert program._image.weights.size < 1.25 * 256 * 96 * width / 8
    assert program.scratch_bytes <= 4 * rows * 256
    inputs = {"x": levels("uint4", rows, 256).astype(dtype)}
    np.testing.assert_allclose(program(inputs)["y"], evaluate(graph, inputs)["y"], 1e-3, 1e-3)


@pytest.mark.parametrize("dtype", [*NARROW, np.dtype("int8"), np.dtype("uint16")], ids=str)
def test_every_code_and_every_tie(dtype):
    codes = np.arange(1 << bits(dtype)).astype(f"u{dtype.itemsize}").view(dtype)
    values = np.unique(codes.astype("float32")[np.isfinite(codes.astype("float32"))])
    ties = (values[1:] + values[:-1]) / 2
    special = [np.inf, -np.inf, 1e9, -1e-9, -0.0] + [np.nan] * dtype.name.startswith("float8")
    x = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.float32(special)])
    graph, inputs = ef.Graph(), {"q": codes, "x": x}
    q, real = (graph.input(name, each.shape, each.dtype) for name, each in inputs.items())
    zero = graph.constant("zero", np.zeros((), dtype))
    graph.output("given", q.astype("float32"))
    graph.output("constant", graph.constant("codes", codes).apply("DequantizeLinear", real[-7:-6]))
    graph.output("quantised", real.apply("QuantizeLinear", 1, zero, to=dtype.name))
    found = run_as_one_kernel(graph, inputs)
    for name, expected in evaluate(graph, inputs).items():
        assert found[name].dtype == expected.dtype
        np.testing.assert_array_equal(found[name].astype("f4"), expected.astype("f4"), name)


@pytest.mark.parametrize(
    ("math", "through", "expected"),
    [
        ("reassociate", "float16", 300),
        ("exact", "float16", np.inf),
        ("reassociate", "float32", np.inf),
    ],
)
def test_half_precision_rounds_at_casts_and_outputs_unless_exact(math, through, expected):
    graph = ef.Graph()
    x = graph.input("x", (8,), "float16")
    square = (x * x).astype(through).astype("float16")
    graph.output("y", square / x)
    program = compile_plan(one_kernel(graph), 1, math)
    assert (program({"x": np.full(8, 300, "float16")})["y"] == expected).all()


def test_half_precision_passes_between_kernels_unrounded():
    graph = ef.Graph()
    x = graph.input("x", (4, 8), "float16")
    graph.output("y", (x * x).named("square").reshape(8, 4).T / x)
    graph.output("shown", (x + x).named("sum").reshape(-1))
    outputs = ef.optimize(graph, keep=["square", "sum"]).compile(1)(
        {"x": np.full((4, 8), 300, "f2")}
    )
    assert {name: (y.dtype.name, y.min(), y.max()) for name, y in outputs.items()} == {
        "y": ("float16", 300, 300),
        "shown": ("float16", 600, 600),
    }


def test_decisions_see_rounded_half_precision():
    graph, inputs = ef.Graph(), {"x": (400 * weights(8, 64)).astype("float16")}
    y = graph.input("x", (8, 64), "float16") * 7.3
    graph.output("equal", y.apply("Equal", graph.input("stored", (8, 64), "float16")))
    graph.output("floor", y.apply("Floor"))
    graph.output("whole", y.astype("int32"))
    inputs["stored"] = inputs["x"] * np.float16(7.3)
    found = run_as_one_kernel(graph, inputs)
    for name, expected in evaluate(graph, inputs).items():
        np.testing.assert_array_equal(found[name], expected, name)
