"""Programs as a model has them, beside the form that an expert would write."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from tests import runtimes
from tests.laws.linear_programs import feed

random = np.random.default_rng(0)
PROGRAMS = {}


def weights(*shape):
    depth = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return (random.standard_normal(shape) / np.sqrt(depth)).astype("float32")


def statistics(channels):
    return [weights(channels) + 1, weights(channels), weights(channels), weights(channels) ** 2 + 1]


def inputs(*shapes):
    """Enters a function that gives the plain form, and one as cheap as the expert's."""

    def enter(function):
        PROGRAMS[function.__name__] = function, shapes
        return function

    return enter


def graphs(name, batch=1):
    function, shapes = PROGRAMS[name]
    for place in range(2):
        graph = ef.Graph()
        sized = [[batch if n == "batch" else n for n in shape] for shape in shapes]
        graph.output("y", function(*(graph.input(f"x{i}", s) for i, s in enumerate(sized)))[place])
        yield graph


@inputs(("batch", 256, 64))
def mean_of_projection(x):
    w, b = weights(64, 256), weights(256)
    return ops.reduce_mean(x @ w + b, 1), ops.reduce_mean(x, 1) @ w + b


@inputs(("batch", 256, 64), ("batch", 256, 1))
def masked_sum_of_projection(x, mask):
    w = weights(64, 512)
    return ops.reduce_sum(x @ w * mask, 1), (mask.transpose(0, 2, 1) @ x @ w)[:, 0]


@inputs(("batch", 128, 16, 16))
def upsampled_then_narrowed(x):
    w, norm = weights(16, 128, 1, 1), statistics(16)
    plain = ops.batch_norm(ops.conv(ops.resize(x, 4, "linear"), w), *norm)
    return plain, ops.resize(ops.batch_norm(ops.conv(x, w), *norm), 4, "linear")


@inputs(("batch", 32, 32, 32))
def expanded_conv(x):
    first, second = weights(128, 32, 1, 1), weights(32, 128, 3, 3)
    plain = ops.conv(ops.conv(x, first), second, padding=1)
    return plain, ops.conv(x, weights(32, 32, 3, 3), padding=1)


@inputs(("batch", 64, 16, 16))
def upsampled_conv(x):
    plain = ops.conv(ops.resize(x, 2), weights(64, 64, 3, 3), weights(64), padding=1)
    return plain, ops.conv_transpose(x, weights(64, 64, 4, 4), weights(64), 2, 1)


@inputs(("batch", 32, 32, 32))
def subsampled_conv(x):
    w = weights(64, 32, 3, 3)
    plain = ops.relu(ops.conv(x, w, padding=1))[:, :, ::2, ::2]
    return plain, ops.relu(ops.conv(x, w, stride=2, padding=1))


def branches(x, groups, *kernels):
    channels = x.shape[1]

    def branch(*kernel):
        w = weights(channels, channels // groups, *kernel)
        y = ops.conv(x, w, padding=[k // 2 for k in kernel], groups=groups)
        return ops.batch_norm(y, *statistics(channels))

    plain = sum((branch(*kernel) for kernel in kernels), ops.batch_norm(x, *statistics(channels)))
    return ops.relu(plain), ops.relu(branch(*kernels[0]))


@inputs(("batch", 64, 28, 28))
def asymmetric_branches(x):
    return branches(x, 1, (3, 3), (1, 3), (3, 1))


@inputs(("batch", 128, 28, 28))
def grouped_branches(x):
    return branches(x, 2, (3, 3), (1, 1))


@inputs(("batch", 32, 28, 28))
def depthwise_branches(x):
    return branches(x, 32, (7, 7), (3, 3))


@inputs(("batch", 64, 28, 28))
def pooled_branch(x):
    w = weights(64, 64, 3, 3)
    geometry = dict.fromkeys(("strides", "dilations", "before", "after"), (1, 1))
    pooled = ops.conv(x, weights(64, 64, 1, 1)).apply(
        "AveragePool", kernel=(3, 3), count_include_pad=True, **geometry
    )
    return ops.conv(x, w, padding=1) + pooled, ops.conv(x, w, padding=1)


@inputs(("batch", 128, 256))
def low_rank_adapter(x):
    w, b = weights(256, 256), weights(256)
    return x @ w + b + 2 * (x @ weights(256, 64) @ weights(64, 256)), x @ w + b


@inputs((32, 1, 64), (1, 32, 64))
def layer_on_pairs(a, b):
    pairs = ops.concat([ops.expand(each, (32, 32, 64)) for each in (a, b)], 2)
    return ops.relu(pairs @ weights(128, 64)), ops.relu(a @ weights(64, 64) + b @ weights(64, 64))


@inputs(("batch", 128, 64))
def last_token(x):
    w, v, head = weights(64, 256), weights(256, 64), weights(64, 512)

    def block(h):
        return ops.layer_norm(ops.gelu(h @ w) @ v + h) @ head

    return block(x)[:, -1], block(x[:, -1])


@inputs((256, 64))
def rows_gathered_often(x):
    w, edges = weights(64, 64), random.integers(256, size=4096)
    return ops.tanh(ops.gather(x, edges) @ w), ops.gather(ops.tanh(x @ w), edges)


@inputs(("batch", 4, 512, 16), ("batch", 4, 512, 16), ("batch", 4, 512, 16))
def linear_attention(q, k, v):
    f, g = ops.elu(q) + 1, (ops.elu(k) + 1).transpose(0, 1, 3, 2)
    scores = f @ g
    plain = scores / (ops.reduce_sum(scores, -1, keepdims=True) + 1e-6) @ v
    return plain, f @ (g @ v) / (f @ ops.reduce_sum(g, -1, keepdims=True) + 1e-6)


@inputs(("batch", 16, 1, 32), ("batch", 2, 512, 32))
def grouped_queries(q, k):
    n = q.shape[0]
    repeated = ops.expand(k.reshape(n, 2, 1, 512, 32), (n, 2, 8, 512, 32)).reshape(n, 16, 512, 32)
    rows = q.reshape(n, 2, 8, 32) @ k.transpose(0, 1, 3, 2)
    return q @ repeated.transpose(0, 1, 3, 2), rows.reshape(n, 16, 1, 512)


def multiplications(model):
    nodes = load_graph(model, nominal=True).live_nodes()
    products = (node for node in nodes if node.op in ("MatMul", "Gemm", "Conv", "ConvTranspose"))
    # A Conv's bias is no part of its description, and a Gemm has none.
    return sum(
        node.output.type.size * node.inputs[0].type.size / node.output.shape[0]
        if node.op == "Gemm"
        else node.output.type.size * node.spec.taps(node.attrs, *node.shapes[:3])
        for node in products
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plan_is_as_fast_as_the_experts(name):
    plain, expert = graphs(name)
    result, given = ef.optimize(plain, "tile32"), feed(plain)
    simulation = result.simulate(given)
    assert simulation.cycles <= 1.05 * ef.optimize(expert, "tile32").simulate().cycles
    assert result.cost.cycles < ef.optimize(plain, "tile32", without=["laws"]).cost.cycles
    (wanted,) = runtimes.onnxruntime(to_model(load_graph(plain)))(given)
    np.testing.assert_allclose(simulation.outputs["y"], wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_export_is_as_cheap_and_right_at_any_batch(name):
    plain, expert = graphs(name, "n")
    exported, given = ef.optimize(plain).to_onnx(), feed(plain, batch=3)
    assert multiplications(exported) <= 1.05 * multiplications(ef.optimize(expert).to_onnx())
    (wanted,) = runtimes.onnxruntime(to_model(load_graph(plain)))(given)
    for runtime in (runtimes.onnxruntime_optimizing, runtimes.openvino):
        (got,) = runtime(exported)(given)
        np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
