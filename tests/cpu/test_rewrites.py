"""The rewrites that make a kernel faster keep its values, and do apply."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.cpu.rewrite.basics import in_basic_ops
from eqsat_fusion.targets.cpu.rewrite.blocking import in_row_blocks
from eqsat_fusion.targets.cpu.rewrite.cropping import cropped
from eqsat_fusion.targets.cpu.rewrite.narrowing import narrowed
from tests.cpu.plans import assert_native, one_kernel, run_as_one_kernel, weights


def graph_of(function, shape, dtype="float32"):
    graph = ef.Graph()
    graph.output("y", function(graph.input("x", shape, dtype)))
    return graph


def results_of(op, graph):
    return [node.output.type for node in graph.live_nodes() if node.op == op]


@pytest.mark.parametrize(
    ("part", "computed"),
    [
        (lambda h: h[:, 16:32], (20, 16)),
        (lambda h: h[2:5, 8:16] * h[4:7, 30:14:-2], (5, 23)),
        (lambda h: h.reshape(20, 3, 16).transpose(1, 0, 2)[1], (20, 16)),
        (lambda h: h.reshape(20, 3, 16)[:, :, 1], (20, 48)),
        (lambda h: h.reshape(-1)[50:100], (2, 48)),
        (lambda h: ops.softmax(h)[3:5, :2], (2, 48)),
    ],
)
def test_only_what_slices_keep_is_computed(part, computed):
    graph = graph_of(lambda x: part(x @ weights(8, 48) + weights(48)), (20, 8))
    assert [t.shape for t in results_of("MatMul", cropped(in_basic_ops(graph)))] == [computed]
    assert_native(one_kernel(graph), graph)


def test_a_slice_of_windows():
    def function(x):
        h = ops.conv(x, weights(8, 3, 3, 3), stride=2, dilation=2, padding=1)
        return ops.max_pool(h, 2, 1)[:, 2:7, 1:3, 2:]

    graph = graph_of(function, (1, 3, 15, 15))
    assert [t.shape for t in results_of("Conv", cropped(in_basic_ops(graph)))] == [(1, 5, 3, 5)]
    assert_native(one_kernel(graph), graph)


@pytest.mark.parametrize(
    ("source", "wide"),
    [("uint8", "int32"), ("int8", "int32"), ("int8", "uint32"), ("uint16", "int64")],
)
def test_narrow_arithmetic_holds_every_value(source, wide):
    def function(x):
        a, b = x.astype(wide), x.astype(wide)[::-1]
        products = a * 257, a * 258, a * b, (a - b) * 128, (a - b) * 129, ops.maximum(a - 9, b)
        quotients = ops.div(a - b, 3), ops.div(a + b, 7), ops.div(a, b * b + 1)
        bytes_again = (a + b).astype("int8").astype(wide)
        return ops.concat([y[None] for y in (*products, *quotients, bytes_again)])

    x = np.linspace(np.iinfo(source).min, np.iinfo(source).max, 256).astype(source)
    graph = graph_of(function, x.shape, source)
    expected = evaluate(graph, {"x": x})["y"]
    np.testing.assert_array_equal(run_as_one_kernel(graph, {"x": x})["y"], expected)


def test_a_blur_is_summed_in_16_bits():
    graph = narrowed(in_basic_ops(ef.examples.load("blur_threshold")))
    assert {t.dtype.name for t in results_of("Add", graph)} == {"uint16"}


@pytest.mark.parametrize(("shape", "blocks"), [((2, 540, 8), (2, 9, 60)), ((521, 8), (521,))])
def test_tall_products_go_by_blocks(shape, blocks):
    def function(x):
        keys = x.transpose(*range(x.ndim - 2), -1, -2)
        h = ops.softmax(x @ keys + weights(shape[-2]) + weights(shape[-2], 1)) @ x
        return (h - ops.reduce_mean(h, -2, keepdims=True)) @ weights(8, 20)

    graph = graph_of(function, shape)
    products = results_of("MatMul", in_row_blocks(in_basic_ops(graph)))
    assert {t.shape[:-1] for t in products} == {blocks}
    assert_native(one_kernel(graph), graph)


@pytest.mark.parametrize(
    ("window", "geometry"),
    [
        ((3, 4), {"stride": 2, "padding": 1}),
        ((1, 2), {"stride": 3}),
        ((7, 3), {"stride": 5, "padding": 1}),
        ((3, 3), {"stride": (4, 2), "dilation": (2, 3), "padding": (3, 0), "groups": 2}),
    ],
)
def test_conv_transpose_by_phases(window, geometry):
    w = weights(4, 5, *window)
    graph = graph_of(lambda x: ops.conv_transpose(x, w, **geometry), (2, 4, 5, 3))
    assert_native(one_kernel(graph), graph)


@pytest.mark.parametrize("rows", [1, 30])
def test_a_product_with_transposed_rows_that_would_collide(rows):
    def function(x):
        scores = x[:, :rows] @ x.transpose(0, 2, 1)
        return scores + x[0, :rows] @ x[1].T

    graph = graph_of(function, (2, 128, 12))
    assert_native(one_kernel(graph), graph)


def test_large_weights_in_partial_panels():
    """Prefetching starts above a quarter of the cache, which the random kernels never reach."""
    w, v = weights(700, 7, 5, 5), weights(700, 1001) / 8
    graph = graph_of(lambda x: ops.conv(x, w).transpose(0, 2, 3, 1) @ v, (2, 7, 11, 9))
    assert_native(one_kernel(graph), graph)


def test_a_very_deep_product_does_not_drift():
    graph = ef.Graph()
    graph.output("y", graph.input("a", (4, 1 << 18)) @ graph.input("b", (1 << 18, 8)))
    inputs = {"a": np.full((4, 1 << 18), 0.1, "f"), "b": np.ones((1 << 18, 8), "f")}
    native = ef.optimize(graph, "cpu").compile(1)
    np.testing.assert_allclose(native(inputs)["y"], 0.1 * (1 << 18), rtol=1e-6)
