"""Ops that only re-index their input. Next to a load or a store they become its strides."""

import math
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, call, conflict, nominal, product, symbols
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, Sizes, aligned, define
from eqsat_fusion.ir.strided import Strided, reshape_groups
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes
from eqsat_fusion.kernel.description import WHOLE, AccessMap, Description

_ANY_LENGTH = 1 << 40


def _reshape_type(attrs: Attrs, x: TensorType) -> TensorType:
    shape = attrs["shape"]
    negative = any(not isinstance(dim, Symbolic) and dim < 0 for dim in shape)
    if negative or conflict(product(shape), product(x.shape)):
        raise Error(f"{x} cannot be reshaped to {list(shape)}")
    return TensorType(shape, x.dtype)


def _inner_size(shape: Sizes, group: list[int]) -> int:
    return math.prod(shape[axis] for axis in group[1:])


def _reshape(_: Attrs, output: Any, x: Any) -> Description:
    """A tile is a box on both sides only if it takes the inner axes of each group whole."""
    maps, alignment = [WHOLE] * len(x), list(output)
    groups = _kept_axes if symbols((x, output)) or 0 in x else reshape_groups
    for old, new in groups(x, output):
        step, inner = _inner_size(output, new), _inner_size(x, old)
        maps[old[0]] = AccessMap(new[0], scale=step, width=step, divisor=inner)
        alignment[new[0]] = inner // math.gcd(inner, step)
    return Description([maps], alignment=tuple(alignment))


def _kept_axes(x: Shape, output: Shape) -> list[tuple[list[int], list[int]]]:
    """The axes that keep their size and what lies before them, whatever the symbols are."""
    places = {(product(output[:axis]), size): axis for axis, size in enumerate(output)}
    keys = [(product(x[:axis]), size) for axis, size in enumerate(x)]
    return [([axis], [places[key]]) for axis, key in enumerate(keys) if key in places]


define(
    "Reshape",
    Kind.VIEW,
    1,
    defaults={"shape": REQUIRED},  # every size written out: no 0 and no -1
    infer=_reshape_type,
    description=_reshape,
    keeps_order=True,
    move=lambda _, frame, x: x.reshape(frame.output_shape),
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
    description=lambda attrs, _, x: Description(
        [[AccessMap(attrs["perm"].index(axis)) for axis in range(len(x))]]
    ),
    restride=lambda attrs, view: view.transpose(attrs["perm"]),
)


def _slice_type(attrs: Attrs, x: TensorType) -> TensorType:
    if any(len(attrs[key]) != x.rank for key in ("starts", "sizes", "steps")):
        raise Error(f"starts, sizes and steps need one entry for each axis of {x}")
    return TensorType(attrs["sizes"], x.dtype)


def _slice(attrs: Attrs, output: Shape, _: Shape) -> Description:
    return Description([[*map(AccessMap, range(len(output)), attrs["steps"], attrs["starts"])]])


def end_range(size: Dim, count: int) -> tuple[Dim, Dim]:
    """The start and the size of the first `count` places of an axis; of the last, if negative."""
    taken = call("min", abs(count), size)
    return size - taken if count < 0 else 0, taken


def end_count(size: Dim, start: Dim, taken: Dim) -> int | None:
    """The count that gives this range of a symbolic axis, if there is one."""
    most = nominal(taken, dict.fromkeys(symbols(taken), _ANY_LENGTH))
    counts = (most, -most) if isinstance(size, Symbolic) and most > 0 else ()
    return next((count for count in counts if end_range(size, count) == (start, taken)), None)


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
    description=_slice,
    restride=_slice_strides,
)


def _expand_strides(attrs: Attrs, view: Strided) -> Strided:
    shape: Any = broadcast_shapes(view.shape, attrs["shape"])
    added = len(shape) - len(view.shape)
    # A symbolic size may turn out as 1, or as the result's.
    kept: list[Any] = [
        0 if size == 1 else step if size == length else step * call("min", size - 1, 1)
        for size, step, length in zip(view.shape, view.strides, shape[added:], strict=True)
    ]
    return Strided(shape, (*[0] * added, *kept), view.offset)


define(
    "Expand",
    Kind.VIEW,
    1,
    defaults={"shape": REQUIRED},
    infer=lambda attrs, x: TensorType(broadcast_shapes(x.shape, attrs["shape"]), x.dtype),
    description=lambda _, output, x: Description([aligned(output, x)]),
    restride=_expand_strides,
)
