"""A model whose weights are absent is planned and timed as it is with them."""

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check.samples import sample_inputs
from tests.checks import kernel_ops
from tests.quantised.models import Model, residual_block


def example(name):
    return ef.optimize(ef.examples.load(name), without=["norms", "gelu"]).to_onnx("keep")


def quantised(_):
    m = Model()
    return m.proto(residual_block(m))


@pytest.mark.parametrize(
    ("make", "name"), [(example, "encoder"), (example, "conv_batch_norm_conv"), (quantised, "")]
)
def test_a_file_without_its_data(make, name, tmp_path):
    model, path = make(name), tmp_path / "model.onnx"
    whole = ef.optimize(model)
    kernels, cycles = kernel_ops(whole), whole.simulate().cycles
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=70)
    (tmp_path / "data").unlink()
    for source in (path, onnx.load(path, load_external_data=False)):
        result = ef.optimize(source)
        assert kernel_ops(result) == kernels
        assert result.simulate().cycles == pytest.approx(cycles, rel=0.01)
        assert "can be timed, but not run" in str(result)
        with pytest.raises(ef.Error, match=r"the tensor .*'data'"):
            result.to_onnx()


@pytest.fixture(scope="module")
def built():
    graph = ef.Graph()
    x = graph.input("x", (4, 64)) * graph.weight("gain", ())
    y = x @ graph.weight("w", (64, 32)) @ graph.weight("v", (32, 8)) + graph.weight("b", 8)
    graph.output("y", ef.ops.relu(y))
    return graph


@pytest.mark.parametrize(
    "ask",
    [
        lambda result, feed: result.run(feed),
        lambda result, feed: result.simulate(feed),
        lambda result, feed: result.compile()(feed),
        lambda result, _: result.to_onnx(),
    ],
)
def test_asking_for_values_is_an_error(built, ask):
    with pytest.raises(ef.Error, match=r"the weight '\w+' has no values"):
        ask(ef.optimize(built), {"x": sample_inputs(built)["x"]})


def test_everything_else_works(built, tmp_path):
    result = ef.optimize(built)
    assert kernel_ops(result) == [("MatMul", "Add", "Relu")]
    result.save_report(tmp_path / "report.html")
    result.lower().save(tmp_path / "uops")
    cycles = result.simulate().cycles
    assert ef.Program.load(tmp_path / "uops").simulate().cycles == cycles
    (row,) = ef.sweep([built], simulate=True, workers=1, progress=False)
    assert row["simulated_cycles"] == cycles


@pytest.mark.parametrize("shape", [("n", 4), (-1,), (2.5,)])
def test_a_weight_has_fixed_sizes(shape):
    with pytest.raises(ef.Error, match="the shape of 'w'"):
        ef.Graph().weight("w", shape)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("side", [0, 1])
def test_an_absent_zero_point_is_never_guessed_for_a_value(dtype, side):
    m = Model()
    zeros = [np.array(7, dtype), np.array(7, dtype)]
    a, w = m.input(m.levels(dtype, 4, 8)), m.levels(dtype, 8, 3) // 4
    model = m.proto(m("MatMulInteger", a, w, *zeros))
    model.graph.initializer[1 + side].ClearField("raw_data")
    with pytest.raises(ef.Error, match=f"the tensor 'w{1 + side}'"):
        ef.optimize(model).simulate(m.feed)
