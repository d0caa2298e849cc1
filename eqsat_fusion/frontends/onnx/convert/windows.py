"""Convolutions, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.importer.scope import DISPUTED, SYMBOLIC, Inexpressible, Site
from eqsat_fusion.ir.dims import Dim, Symbolic
from eqsat_fusion.ir.ops.moves import RESIZE_CHOICES
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def geometry(site: Site, kernel: Sequence[Any]) -> dict[str, Any]:
    count, auto_pad = len(kernel), site.attrs.get("auto_pad") or "NOTSET"
    site.require(
        Symbolic not in map(type, kernel) and 0 not in site.x.shape[1:],
        "its window is symbolic, or its input is empty",
    )
    if auto_pad not in _AUTO_PADS:
        raise unknown("auto_pad", auto_pad, _AUTO_PADS)
    strides = site.attrs.get("strides") or (1,) * count
    dilations = site.attrs.get("dilations") or (1,) * count
    pads = site.attrs.get("pads") or (0,) * 2 * count
    if not count == site.x.ndim - 2 == len(strides) == len(dilations) == len(pads) / 2:
        raise Error(f"the window, strides, dilations and pads do not fit {site.x.type}")
    if min(*strides, *dilations, *kernel, site.attrs.get("group", 1), 1) < 1:
        raise Error("the window, strides, dilations and group must be at least 1")
    site.require(
        min(pads, default=0) >= 0 and (auto_pad == "NOTSET" or not any(pads)),
        "its pads are negative, or given beside auto_pad",
    )
    before, after = pads[:count], pads[count:]
    if auto_pad.startswith("SAME"):
        totals = []
        for size, width, stride, dilation in zip(
            site.x.shape[2:], kernel, strides, dilations, strict=True
        ):
            if isinstance(size, Symbolic):
                site.require(stride == 1, SYMBOLIC)
                size = 1
            totals.append((width - 1) * dilation - (size - 1) % stride)
        # Runtimes disagree with the standard on dilated pools and on strides wider than the window.
        site.require(
            min(totals) >= 0 and (site.op.endswith(("Conv", "ConvInteger")) or max(dilations) == 1),
            DISPUTED,
        )
        small = tuple(total // 2 for total in totals)
        large = tuple(total - total // 2 for total in totals)
        before, after = (small, large) if auto_pad == "SAME_UPPER" else (large, small)
    if site.op != "ConvTranspose":
        for axis, size in enumerate(site.x.shape[2:]):
            spare = size + before[axis] + after[axis] - (kernel[axis] - 1) * dilations[axis] - 1
            if isinstance(spare, Symbolic) and not site.attrs.get("ceil_mode"):
                site.scope.nonnegative.add(spare)
    return {"strides": strides, "dilations": dilations, "before": before, "after": after}


@converts("Conv")
def _conv(site: Site) -> Tensor:
    window = geometry(site, site.operands[1].shape[2:])
    return site.add("Conv", *site.operands, groups=site.attrs.get("group", 1), **window)


@converts("ConvTranspose")
def _conv_transpose(site: Site) -> Tensor:
    site.require(
        "output_shape" not in site.attrs and "SAME" not in site.attrs.get("auto_pad", ""),
        "its pads follow from an output shape",
    )
    window = geometry(site, site.operands[1].shape[2:])
    extra = site.attrs.get("output_padding") or (0,) * len(window["after"])
    window["after"] = tuple(a - b for a, b in zip(window["after"], extra, strict=True))
    return site.add("ConvTranspose", *site.operands, groups=site.attrs.get("group", 1), **window)


def _ceiling_pads(site: Site, kernel: Sequence[int], window: dict[str, Any]) -> tuple[int, ...]:
    """The pads after each axis that give ceil_mode's last, partial window."""
    pads = []
    for axis, size in enumerate(site.x.shape[2:]):
        stride, dilation, before, after = (values[axis] for values in window.values())
        if isinstance(size, Symbolic):
            raise Inexpressible(SYMBOLIC)
        span = size + before + after - (kernel[axis] - 1) * dilation - 1
        extra = -span % stride
        starts_in_padding = span + extra >= size + before
        pads.append(after if starts_in_padding else after + extra)
    return tuple(pads)


@converts("MaxPool", "AveragePool")
def _pool(site: Site) -> Tensor:
    return pooled(site, site.op, site.x)


def pooled(site: Site, op: str, x: Tensor) -> Tensor:
    kernel = site.attrs["kernel_shape"]
    site.require(site.only_first_output_is_used(), "its indices are read")
    attrs = geometry(site, kernel)
    counts_pads = bool(site.attrs.get("count_include_pad"))
    if site.attrs.get("ceil_mode"):
        after = _ceiling_pads(site, kernel, attrs)
        site.require(
            after == attrs["after"] or not (counts_pads or "auto_pad" in site.attrs),
            "its last window reaches past the padding",
        )
        attrs["after"] = after
    site.require(
        all(
            max(pads) < width
            for width, *pads in zip(kernel, attrs["before"], attrs["after"], strict=True)
        ),
        "a window lies wholly in the padding",
    )
    if op == "AveragePool":
        attrs["count_include_pad"] = counts_pads
    return site.add(op, x, kernel=kernel, **attrs)


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < float("inf"):
        raise Error(f"the scale {scale} must be above zero")
    if not isinstance(size, Symbolic):
        return int(np.float32(size) * np.float32(scale))
    if not scale.is_integer():
        raise Inexpressible(SYMBOLIC)
    return size * int(scale)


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
            sizes[axis] = _scaled(size, scales[axis])
            # Where the scaled size is no whole number, runtimes disagree on the corners.
            is_whole = isinstance(size, Symbolic) or sizes[axis] == size * scales[axis]
            site.require(
                is_whole or (attrs["coordinates"] != "align_corners" and sizes[axis] != size),
                DISPUTED,
            )
        elif targets and targets[position] != size:
            site.require(Symbolic not in (type(size), type(targets[position])), SYMBOLIC)
            sizes[axis] = targets[position]
            scales[axis] = float(np.float32(targets[position]) / np.float32(size))  # type: ignore[arg-type]
    site.require(
        0 not in sizes and (not is_old or min(scales, default=1) >= 1),
        "its result is empty, or it shrinks before opset 11",
    )
    return site.add("Resize", x, sizes=tuple(sizes), scales=tuple(scales), **attrs)
