"""Plans whose kernels take their sizes when they run, in numpy against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.fusion.run import Executor
from eqsat_fusion.ir.dims import symbols
from tests import runtimes
from tests.differential import Case, native_faults, require_revealed

SIZES = "s = Shape(x)  n = Gather(s, zero)  m = Gather(s, one)"
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 back = {-1},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] end = {9999999999},
    float half = {0.5}, float three = {3}, float start = {0}, float unit = {1}>"""
IMAGE = "i = Constant<value_ints = [0, 1]>()  image = Unsqueeze(x, i)"
FROM_ZERO, FROM_ONE, FROM_THREE = (0, 1, 2, 5), (1, 2, 3, 7), (3, 4, 5, 8)


def model_of(body, opset=20):
    """From x[n, m] to y, whose type is left open."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : {opset}]>
        case (float[n, m] x) => (float y) {CONSTANTS} {{ {SIZES} {IMAGE} {body} }}"""
    )
    model.graph.output[0].ClearField("type")
    return model


def host_ops(plan):
    return [step.node.op for step in plan.kernels() if step.role is Role.HOST]


def checked_plan(model, sizes):
    plan, reference = ef.optimize(model, hardware="cpu").native_plan, runtimes.onnxruntime(model)
    require_revealed(plan)
    run = Executor(plan)
    for shape in itertools.product(sizes, repeat=2):
        inputs = {"x": np.random.default_rng(0).normal(size=shape).astype("float32")}
        (expected,), found = reference(inputs), run(inputs)["y"]
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, err_msg=str(shape), strict=True)
    return plan


def resized(by, mode, coordinates, rounding="floor"):
    operands = "c" if "floats" in by else '"", c'
    return f"""{by} y = Resize<mode = "{mode}", nearest_mode = "{rounding}",
        coordinate_transformation_mode = "{coordinates}">(image, "", {operands})"""


def scales(rows, columns):
    return f"c = Constant<value_floats = [1.0, 1.0, {rows}, {columns}]>()"


SWAPPED = (
    "o = Constant<value_ints = [1, 1]>()  r = Gather(s, second)  c = Concat<axis = 0>(o, r, r)"
)
WINDOW = "kernel_shape = [3, 3], strides = [2, 2]"
CASES = {
    "shape": ("t = Size(x)  y = Mul(s, t)", FROM_ZERO),
    "range": (
        "r = Range(n, m, two)  q = Range(m, zero, back)  y = Concat<axis = 0>(r, q)",
        FROM_ZERO,
    ),
    "range of floats": ("f = Cast<to = 1>(m)  r = Range(start, f, unit)  y = Add(x, r)", FROM_ZERO),
    "mask": (
        "o = ConstantOfShape<value = float[1] {1}>(s)  t = Trilu(o, one)  y = Mul(t, x)",
        FROM_ZERO,
    ),
    "lower triangle": ("k = Sub(m, n)  y = Trilu<upper = 0>(x, k)", FROM_ZERO),
    "tile": ("y = Tile(x, s)", FROM_ZERO),
    "slice of either sign": (
        "d = Sub(n, m)  a = Unsqueeze(d, first)  y = Slice(x, a, end, second)",
        FROM_ZERO,
    ),
    "split": ("a, b = Split<axis = 1, num_outputs = 2>(x)  y = Concat<axis = 1>(b, a)", (2, 4, 5)),
    "pad": ("p = Concat<axis = 0>(s, s)  y = Pad(x, p)", FROM_ONE),
    "reflect": (
        'p = Constant<value_ints = [1, 2, 0, 1]>()  y = Pad<mode = "reflect">(x, p)',
        FROM_THREE,
    ),
    "sizes in floats": (
        """f = Cast<to = 1>(s)  d = Div(f, three)  u = Ceil(d)  h = Mul(f, half)  a = Add(u, h)
        t = Cast<to = 7>(a)  y = Expand(unit, t)""",
        FROM_ZERO,
    ),
    "gather elements": (
        """g = Greater(x, start)  c = Cast<to = 7>(g)  j = Neg(c)
        y = GatherElements<axis = 1>(x, j)""",
        FROM_ONE,
    ),
    "scatter": (
        """p = Constant<value_ints = [3, 0, 0, 0]>()  w = Pad(x, p)
        u = Slice(w, second, end, second)
        j = Constant<value = int64[2, 1] {2, 0}>()  k = Constant<value_ints = [-1, -2]>()
        v = Gather(u, k)  y = ScatterND(u, j, v)""",
        (2, 3, 5),
    ),
    "mean of integers": ("c = Cast<to = 6>(x)  y = ReduceMean(c, second)", FROM_ONE),
    "arctangent": ("e = Mul(x, three)  y = Atan(e)", FROM_ZERO),
    "same conv": (
        """w = Constant<value = float[1, 1, 3, 2] {1, 2, 3, 4, 5, 6}>()
        y = Conv<auto_pad = "SAME_LOWER", strides = [3, 2]>(image, w)""",
        FROM_ONE,
    ),
    "same max": (f'y = MaxPool<auto_pad = "SAME_UPPER", {WINDOW}>(image)', FROM_ONE),
    "same average": (f'y = AveragePool<auto_pad = "SAME_UPPER", {WINDOW}>(image)', FROM_ONE),
    "ceiling": (
        f"y = AveragePool<ceil_mode = 1, pads = [1, 0, 1, 0], {WINDOW}>(image)",
        FROM_THREE,
    ),
    "repeat": (resized(scales(2.0, 3.0), "nearest", "asymmetric"), FROM_ONE),
    "nearest": (
        resized(scales(1.5, 2.0), "nearest", "half_pixel", "round_prefer_ceil"),
        FROM_THREE,
    ),
    "shrink": (resized(scales(0.5, 0.33333334), "linear", "pytorch_half_pixel"), FROM_THREE),
    "corners": (resized(SWAPPED, "linear", "align_corners"), FROM_ONE),
    "nearest to a size": (resized(SWAPPED, "nearest", "asymmetric"), FROM_ONE),
}


@pytest.mark.parametrize("name", CASES)
def test_ops_on_sizes_become_kernels(name):
    body, sizes = CASES[name]
    assert host_ops(checked_plan(model_of(body), sizes)) == []


@pytest.mark.parametrize("way", ["", "<reverse = 1, exclusive = 1>"])
def test_a_cumulative_sum_is_a_scan(way):
    plan = checked_plan(model_of(f"y = CumSum{way}(x, one)"), FROM_ZERO)
    assert host_ops(plan) == ["Scan"]
    assert plan.nominal_sizes == {"n": 1, "m": 128}
    assert all(body.nominal_sizes for step in plan.steps for body in step.bodies)


def test_a_spectrum_needs_no_new_symbol():
    body = """w = Constant<value_floats = [0.5, 1.0, 0.7, 0.2]>()  a = Constant<value_ints = [2]>()
        r = Unsqueeze(x, a)  z = STFT(r, two, w)  y = Abs(z)"""
    plan = checked_plan(model_of(body), (4, 5, 9))
    assert symbols(plan.types["y"].shape) == {"n", "m"}


def test_a_mask_of_ones_disappears():
    graph = """w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
        p = Slice(s, first, second)  k = Add(second, second)  d = Concat<axis = 0>(p, k)
        v = Slice(x, first, k, second)  r = Reshape(v, d)  q = MatMul(r, w)  u = Transpose(r)
        a = MatMul(q, u)  e = Concat<axis = 0>(p, p)  o = Expand(unit, e)  z = Sub(unit, o)
        b = Add(a, z)  y = Softmax(b)"""
    result = ef.optimize(model_of(graph), hardware="cpu")
    assert not {"Sub", "Add"} & {op for kernel in result.native_plan.kernels() for op in kernel.ops}
    assert result.saturated.native_snapshot.stop_reason == "saturated"


def test_a_kernel_waits_for_the_step_that_reveals_its_size():
    """Nothing reads the values of the NonZero, whose operand the last kernel could also make."""
    body = """a = Relu(x)  z = NonZero(a)  t = Shape(z)  k = Gather(t, one)  r = Range(zero, k, one)
        f = Cast<to = 1>(r)  l = Constant<value_ints = [2]>()  b = Unsqueeze(a, l)  y = Mul(b, f)"""
    assert host_ops(checked_plan(model_of(body), FROM_ZERO)) == ["NonZero"]


def test_an_index_outside_its_own_axis_is_an_error():
    model = model_of("j = Cast<to = 7>(x)  y = GatherElements<axis = 1>(x, j)")
    with pytest.raises(ef.Error, match="outside"):
        Executor(ef.optimize(model).native_plan)({"x": np.array([[0, 2], [0, 1]], "float32")})


def test_an_export_holds_no_iota():
    result = ef.optimize(model_of(CASES["mask"][0]))
    assert any("Iota" in kernel.ops for kernel in result.native_plan.kernels())
    assert "Trilu" in {node.op_type for node in result.to_onnx().graph.node}


def _layers(length):
    graph = ef.Graph()
    x = graph.input("x", (length, 64))
    for name in "abc":
        x = ef.ops.softmax(x @ graph.constant(name, np.eye(64, dtype="float32") * ord(name)))
        graph.alias(f"after {name}", x)
    graph.output("y", x)
    return graph


def test_fixed_sizes_keep_their_plan():
    result = ef.optimize(_layers(8))
    assert result.native_plan is result.plan


def test_the_request_holds_for_symbolic_kernels():
    def cost(kernel):
        return float(kernel.macs + sum(map(np.prod, kernel.output_shapes)))

    plan = ef.optimize(_layers("n"), keep=["after a", "after b"], cost=cost).native_plan
    assert {"after a", "after b"} <= {name for step in plan.steps for name in step.outputs}
    assert len({step.graph for step in plan.steps}) == 1


def test_random_models_at_other_sizes():
    found = {seed: native_faults(Case(seed)) for seed in range(16)}
    assert {seed: faults for seed, faults in found.items() if faults} == {}
