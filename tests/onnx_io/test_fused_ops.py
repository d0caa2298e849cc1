"""The fused ops of published decoders give ONNX Runtime's values, and are exported as they were."""

from importlib.metadata import version

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import check_export
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.frontends.onnx.load import load_for_native, load_graph
from eqsat_fusion.frontends.onnx.runtimes import onnxruntime_runner
from eqsat_fusion.ir.evaluate import evaluate
from tests.checks import assert_right
from tests.onnx_io.fused import built, declare, drawn, feed
from tests.onnx_io.support import ops_of

pytestmark = pytest.mark.skipif(
    tuple(map(int, version("onnxruntime").split(".")[:2])) < (1, 32),
    reason="older ones lack some of these forms",
)

# (batch, new tokens, cached tokens)
PROMPTS = [(3, 5, 0), (1, 1, 0)]
STEPS = [(1, 3, 4), (3, 1, 6), *PROMPTS]


def attention(operands, attrs=""):
    outputs = "y, y1, y2" if "pk" in operands else "y"
    return f"{outputs} = Attention {f'<{attrs}>' * bool(attrs)} ({operands})"


def multi_head(operands, attrs=""):
    outputs = "y, y1, y2" if "pkk" in operands else "y"
    return f"{outputs} = ort.MultiHeadAttention <num_heads = 4{attrs}> ({operands})"


def grouped(attrs="", more="", operands="q, k, v, pk, pv, last, total"):
    op = f"ort.GroupQueryAttention <num_heads = 4, kv_num_heads = 2{attrs}>"
    return f"y, y1, y2 = {op} ({operands}{more})"


JOINED = "q_num_heads = 4, kv_num_heads = 2"
WITH_CACHE = [
    attention('q4, k4, v4, "", pk, pv'),
    attention('q, k, v, "", pk, pv', f"{JOINED}, is_causal = 1, scale = 0.3"),
    attention("q, k, v, flags, pk, pv", f"{JOINED}, is_causal = 1, softmax_precision = 1"),
    attention("q4, k4, v4, added, pk, pv", "softcap = 1.5"),
    attention("q4, k4, v4, added, pk, pv", "is_causal = 1"),
    attention("q4, k4, v4, bias, pk, pv", "softcap = 2.0, is_causal = 1"),
    attention("q4, k4, v4, square, pk, pv"),
    attention("q4, k4, v4, head_bias, pk, pv"),
    attention('q4, k4, v4, "", pk, pv', "is_causal = 1, left_window_size = 2"),
    attention("q4, k4, v4, flags, pk, pv", "left_window_size = 0, right_window_size = 1"),
    multi_head('q, kk, vv, offsets, "", "", pkk, pvv', ", unidirectional = 1"),
    multi_head('q, kk, vv, "", left, "", pkk, pvv', ", unidirectional = 1, scale = 0.1"),
    multi_head('q, kk, vv, "", left, bias, pkk, pvv', ", mask_filter_value = -3.0"),
    multi_head('q, kk, vv, "", ends, one_bias, pkk, pvv', ", unidirectional = 1"),
    multi_head('q, kk, vv, "", pairs, "", pkk, pvv', ", mask_filter_value = -2.0"),
    grouped(),
    grouped(", scale = 0.4, softcap = 1.5", ', "", "", "", bias'),
    grouped(", local_window_size = 2", ', "", "", "", one_bias'),
    grouped(", local_window_size = 2, softcap = 3.0"),
    grouped(", causal = 0"),
    grouped(", do_rotary = 1", ", cos, sin"),
    grouped(", do_rotary = 1, rotary_interleaved = 1", ", cos, sin, ids"),
    grouped(", do_rotary = 1", ", cos, sin", 'qkv, "", "", pk, pv, last, total'),
    grouped(", smooth_softmax = 1, sliding_window_cache = 0"),
    grouped(", local_window_size = 3", ', "", "", "", "", sink'),
    grouped(", do_rotary = 1", ", cos, sin", "q, k, v, buffer_k, buffer_v, last, total"),
]
WITHOUT_CACHE = [
    attention("q, ck, cv", "q_num_heads = 4, kv_num_heads = 4, is_causal = 1"),
    attention("q4, ck4, cv4", "left_window_size = 1, right_window_size = 0"),
    attention('q4, ck4, cv4, "", "", "", filled'),
    attention('q4, ck4, cv4, "", "", "", filled', "is_causal = 1, left_window_size = 1"),
    multi_head("q, ck, cv, narrow_offsets"),
    multi_head("q, ck4, cv4, offsets"),
    multi_head("q, kk, vv", ", unidirectional = 1"),
    grouped(operands='q, k, v, "", "", last, total'),
    "y = RotaryEmbedding (q4, cos, sin, ids)",
    "y = RotaryEmbedding <num_heads = 4, interleaved = 1> (q, rowc, rows8)",
    "y = RotaryEmbedding <rotary_embedding_dim = 8, interleaved = 1> (q4, cos4, sin4, ids)",
    "y = ort.RotaryEmbedding (q, ids, cos, sin)",
    "y = ort.RotaryEmbedding <interleaved = 1> (q4, first_id, cos, sin)",
    "y = ort.RotaryEmbedding <num_heads = 4, rotary_embedding_dim = 8> (q, first_id, cos4, sin4)",
    "y = SimplifiedLayerNormalization <epsilon = 0.5, stash_type = 1> (q, gamma)",
    "y = SimplifiedLayerNormalization <axis = 1> (q, kk)",
    "y = ort.SkipLayerNormalization (q, kk, gamma)",
    'y, "", "", y3 = ort.SkipLayerNormalization <epsilon = 0.5> (q, rows, gamma, beta, offset)',
    'y, "", "", y3 = ort.SkipSimplifiedLayerNormalization (q, kk, gamma)',
    "y = ort.SkipSimplifiedLayerNormalization <epsilon = 0.5> (q, kk, gamma, offset)",
]
CASES = [(body, STEPS) for body in WITH_CACHE] + [(body, PROMPTS) for body in WITHOUT_CACHE]

LAYER = f"""
    h, "", "", y3 = ort.SkipSimplifiedLayerNormalization (q, kk, gamma)
    a = MatMul (h, wq)  b = MatMul (h, wk)  c = MatMul (h, wv)
    d = ort.RotaryEmbedding (a, ids, cos, sin)  e = ort.RotaryEmbedding (b, ids, cos, sin)
    {grouped(operands="d, e, c, pk, pv, last, total")}
"""


def opset_for(body):
    return 25 if "_window_size" in body else 24


def opaque(graph):
    return {node.op: node.foreign.reason for node in graph.live_nodes() if node.foreign}


def assert_like_onnxruntime(run, model, inputs):
    comparison = compare(run(inputs), onnxruntime_runner(model)(inputs))
    assert comparison.ok, comparison.message


def assert_read(graph, model, inputs):
    assert opaque(graph) == {}
    assert_like_onnxruntime(lambda given: evaluate(graph, given), model, inputs)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("body", "sizes"), CASES, ids=[body for body, _ in CASES])
def test_each_form_at_fixed_and_symbolic_sizes(body, sizes, dtype):
    symbolic = built(body, drawn(body, dtype, *sizes[0]), True, opset_for(body))
    native = load_for_native(read_model(symbolic))
    for seed, each in enumerate(sizes):
        inputs = drawn(body, dtype, *each, seed)
        fixed = built(body, inputs, opset=opset_for(body))
        assert_read(load_graph(fixed), fixed, feed(inputs))
        assert_read(native, fixed, feed(inputs))


@pytest.mark.parametrize(
    ("body", "dtype"), [(LAYER, "float32"), (WITH_CACHE[4], "float16")], ids=["layer", "half"]
)
def test_they_are_fused_simulated_and_compiled(body, dtype):
    inputs = drawn(body, dtype, 3, 1, 6)
    model = built(body, inputs, is_symbolic=True)
    result = ef.optimize(model, dims={"b": 3, "s": 1, "p": 6, "t": 7})
    assert any({"MatMul", "Softmax"} <= set(kernel.ops) for kernel in result.kernels)
    assert_right(result, model, feed(inputs))
    pytest.importorskip("halide")
    program = ef.optimize(model, "cpu").compile(1)
    assert program.fallbacks == ()
    for sizes in STEPS:
        assert_like_onnxruntime(program, model, feed(drawn(body, dtype, *sizes)))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_an_export_keeps_the_nodes(is_symbolic):
    model = built(LAYER, drawn(LAYER, "float32", 1, 3, 4), is_symbolic)
    exported = ef.optimize(model).to_onnx()
    fused = ("GroupQueryAttention", "RotaryEmbedding", "SkipSimplifiedLayerNormalization")
    assert [ops_of(exported)[op] for op in fused] == [1, 2, 1]
    comparison = check_export(model, exported)
    assert comparison.ok, comparison.message


FULL = "n = Constant <value = int32[1] {6}> ()  m = Constant <value = int32 {7}> ()"


@pytest.mark.parametrize(
    "body",
    [WITH_CACHE[1], WITH_CACHE[10], FULL + grouped(operands="q, k, v, pk, pv, n, m")],
    ids=["Attention", "MultiHeadAttention", "GroupQueryAttention"],
)
def test_a_cache_that_only_grows_is_a_concat(body):
    inputs = drawn(body, "float32", 1, 3, 4)
    graph = load_graph(model := built(body, inputs))
    assert_read(graph, model, feed(inputs))
    for _, present in graph.outputs[1:]:
        assert present.producer.op == "Concat" and present.producer.inputs[0] in graph.inputs


@pytest.mark.parametrize("cached", [0, 4])
def test_an_open_width_of_the_cache_is_fitted(cached):
    model = built(grouped(), drawn(grouped(), "float32", 1, 3, cached))
    for value in model.graph.input:
        if value.name in ("pk", "pv"):
            value.type.tensor_type.shape.dim[3].dim_param = "width"
    graph = load_graph(model, nominal=True)
    assert opaque(graph) == {} and graph.tensors["pk"].shape[3] == 16
    with pytest.raises(ef.Error, match="the cache 'pk' is"):
        load_graph(model, {"width": 8})


def test_samples_hold_lengths_that_a_runtime_takes():
    model = built(body := WITHOUT_CACHE[2], drawn(body, "float32", 8, 3, 0))
    assert_read(load_graph(model), model, sample_inputs(model))


def test_layers_share_their_mask():
    second = grouped(operands="h, k, v, pk, pv, last, total")
    body = grouped().replace("y, y1, y2", "h, h1, h2") + second
    graph = load_graph(built(body, drawn(body, "float32", 1, 3, 4)))
    masks = [node.inputs[0].producer.inputs[0] for node in graph.nodes if node.op == "Softmax"]
    assert len(masks) == 2 and masks[0] is masks[1]


def test_a_total_length_that_is_data_needs_the_declared_size_of_the_cache():
    body = grouped(operands="q, k, v, buffer_k, buffer_v, given_last, given_total")
    inputs = drawn(body, "float32", 3, 1, 6)
    model = built(body, inputs)
    assert "known only when it runs" in opaque(load_graph(model))["GroupQueryAttention"]
    declare(model, "y1", 3, 2, 12, 16)
    graph, inputs = load_graph(model), feed(inputs)
    assert_read(graph, model, inputs)
    for name, value in (("given_total", 13), ("given_last", 12), ("given_last", -1)):
        with pytest.raises(ef.Error, match="outside an axis"):
            evaluate(graph, inputs | {name: np.full_like(inputs[name], value)})


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y, y1, y2, y3 = Attention (q4, k4, v4, bias, pk, pv)", "output number 3"),
        (attention("q4, k4, v4", "softmax_precision = 10"), "less precise"),
        (multi_head("q, ck, cv", ", unidirectional = 1"), "another length"),
        (grouped(", local_window_size = 0"), "disagree"),
        (grouped(", local_window_size = 4, sliding_window_cache = 1"), "sliding_window_cache"),
        (grouped("", ', ""' * 9 + ", ends"), "input number 16"),
        ("y = ort.RotaryEmbedding <scale = 2.0> (q, ids, cos, sin)", "attribute scale"),
        ("y = ort.RotaryEmbedding (q4, ids, cos4, sin4)", "half as wide"),
        ("y, y1 = SimplifiedLayerNormalization (q, gamma)", "output number 1"),
        ("y = ort.SkipLayerNormalization (q, kk)", "no gamma"),
        ("y = ort.SkipLayerNormalization (q, k, gamma)", "do not broadcast"),
    ],
)
def test_other_forms_stay_opaque(body, reason):
    graph = load_graph(built(body, drawn(body, "float32", 1, 3, 4)))
    (found,) = opaque(graph).values()
    assert reason in found
