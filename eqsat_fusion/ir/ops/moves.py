"""Ops that copy elements by position or by index: Concat, Pad, Resize and the gathers."""

from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, conflict, is_nonnegative, symbols
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, check_axes, define
from eqsat_fusion.ir.types import INTEGERS, Attrs, TensorType, common_dtype
from eqsat_fusion.kernel.description import WHOLE, AccessMap, Description
from eqsat_fusion.kernel.interpreter import Frame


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


def _concat(attrs: Attrs, output: Shape, *parts: Any) -> Description:
    maps, position = [], 0
    for part in parts:
        maps.append([AccessMap(axis) for axis in range(len(output))])
        maps[-1][attrs["axis"]] = AccessMap(attrs["axis"], start=-position)
        position += part[attrs["axis"]]
    return Description(maps)


define(
    "Concat",
    Kind.MOVE,
    (1, None),
    defaults={"axis": REQUIRED},
    infer=_concat_type,
    description=_concat,
    move=lambda attrs, _, *parts: np.concatenate(parts, attrs["axis"]),
)

PAD_MODES = ("constant", "edge", "reflect")


def _pad_type(attrs: Attrs, x: TensorType) -> TensorType:
    if attrs["mode"] not in PAD_MODES:
        raise unknown("mode", attrs["mode"], PAD_MODES)
    if not len(attrs["before"]) == len(attrs["after"]) == x.rank:
        raise Error(f"the pads need one entry for each axis of {x}")
    if attrs["mode"] != "constant" and not all(
        map(is_nonnegative, attrs["before"] + attrs["after"])
    ):
        raise Error("negative pads need the mode 'constant'")
    shape = tuple(map(sum, zip(x.shape, attrs["before"], attrs["after"], strict=True)))
    if any(not isinstance(dim, Symbolic) and dim < 0 for dim in shape):
        raise Error(f"the pads remove more than all of {x}")
    return TensorType(shape, x.dtype)


def _pad(attrs: Attrs, *_: Shape) -> Description:
    maps = [
        AccessMap(axis, start=-before, border=attrs["mode"]) if before or after else AccessMap(axis)
        for axis, (before, after) in enumerate(zip(attrs["before"], attrs["after"], strict=True))
    ]
    return Description([maps], fill=attrs["value"])


define(
    "Pad",
    Kind.MOVE,
    1,
    defaults={"before": REQUIRED, "after": REQUIRED, "mode": "constant", "value": 0},
    infer=_pad_type,
    description=_pad,
)

_PROBED_SIZE = 61  # stands for a symbolic size, to see which pixels a Resize takes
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


def repeats_in_order(attrs: Attrs, size: Dim, count: int) -> bool:
    """Whether resizing an axis by this factor only takes each element so many times in a row."""
    if attrs["mode"] != "nearest":
        return False
    if isinstance(size, Symbolic):
        if attrs["coordinates"] == "align_corners" and count != 1:  # its picks vary with the size
            return False
        size = _PROBED_SIZE
    ((index, _),) = resize_taps(attrs.replace(sizes=(size * count,), scales=(count,)), 0, size)
    return np.array_equal(index, np.arange(size * count) // count)


def _resize_bounds(attrs: Attrs, output: Any, x: Any) -> Description:
    def bound(axis: int, length: int, size: int) -> AccessMap:
        if attrs["scales"][axis] == 1 and length == size:
            return AccessMap(axis)
        if symbols((length, size)):
            return WHOLE
        proportional = np.arange(length) * size // length
        strays = [index - proportional for index, _ in resize_taps(attrs, axis, size)]
        low, high = int(np.min(strays)), int(np.max(strays))
        return AccessMap(axis, size, low * length, (high - low) * length + 1, length)

    maps = [*map(bound, range(len(x)), output, x)]
    return Description([maps], blended=4 if attrs["mode"] == "linear" else 1)


def _resize(attrs: Attrs, frame: Frame, x: np.ndarray) -> np.ndarray:
    for axis, (low, high) in enumerate(frame.output):
        if attrs["scales"][axis] == 1 and attrs["sizes"][axis] == frame.shapes[1][axis]:
            continue
        taps = resize_taps(attrs, axis, frame.shapes[1][axis])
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
    description=_resize_bounds,
    move=_resize,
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


def _gather(attrs: Attrs, output: Shape, _: Shape, indices: Shape) -> Description:
    first, last = attrs["axis"], attrs["axis"] + len(indices)
    maps = [AccessMap(axis) for axis in range(len(output))]
    return Description([[*maps[:first], WHOLE, *maps[last:]], maps[first:last]])


define(
    "Gather",
    Kind.GATHER,
    2,
    defaults={"axis": 0},
    infer=_gather_type,
    description=_gather,
    move=lambda attrs, _, data, indices: data.take(
        in_range(indices, data.shape[attrs["axis"]]), attrs["axis"]
    ),
)


def _gather_nd_type(_: Attrs, data: TensorType, indices: TensorType) -> TensorType:
    _check_indices(indices)
    depth = indices.shape[-1] if indices.rank else 0
    if isinstance(depth, Symbolic) or not 1 <= depth <= data.rank:
        raise Error(f"the last axis of the indices {indices} does not fit the data {data}")
    return TensorType(indices.shape[:-1] + data.shape[depth:], data.dtype)


def _gather_nd(_: Attrs, output: Shape, data: Shape, indices: Any) -> Description:
    leading, maps = len(indices) - 1, [AccessMap(axis) for axis in range(len(output))]
    return Description([[WHOLE] * indices[-1] + maps[leading:], [*maps[:leading], WHOLE]])


define(
    "GatherND",  # without batch dimensions
    Kind.GATHER,
    2,
    infer=_gather_nd_type,
    description=_gather_nd,
    move=lambda _, frame, data, indices: data[
        tuple(in_range(indices[..., axis], data.shape[axis]) for axis in range(indices.shape[-1]))
    ],
)


define(
    "Iota",  # start + i · step, for its scalar operand `step`. It makes a tensor of symbolic sizes.
    Kind.MOVE,
    1,
    defaults={"start": 0, "size": REQUIRED},
    infer=lambda attrs, step: TensorType((attrs["size"],), step.dtype),
    description=lambda *_: Description([[]]),
    move=lambda attrs, frame, step: attrs["start"] + np.arange(*frame.output[0]) * step,
    internal=True,
)
