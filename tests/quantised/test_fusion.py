"""Quantised groups become integer kernels in a plan, and stay whole in an export."""

from collections import Counter

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import check_runner
from tests import runtimes
from tests.checks import kernel_ops
from tests.quantised.models import Model, residual_block

REQUANTISED = ("ConvInteger", "Add", "Requantize")


def test_a_group_is_one_integer_kernel():
    m = Model()
    x = m(
        "DequantizeLinear", m.input(m.levels("uint8", 1, 8, 9, 9)), np.float32(0.03), np.uint8(77)
    )
    y = m("QuantizeLinear", m.conv(x, 0.03, (8, 16), 3), np.float32(0.05), np.uint8(120))
    result = ef.optimize(model := m.proto(y))
    assert kernel_ops(result) == [REQUANTISED]
    (wanted,) = runtimes.reference(model)(m.feed)
    got = result.simulate(m.feed).outputs[y]
    assert np.abs(got.astype(int) - wanted).max() <= 1
    assert (got != wanted).mean() < 0.005


def test_a_network_has_no_float_product():
    m = Model()
    result = ef.optimize(model := m.proto(y := residual_block(m)))
    ops = Counter(op for kernel in kernel_ops(result) for op in kernel)
    assert (ops["ConvInteger"], ops["MatMulInteger"], ops["Conv"], ops["MatMul"]) == (4, 1, 0, 0)
    assert result.cost.launches <= 4
    (wanted,) = runtimes.onnxruntime(model)(m.feed)
    for got in (result.simulate(m.feed).outputs, result.compile(threads=1)(m.feed)):
        np.testing.assert_allclose(got[y], wanted, atol=1e-4)


def test_exact_math_keeps_the_float_product():
    m = Model()
    result = ef.optimize(m.proto(residual_block(m)), math="exact")
    assert "ConvInteger" not in {op for kernel in kernel_ops(result) for op in kernel}


def test_an_export_keeps_the_groups_whole(tmp_path):
    m = Model()
    model = m.proto(residual_block(m))
    written = ef.optimize(model).to_onnx()
    before, after = (Counter(node.op_type for node in each.graph.node) for each in (model, written))
    assert after == before
    assert runtimes.float_products(written, tmp_path) == runtimes.float_products(model, tmp_path)


def test_dynamic_quantisation_is_a_pre_op():
    m = Model()
    q, scale, zero = m("DynamicQuantizeLinear", m.input(m.reals(32, 64)), outputs=3)
    total = m("MatMulInteger", q, m.levels("int8", 64, 48), zero)
    y = m("Relu", m("Mul", m("Cast", total, to=1), m("Mul", scale, m.scales(48))))
    result = ef.optimize(model := m.proto(y))
    assert result.cost.launches <= 2
    assert {"QuantizeLinear", "MatMulInteger", "Relu"} <= set(kernel_ops(result)[-1])
    (wanted,) = runtimes.reference(model)(m.feed)
    np.testing.assert_allclose(result.simulate(m.feed).outputs[y], wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scales", "attrs", "bits"),
    [("int8", (256,), {}, 8), ("int4", (8, 256), {"axis": 0, "block_size": 32}, 4)],
)
def test_weights_are_read_in_their_stored_width(dtype, scales, attrs, bits):
    m = Model()
    w = m("DequantizeLinear", m.levels(dtype, 256, 256), m.scales(*scales), **attrs)
    result = ef.optimize(model := m.proto(y := m("MatMul", m.input(m.reals(1, 256)), w)))
    simulation = result.simulate(m.feed)
    assert simulation.dram_bytes == 256 * 256 * bits // 8 + 4 * (np.prod(scales) + 2 * 256)
    (wanted,) = runtimes.onnxruntime(model)(m.feed)
    np.testing.assert_allclose(simulation.outputs[y], wanted, atol=1e-4)


def test_only_the_gathered_rows_of_a_table_are_dequantised():
    m = Model()
    table = m("DequantizeLinear", m.levels("int8", 4000, 64), m.scales(4000), axis=0)
    result = ef.optimize(model := m.proto(y := m("Gather", table, m.input(np.array([7, -1, 33])))))
    assert result.cost.dram_bytes < 4000
    assert np.array_equal(result.run(m.feed)[y], runtimes.reference(model)(m.feed)[0])


@pytest.mark.parametrize(("fault", "is_passed"), [(0, True), (1, False)])
def test_the_check_excuses_near_ties_and_nothing_more(fault, is_passed):
    m = Model()
    a, b = ((m.input(m.levels("uint8", 256, 256)), np.float32(s), np.uint8(9)) for s in (0.1, 0.07))
    model = m.proto(y := m("ms.QLinearAdd", *a, *b, np.float32(0.2), np.uint8(3)))
    result = ef.optimize(model)
    saturated = result.saturated
    verdict = check_runner(
        saturated.model, saturated.graph, lambda feed: {y: result.run(feed)[y] + fault}
    )
    assert verdict.max_error >= 1
    assert verdict.ok == is_passed
