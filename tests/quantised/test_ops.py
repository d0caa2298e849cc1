"""Each quantised op is in the table, and gives its oracle's values on every target."""

import ml_dtypes
import numpy as np
import pytest

import eqsat_fusion as ef
from tests import runtimes
from tests.quantised.models import Model

BYTES = ("uint8", "int8")
PAIRS = [(a, b) for a in BYTES for b in BYTES]
FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def assert_right(m, *outputs, oracle=runtimes.reference, within=0.0, **options):
    model = m.proto(*outputs)
    result = ef.optimize(model, **options)
    assert [node.op for node in result.saturated.graph.nodes if node.foreign] == []
    program = result.compile(threads=1)
    assert not program.fallbacks
    for got in (result.run(m.feed), result.simulate(m.feed).outputs, program(m.feed)):
        for name, wanted in zip(outputs, oracle(model)(m.feed), strict=True):
            assert got[name].dtype == wanted.dtype
            np.testing.assert_allclose(got[name].astype("f8"), wanted.astype("f8"), 0, within)
    return result


@pytest.mark.parametrize(
    ("dtype", "shape", "attrs"),
    [
        ("uint8", (), {}),
        ("int8", (10,), {}),
        ("int16", (3,), {"axis": 0}),
        ("uint4", (7,), {"axis": -1}),
        ("int4", (3, 5, 7), {"block_size": 2}),
        ("uint8", (3, 10, 2), {"block_size": 4, "axis": 2}),  # the last block is short
    ],
)
def test_quantising_and_dequantising(dtype, shape, attrs):
    m = Model()
    x = m.reals(3, 10, 7)
    x.flat[:6] = [1e4, -1e4, 0.125, 0.375, -0.125, 0]  # saturation, and ties
    scale = np.asarray(2.0 ** m.random.integers(-3, -1, shape), "float32")
    zero = m.levels(dtype, *shape)
    q = m("QuantizeLinear", m.input(x), scale, zero, **attrs)
    assert_right(m, m("DequantizeLinear", q, scale, zero, **attrs), without=["same-levels"])


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_saturates_and_rounds(dtype):
    m = Model()
    x = m.reals(4, 32) * np.logspace(-4, 6, 32, dtype="float32")
    scale, zero = np.float32(0.5), np.zeros((), getattr(ml_dtypes, dtype))
    q = m("QuantizeLinear", m.input(x), scale, zero)
    assert_right(m, m("DequantizeLinear", m("Transpose", q), scale, zero))


def test_half_precision_scales():
    m = Model()
    scale = m.scales(8).astype("float16")
    q = m("QuantizeLinear", m.input(m.reals(4, 8).astype("float16")), scale, m.levels("int8", 8))
    assert_right(m, q, m("DequantizeLinear", q, scale), oracle=runtimes.onnxruntime, math="exact")


@pytest.mark.parametrize("shift", [0, 9, -9, None])
def test_dynamic_quantisation(shift):
    m = Model()
    x = np.zeros((3, 50), "float32") if shift is None else m.reals(3, 50) + shift
    assert_right(m, *m("DynamicQuantizeLinear", m.input(x), outputs=3))


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("is_known", [True, False])
def test_integer_matmuls_are_exact(left, right, is_known):
    m = Model()
    a, b = m.levels(left, 2, 5, 67), m.levels(right, 67, 9)
    a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # where a sum of pairs saturates
    a, b = m.input(a), b if is_known else m.input(b)
    zero = m.levels(left) if is_known else m.input(m.levels(left))
    shifted = m("MatMulInteger", a, b, zero, m.levels(right, 9))
    assert_right(m, m("MatMulInteger", a, b), m("MatMulInteger", a, b, zero), shifted)


@pytest.mark.parametrize(
    ("left", "right", "attrs"),
    [
        ("uint8", "int8", {"pads": [1, 2, 0, 1]}),
        ("int8", "uint8", {"auto_pad": "SAME_UPPER", "group": 2}),
        ("uint8", "uint8", {"strides": [2, 1], "dilations": [1, 2]}),
    ],
)
def test_integer_convs_are_exact(left, right, attrs):
    m = Model()
    x, w = m.input(m.levels(left, 2, 6, 7, 8)), m.levels(right, 4, 6 // attrs.get("group", 1), 3, 3)
    middle = np.array(128 if right == "uint8" else 0, right)
    zeros = [(m.levels(left), middle), (m.input(m.levels(left)), m.levels(right, 4))]
    assert_right(m, *(m("ConvInteger", x, w, *pair, **attrs) for pair in zeros))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("without", [(), ("quantised",)])
def test_qlinear_products(dtype, without):
    m = Model()

    def operand(value, *shape, zero=None):
        return value, m.scales(*shape), m.levels(dtype) if zero is None else zero

    result, none = (np.float32(0.3), m.levels(dtype)), np.zeros(4, "int8")
    image, rows = m.input(m.levels(dtype, 1, 3, 6, 6)), m.input(m.levels(dtype, 5, 16))
    filters = operand(m.levels("int8", 4, 3, 3, 3), 4, zero=none)
    bias = m.random.integers(-999, 999, 4, "int32")
    conv = m("QLinearConv", *operand(image), *filters, *result, bias, pads=[1] * 4)
    product = m("QLinearMatMul", *operand(rows), *operand(m.levels(dtype, 16, 4)), *result)
    assert_right(m, conv, product, without=without)


@pytest.mark.parametrize(
    ("bits", "depth", "zero"),
    [(4, 64, None), (4, 80, "packed"), (4, 96, "real"), (8, 64, None), (8, 96, "packed")],
)
def test_matmul_nbits(bits, depth, zero):
    m, blocks = Model(), -(-depth // 32)
    zeros = {
        None: "",
        "packed": m.levels("uint8", 12, -(-blocks * bits // 8)),
        "real": m.reals(12, blocks) + 8,
    }
    x, w = m.input(m.reals(2, 3, depth)), m.levels("uint8", 12, blocks, 4 * bits)
    sizes = {"K": depth, "N": 12, "bits": bits, "block_size": 32}
    y = m("ms.MatMulNBits", x, w, -m.scales(12 * blocks), zeros[zero], "", m.reals(12), **sizes)
    assert_right(m, y, oracle=runtimes.onnxruntime, within=1e-4)


def test_onnx_runtimes_qlinear_ops():
    m = Model()
    a, b = ((m.input(m.levels("uint8", 1, 4, 6, 6)), m.scales(), m.levels("uint8")) for _ in "ab")
    result = np.float32(0.03), np.uint8(100)
    outputs = [
        m("ms.QLinearAdd", *a, *b, *result),
        m("ms.QLinearMul", *a, *b, *result),
        m("ms.QLinearConcat", *result, *a, *b, axis=1),
        m("ms.QLinearWhere", m.reals(6) > 0, *a, *b, *result),
        m("ms.QLinearSigmoid", *a, *result),
        m("ms.QLinearLeakyRelu", *a, *result, alpha=0.1),
        m("ms.QLinearSoftmax", *a, np.float32(1 / 256), np.uint8(0), axis=-1, opset=13),
        m("ms.QLinearGlobalAveragePool", *a, *result, channels_last=0),
        m("ms.QLinearAveragePool", *a, *result, kernel_shape=[3, 3], pads=[1] * 4),
    ]
    assert_right(m, *outputs, oracle=runtimes.onnxruntime, within=1)


def test_onnx_runtimes_integer_products():
    m = Model()
    # With 7-bit weights, its products do not saturate on any processor.
    a, w, zeros = m.input(m.levels("uint8", 3, 16)), m.levels("int8", 16, 5) // 2, np.zeros(5, "i1")
    scale, scales, zero, bias = m.scales(), m.scales(5), m.levels("uint8"), m.reals(5)
    steps = np.arange(5, dtype="int32")
    outputs = [
        m("ms.QGemm", a, scale, zero, w.T, scales, zeros, steps, transB=1, alpha=0.5),
        m("ms.MatMulIntegerToFloat", a, w, scale, scales, zero, zeros, bias),
        m("ms.DynamicQuantizeMatMul", m.input(m.reals(3, 16)), w, scales, zeros, bias),
    ]
    assert_right(m, *outputs, oracle=runtimes.onnxruntime, within=1e-5)


ONE, ZERO = np.float32(1), np.uint8(0)
NBITS = {"K": 32, "N": 4, "block_size": 16}
BLOCKS = np.zeros((4, 2, 8), "uint8")


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "cause"),
    [
        ("QuantizeLinear", [np.float32(0)], {}, "holds 0.0; it must be finite and not zero"),
        ("QuantizeLinear", [np.float32("nan")], {}, "holds nan"),
        ("QuantizeLinear", [np.ones(5, "f4")], {}, "expected one value, or 32"),
        ("QuantizeLinear", [np.ones(32, "f4"), np.zeros(3, "u1")], {}, "expected one value, or 32"),
        ("QuantizeLinear", [np.ones(32, "f4")], {"axis": 2}, "the axis 2 does not fit"),
        ("QuantizeLinear", [ONE, ZERO], {"output_dtype": 3}, "output_dtype is int8"),
        ("QuantizeLinear", [np.ones((2, 3), "f4")], {"block_size": 8}, r"the shape \[2, 4\]"),
        ("QuantizeLinear", [np.ones((2, 4), "f4")], {"block_size": -8}, "block_size is -8"),
        ("QuantizeLinear", [ONE, ONE], {}, "zero_point.*unsupported type"),
        ("DequantizeLinear", [np.float32("inf")], {}, "holds inf"),
        ("DequantizeLinear", [ONE, np.int8(0)], {}, "must be uint8"),
        ("MatMulInteger", [np.ones((32, 4), "i1"), ZERO, np.zeros(3, "i1")], {}, "or 4"),
        ("ms.MatMulNBits", [BLOCKS, np.ones(7, "f4")], NBITS, "need 8 values"),
        ("ms.MatMulNBits", [BLOCKS[:3], np.ones(8, "f4")], NBITS, "need 64 bytes"),
        ("ms.MatMulNBits", [BLOCKS, np.ones(8, "f4")], NBITS | {"block_size": 24}, "power of 2"),
        ("ms.MatMulNBits", [BLOCKS, np.ones(8, "f4")], NBITS | {"K": 31}, "K is 31"),
    ],
)
def test_bad_parameters_name_the_node(op, operands, attrs, cause):
    m = Model()
    takes_levels = op in ("DequantizeLinear", "MatMulInteger")
    y = m(
        op,
        m.input(m.levels("uint8", 2, 32) if takes_levels else m.reals(2, 32)),
        *operands,
        **attrs,
    )
    with pytest.raises(ef.Error, match=f"'n0'.*{cause}"):
        ef.optimize(m.proto(y))


def test_a_group_may_be_larger_than_sram():
    m = Model()
    x, w = m.input(m.levels("uint8", 1, 256, 4, 4)), m.levels("int8", 64, 128, 3, 3)
    small = ef.Hardware.load("npu").with_values({"sram.bytes": 16384})
    assert_right(m, m("ConvInteger", x, w, np.uint8(7), group=2, pads=[1] * 4), hardware=small)


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zero"),
    [
        ("int4", 4, False),
        ("uint4", 4, True),
        ("uint8", 4, True),
        ("uint8", 4, False),
        ("uint8", 8, False),
    ],
)
def test_a_gather_of_blocks(dtype, bits, has_zero):
    m, packing = Model(), 2 if (dtype, bits) == ("uint8", 4) else 1
    table, zero = m.levels(dtype, 50, 48 // packing), m.levels(dtype, 50, -(-3 // packing))
    operands = (
        table,
        m.input(np.array([[3, 49], [0, -2]])),
        m.scales(50, 3),
        zero if has_zero else "",
    )
    y = m("ms.GatherBlockQuantized", *operands, block_size=16, bits=bits)
    assert_right(m, y, oracle=runtimes.onnxruntime)


def test_an_opaque_op_may_give_float8():
    m = Model()
    x = np.array([-2, 0.5, 1, 3], "float32")
    y = m("DequantizeLinear", m("Cast", m.input(x), to=17), np.float32(2))
    result = ef.optimize(m.proto(y))
    for got in (result.run(m.feed), result.simulate(m.feed).outputs, result.compile(1)(m.feed)):
        assert np.array_equal(got[y], 2 * x)


def test_a_bias_is_not_folded_into_an_accumulator_that_it_would_overflow():
    m = Model()
    a, w = m.input(m.levels("uint8", 3, 16)), m.levels("int8", 16, 5) // 2
    scales = np.float32(2**-15), np.uint8(0), w, np.float32(2**-15), np.int8(0)
    y = m("Add", m("ms.QGemm", a, *scales, np.full(5, 2e9, "int32")), np.float32(0.25))
    assert_right(m, y, oracle=runtimes.onnxruntime, within=1e-5)
