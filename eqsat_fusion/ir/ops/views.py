"""Ops that only re-index their input. Next to a load or a store they become its strides."""

import math
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Symbolic, conflict, product
from eqsat_fusion.ir.ops.spec import (
    REQUIRED,
    WHOLE,
    Frame,
    Kind,
    Reach,
    Regions,
    Sizes,
    aligned,
    define,
)
from eqsat_fusion.ir.strided import Strided, reshape_groups
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes


def _reshape_type(attrs: Attrs, x: TensorType) -> TensorType:
    shape = attrs["shape"]
    negative = any(not isinstance(dim, Symbolic) and dim < 0 for dim in shape)
    if negative or conflict(product(shape), product(x.shape)):
        raise Error(f"{x} cannot be reshaped to {list(shape)}")
    return TensorType(shape, x.dtype)


def _inner_size(shape: Sizes, group: list[int]) -> int:
    return math.prod(shape[axis] for axis in group[1:])


def _reshape_regions(_: Attrs, output: Sizes, x: Sizes) -> Regions:
    reach = [WHOLE] * len(x)
    for old, new in reshape_groups(x, output):
        step = _inner_size(output, new)
        reach[old[0]] = Reach(new[0], scale=step, width=step, divisor=_inner_size(x, old))
    return [reach]


def _reshape_alignment(_: Attrs, output: Sizes, x: Sizes) -> Sizes:
    """A tile is a box on both sides only if it takes the inner axes of each group whole."""
    alignment = list(output)
    for old, new in reshape_groups(x, output):
        inner = _inner_size(x, old)
        alignment[new[0]] = inner // math.gcd(inner, _inner_size(output, new))
    return tuple(alignment)


define(
    "Reshape",
    Kind.VIEW,
    1,
    defaults={"shape": REQUIRED},  # every size written out: no 0 and no -1
    infer=_reshape_type,
    regions=_reshape_regions,
    alignment=_reshape_alignment,
    evaluate=lambda _, frame, x: x.reshape(frame.output_shape),
    restride=lambda attrs, view: view.reshape(attrs["shape"]),
)


def _transpose_type(attrs: Attrs, x: TensorType) -> TensorType:
    if sorted(attrs["perm"]) != list(range(x.rank)):
        raise Error(f"perm {list(attrs['perm'])} is not an order of the axes of {x}")
    return TensorType(tuple(x.shape[axis] for axis in attrs["perm"]), x.dtype)


define(
    "Transpose",
    Kind.VIEW,
    1,
    defaults={"perm": REQUIRED},
    infer=_transpose_type,
    regions=lambda attrs, _, x: [[Reach(attrs["perm"].index(axis)) for axis in range(len(x))]],
    evaluate=lambda attrs, _, x: x.transpose(attrs["perm"]),
    restride=lambda attrs, view: view.transpose(attrs["perm"]),
)


def _slice_type(attrs: Attrs, x: TensorType) -> TensorType:
    if any(len(attrs[key]) != x.rank for key in ("starts", "sizes", "steps")):
        raise Error(f"starts, sizes and steps need one entry for each axis of {x}")
    return TensorType(attrs["sizes"], x.dtype)


def _slice_regions(attrs: Attrs, *_: Sizes) -> Regions:
    return [
        [
            Reach(axis, scale=step, start=start) if step > 0 else WHOLE
            for axis, (start, step) in enumerate(zip(attrs["starts"], attrs["steps"], strict=True))
        ]
    ]


def _slice(attrs: Attrs, frame: Frame, x: np.ndarray) -> Any:
    index = []
    for axis, (low, high) in enumerate(frame.output):
        step = attrs["steps"][axis]
        first = attrs["starts"][axis] + low * step - frame.inputs[0][axis][0]
        stop = first + (high - low) * step
        index.append(slice(first, stop if stop >= 0 else None, step) if high > low else slice(0))
    return x[tuple(index)]


def _slice_strides(attrs: Attrs, view: Strided) -> Strided:
    skipped = sum(a * b for a, b in zip(attrs["starts"], view.strides, strict=True))
    strides = tuple(a * b for a, b in zip(attrs["steps"], view.strides, strict=True))
    return Strided(attrs["sizes"], strides, view.offset + skipped)


define(
    "Slice",
    Kind.VIEW,
    1,
    # One entry an axis, with starts inside the input: element i is x[start + i·step].
    defaults={"starts": REQUIRED, "sizes": REQUIRED, "steps": REQUIRED},
    infer=_slice_type,
    regions=_slice_regions,
    evaluate=_slice,
    restride=_slice_strides,
)


def _expand_strides(attrs: Attrs, view: Strided) -> Strided:
    shape = np.broadcast_shapes(view.shape, attrs["shape"])
    kept = [0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)]
    return Strided(shape, (*[0] * (len(shape) - len(kept)), *kept), view.offset)


define(
    "Expand",
    Kind.VIEW,
    1,
    defaults={"shape": REQUIRED},
    infer=lambda attrs, x: TensorType(broadcast_shapes(x.shape, attrs["shape"]), x.dtype),
    regions=lambda _, output, x: [aligned(output, x)],
    evaluate=lambda _, frame, x: np.broadcast_to(x, frame.output_shape),
    restride=_expand_strides,
)
