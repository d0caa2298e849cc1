"""What is derived from a description, and what a target says when it cannot lower one."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.ir.dims import substitute, symbol
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.ir.ops import OPS, Kind, OpSpec
from eqsat_fusion.kernel.description import AccessMap, Description
from tests.accelerator.plans import kernel_graph
from tests.ops.ways import assert_every_way, onnx_runtime


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_the_interpreter_on_any_window(op):
    random = np.random.default_rng(0)
    for groups, channels, stride, dilation in itertools.product(
        (1, 3), ((1, 1), (1, 2), (2, 1), (2, 3)), (1, 2, 4), (1, 2, 3)
    ):
        x = random.random((2, groups * channels[0], 8, 7), "f")
        first, second = channels if op == "ConvTranspose" else channels[::-1]
        w = random.random((groups * first, second, 3, 2), "f")
        node = helper.make_node(
            op, "xw", "y", group=groups, strides=(stride, 2), dilations=(dilation, 1),
            pads=(1, 0, 2, 1),
        )  # fmt: skip
        x_, w_, y_ = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwy")
        model = helper.make_model(
            helper.make_graph([node], "g", [x_, w_], [y_]),
            ir_version=8,
            opset_imports=[helper.make_opsetid("", 13)],
        )
        graph = ef.Graph()
        attrs = {"strides": (stride, 2), "dilations": (dilation, 1), "groups": groups}
        operands = [graph.input("x", x.shape), graph.input("w", w.shape)]
        graph.output("y", graph.add(op, operands, attrs | {"before": (1, 0), "after": (2, 1)}))
        inputs = {"x": x, "w": w}
        np.testing.assert_allclose(evaluate(graph, inputs)["y"], onnx_runtime(model, inputs), 1e-5)


def test_work_with_symbolic_sizes_is_the_work_at_each_size():
    def work(n, m):
        def build(x, w, image, window):
            scores = x @ w
            pooled = ops.max_pool(ops.conv(image, window, stride=2, groups=2), 2)
            return ops.reduce_sum(scores, (0, 1)), ops.concat([scores, scores], 1), pooled

        graph = kernel_graph(build, (n, m, m), (m, 5), (n, 4, m, 9), (6, 2, 3, 3))
        return tuple(
            (node.spec.taps(node.attrs, *node.shapes), tuple(map(tuple, node.regions)))
            for node in graph.nodes
        )

    general = work(symbol("n"), symbol("m"))
    assert general[0][0] == symbol("m")
    assert substitute(general, {"n": 3, "m": 11}) == work(3, 11)


def test_a_reshape_and_a_resize_of_symbolic_sizes_show_the_axes_that_pass():
    n = symbol("n")
    graph = kernel_graph(lambda x: ops.resize(x.reshape(n, 3, 4 * n), 2), (n, 3, n, 4))
    assert [[a.axis for a in node.regions[0]] for node in graph.nodes] == [
        [0, 1, None, None],
        [0, 1, None],
    ]


def test_a_reduction_over_no_axis_keeps_every_element():
    graph, x = ef.Graph(), np.arange(6, dtype="float32").reshape(2, 3)
    graph.output("y", ops.reduce_sum(graph.input("x", x.shape), ()))
    assert_every_way(graph, {"x": x}, x)


def test_native_code_refuses_what_it_has_no_form_for(monkeypatch):
    pytest.importorskip("halide")
    shifted = Description([[AccessMap(0, start=1)]], fill=7)
    spec = OpSpec("Shifted", Kind.MOVE, (1, 1), lambda _, x: x, description=lambda *_: shifted)
    monkeypatch.setitem(OPS, spec.name, spec)
    result = ef.optimize(kernel_graph(lambda x: x.apply("Shifted"), (4,)))
    assert result.simulate({"x0": np.arange(4, dtype="f")}).outputs["y0"].tolist() == [1, 2, 3, 7]
    with pytest.raises(ef.Error, match="native code cannot compute Shifted: it reads outside"):
        result.compile()
