"""Products of quantised operands, against which their scales and zero points broadcast."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.ops import contractions, windows  # noqa: F401
from eqsat_fusion.ir.ops.norms import per_channel
from eqsat_fusion.ir.ops.quantised import BYTES, require_dtype
from eqsat_fusion.ir.ops.spec import OPS, Kind, define
from eqsat_fusion.ir.types import FLOAT32, INT32, NIBBLES, Attrs, TensorType, broadcasts_to
from eqsat_fusion.kernel.description import INTEGER_SUM, Description

INT16 = np.dtype("int16")  # holds a byte less its zero point
MULTIPLIED = (*BYTES, *NIBBLES)


def _require_fit(what: str, parameter: TensorType, operand: TensorType) -> None:
    if not broadcasts_to(operand.shape, parameter.shape):
        raise Error(f"the {what} {parameter} does not broadcast to {operand}")


def _product_type(
    real: str, attrs: Attrs, a: TensorType, b: TensorType, *zeros: TensorType
) -> TensorType:
    for operand in (a, b):
        require_dtype("operand", operand, (*MULTIPLIED, INT16))
    for operand, zero in zip((a, b), zeros, strict=False):
        require_dtype("operand", operand, MULTIPLIED)
        require_dtype("zero point", zero, (operand.dtype,))
        _require_fit("zero point", zero, operand)
    return OPS[real].infer(attrs, TensorType(a.shape, INT32), TensorType(b.shape, INT32))


def _product(real: str, attrs: Attrs, *shapes: Shape) -> Description:
    describe = OPS[real].description
    assert describe is not None
    return describe(attrs, *shapes[:3])._replace(reducer=INTEGER_SUM, fill=attrs.get("fill", 0))


def _of_differences(name: str, attrs: Attrs, a: Any, b: Any, *zeros: Any) -> Any:
    """Zero points come off first, and 4 bits are widened. Rules find cheaper forms."""
    if not zeros and a.dtype not in NIBBLES and b.dtype not in NIBBLES:
        return None
    operands = [x.astype("int8") if x.dtype in NIBBLES else x for x in (a, b)]
    for at, zero in enumerate(zeros):
        operands[at] = operands[at].astype(INT16) - zero.astype(INT16)
    return operands[0].apply(name, operands[1], **attrs)


# (a, b[, a's zero point[, b's]]). A Conv's border is `fill`, after any zero point has come off.
for _real, _more in (("MatMul", {}), ("Conv", {"fill": 0}), ("BatchedConv", {"fill": 0})):
    define(
        f"{_real}Integer",
        Kind.CONTRACTION,
        (2, 4),
        defaults={**OPS[_real].defaults, **_more},
        infer=functools.partial(_product_type, _real),
        description=functools.partial(_product, _real),
        expand=functools.partial(_of_differences, f"{_real}Integer"),
        internal=OPS[_real].internal,
        is_quantised=True,
    )


def _define_requantised(real: str, most: int, along: Callable[..., Any]) -> None:
    """QLinear<real>(a, scale, zero, b, scale, zero, the result's scale and zero[, int32 bias])."""

    def infer(attrs: Attrs, *types: TensorType) -> TensorType:
        a, a_scale, a_zero, b, b_scale, b_zero, _, zero = types[:8]
        _require_fit("scale", a_scale, a)
        _require_fit("scale", b_scale, b)
        require_dtype("zero point", zero, BYTES)
        shape = _product_type(real, attrs, a, b, a_zero, b_zero).shape
        for bias in types[8:]:
            if bias != TensorType(shape[1:2], INT32):
                raise Error(
                    f"the bias is {bias}; expected an int32 for each of {shape[1]} channels"
                )
        return TensorType(shape, zero.dtype)

    def expand(attrs: Attrs, a: Any, *others: Any) -> Any:
        a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = others
        total = a.apply(f"{real}Integer", b, a_zero, b_zero, **attrs)
        total = total + per_channel(total, *bias)[0] if bias else total
        a_scale, b_scale, scale = (each.astype(FLOAT32) for each in (a_scale, b_scale, scale))
        multiplier = a_scale * along(b_scale) / scale
        return total.apply("Requantize", multiplier, zero, to=zero.dtype.name)

    defaults = OPS[real].defaults
    define(
        f"QLinear{real}",
        Kind.CONTRACTION,
        (8, most),
        defaults=defaults,
        infer=infer,
        expand=expand,
        is_quantised=True,
    )


_define_requantised("MatMul", 8, lambda scale: scale)
# A filter's scale is that of a channel of the result, which has the batch before it.
_define_requantised("Conv", 9, lambda scale: scale.reshape(scale.shape[:-1]))


def _blocked_type(
    attrs: Attrs, x: TensorType, q: TensorType, *parameters: TensorType
) -> TensorType:
    weights = OPS["DequantizeLinear"].result_type(attrs, (q, *parameters))
    if q.rank != 3 or weights.shape != q.shape or not x.rank or not q.is_static:
        raise Error(f"the weights {q} and their scales are not [blocks, block size, columns]")
    blocks, size, columns = q.sizes
    depth = x.shape[-1]
    if not isinstance(depth, int) or not 0 <= blocks * size - depth < size:
        raise Error(f"{blocks} blocks of {size} do not match the last axis of {x}")
    return OPS["MatMul"].infer(attrs, x, TensorType((depth, columns), weights.dtype))


def _blocked(_: Attrs, x: Any, q: Any, *parameters: Any) -> Any:
    weights = q.apply("DequantizeLinear", *parameters).reshape(-1, q.shape[2])
    return x @ weights[: x.shape[-1]]


# (x, q[blocks, block size, columns], scale, zero point): ONNX Runtime's op, in another layout.
define("MatMulNBits", Kind.CONTRACTION, 4, infer=_blocked_type, expand=_blocked, is_quantised=True)
