"""Random products of dequantised operands, with the views and selections that surround them."""

import numpy as np
import pytest

import eqsat_fusion as ef
from tests import runtimes
from tests.quantised.models import Model


def pick(m, *choices):
    return choices[m.random.integers(len(choices))]


def operand(m, shape, is_input):
    dtype = pick(m, "uint8", "int8", "int8", "uint8", *(() if is_input else ("int4", "uint4")))
    axis = int(m.random.integers(len(shape)))
    sizes, attrs = pick(m, ((), {}), ((), {}), ((shape[axis],), {"axis": axis}))
    zero = m.levels(dtype, *sizes)
    middle = np.full_like(zero, {"uint8": 128, "uint4": 8}.get(dtype, 0))
    zero = pick(m, zero, middle, "", m.input(zero) if is_input else zero)
    scale = m.scales(*sizes) * np.float32(pick(m, 1, 1, -1))
    q = m.levels(dtype, *shape)
    return m("DequantizeLinear", m.input(q) if is_input else q, scale, zero, **attrs)


def matmul(m):
    rows, depth, columns = (int(size) for size in m.random.integers(1, 20, 3))
    batch = pick(m, (), (2,), (2, 3))
    a = operand(m, (*batch, rows, depth), True)
    if not batch and pick(m, True, False):
        b = operand(m, (columns, depth), False)
        return m("Gemm", a, b, m.reals(columns), transB=1, alpha=pick(m, 1.0, 0.5))
    other = pick(m, (), batch)
    is_transposed, is_input = pick(m, True, False), pick(m, True, False, False)
    b = operand(m, (*other, *(columns, depth)[:: 1 if is_transposed else -1]), is_input)
    if is_transposed:
        b = m("Transpose", b, perm=[*range(len(other)), len(other) + 1, len(other)])
    y = m("MatMul", a, b)
    return pick(m, y, m("Add", y, m.reals(columns)))


def conv(m):
    groups, inputs, outputs = (int(size) for size in m.random.integers(1, 4, 3))
    rank, window = pick(m, 1, 2, 2), pick(m, 1, 2, 3)
    x = operand(m, (pick(m, 1, 2), groups * inputs, *[9] * rank), True)
    x = pick(m, x, x, m("MaxPool", x, kernel_shape=[2] * rank, strides=[1] * rank))
    w = operand(m, (groups * outputs, inputs, *[window] * rank), pick(m, True, False, False))
    geometry = {key: [pick(m, 1, 2)] * rank for key in ("strides", "dilations")}
    pads = m.random.integers(0, 3, 2 * rank).tolist()
    return m(
        "Conv", x, w, pick(m, "", m.reals(groups * outputs)), group=groups, pads=pads, **geometry
    )


def check(seed, native=False):
    m = Model(seed=seed)
    y = pick(m, matmul, conv)(m)
    ends = [np.array([at]) for at in (0, 1, pick(m, -1, 0, 1))]
    y = pick(m, y, y, m("Slice", y, *ends), m("Relu", y), m("Mul", y, np.float32(0.5)))
    is_quantised = pick(m, True, False)
    y = m("QuantizeLinear", y, np.float32(0.1), m.levels("int8")) if is_quantised else y
    result = ef.optimize(model := m.proto(y), pick(m, "npu", "tile32", "cpu"))
    (wanted,) = runtimes.onnxruntime(model)(m.feed)
    runs = [result.run, lambda feed: result.simulate(feed).outputs]
    for run in [*runs, result.compile(threads=1)] if native else runs:
        got = run(m.feed)[y]
        np.testing.assert_allclose(got.astype("f8"), wanted, 1e-5, 1 if is_quantised else 1e-4)
        assert not is_quantised or np.count_nonzero(got != wanted) <= 1 + got.size // 500


@pytest.mark.parametrize("seed", range(24))
def test_values_are_onnx_runtimes(seed):
    check(seed, native=seed % 3 == 0)
