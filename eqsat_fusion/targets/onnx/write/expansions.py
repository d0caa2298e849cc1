"""Ops in terms of simpler ones, where ONNX or the chosen opset has no node for them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import product
from eqsat_fusion.ir.ops import OPS, tensor_math
from eqsat_fusion.ir.ops.norms import affine, per_channel
from eqsat_fusion.ir.ops.spec import rounding_once
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import HALVES, Attrs, widened


def _body(op: str) -> Callable[..., Tensor]:
    """An element-wise op's body, written out."""

    def expand(attrs: Attrs, *operands: Tensor) -> Tensor:
        return OPS[op].describe(attrs, (), *[()] * len(operands)).body(tensor_math, *operands)

    return expand


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float, centred: bool) -> Tensor:
    y = x - x.apply("ReduceMean", axes=axes) if centred else x
    return y / (y.apply("Pow", 2).apply("ReduceMean", axes=axes) + epsilon).apply("Sqrt")


def _norm(centred: bool) -> Callable[..., Tensor]:
    return lambda attrs, x, *parameters: affine(
        _standardized(x, attrs["axes"], attrs["epsilon"], centred), *parameters
    )


def _group_norm(attrs: Attrs, x: Tensor, *parameters: Tensor) -> Tensor:
    groups = attrs["groups"]
    rows = x.reshape(x.shape[0], groups, product(x.shape[1:]) // groups)
    plain = (np.ones(groups), np.zeros(groups))
    y = rows.apply("InstanceNormalization", *plain, epsilon=attrs["epsilon"])
    return affine(y.reshape(x.shape), *per_channel(x, *parameters))


def instance_norm(attrs: Attrs, x: Tensor, *parameters: Tensor) -> Tensor:
    plain = (np.ones(x.type.sizes[1]), np.zeros(x.type.sizes[1]))
    given = [parameter.reshape(-1) for parameter in parameters]
    return x.apply("InstanceNormalization", *given, *plain[len(given) :], epsilon=attrs["epsilon"])


def _batch_norm(attrs: Attrs, x: Tensor, *parameters: Tensor) -> Tensor:
    if len(parameters) > 2:
        return OPS["BatchNormalization"].expand(attrs, x, *parameters)
    y = _standardized(x, (0, *range(2, x.ndim)), attrs["epsilon"], centred=True)
    return affine(y, *per_channel(x, *parameters))


def moved_last(x: Tensor, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The order that puts `axes` at the end."""
    return (*(axis for axis in range(x.ndim) if axis not in axes), *axes)


def transposed(x: Tensor, order: Any) -> Tensor:
    return x if list(order) == sorted(order) else x.transpose(*order)


def softmax_of_rows(op: str) -> Callable[..., Tensor]:
    def expand(attrs: Attrs, x: Tensor) -> Tensor:
        order, kept = moved_last(x, attrs["axes"]), x.ndim - len(attrs["axes"])
        y = transposed(x, order)
        rows = y.reshape(*y.shape[:kept], product(y.shape[kept:]))
        return transposed(rows.apply(op, axes=(kept,)).reshape(y.shape), np.argsort(order))

    return expand


def over_a_new_axis(op: str) -> Callable[..., Tensor]:
    return lambda attrs, x: x[None].apply(op, **attrs.replace(axes=(0,), keepdims=False))


def in_wider_type(op: str) -> Callable[..., Tensor]:
    """For an element type that ONNX's op does not take."""

    def expand(attrs: Attrs, *operands: Tensor) -> Tensor:
        result = OPS[op].result_type(attrs, [operand.type for operand in operands])
        x, *others = (operand.astype(wider(operand.dtype)) for operand in operands)
        if op == "Where":
            x = operands[0]
        return x.apply(op, *others, **attrs).astype(result.dtype)

    return expand


def wider(dtype: Any) -> np.dtype:
    return widened(dtype) if dtype in HALVES or dtype.kind == "f" else np.dtype("int64")


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    **{op: _body(op) for op in ("Gelu", "Dropout")},
    "LayerNormalization": _norm(centred=True),
    "RMSNormalization": _norm(centred=False),
    "GroupNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "Swish": lambda a, x: x * (x if a["alpha"] == 1 else x * a["alpha"]).apply("Sigmoid"),
    "Mish": lambda _, x: x * x.apply("Softplus").apply("Tanh"),
    "HardSwish": lambda _, x: x * x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
}
EXPANSIONS: dict[str, Callable[..., Tensor]] = {
    **{op: rounding_once(expand) for op, expand in _ARITHMETIC.items()},
    **{op: _body(op) for op in ("Clip", "Relu")},
    **{op: softmax_of_rows(op) for op in ("Softmax", "LogSoftmax")},
    **{op: OPS[op].expand for op in ("Gemm", "Attention", "RotaryEmbedding")},
    "LessOrEqual": lambda _, x, y: x.apply("Less", y).apply("Or", x.apply("Equal", y)),
    "GreaterOrEqual": lambda _, x, y: x.apply("Greater", y).apply("Or", x.apply("Equal", y)),
}
