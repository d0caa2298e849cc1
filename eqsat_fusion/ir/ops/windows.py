"""Convolutions and pooling, in any number of spatial axes, channels first.

`strides`, `dilations`, `before` and `after` (the pads) have one entry for each spatial axis.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, conflict
from eqsat_fusion.ir.ops.norms import per_channel
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, define, rounding_once
from eqsat_fusion.ir.types import Attrs, TensorType, common_dtype
from eqsat_fusion.kernel.description import MAXIMUM, MEAN, SUM, AccessMap, Description, multiply

GEOMETRY = dict.fromkeys(("strides", "dilations", "before", "after"), REQUIRED)


def _axes(attrs: Attrs, kernel: Sequence[Any]) -> Iterator[tuple[Any, int, int, int]]:
    """For each spatial axis: the window's extent, the stride, and the two pads."""
    for axis, size in enumerate(kernel):
        extent = (size - 1) * attrs["dilations"][axis] + 1
        yield extent, attrs["strides"][axis], attrs["before"][axis], attrs["after"][axis]


def _check_geometry(attrs: Attrs, x: TensorType, kernel: Sequence[Dim]) -> None:
    if x.rank < 3 or any(len(v) != x.rank - 2 for v in (kernel, *(attrs[k] for k in GEOMETRY))):
        raise Error(f"the window, strides, dilations and pads do not fit the spatial axes of {x}")
    if min(attrs["strides"] + attrs["dilations"]) < 1:
        raise Error("strides and dilations must be at least 1")


def _positions(attrs: Attrs, x: TensorType, kernel: Sequence[Dim]) -> Shape:
    _check_geometry(attrs, x, kernel)
    shape = tuple(
        (size + before + after - extent) // stride + 1
        for size, (extent, stride, before, after) in zip(
            x.shape[2:], _axes(attrs, kernel), strict=True
        )
    )
    if any(not isinstance(dim, Symbolic) and dim < 1 for dim in shape):
        raise Error(f"the window {list(kernel)} is larger than the padded input {x}")
    return shape


def _check_bias(channels: Dim, bias: Sequence[TensorType]) -> None:
    if any(b.rank != 1 or conflict(b.shape[0], channels) for b in bias):
        raise Error(f"the bias {bias[0]} needs one value for each of {channels} channels")


def _conv_type(attrs: Attrs, x: TensorType, w: TensorType, *bias: TensorType) -> TensorType:
    positions, groups = _positions(attrs, x, w.shape[2:]), attrs["groups"]
    if conflict(x.shape[1], w.shape[1] * groups) or conflict(
        w.shape[0], w.shape[0] // groups * groups
    ):
        raise Error(f"the weights {w} in {groups} group(s) do not match the channels of {x}")
    _check_bias(w.shape[0], bias)
    return TensorType((x.shape[0], w.shape[0], *positions), common_dtype(x, w, *bias))


def _transposed_type(attrs: Attrs, x: TensorType, w: TensorType, *bias: TensorType) -> TensorType:
    _check_geometry(attrs, x, w.shape[2:])
    if conflict(x.shape[1], w.shape[0]):
        raise Error(f"the weights {w} do not match the channels of {x}")
    channels = w.shape[1] * attrs["groups"]
    _check_bias(channels, bias)
    positions = (
        (size - 1) * stride + extent - before - after
        for size, (extent, stride, before, after) in zip(
            x.shape[2:], _axes(attrs, w.shape[2:]), strict=True
        )
    )
    return TensorType((x.shape[0], channels, *positions), common_dtype(x, w, *bias))


def _window(attrs: Attrs, is_transposed: bool = False) -> Iterator[AccessMap]:
    """The spatial axes of x. The window's are the first reduced axes."""
    for r, stride in enumerate(attrs["strides"]):
        dilation, before = attrs["dilations"][r], attrs["before"][r]
        if is_transposed:
            yield AccessMap(2 + r, start=before, divisor=stride, reduced=r, dilation=-dilation)
        else:
            yield AccessMap(2 + r, scale=stride, start=-before, reduced=r, dilation=dilation)


def _convolution(
    is_transposed: bool, attrs: Attrs, output: Shape, x: Shape, w: Shape, *, is_dense: bool = False
) -> Description:
    groups, rank = attrs["groups"], len(x) - 2
    inputs, outputs = x[1] // groups, output[1] // groups
    source = channel = AccessMap(reduced=rank)
    if not is_dense and (groups > 1 or inputs == outputs == 1):
        source = AccessMap(1, scale=inputs, group=outputs, reduced=rank)
    weights = [AccessMap(1), channel]
    if is_transposed:
        weights = [source, AccessMap(1, modulo=outputs if groups > 1 else 0)]
    maps = [
        [AccessMap(0), source, *_window(attrs, is_transposed)],
        [*weights, *(AccessMap(reduced=r) for r in range(rank))],
    ]
    alignment = (1, outputs, *[1] * rank) if groups > 1 else None
    return Description(maps, multiply, (*w[2:], inputs), SUM, alignment=alignment)


def _without_bias(name: str, attrs: Attrs, *operands: Any) -> Any:
    def with_add(attrs: Attrs, x: Any, w: Any, bias: Any) -> Any:
        y = x.apply(name, w, **attrs)
        return y + per_channel(y, bias)[0]

    return rounding_once(with_add)(attrs, *operands) if len(operands) == 3 else None


def _define_convolution(name: str, infer: Callable[..., TensorType], is_transposed: bool) -> None:
    """Also Batched<name>: one for each group, along axis 1 of the images and 0 of the weights."""
    describe = functools.partial(_convolution, is_transposed)

    def batched_type(attrs: Attrs, x: TensorType, w: TensorType) -> TensorType:
        image = TensorType((x.shape[0], *x.shape[2:]), x.dtype)
        one = infer(attrs, image, TensorType(w.shape[1:], w.dtype)).shape
        return TensorType((one[0], x.shape[1], *one[1:]), x.dtype)

    def batched(attrs: Attrs, output: Shape, x: Shape, w: Shape) -> Description:
        one = describe(attrs, (output[0], *output[2:]), (x[0], *x[2:]), w[1:], is_dense=True)
        image, weights = (
            [access._replace(axis=access.axis + 1) if access.axis else access for access in maps]
            for maps in one.maps
        )
        return one._replace(maps=[[image[0], AccessMap(1), *image[1:]], [AccessMap(1), *weights]])

    enter = functools.partial(define, kind=Kind.CONTRACTION, defaults={**GEOMETRY, "groups": 1})
    expand = functools.partial(_without_bias, name)
    enter(name, arity=(2, 3), infer=infer, description=describe, expand=expand)
    enter(f"Batched{name}", arity=2, infer=batched_type, description=batched, internal=True)


_define_convolution("Conv", _conv_type, is_transposed=False)
# ONNX's output_padding is taken off `after`, which may then be negative.
_define_convolution("ConvTranspose", _transposed_type, is_transposed=True)


def _pool(name: str, parts: Callable[[Attrs], dict[str, Any]], **defaults: Any) -> None:
    define(
        name,
        Kind.WINDOW,
        1,
        defaults={**GEOMETRY, "kernel": REQUIRED, **defaults},
        infer=lambda attrs, x: TensorType(
            x.shape[:2] + _positions(attrs, x, attrs["kernel"]), x.dtype
        ),
        description=lambda attrs, *_: Description(
            [[AccessMap(0), AccessMap(1), *_window(attrs)]], extents=attrs["kernel"], **parts(attrs)
        ),
    )


_pool("MaxPool", lambda _: {"reducer": MAXIMUM, "fill": -math.inf})
_pool(
    "AveragePool",
    lambda attrs: {"reducer": MEAN, "counts_fill": attrs["count_include_pad"]},
    count_include_pad=False,
)
