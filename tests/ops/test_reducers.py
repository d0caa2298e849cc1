"""Reductions that only the op table names, on every target, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from tests.ops.ways import SMALL, assert_every_way, is_chunked, kernel_ops, onnx_runtime


def model_of(signature, body, opset=13):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g {signature} {{ {body} }}'
    )


def assert_as_onnx_runtime(model, x, **options):
    assert_every_way(model, {"x": x}, onnx_runtime(model, {"x": x}), **options)


def awkward_rows(length):
    """Many ties, and NaN and infinities in first place, later and throughout."""
    x = np.random.default_rng(length).integers(-3, 4, (9, length)).astype("float32")
    x[1, 0] = x[2, 1::2] = x[3] = np.nan
    x[4], x[5], x[6, 1], x[7, 1] = -np.inf, np.inf, np.inf, -np.inf
    x[4:8, -1] = np.nan
    return x


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("axis", "length"), [(1, 5), (-1, 3001), (0, 1500)])
def test_positions_with_ties_and_nan(op, last, axis, length):
    x = awkward_rows(length) if axis else awkward_rows(length).T.copy()
    attrs = f"axis = {axis}, keepdims = 0, select_last_index = {last}"
    model = model_of(f"(float{list(x.shape)} x) => (int64[9] y)", f"y = {op} <{attrs}> (x)")
    assert is_chunked(model) == (length > 5)
    assert_as_onnx_runtime(model, x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "double"])
def test_positions_by_default_of_other_types(dtype):
    x = np.random.default_rng(0).integers(0, 256, (2500, 3)).astype("uint8").astype(dtype)
    x[:, 0] = x.min()
    assert_as_onnx_runtime(model_of(f"({dtype}[2500, 3] x) => (int64[1, 3] y)", "y = ArgMax(x)"), x)


@pytest.mark.parametrize(
    ("opset", "body", "shape"),
    [
        (13, "y = ReduceProd <axes = [0, 2], keepdims = 0> (x)", [3]),
        (13, "y = ReduceProd(x)", [1, 1, 1]),
        (18, "a = Constant <value_ints = [-1]> () y = ReduceProd(x, a)", [2, 3, 1]),
        (18, "y = ReduceProd <noop_with_empty_axes = 1> (x)", [2, 3, 1100]),
    ],
)
def test_products(opset, body, shape):
    random = np.random.default_rng(0)
    x = random.uniform(0.98, 1.02, (2, 3, 1100)) * random.choice([-1, 1], (2, 3, 1100))
    model = model_of(f"(float[2, 3, 1100] x) => (float{shape} y)", body, opset)
    assert_as_onnx_runtime(model, x.astype("float32"))


def test_products_of_integers_and_of_nothing():
    body = "y = ReduceProd <axes = [1], keepdims = 0> (x)"
    x = np.arange(-11, 29, dtype="int64").reshape(4, 10)
    assert_as_onnx_runtime(model_of("(int64[4, 10] x) => (int64[4] y)", body), x)
    empty, inputs = model_of("(float[2, 0] x) => (float[2] y)", body), {"x": np.ones((2, 0), "f")}
    assert ef.optimize(empty).run(inputs)["y"].tolist() == onnx_runtime(empty, inputs).tolist()


def test_the_product_of_a_shape_is_a_size():
    model = model_of(
        "(float[n, m, 4] x) => (float[k] y)",
        "s = Shape(x) p = ReduceProd(s) r = Reshape(x, p) y = Relu(r)",
    )
    result, x = ef.optimize(model), np.linspace(-1, 1, 24, dtype="float32").reshape(2, 3, 4)
    exported = result.to_onnx()
    assert {node.op_type for node in exported.graph.node} == {"Reshape", "Relu"}
    np.testing.assert_array_equal(onnx_runtime(exported, {"x": x}), onnx_runtime(model, {"x": x}))


@pytest.mark.parametrize(
    ("op", "attrs", "result"),
    [("ArgMax", "axis = 1", "int64"), ("ReduceProd", "axes = [1]", "float")],
)
def test_they_fuse_with_what_is_before_and_after(op, attrs, result):
    model = model_of(
        f"(float[64, 32] x, float[32, 10] w) => ({result}[64, 1] y)",
        f"h = MatMul(x, w) t = Tanh(h) r = {op} <{attrs}> (t) y = Neg(r)",
    )
    assert kernel_ops(model) == [("MatMul", "Tanh", op, "Neg")]
    random = np.random.default_rng(0)
    inputs = {"x": random.random((64, 32), "f") - 0.5, "w": random.random((32, 10), "f")}
    assert_every_way(model, inputs, onnx_runtime(model, inputs), hardware="npu")


@pytest.mark.parametrize("element_bytes", [None, 1])
def test_a_listing_keeps_a_tuple_in_sram(element_bytes, tmp_path):
    x = awkward_rows(6000)
    model = model_of("(float[9, 6000] x) => (int64[9, 1] y)", "y = ArgMin <axis = 1> (x)")
    hardware = SMALL.with_values({"element_bytes": element_bytes}) if element_bytes else SMALL
    assert is_chunked(model, hardware)
    ef.optimize(model, hardware=hardware).lower().save(tmp_path / "a.uops")
    found = ef.Program.load(tmp_path / "a.uops").simulate({"x": x}).outputs["y"]
    np.testing.assert_array_equal(found, onnx_runtime(model, {"x": x}))


def test_only_the_table_names_them():
    root = Path(ef.__file__).parent
    files = [*root.rglob("*.py"), *(root.parent / "rules").rglob("*.egg")]
    for name in ("ReduceProd", "ArgMax", "ArgMin"):
        assert [f.name for f in files if name in f.read_text("utf-8")] == ["reductions.py"]
