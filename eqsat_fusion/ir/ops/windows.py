"""Convolutions and pooling, in any number of spatial axes, channels first.

`strides`, `dilations`, `before` and `after` (the pads) have one entry for each spatial axis.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, conflict
from eqsat_fusion.ir.ops.contractions import DEPTH, add_chunks
from eqsat_fusion.ir.ops.moves import fit
from eqsat_fusion.ir.ops.norms import per_channel
from eqsat_fusion.ir.ops.reductions import extreme
from eqsat_fusion.ir.ops.spec import (
    REQUIRED,
    WHOLE,
    Frame,
    Kind,
    Product,
    Reach,
    Regions,
    Sizes,
    define,
    rounding_once,
)
from eqsat_fusion.ir.types import Attrs, TensorType, common_dtype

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


def _window_reach(attrs: Attrs, kernel: Sizes) -> list[Reach]:
    return [
        Reach(axis, scale=stride, start=-before, width=extent)
        for axis, (extent, stride, before, _) in enumerate(_axes(attrs, kernel), 2)
    ]


def _taps(attrs: Attrs, kernel: Sizes, counts: Sizes) -> Iterator[tuple[Any, ...]]:
    """For each place in the window, the index of the elements that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        steps = zip(tap, attrs["dilations"], attrs["strides"], counts, strict=True)
        yield (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))


def _windows(attrs: Attrs, frame: Frame, x: np.ndarray, kernel: Sizes, fill: Any) -> list[Any]:
    wanted = [
        (low * stride - before, (high - 1) * stride - before + extent)
        for (low, high), (extent, stride, before, _) in zip(
            frame.output[2:], _axes(attrs, kernel), strict=True
        )
    ]
    padded = fit(x, frame.inputs[0], (*frame.inputs[0][:2], *wanted), fill)
    return [padded[index] for index in _taps(attrs, kernel, frame.output_shape[2:])]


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


def _group_reach(groups: int, outputs: int, inputs: int) -> Reach:
    return Reach(1, scale=inputs // groups, width=inputs // groups, divisor=outputs // groups)


def _conv_regions(attrs: Attrs, output: Sizes, x: Sizes, w: Sizes) -> Regions:
    dense = attrs["groups"] == 1
    channels = DEPTH if dense else _group_reach(attrs["groups"], output[1], x[1])
    return [
        [Reach(0), channels, *_window_reach(attrs, w[2:])],
        [Reach(1), DEPTH if dense else WHOLE, *[WHOLE] * len(w[2:])],
    ]


def _group_alignment(attrs: Attrs, output: Sizes, *_: Sizes) -> Sizes | None:
    if attrs["groups"] == 1:
        return None
    return (1, output[1] // attrs["groups"], *[1] * len(output[2:]))


def _pixels_by_channels(attrs: Attrs, output: Sizes, x: Sizes, depth: int) -> Product | None:
    groups = attrs["groups"]
    if x[1] == groups and output[1] == groups:
        return None  # depthwise: there is nothing for the array's columns to share
    return Product((0, *range(2, len(output))), 1, depth, output[1] // groups * (groups > 1))


def _conv(attrs: Attrs, frame: Frame, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    groups = x.shape[1] // w.shape[1] if w.shape[1] else 1
    windows = _windows(attrs, frame, x, w.shape[2:], 0)
    if w.shape[:2] == (groups, 1):
        weights = w.reshape(groups, -1, *[1] * (x.ndim - 2))
        return np.asarray(sum(window * weights[:, tap] for tap, window in enumerate(windows)))
    depth, pixels = math.prod(w.shape[1:]), math.prod(frame.output_shape[2:])
    patches = np.stack(windows, 2).reshape(x.shape[0], groups, depth, pixels)
    return (w.reshape(groups, w.shape[0] // groups, depth) @ patches).reshape(frame.output_shape)


def _without_bias(name: str, attrs: Attrs, *operands: Any) -> Any:
    def with_add(attrs: Attrs, x: Any, w: Any, bias: Any) -> Any:
        y = x.apply(name, w, **attrs)
        return y + per_channel(y, bias)[0]

    return rounding_once(with_add)(attrs, *operands) if len(operands) == 3 else None


define(
    "Conv",
    Kind.CONTRACTION,
    (2, 3),
    defaults={**GEOMETRY, "groups": 1},
    infer=_conv_type,
    expand=lambda *arguments: _without_bias("Conv", *arguments),
    regions=_conv_regions,
    alignment=_group_alignment,
    evaluate=_conv,
    product=lambda attrs, output, x, w: _pixels_by_channels(attrs, output, x, math.prod(w[1:])),
    taps=lambda _, output, x, w: math.prod(w[1:]),
    merge=add_chunks,
)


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


def _transposed_regions(attrs: Attrs, output: Sizes, x: Sizes, w: Sizes) -> Regions:
    dense = attrs["groups"] == 1
    channels = DEPTH if dense else _group_reach(attrs["groups"], output[1], x[1])
    spatial = [
        Reach(axis, start=before - extent + stride, width=extent - stride + 1, divisor=stride)
        for axis, (extent, stride, before, _) in enumerate(_axes(attrs, w[2:]), 2)
    ]
    return [
        [Reach(0), channels, *spatial],
        [channels, Reach(1) if dense else WHOLE, *[WHOLE] * len(spatial)],
    ]


def _transposed_taps(attrs: Attrs, _: Sizes, x: Sizes, w: Sizes) -> int:
    met = (-(-size // stride) for size, stride in zip(w[2:], attrs["strides"], strict=True))
    return w[0] // attrs["groups"] * math.prod(met)


def _conv_transpose(attrs: Attrs, frame: Frame, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    if x.size == 0:
        return np.zeros(frame.output_shape, x.dtype)
    batch, channels = frame.output_shape[:2]
    groups = channels // w.shape[1]
    weights = w.reshape(groups, w.shape[0] // groups, -1).transpose(0, 2, 1)
    spread = weights @ x.reshape(batch, groups, w.shape[0] // groups, -1)
    spread = spread.reshape(batch, channels, -1, *x.shape[2:])
    reached = [
        (low * stride - before, (high - 1) * stride - before + extent)
        for (low, high), (extent, stride, before, _) in zip(
            frame.inputs[0][2:], _axes(attrs, w.shape[2:]), strict=True
        )
    ]
    y = np.zeros((batch, channels, *(high - low for low, high in reached)), x.dtype)
    for tap, index in enumerate(_taps(attrs, w.shape[2:], x.shape[2:])):
        y[index] += spread[:, :, tap]
    return fit(y, (*frame.output[:2], *reached), frame.output)


define(
    "ConvTranspose",  # ONNX's output_padding is taken off `after`, which may then be negative
    Kind.CONTRACTION,
    (2, 3),
    defaults={**GEOMETRY, "groups": 1},
    infer=_transposed_type,
    expand=lambda *arguments: _without_bias("ConvTranspose", *arguments),
    regions=_transposed_regions,
    alignment=_group_alignment,
    evaluate=_conv_transpose,
    product=lambda attrs, output, x, w: _pixels_by_channels(
        attrs, output, x, _transposed_taps(attrs, output, x, w)
    ),
    taps=_transposed_taps,
    merge=add_chunks,
)


def _max_pool(attrs: Attrs, frame: Frame, x: np.ndarray) -> np.ndarray:
    lowest = extreme(x.dtype, largest=False)
    return np.maximum.reduce(_windows(attrs, frame, x, attrs["kernel"], lowest))


def _average_pool(attrs: Attrs, frame: Frame, x: np.ndarray) -> np.ndarray:
    total = sum(_windows(attrs, frame, x, attrs["kernel"], 0))
    padding = int(attrs["count_include_pad"])
    return np.divide(total, sum(_windows(attrs, frame, np.ones_like(x), attrs["kernel"], padding)))


for _name, _evaluate, _extra in (
    ("MaxPool", _max_pool, {}),
    ("AveragePool", _average_pool, {"count_include_pad": False}),
):
    define(
        _name,
        Kind.WINDOW,
        1,
        defaults={**GEOMETRY, "kernel": REQUIRED, **_extra},
        infer=lambda attrs, x: TensorType(
            x.shape[:2] + _positions(attrs, x, attrs["kernel"]), x.dtype
        ),
        regions=lambda attrs, *_: [[Reach(0), Reach(1), *_window_reach(attrs, attrs["kernel"])]],
        evaluate=_evaluate,
        taps=lambda attrs, *_: math.prod(attrs["kernel"]),
    )
