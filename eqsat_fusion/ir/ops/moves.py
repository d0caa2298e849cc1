"""Ops that copy elements by position or by index: Concat, Pad, Resize and the gathers."""

from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.dims import Symbolic, conflict
from eqsat_fusion.ir.ops.spec import (
    REQUIRED,
    WHOLE,
    Frame,
    Kind,
    Reach,
    Regions,
    Sizes,
    check_axes,
    define,
)
from eqsat_fusion.ir.types import INTEGERS, Attrs, TensorType, common_dtype


def _concat_type(attrs: Attrs, *parts: TensorType) -> TensorType:
    axis, shape = attrs["axis"], list(parts[0].shape)
    check_axes([axis], len(shape))
    for part in parts[1:]:
        if part.rank != len(shape) or any(
            conflict(dim, shape[other]) for other, dim in enumerate(part.shape) if other != axis
        ):
            raise Error(f"{parts[0]} and {part} differ outside axis {axis}")
        # Of two names for one size, the later part's: a cache comes first, with names of its own.
        shape = [
            dim + new if at == axis else new if isinstance(dim, Symbolic) else dim
            for at, (dim, new) in enumerate(zip(shape, part.shape, strict=True))
        ]
    return TensorType(tuple(shape), common_dtype(*parts))


def _concat_regions(attrs: Attrs, output: Sizes, *parts: Sizes) -> Regions:
    regions, position = [], 0
    for part in parts:
        reach = [Reach(axis) for axis in range(len(output))]
        reach[attrs["axis"]] = Reach(attrs["axis"], start=-position)
        regions.append(reach)
        position += part[attrs["axis"]]
    return regions


define(
    "Concat",
    Kind.MOVE,
    (1, None),
    defaults={"axis": REQUIRED},
    infer=_concat_type,
    regions=_concat_regions,
    evaluate=lambda attrs, _, *parts: np.concatenate(parts, attrs["axis"]),
)

PAD_MODES = ("constant", "edge", "reflect")


def _pad_type(attrs: Attrs, x: TensorType) -> TensorType:
    if attrs["mode"] not in PAD_MODES:
        raise unknown("mode", attrs["mode"], PAD_MODES)
    if not len(attrs["before"]) == len(attrs["after"]) == x.rank:
        raise Error(f"the pads need one entry for each axis of {x}")
    if attrs["mode"] != "constant" and min(attrs["before"] + attrs["after"], default=0) < 0:
        raise Error("negative pads need the mode 'constant'")
    shape = tuple(map(sum, zip(x.shape, attrs["before"], attrs["after"], strict=True)))
    if any(not isinstance(dim, Symbolic) and dim < 0 for dim in shape):
        raise Error(f"the pads remove more than all of {x}")
    return TensorType(shape, x.dtype)


def _pad_regions(attrs: Attrs, *_: Sizes) -> Regions:
    reach = []
    for axis, (before, after) in enumerate(zip(attrs["before"], attrs["after"], strict=True)):
        if attrs["mode"] == "reflect":
            reach.append(Reach(axis, start=-before - 2 * after, width=2 * (before + after) + 1))
        else:
            reach.append(Reach(axis, start=-before, clamp=attrs["mode"] == "edge"))
    return [reach]


def fit(x: np.ndarray, held: Any, wanted: Any, fill: Any = 0) -> np.ndarray:
    """The box `wanted` of a tensor of which `x` is the box `held`, with `fill` around it."""
    if tuple(held) == tuple(wanted):
        return x
    result = np.full([high - low for low, high in wanted], fill, x.dtype)
    source, target = [], []
    for (held_low, held_high), (low, high) in zip(held, wanted, strict=True):
        first = max(held_low, low)
        last = max(first, min(held_high, high))
        source.append(slice(first - held_low, last - held_low))
        target.append(slice(first - low, last - low))
    result[tuple(target)] = x[tuple(source)]
    return result


def _pad(attrs: Attrs, frame: Frame, x: np.ndarray) -> np.ndarray:
    wanted = [
        (low - before, high - before)
        for (low, high), before in zip(frame.output, attrs["before"], strict=True)
    ]
    if attrs["mode"] == "constant":
        return fit(x, frame.inputs[0], wanted, attrs["value"])
    for axis, size in enumerate(frame.shapes[0]):
        index = np.arange(*wanted[axis])
        if attrs["mode"] == "reflect" and size > 1:
            index = size - 1 - np.abs(index % (2 * size - 2) - (size - 1))
        x = x.take(index.clip(0, size - 1) - frame.inputs[0][axis][0], axis)
    return x


define(
    "Pad",
    Kind.MOVE,
    1,
    defaults={"before": REQUIRED, "after": REQUIRED, "mode": "constant", "value": 0},
    infer=_pad_type,
    regions=_pad_regions,
    evaluate=_pad,
)

RESIZE_CHOICES = {
    "mode": ("nearest", "linear"),
    "coordinates": ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}


def _resize_type(attrs: Attrs, x: TensorType) -> TensorType:
    for key, choices in RESIZE_CHOICES.items():
        if attrs[key] not in choices:
            raise unknown(key, attrs[key], choices)
    if not len(attrs["sizes"]) == len(attrs["scales"]) == x.rank:
        raise Error(f"sizes and scales need one entry for each axis of {x}")
    return TensorType(attrs["sizes"], x.dtype)


def resize_taps(attrs: Attrs, axis: int, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """(source index, weight) along one whole output axis: one pair if nearest, two if linear."""
    length, scale = attrs["sizes"][axis], np.float32(attrs["scales"][axis])
    # In float32, as runtimes compute it: the precision decides ties between two neighbours.
    position = np.arange(length, dtype=np.float32)
    if attrs["coordinates"] == "asymmetric":
        position = position / scale
    elif attrs["coordinates"] == "align_corners":
        position = position * (size - 1) / max(length - 1, 1)
    elif attrs["coordinates"] == "half_pixel" or length > 1:
        position = (position + 0.5) / scale - 0.5
    position = position.clip(0, size - 1)
    below, above = np.floor(position), np.ceil(position)
    if attrs["mode"] == "linear":
        return [(below.astype(int), 1 - (position - below)), (above.astype(int), position - below)]
    nearest = {
        "floor": below,
        "ceil": above,
        "round_prefer_floor": np.ceil(position - 0.5),
        "round_prefer_ceil": np.floor(position + 0.5),
    }[attrs["rounding"]]
    return [(nearest.astype(int), np.ones(length, np.float32))]


def _resize_regions(attrs: Attrs, output: Sizes, x: Sizes) -> Regions:
    reach = []
    for axis, (length, size) in enumerate(zip(output, x, strict=True)):
        proportional = np.arange(length) * size // length
        strays = [index - proportional for index, _ in resize_taps(attrs, axis, size)]
        low, high = int(np.min(strays)), int(np.max(strays))
        reach.append(Reach(axis, size, low * length, (high - low) * length + 1, length))
    return [reach]


def _resize(attrs: Attrs, frame: Frame, x: np.ndarray) -> np.ndarray:
    for axis, (low, high) in enumerate(frame.output):
        if attrs["scales"][axis] == 1 and attrs["sizes"][axis] == frame.shapes[0][axis]:
            continue
        taps = resize_taps(attrs, axis, frame.shapes[0][axis])
        parts = [x.take(index[low:high] - frame.inputs[0][axis][0], axis) for index, _ in taps]
        x = parts[0]
        if len(taps) > 1:
            near, far = (w[low:high].reshape(-1, *[1] * (x.ndim - axis - 1)) for _, w in taps)
            x = parts[0] * near + parts[1] * far
    return x


define(
    "Resize",
    Kind.MOVE,
    1,
    defaults={"sizes": REQUIRED, "scales": REQUIRED}
    | {key: choices[0] for key, choices in RESIZE_CHOICES.items()},
    infer=_resize_type,
    regions=_resize_regions,
    evaluate=_resize,
    taps=lambda attrs, *_: 4 if attrs["mode"] == "linear" else 1,
)


def _check_indices(indices: TensorType) -> None:
    if indices.dtype not in INTEGERS:
        raise Error(f"the indices are {indices.dtype}, and must be integers")


def in_range(indices: np.ndarray, size: int) -> np.ndarray:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise Error(f"the index {outside.flat[0]} is outside an axis of size {size}")
    return indices


def _gather_type(attrs: Attrs, data: TensorType, indices: TensorType) -> TensorType:
    axis = attrs["axis"]
    check_axes([axis], data.rank)
    _check_indices(indices)
    return TensorType(data.shape[:axis] + indices.shape + data.shape[axis + 1 :], data.dtype)


def _gather_regions(attrs: Attrs, output: Sizes, _: Sizes, indices: Sizes) -> Regions:
    axis, reach = attrs["axis"], [Reach(axis) for axis in range(len(output))]
    return [
        [*reach[:axis], WHOLE, *reach[axis + len(indices) :]],
        reach[axis : axis + len(indices)],
    ]


define(
    "Gather",
    Kind.GATHER,
    2,
    defaults={"axis": 0},
    infer=_gather_type,
    regions=_gather_regions,
    evaluate=lambda attrs, _, data, indices: data.take(
        in_range(indices, data.shape[attrs["axis"]]), attrs["axis"]
    ),
)


def _gather_nd_type(_: Attrs, data: TensorType, indices: TensorType) -> TensorType:
    _check_indices(indices)
    depth = indices.shape[-1] if indices.rank else 0
    if isinstance(depth, Symbolic) or not 1 <= depth <= data.rank:
        raise Error(f"the last axis of the indices {indices} does not fit the data {data}")
    return TensorType(indices.shape[:-1] + data.shape[depth:], data.dtype)


def _gather_nd_regions(_: Attrs, output: Sizes, data: Sizes, indices: Sizes) -> Regions:
    leading, reach = len(indices) - 1, [Reach(axis) for axis in range(len(output))]
    return [[WHOLE] * indices[-1] + reach[leading:], [*reach[:leading], WHOLE]]


define(
    "GatherND",  # without batch dimensions
    Kind.GATHER,
    2,
    infer=_gather_nd_type,
    regions=_gather_nd_regions,
    evaluate=lambda _, frame, data, indices: data[
        tuple(in_range(indices[..., axis], data.shape[axis]) for axis in range(indices.shape[-1]))
    ],
)
