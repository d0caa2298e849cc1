import sys

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import check_export, reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from tests.checks import assert_right, parsed
from tests.onnx_io.test_export import with_weights

VALUES = np.float32([1, -2, np.nan, np.inf, 0])


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (VALUES[None], VALUES, "shape [1, 5], not [5]"),
        (VALUES.astype("float64"), VALUES, "float64, not float32"),
        (np.float32([1, -2, 0, np.inf, 0]), VALUES, "0.0 at [2], where nan"),
        (np.float32([1, -2, np.nan, -np.inf, 0]), VALUES, "-inf at [3]"),
        (np.float32([1, -2, np.nan, np.inf, np.nan]), VALUES, "nan at [4]"),
        (np.float32([1.002, -2, np.nan, np.inf, 0]), VALUES, "1.002 at [0]"),
        (np.float32([1.1, 1, -3e38]), np.float32([1, 1, -3e38]), "1.1 at [0]"),
        (np.float32([2e-5, 1e-5]), np.float32([1e-5, 1e-5]), "at [0]"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "at [0]"),
        ([VALUES], [VALUES, VALUES], "list of 2"),
    ],
)
def test_compare_names_the_first_output_that_differs(actual, expected, cause):
    result = compare({"a": VALUES, "b": actual}, {"a": VALUES, "b": expected})
    assert not result.ok and "'b'" in result.message and cause in result.message


def test_compare_allows_the_rounding_of_the_coarsest_type():
    near, far = ({"y": VALUES * np.float32(1 + error)} for error in (1e-6, 2e-3))
    assert compare(near, {"y": VALUES}).ok
    assert not compare(far, {"y": VALUES}).ok
    assert compare(far, {"y": VALUES}, np.dtype("float16")).ok
    assert not compare({}, {"y": VALUES}).ok


EMBEDDING = """g (int64[b,s] ids, int64[b,s] attention_mask) => (float[b,s] y)
    <float[5] table = {1, 2, 3, 4, 5}, int64 two = {2}> {
    shifted = Add (ids, two)  rows = Gather (table, shifted)
    keep = Cast <to = 1> (attention_mask)  y = Mul (rows, keep) }"""


def test_samples_are_seeded_and_valid():
    inputs = sample_inputs(parsed(EMBEDDING), {"b": 3})
    assert inputs["ids"].shape == (3, 128) and set(inputs["ids"].flat) == {0, 1, 2}
    mask = inputs["attention_mask"]
    assert mask[:, 0].all() and not mask[:, -1].any() and (np.diff(mask) <= 0).all()
    again, other = (sample_inputs(parsed(EMBEDDING), {"b": 3}, seed=s) for s in (0, 1))
    assert (again["ids"] == inputs["ids"]).all() and (other["ids"] != inputs["ids"]).any()


@pytest.mark.parametrize("length", range(5))
def test_a_short_mask_keeps_its_first_position(length):
    model = parsed("g (int64[3,n] mask) => (int64[3,n] y) { y = Neg (mask) }")
    mask = sample_inputs(model, {"n": length})["mask"]
    assert mask.shape == (3, length) and mask[:, :1].all()


def test_the_oracle_is_onnx_runtime_or_else_the_reference_evaluator(monkeypatch):
    model = parsed(EMBEDDING)
    inputs = sample_inputs(model)
    first = reference_outputs(model, inputs)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    second = reference_outputs(model, inputs)
    assert (first.runtime, second.runtime) == ("ONNX Runtime", "the reference evaluator")
    assert compare(first, second).ok and check_export(model, model).ok


def test_the_check_finds_what_is_right_at_one_size_only():
    mean = parsed("g (float[b,s] x) => (float y) { y = ReduceMean <keepdims = 0> (x) }")
    fixed = parsed("""g (float[b,s] x) => (float y) <float n = {128}> {
        t = ReduceSum <keepdims = 0> (x)  y = Div (t, n) }""")
    assert check_export(mean, fixed, {"b": 1, "s": 128}).ok
    result = check_export(mean, fixed)
    assert not result.ok and "b=2" in result.message


def test_the_check_takes_both_branches():
    text = """g (float[2] x, bool c) => (float[2] y) {{ y = If (c) <
        then_branch = a () => (float[2] p) {{ p = Neg (x) }},
        else_branch = b () => (float[2] q) {{ q = {} (x) }} > }}"""
    assert not check_export(parsed(text.format("Exp")), parsed(text.format("Sin"))).ok


def test_the_check_makes_both_models_draw_alike():
    text = "g (float[64] x) => (float[64] y) {{ r = RandomNormalLike (x)  y = {} (r, x) }}"
    model = parsed(text.format("Add"))
    assert check_export(model, ef.optimize(model).to_onnx()).ok
    assert not check_export(model, parsed(text.format("Sub"))).ok


PATCHES = """g (float[n,channels,height,width] x) => (float[n,2,?] y) <int64[3] rows = {0, 2, -1}> {
    c = Conv <strides = [16, 16]> (x, w)  r = Reshape (c, rows)  y = Add (r, positions) }"""
CACHE = """g (float[n,new,4] x, float[n,past,4] cache, float[n,1,total] mask) => (float[n,?,?] y) {
    keys = Concat <axis = 1> (cache, x)  t = Transpose <perm = [0, 2, 1]> (keys)
    scores = MatMul (x, t)  y = Add (scores, mask) }"""

GATHERED_MASK = """g (float[n,new] x, float[n,total] attention_mask, float[n,1,old,2] past_keys)
    => (float[n,?] y) <int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
    a = Shape (x)  b = Shape (past_keys)  c = Gather (a, one)  d = Gather (b, two)  e = Add (c, d)
    positions = Range (zero, e, one)  y = Gather <axis = 1> (attention_mask, positions) }"""
AUDIO = """g (float[n,1,samples] x) => (float[n,1,?] y) {
    c = Conv <strides = [100]> (x, w)  y = MaxPool <kernel_shape = [4]> (c) }"""


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (
            with_weights(parsed(PATCHES), w=(2, 3, 16, 16), positions=(196,)),
            {"n": 1, "channels": 3, "height": 224, "width": 224},
        ),
        (parsed(CACHE), {"n": 1, "new": 128, "past": 128, "total": 256}),
        (parsed(GATHERED_MASK), {"n": 1, "new": 128, "old": 128, "total": 256}),
        (with_weights(parsed(AUDIO), w=(1, 1, 200)), {"n": 1, "samples": 512}),
    ],
)
def test_nominal_sizes_move_to_where_the_shapes_agree(model, sizes):
    result = ef.optimize(model)
    assert result.saturated.nominal_sizes == sizes
    assert_right(result, model)
    comparison = check_export(model, result.to_onnx())
    assert comparison.ok and "3 sizes" in comparison.message
