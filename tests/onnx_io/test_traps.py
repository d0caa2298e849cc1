"""Each file of tests/traps stands for a fault that an optimizer can have."""

from pathlib import Path

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.frontends.onnx.file.model import read_model
from tests.checks import assert_right
from tests.onnx_io.support import assert_same, ops_of

TRAPS = {path.stem: path for path in sorted(Path(__file__).parent.parent.glob("traps/*.onnxtxt"))}
# What a trap's comment asks beyond equal outputs: how often these ops are in the exported model.
OP_COUNTS = {
    "conv_add_scalar": {"Conv": 1, "Add": 0},
    "conv_bn_shared_weights": {"Conv": 2, "BatchNormalization": 0},
    "conv_bn_training_mode": {"BatchNormalization": 1},
    "convtranspose_bn_grouped": {"ConvTranspose": 1, "BatchNormalization": 0},
    "gelu_constant_raises_rank": {"Gelu": 1},
    "gelu_inner_value_is_output": {"Erf": 1},
    "gelu_near_constant": {"Gelu": 0},
    "gelu_regrouped": {"Gelu": 1, "Erf": 0},
    "gemm_identity_transpose": {"Gemm": 1},
    "if_captures_removed_value": {"Cast": 0},
    "if_gelu_outer_constants": {"Gelu": 1, "Erf": 0},
    "layernorm_fourth_power": {"LayerNormalization": 0},
    "layernorm_large_epsilon": {"LayerNormalization": 1, "ReduceMean": 0},
    "matmul_add_bias_widens": {"Gemm": 0},
    "matmul_second_consumer": {"MatMul": 1, "Gemm": 0},
    "noop_cast_then_reciprocal": {"Cast": 0, "Mul": 0},
    "outputs_share_one_value": {"Tanh": 1},
    "pad_conv_auto_pad": {"Pad": 0},
    "relu_clip_double": {"Relu": 0, "Clip": 1},
    "rmsnorm_epsilon_on_left": {"RMSNormalization": 1, "ReduceMean": 0},
    "rmsnorm_negative_half_power": {"RMSNormalization": 1, "ReduceMean": 0},
    "two_random_draws": {"RandomUniformLike": 2},
    "unknown_op_in_the_middle": {"LRN": 1, "Relu": 2},
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_keeps_its_outputs_on_every_way_out(name):
    path = TRAPS[name]
    source, result = read_model(path).content, ef.optimize(path)
    exported = result.to_onnx()
    assert_same(path, exported)
    assert_right(result, path)
    assert exported.graph.input == source.graph.input
    assert exported.graph.output == source.graph.output
    if "RMSNormalization" in OP_COUNTS.get(name, {}):
        assert_same(path, exported := result.to_onnx(23))
    found = ops_of(exported)
    assert {op: found[op] for op in OP_COUNTS.get(name, {})} == OP_COUNTS.get(name, {})
    assert found.total() <= ops_of(source).total()
    assert exported.ByteSize() < 4096


@pytest.mark.parametrize("name", [name for name, ops in OP_COUNTS.items() if ops.get("Gelu")])
def test_the_kernels_hold_the_gelu_too(name):
    assert "Erf" not in {op for kernel in ef.optimize(TRAPS[name]).kernels for op in kernel.ops}


def test_an_overridable_initializer_may_be_fed_or_left_out():
    result = ef.optimize(TRAPS["overridable_initializer"])
    x, gain = np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8])
    for inputs, expected in (({"x": x}, 2 * x), ({"x": x, "gain": gain}, 2 * x * gain)):
        np.testing.assert_allclose(result.run(inputs)["y"], expected)
        np.testing.assert_allclose(result.simulate(inputs).outputs["y"], expected)
        outputs = reference_outputs(result.to_onnx(), inputs)
        np.testing.assert_allclose(outputs["y"], expected)


def test_an_unknown_op_keeps_its_attributes():
    path = TRAPS["unknown_op_in_the_middle"]
    models = read_model(path).content, ef.optimize(path).to_onnx()
    before, after = (next(n for n in m.graph.node if n.op_type == "LRN") for m in models)
    assert after.attribute == before.attribute
