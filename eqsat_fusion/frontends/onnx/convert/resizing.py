"""Resize. Native code resizes a symbolic axis by repeating or gathering along it."""

import functools
from collections.abc import Mapping

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.importer.ratios import scale_ratio
from eqsat_fusion.frontends.onnx.importer.scope import DISPUTED, SYMBOLIC, Inexpressible, Site
from eqsat_fusion.ir.dims import Dim, Symbolic, call, exact_quotient, symbols
from eqsat_fusion.ir.ops.moves import RESIZE_CHOICES, repeats_in_order
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, FLOATS, INT64, Attrs, widened

_ROUNDINGS: dict[str, tuple[str, float]] = {
    "floor": ("Floor", 0),
    "ceil": ("Ceil", 0),
    "round_prefer_floor": ("Ceil", -0.5),
    "round_prefer_ceil": ("Floor", 0.5),
}


def _scaled(site: Site, size: Dim, scale: float) -> Dim:
    if not 0 < scale < float("inf"):
        raise Error(f"the scale {scale} must be above zero")
    if not isinstance(size, Symbolic):
        return int(np.float32(size) * np.float32(scale))
    if scale.is_integer():
        return size * int(scale)
    if not site.run.is_native or (ratio := scale_ratio(scale)) is None:
        raise Inexpressible(SYMBOLIC)
    return size * ratio.above // ratio.below


@converts("Resize", "Upsample")
def _resize(site: Site) -> Tensor:
    x, given, is_old = site.x, site.attrs, site.opset < 11
    attrs = {
        "mode": given.get("mode", "nearest"),
        "coordinates": given.get("coordinate_transformation_mode", "half_pixel"),
        "rounding": given.get("nearest_mode", "round_prefer_floor"),
    }
    if is_old:
        attrs |= {"coordinates": "asymmetric", "rounding": "floor"}
    site.require(
        all(attrs[key] in choices for key, choices in RESIZE_CHOICES.items()),
        "the op table lacks its mode or coordinates",
    )
    site.require(
        not given.get("antialias") and not given.get("exclude_outside"),
        "it antialiases, or excludes the outside",
    )
    site.require(
        given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio"
    )
    site.require(
        0 not in x.shape and (attrs["mode"] == "nearest" or x.dtype in FLOATS),
        "it interpolates integers, or its input is empty",
    )
    axes = site.axes(given.get("axes", range(x.ndim)))
    sizes, scales = list(x.shape), [1.0] * x.ndim
    factors, targets = site.numbers(1 if is_old else 2, "scales"), site.sizes(3)
    if len(factors or targets or ()) != len(axes):
        raise Error(f"it needs scales or sizes, one for each of {len(axes)} axes")
    for position, axis in enumerate(axes):
        size = x.shape[axis]
        if factors:
            scales[axis] = factors[position]
            sizes[axis] = _scaled(site, size, scales[axis])
            # Where the scaled size is no whole number, runtimes disagree on the corners.
            if isinstance(size, Symbolic):
                is_whole = scales[axis].is_integer()
            else:
                is_whole = sizes[axis] == size * scales[axis]
            site.require(
                is_whole or (attrs["coordinates"] != "align_corners" and sizes[axis] != size),
                DISPUTED,
            )
        elif targets and targets[position] != size:
            sizes[axis] = targets[position]
            if symbols((size, sizes[axis])):
                site.require(site.run.is_native, SYMBOLIC)
                continue
            scales[axis] = float(np.float32(targets[position]) / np.float32(size))  # type: ignore[arg-type]
    site.require(
        0 not in sizes and (not is_old or min(scales, default=1) >= 1),
        "its result is empty, or it shrinks before opset 11",
    )
    pairs = enumerate(zip(x.shape, sizes, strict=True))
    loose = [axis for axis, pair in pairs if pair[0] != pair[1] and symbols(pair)]
    if not (loose and site.run.is_native):
        return site.add("Resize", x, sizes=tuple(sizes), scales=tuple(scales), **attrs)
    y = site.cast(x, widened(x.dtype)) if attrs["mode"] == "linear" else x
    for axis in loose:
        y = _along(site, y, axis, sizes[axis], scales[axis] if factors else None, attrs)
        scales[axis] = 1.0
    if y.shape != tuple(sizes):
        y = site.add("Resize", y, sizes=tuple(sizes), scales=tuple(scales), **attrs)
    return site.cast(y, x.dtype)


def _along(
    site: Site, x: Tensor, axis: int, length: Dim, scale: float | None, attrs: Mapping[str, str]
) -> Tensor:
    """x with one axis resized to `length`. Without a `scale`, the two sizes give it."""
    front, size, back = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = exact_quotient(length, size)
    if (
        isinstance(count, int)
        and scale in (None, count)
        and repeats_in_order(Attrs(**attrs), size, count)
    ):
        apart = site.reshaped(x, (*front, size, 1, *back))
        repeated = site.add("Expand", apart, shape=(*front, size, count, *back))
        return site.reshaped(repeated, (*front, length, *back))
    position = _positions(site, size, length, scale, attrs["coordinates"])

    def taken(op: str, shift: float = 0) -> Tensor:
        shifted = site.add("Add", position, site.scalar(shift, FLOAT32)) if shift else position
        return site.add("Gather", x, site.cast(site.add(op, shifted), INT64), axis=axis)

    if attrs["mode"] == "nearest":
        return taken(*_ROUNDINGS[attrs["rounding"]])
    far = site.add("Sub", position, site.add("Floor", position))
    near = site.add("Sub", site.scalar(1, FLOAT32), far)
    weights = (
        site.reshaped(site.cast(w, x.dtype), (length, *[1] * len(back))) for w in (near, far)
    )
    return site.add(
        "Add", *map(functools.partial(site.add, "Mul"), map(taken, ("Floor", "Ceil")), weights)
    )


def _positions(site: Site, size: Dim, length: Dim, scale: float | None, coordinates: str) -> Tensor:
    """Where each element lies in the input: `resize_taps`, step by step in ops of the table."""
    number = functools.partial(site.scalar, dtype=FLOAT32)
    position = site.cast(site.iota(length), FLOAT32)
    factor = site.add("Div", number(length), number(size)) if scale is None else number(scale)
    last = size - 1
    if coordinates == "asymmetric":
        position = site.add("Div", position, factor)
    elif coordinates == "align_corners":
        position = site.add("Mul", position, number(last))
        position = site.add("Div", position, number(call("max", length - 1, 1)))
    else:
        position = site.add("Div", site.add("Add", position, number(0.5)), factor)
        position = site.add("Sub", position, number(0.5))
        if coordinates == "pytorch_half_pixel":  # a lone element is the first
            last = last * call("min", length - 1, 1)
    return site.add("Min", site.add("Max", position, number(0)), number(last))
