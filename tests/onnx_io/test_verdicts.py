"""The check both ways: rounding passes, faults fail, and chaos is called chaos."""

import copy
import sys

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import check_export
from eqsat_fusion.check.samples import Style, inputs_for
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.frontends.onnx.runtimes import Session
from tests.checks import parsed
from tests.onnx_io.faults import FAULTS


def blocks(dtype="float32", is_quantised=False, nudge=1.0):
    """Attention and a dense layer, four times. `nudge` scales each layer, as rounding might."""
    random, code = np.random.default_rng(0), {"float32": "float", "float16": "float16"}[dtype]
    weights, lines = {"nudge": nudge, "eighth": 0.125, "step": 0.04, "gain": np.ones(32)}, []
    for i in range(4):
        weights |= {f"w{i}": random.normal(0, 0.2, (32, 32)), f"b{i}": random.normal(0, 0.05, 32)}
        lines.append(f"""
            t{i} = Transpose <perm = [0, 2, 1]> (x{i})  s{i} = MatMul (x{i}, t{i})
            e{i} = Mul (s{i}, eighth)  p{i} = Softmax (e{i})  a{i} = MatMul (p{i}, x{i})
            n{i} = Mul (a{i}, nudge)""")
        lines.append(
            f"q{i} = QuantizeLinear (n{i}, step, zero)  d{i} = DequantizeLinear (q{i}, step, zero)"
            if is_quantised
            else f"d{i} = Identity (n{i})"
        )
        lines.append(f"""m{i} = MatMul (d{i}, w{i})  h{i} = Add (m{i}, b{i})
            r{i} = Add (h{i}, x{i})  x{i + 1} = LayerNormalization (r{i}, gain)""")
    model = parsed(f"""g ({code}[n,s,32] x0) => ({code}[n,s,32] x4) <int8 zero = {{0}}> {{
        {" ".join(lines)} }}""")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, dtype), name))
    return model


KINDS = {
    "float32": ({}, 1 + 2e-7),
    "float16": ({"dtype": "float16"}, 1 + 1e-3),
    "quantised": ({"is_quantised": True}, 1 + 1e-5),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_passes_and_each_fault_fails(kind):
    options, nudge = KINDS[kind]
    model, rounded = blocks(**options), blocks(**options, nudge=nudge)
    for right in (rounded, ef.optimize(model).to_onnx(), ef.optimize(model).to_onnx(24)):
        found = check_export(model, right)
        assert found.ok, found.message
    assert kind == "float32" or not check_export(model, rounded, tolerance=1e-3).ok
    for fault in FAULTS:
        for place in (0, -1):
            damaged = copy.deepcopy(rounded)
            fault(damaged)[place]()
            found = check_export(model, damaged)
            assert not found.ok and found.is_judged, (fault.__name__, place, found.message)


@pytest.mark.parametrize("kind", ["float16", "quantised"])
def test_rounding_is_measured_without_onnx_runtime(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("eqsat_fusion.check.subject._EXTERNAL_BYTES", 1024)
    options, nudge = KINDS[kind]
    model, rounded = blocks(**options), blocks(**options, nudge=nudge)
    found = check_export(model, rounded, {"n": 2, "s": 128})
    assert found.ok and "reference" in found.message and "rounding" in found.message
    assert not check_export(model, blocks(**options, nudge=1.1), {"n": 2, "s": 128}).ok


def test_a_link_to_a_model_whose_data_lies_beside_its_real_path(tmp_path):
    (tmp_path / "real").mkdir()
    onnx.save(blocks(), tmp_path / "real/m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "link.onnx").symlink_to(tmp_path / "real/m.onnx")
    assert check_export(tmp_path / "link.onnx", blocks()).ok


def logistic(steps, factor="3.9"):
    lines = [
        f"a{i} = Sub (one, x{i})  b{i} = Mul (a{i}, x{i})  x{i + 1} = Mul (b{i}, r)"
        for i in range(steps)
    ]
    return parsed(f"""g (float[256] x) => (float[256] x{steps})
        <float one = {{1}}, float r = {{{factor}}}> {{ x0 = Sigmoid (x) {" ".join(lines)} }}""")


def test_the_allowance_follows_the_model_s_sensitivity():
    found = check_export(logistic(16), logistic(16, "3.9000003"))
    assert found.ok and found.max_error > 5e-4 and "rounding alone" in found.message
    found = check_export(logistic(16), logistic(16, "3.901"))
    assert not found.ok and found.is_judged


def test_a_chaotic_model_is_not_judged_unless_it_matches():
    found = check_export(logistic(80), logistic(80, "3.9000003"))
    assert not found.ok and not found.is_judged and "too chaotic to judge" in found.message
    assert check_export(logistic(80), logistic(80)).ok


def test_an_output_of_nans_proves_nothing():
    text = (
        "g (float[8] x) => (float y) {{ a = {} (x)  b = Log (a)  y = ReduceSum <keepdims=0> (b) }}"
    )
    found = check_export(parsed(text.format("Identity")), parsed(text.format("Tanh")))
    assert not found.ok and "positive inputs" in found.message
    never = parsed("g (float[8] x) => (float[8] y) { a = Sub (x, x)  y = Div (a, a) }")
    assert "only NaNs" in check_export(never, never).message


def test_a_tiny_output_is_judged_too():
    text = "g (float[8] x) => (float[8] y) <float c = {{{}}}> {{ y = Mul (x, c) }}"
    assert not check_export(parsed(text.format("1e-9")), parsed(text.format("2e-9"))).ok


EDGES = {
    "zero": (
        "g (float[8] x) => (float[8] y) <float e = {{1e-12}}> {{ a = Abs (x) {} y = Log (b) }}",
        "b = Add (a, e)",
        "b = Identity (a)",
    ),
    "bounds": (
        """g (float[64] x) => (float[64] y) <float one = {{1}}, float e = {{1e-12}}> {{
            d = Sub (one, x)  a = Abs (d) {} y = Log (b) }}""",
        "b = Add (a, e)",
        "b = Identity (a)",
    ),
    "fully masked": (
        """g (float[2,6] x, bool[2,6] mask) => (float[2,6] y) <float low = {{{}}}> {{
            s = Where (mask, x, low)  y = Softmax (s) }}""",
        "-3.4028235e38",
        "-inf",
    ),
    "axis 0 of 'a'": (
        """g (float[n,4] a, float[n,4] b) => (int64[2] y) {{ y = Shape ({}) }}""",
        "a",
        "b",
    ),
}


@pytest.mark.parametrize("edge", EDGES)
def test_a_fault_that_shows_only_at_an_edge(edge):
    text, right, wrong = EDGES[edge]
    found = check_export(parsed(text.format(right)), parsed(text.format(wrong)))
    assert not found.ok and found.is_judged and edge in found.message


def test_a_buffer_that_the_runtime_shares_by_a_size_s_name_is_no_fault():
    text = "g (float[n,4] a, float[n,4] b) => (float[n,4] y) {{ {} y = Abs (t) }}"
    plain = parsed(text.format("s = ReduceSum (a)  t = Add (b, s)"))
    longer = parsed(text.format("m = Neg (a)  s = ReduceSum (m)  t = Sub (b, s)"))
    uneven = {"a": np.ones((1, 4), "float32"), "b": np.ones((2, 4), "float32")}
    with pytest.raises(ef.Error, match="re-use buffer"):
        Session(longer, ("ONNX Runtime",)).run(uneven)
    assert check_export(plain, longer).ok


@pytest.mark.parametrize("opset", [None, 24])
def test_half_precision_rows_of_padding_do_not_excuse_the_rest(opset):
    text = """g (float16[1,2,6,8] q, float16[1,2,6,8] k, float16[1,2,6,8] v, bool[1,6] mask)
        => (float16[1,2,6,8] y) <float z = {{0}}, float l = {{-65504}}, float g = {{{}}},
        int64[2] rows = {{1, 3}}, int64[2] columns = {{1, 2}}> {{
        zero = Cast <to = 10> (z)  low = Cast <to = 10> (l)  gain = Cast <to = 10> (g)
        a = Unsqueeze (mask, rows)  b = Unsqueeze (mask, columns)  both = And (a, b)
        bias = Where (both, zero, low)  t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul (q, t)  m = Add (s, bias)  p = Softmax (m)  o = MatMul (p, v)
        y = Mul (o, gain) }}"""
    model, wrong = parsed(text.format("1"), 17), parsed(text.format("1.05"), 17)
    assert check_export(model, ef.optimize(model).to_onnx(opset)).ok
    found = check_export(model, ef.optimize(wrong).to_onnx(opset))
    assert not found.ok and found.is_judged


def test_rounding_is_measured_inside_a_body():
    text = """g (float16[64] x) => (float16[64] y) <int64 n = {{12}}, float c32 = {{{}}}> {{
        c = Cast <to = 10> (c32)
        y = Loop (n, "", x) <body = b (int64 i, bool go, float16[64] v) => (bool on, float16[64] w)
            {{ on = Identity (go)  s = Mul (v, c)  w = Add (s, x) }}> }}"""
    model = parsed(text.format("0.75"))
    assert check_export(model, parsed(text.format("0.7505"))).ok
    assert not check_export(model, parsed(text.format("0.76"))).ok


def test_samples_of_positions_masks_and_indices():
    graph = load_graph(
        parsed("""g (int64[2,4] ids, int64[2,4] position_ids, float[2,7] mask, float[2,7] x,
            int64[2,4] d) => (float[2,4] a, int64[2,4] b, float[2,7] c)
            <float[5] table = {1, 2, 3, 4, 5}> {
            a = Gather (table, ids)  b = Div (position_ids, d)  c = Add (x, mask) }""")
    )
    samples = {style: inputs_for(graph, 0, style) for style in Style}
    usual, lowest = samples[Style.ORDINARY], np.finfo("float32").min
    assert usual["position_ids"].tolist() == [[3, 4, 5, 6]] * 2
    assert set(usual["mask"].flat) == {0, lowest} and not usual["mask"][:, 0].any()
    assert set(samples[Style.BOUNDS]["ids"].flat) == {0, 4}
    assert samples[Style.MASKED]["mask"].tolist() == [[0] * 7, [lowest] * 7]
    assert not samples[Style.ZEROS]["x"].any()
    assert all(inputs["d"].all() for inputs in samples.values())  # a zero could crash a runtime


def test_the_culprit_among_more_tensors_than_one_run_keeps():
    def chain(odd):
        ops = (f"x{i + 1} = {odd if i == 77 else 'Neg'} (x{i})" for i in range(200))
        return parsed(f"g (float[8] x0) => (float[8] x200) {{ {' '.join(ops)} }}")

    assert "differs is 'x78'" in check_export(chain("Neg"), chain("Abs")).message


def test_a_guard_that_matters_only_at_minus_one_is_missed_by_no_sample():
    def model(body):
        numbers = "<float one = {1}, float two = {2}, float half = {0.5}, float eps = {1e-8}>"
        return parsed(f"g (float[3] x) => (float[3] y) {numbers} {{ {body}  y = Log (c) }}")

    guarded = model("a = Add (x, one)  b = Div (a, two)  c = Add (b, eps)")
    assert not check_export(guarded, model("a = Mul (x, half)  c = Add (a, half)")).ok


def test_masked_logits_excuse_no_fault_in_the_others():
    def model(bias):
        return parsed(f"""g (float[8] x) => (float[8] y)
            <float bias = {{{bias}}}, float[8] hidden = {{0{", -1e9" * 7}}}> {{
            a = Add (x, bias)  y = Add (a, hidden) }}""")

    assert not check_export(model(0.1), model(0)).ok


def test_a_detector_that_finds_nothing_is_not_judged():
    model = parsed("""g (float[8] x) => (int64[1,n] y) <float least = {99}> {
        found = Greater (x, least)  y = NonZero (found) }""")
    assert not check_export(model, model).is_judged
