"""Each fusion: its kernels, its values, what its rule saves, and a case that must not fuse."""

import math
from collections import Counter

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.examples.builder import Builder
from tests.checks import assert_right, kernel_ops, parsed, stored

ATTENTION = "MatMul Softmax MatMul"
# example: (the rule that it shows, the ops that each kernel has at least, in order)
PATTERNS = {
    "conv_relu": ("post-op", ["Conv Relu"]),
    "conv_add_relu": ("post-op", ["Conv Add Relu"]),
    "conv_transpose_relu": ("post-op", ["ConvTranspose Relu"]),
    "softmax_dropout": ("post-op", ["Softmax Dropout"]),
    "matmul_relu": ("post-op", ["MatMul Relu"]),
    "matmul_silu": ("post-op", ["MatMul Swish"]),
    "lstm_cell": ("post-op", ["MatMul Sigmoid Tanh Mul Add Tanh Mul"]),
    "norm_relu_conv": ("pre-op", ["Mul Add Relu Add Conv"]),
    "norm_matmul_gelu": ("pre-op", ["Moments", "Normalize MatMul Gelu"]),
    "matmul_norm_statistics": (
        "norm-statistics",
        ["MatMul Dropout Add Moments", "Normalize MatMul"],
    ),
    "conv_batch_norm_conv": ("norm-statistics", ["Conv Moments", "Normalize Relu Conv"]),
    "matmul_transpose": ("relocated-store", ["MatMul Reshape Transpose"]),
    "pointwise_depthwise": ("pointwise-depthwise", ["Conv Clip Conv Clip"]),
    "conv_pointwise": ("conv-pointwise", ["Conv Relu Conv Relu"]),
    "attention": ("attention", [ATTENTION]),
    "attention_long": ("attention", [ATTENTION]),
    "attention_decode": ("attention", [f"Concat {ATTENTION}"]),
    "matmul_chain": ("matmul-chain", ["MatMul Gelu MatMul"]),
    "blur_threshold": ("relocated-load", ["Pad Slice Add Slice Add Div Greater"]),
    "scale_offset_clamp": ("elementwise-chain", ["Mul Add Clip"]),
    "separable_blur": ("stencil-chain", ["Conv Conv"]),
    "cheap_producer": ("pre-op", ["Relu MatMul", "Relu MatMul"]),
}


def has_in_order(kernel, wanted):
    remaining = iter(kernel)
    return all(op in remaining for op in wanted.split())


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name):
    rule, kernels = PATTERNS[name]
    graph = ef.examples.load(name)
    result = ef.optimize(graph)
    assert len(result.kernels) == len(kernels), kernel_ops(result)
    assert all(map(has_in_order, kernel_ops(result), kernels)), kernel_ops(result)
    assert result.rules[rule] == "exact"
    simulation = assert_right(result, graph)
    assert simulation.dram_bytes == result.cost.dram_bytes
    assert simulation.dram_bytes < ef.optimize(graph, without=[rule]).simulate().dram_bytes


@pytest.mark.parametrize("name", sorted(set(ef.examples.NAMES) - set(PATTERNS)))
def test_other_examples_are_right(name):
    graph = ef.examples.load(name)
    assert_right(ef.optimize(graph), graph)


def test_integers_are_exact():
    graph = ef.examples.load("blur_threshold")
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (1024, 1024), "uint8")}
    expected = reference_outputs(graph, inputs)["y"]
    assert 0.3 < (expected == 255).mean() < 0.7
    assert np.array_equal(ef.optimize(graph).simulate(inputs).outputs["y"], expected)


def test_attention_never_stores_its_scores():
    result = ef.optimize(ef.examples.load("attention_long"))
    assert stored(result) == {"y"}
    assert result.cost.dram_bytes < 2 * 2048 * 2048 * 4


@pytest.mark.parametrize(("width", "mask_rows"), [(128, 1), (64, 2048)])
def test_long_attention_is_one_kernel_with_other_heads_and_masks(width, mask_rows):
    graph = Builder("attention")
    q, k, v = (graph.input(name, (1, 4, 2048, width)) for name in "qkv")
    scores = q @ k.transpose(0, 1, 3, 2) * 0.125 + graph.input("mask", (1, 1, mask_rows, 2048))
    graph.output("y", ops.softmax(scores) @ v)
    assert stored(ef.optimize(graph)) == {"y"}


def test_a_long_chain_of_stencils_is_one_kernel():
    graph = Builder("jacobi")
    x = graph.input("x", (4000,))
    for _ in range(26):  # its halo's description is a graph with 2²⁶ paths
        x = x[1:] + x[:-1]
    graph.output("y", x * 2.0**-13)
    result = ef.optimize(graph, time_limit=600)
    assert len(result.kernels) == 1
    assert_right(result, graph)


def test_a_cheap_producer_is_recomputed_and_an_expensive_one_is_stored():
    cheap, expensive = (ef.examples.load(f"{kind}_producer") for kind in ("cheap", "expensive"))
    assert "shared" not in stored(ef.optimize(cheap))
    result = ef.optimize(expensive)
    assert "shared" in stored(result)
    assert Counter(op for kernel in kernel_ops(result) for op in kernel)["MatMul"] == 3


def test_keep_and_inline_override_the_cost_model():
    cheap, expensive = (ef.examples.load(f"{kind}_producer") for kind in ("cheap", "expensive"))
    kept, inlined = ef.optimize(cheap, keep=["shared"]), ef.optimize(expensive, inline=["shared"])
    assert "shared" in stored(kept)
    assert kept.cost.cycles > ef.optimize(cheap).cost.cycles
    assert "shared" not in stored(inlined)
    assert sum("Relu" in kernel for kernel in kernel_ops(inlined)) == 2
    assert_right(kept, cheap)
    assert_right(inlined, expensive)


def conv(g, x, channels, size, groups=1):
    name = f"w{len(g.nodes)}"
    weight = g.random_weight(name, channels, x.shape[1] // groups, size, size)
    return ops.conv(x, weight, padding=size // 2, groups=groups)


def image(g, channels=16):
    return g.input("x", (1, channels, 16, 16))


def rows(g, name="x"):
    return g.input(name, (64, 64))


def gathered(x):
    """A gather's data is read from DRAM, so nothing fuses into it."""
    return ops.gather(x, x.graph.input("indices", (4,), "int64"))


# name: (a graph whose tensor `h` must be stored, the machine)
MUST_NOT_FUSE = {
    "a post-op's result that a gather reads": (
        lambda g: gathered(ops.relu(rows(g) @ g.random_weight("w", 64, 64)).named("h")),
        "npu",
    ),
    "two dense 3×3 Convs, which no rule pairs": (
        lambda g: conv(g, conv(g, image(g), 16, 3).named("h"), 16, 3),
        "npu",
    ),
    "1×1 and then a dense 3×3": (
        lambda g: conv(g, conv(g, image(g), 16, 1).named("h"), 16, 3),
        "npu",
    ),
    "1×1 and then a grouped Conv that is not depthwise": (
        lambda g: conv(g, conv(g, image(g), 16, 1).named("h"), 16, 3, groups=2),
        "npu",
    ),
    "a relocated store that a gather reads": (
        lambda g: gathered((rows(g) @ g.random_weight("w", 64, 64)).T.named("h")),
        "npu",
    ),
    "a costly pre-op that every reload would redo": (
        lambda g: (
            (ops.tanh(g.input("a", (256, 256))) ** g.input("b", (256, 256))).named("h")
            @ g.random_weight("w", 256, 1024)
        ),
        "tile32",
    ),
    "a middle far wider than the SRAM": (
        lambda g: (
            (g.input("x", (256, 512)) @ g.input("u", (512, 512))).named("h")
            @ g.input("v", (512, 512))
        ),
        "tile32",
    ),
    "a stencil and then a dense Conv": (
        lambda g: conv(g, conv(g, image(g, 1), 1, 5).named("h"), 8, 3),
        "npu",
    ),
}


@pytest.mark.parametrize("case", MUST_NOT_FUSE)
def test_must_not_fuse(case):
    build, hardware = MUST_NOT_FUSE[case]
    graph = Builder("case")
    graph.output("y", build(graph))
    result = ef.optimize(graph, hardware, math="exact", without=["laws"])
    assert "h" in stored(result), kernel_ops(result)
    assert_right(result, graph)


@pytest.mark.parametrize(
    "text",
    [
        """g (float[64,64] x) => (float[64,64] y) <float k = {1.2}, int64 axis = {1}> {
            scaled = Mul(x, k)  h = Add(scaled, k)  sums = CumSum(h, axis)  y = Clip(sums, k) }""",
        """g (uint8[1,1,64,64] x) => (bool[1,1,64,64] y) <float t = {128}, int64[1] k = {64}> {
            wide = Cast<to = 1>(x)
            h = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(wide)
            sorted, places = TopK(h, k)  y = Greater(sorted, t) }""",
    ],
    ids=["scale and clamp", "blur and threshold"],
)
def test_an_image_pipeline_does_not_fuse_across_an_opaque_op(text):
    model = parsed(text)
    result = ef.optimize(model)
    assert "h" in stored(result) and len(result.kernels) == 3
    assert_right(result, model)


@pytest.mark.parametrize("name", ["attention", "matmul_norm_statistics", "conv_relu"])
def test_an_inner_value_that_is_an_output_is_still_stored(name):
    graph = ef.examples.load(name)
    inner = next(node for node in graph.nodes if node.op in ("MatMul", "Conv")).output
    graph.output("inner", inner)
    result = ef.optimize(graph)
    assert "inner" in stored(result)
    assert_right(result, graph)


def test_a_norm_is_not_applied_before_its_statistics_are_whole():
    """Batch statistics span all tiles, so two Convs around them can never be one kernel."""
    result = ef.optimize(ef.examples.load("conv_batch_norm_conv"), cost=lambda kernel: 1)
    assert all(kernel.count("Conv") < 2 for kernel in kernel_ops(result))


@pytest.mark.parametrize(
    ("name", "rule", "change"),
    [
        ("norm_relu_conv", "pre-op", {"sram.bytes": 8192}),
        ("pointwise_depthwise", "pointwise-depthwise", {"sram.bytes": 16384}),
        ("conv_pointwise", "conv-pointwise", {"sram.bytes": 32768}),
    ],
)
def test_hardware_alone_flips_the_choice_and_the_simulator_agrees(name, rule, change):
    graph, npu = ef.examples.load(name), ef.Hardware.load("npu")
    for hardware, should_fuse in ((npu, True), (npu.with_values(change), False)):
        assert (len(ef.optimize(graph, hardware).kernels) == 1) == should_fuse
        fused = ef.optimize(graph, hardware, cost=lambda kernel: 1e9 + kernel.cost.cycles)
        apart = ef.optimize(graph, hardware, without=[rule])
        assert (len(fused.kernels), len(apart.kernels)) == (1, 2)
        assert (fused.simulate().cycles < apart.simulate().cycles) == should_fuse


@pytest.mark.parametrize("hardware", ["npu", "tile32"])
def test_statistics_gathered_over_tiles_are_stable(hardware):
    graph = Builder("shifted")
    total = graph.input("x", (32, 32)) @ graph.random_weight("w", 32, 16384) + 1000.0
    graph.output("total", total)
    graph.output("y", ops.layer_norm(total) @ graph.random_weight("v", 16384, 32))
    result = ef.optimize(graph, hardware, cost=lambda k: k.cost.cycles + 1e9 * is_whole_norm(k))
    (kernel,) = (kernel for kernel in result.kernels if "Moments" in kernel.ops)
    assert "MatMul" in kernel.ops
    inputs = {"x": np.random.default_rng(0).standard_normal((32, 32), "f")}
    outputs = result.simulate(inputs).outputs
    exact = outputs["total"].astype("f8")
    assert math.isclose(exact.mean(), 1000, rel_tol=1e-3) and 0.5 < exact.std() < 2
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    weights = graph.tensors["v"].constant.value()
    np.testing.assert_allclose(outputs["y"], exact @ weights, atol=1e-3)


def is_whole_norm(kernel):
    return "LayerNormalization" in kernel.ops
