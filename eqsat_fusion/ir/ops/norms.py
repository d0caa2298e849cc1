"""Softmax and the norms. Each expands into statistics and an element-wise second half."""

from collections.abc import Callable
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import conflict, exact_quotient
from eqsat_fusion.ir.ops import tensor_math
from eqsat_fusion.ir.ops.reductions import unstacked
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, aligned, check_axes, define, rounding_once
from eqsat_fusion.ir.types import (
    FLOATS,
    Attrs,
    TensorType,
    broadcast_shapes,
    broadcasts_to,
    common_dtype,
    widened,
)
from eqsat_fusion.kernel.description import WHOLE, Description

EPSILON = 1e-5


def _second_half(name: str, cycles: float, body: Callable[..., Any], **defaults: Any) -> None:
    """An op on x and its two stacked statistics. The body takes those two apart."""
    define(
        name,
        Kind.ELEMENTWISE,
        2,
        defaults=defaults,
        infer=lambda _, x, pair: TensorType(broadcast_shapes(x.shape, pair.shape[1:]), x.dtype),
        description=lambda attrs, output, x, pair: Description(
            [aligned(output, x), [WHOLE, *aligned(output, pair[1:])]],
            lambda m, x, pair: body(m, attrs, x, pair[0], pair[1]),
        ),
        decompose=lambda attrs, x, pair: body(
            tensor_math, attrs, x.astype(pair.dtype), *unstacked(pair)
        ).astype(x.dtype),
        cycles=cycles,
        internal=True,
    )


def _normalize(m: Any, attrs: Attrs, x: Any, mean: Any, variance: Any) -> Any:
    return (x - mean) * (1 / m.sqrt(variance + attrs["epsilon"]))


def _softmax_scale(m: Any, attrs: Attrs, x: Any, top: Any, total: Any) -> Any:
    return x - top - m.log(total) if attrs["log"] else m.exp(x - top) * (1 / total)


_second_half("Normalize", 2, _normalize, epsilon=EPSILON)
_second_half("SoftmaxScale", 5, _softmax_scale, log=False)


def _check_real(x: TensorType, *parameters: TensorType) -> None:
    if common_dtype(x, *parameters) not in FLOATS:
        raise Error(f"it takes floating-point values, not {x.dtype}; add a Cast")


def _over_axes(attrs: Attrs, x: TensorType, *parameters: TensorType) -> TensorType:
    _check_real(x, *parameters)
    check_axes(attrs["axes"], x.rank)
    if not broadcasts_to(x.shape, *(operand.shape for operand in parameters)):
        raise Error(f"the scale and the bias must broadcast to {x}")
    return x


def affine(x: Any, scale: Any = None, bias: Any = None) -> Any:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _norm(
    x: Any,
    axes: tuple[int, ...],
    attrs: Attrs,
    *parameters: Any,
    centred: bool = True,
    rows: Any = None,
) -> Any:
    """`rows` is x in the shape that has the `axes`. Half precision rounds once, at the end."""
    rows = x if rows is None else rows
    moments = rows.apply("Moments", axes=axes, centred=centred)
    dtype = widened(x.dtype) if parameters else x.dtype
    y = rows.astype(dtype).apply("Normalize", moments, epsilon=attrs["epsilon"])
    y = y if rows is x else y.reshape(x.shape)
    return affine(y, *(parameter.astype(dtype) for parameter in parameters)).astype(x.dtype)


for _name, _log in (("Softmax", False), ("LogSoftmax", True)):
    define(
        _name,
        Kind.REDUCTION,
        1,
        defaults={"axes": REQUIRED},
        infer=_over_axes,
        expand=lambda attrs, x, log=_log: x.apply(
            "SoftmaxScale", x.apply("SoftmaxStatistics", axes=attrs["axes"]), log=log
        ),
    )

# (x[, scale[, bias]]) over any axes; the scale and the bias broadcast as in numpy.
for _name, _centred in (("LayerNormalization", True), ("RMSNormalization", False)):
    define(
        _name,
        Kind.REDUCTION,
        (1, 3 if _centred else 2),
        defaults={"axes": REQUIRED, "epsilon": EPSILON},
        infer=_over_axes,
        expand=lambda attrs, x, *parameters, centred=_centred: _norm(
            x, attrs["axes"], attrs, *parameters, centred=centred
        ),
    )


def _by_channel(attrs: Attrs, x: TensorType, *parameters: TensorType) -> TensorType:
    _check_real(x, *parameters)
    if x.rank < 2 or any(p.rank != 1 or conflict(p.shape[0], x.shape[1]) for p in parameters):
        raise Error(f"each parameter needs one value for each channel (axis 1) of {x}")
    if exact_quotient(x.shape[1], attrs.get("groups", 1)) is None:
        raise Error(f"{attrs['groups']} groups do not divide the channels of {x}")
    return x


def per_channel(x: Any, *vectors: Any) -> list[Any]:
    """The vectors, shaped to broadcast along axis 1 of x."""
    return [vector.reshape(x.shape[1], *[1] * (x.ndim - 2)) for vector in vectors]


def _group_norm(attrs: Attrs, x: Any, *parameters: Any) -> Any:
    batch, channels, *rest = x.shape
    grouped = x.reshape(batch, attrs["groups"], channels // attrs["groups"], *rest)
    return _norm(
        x, tuple(range(2, grouped.ndim)), attrs, *per_channel(x, *parameters), rows=grouped
    )


@rounding_once
def _with_stored_statistics(attrs: Attrs, x: Any, *parameters: Any) -> Any:
    scale, bias, mean, variance = per_channel(x, *parameters)
    return affine(x - mean, scale / (variance + attrs["epsilon"]).apply("Sqrt"), bias)


def _batch_norm(attrs: Attrs, x: Any, *parameters: Any) -> Any:
    if len(parameters) > 2:
        return _with_stored_statistics(attrs, x, *parameters)
    return _norm(x, (0, *range(2, x.ndim)), attrs, *per_channel(x, *parameters))


define(
    "InstanceNormalization",  # (x, scale, bias), one value a channel
    Kind.REDUCTION,
    3,
    defaults={"epsilon": EPSILON},
    infer=_by_channel,
    expand=lambda attrs, x, *parameters: _norm(
        x, tuple(range(2, x.ndim)), attrs, *per_channel(x, *parameters)
    ),
)
define(
    "GroupNormalization",  # (x[, scale[, bias]]), one value a channel
    Kind.REDUCTION,
    (1, 3),
    defaults={"groups": REQUIRED, "epsilon": EPSILON},
    infer=_by_channel,
    expand=_group_norm,
)
define(
    "BatchNormalization",  # (x, scale, bias, mean, variance); without the last two, the batch's own
    Kind.REDUCTION,
    (3, 5),
    defaults={"epsilon": EPSILON},
    infer=_by_channel,
    expand=_batch_norm,
)
