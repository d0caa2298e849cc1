"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.importer.scope import DISPUTED, SYMBOLIC, Site
from eqsat_fusion.ir.dims import Symbolic, symbols
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, widened

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def geometry(site: Site, kernel: Sequence[Any], may_vary: bool = False) -> dict[str, Any]:
    """The window's attributes. If they `may_vary`, its pads can be symbolic: see `_padded`."""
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
                site.require(stride == 1 or may_vary, SYMBOLIC)
                # Its least, for a size that is not known.
                site.require((width - 1) * dilation >= stride - 1, DISPUTED)
            totals.append((width - 1) * dilation - (size - 1 - (size - 1) // stride * stride))
        # Runtimes disagree with the standard on dilated pools and on strides wider than the window.
        site.require(
            all(isinstance(total, Symbolic) or total >= 0 for total in totals)
            and (site.op.endswith(("Conv", "ConvInteger")) or max(dilations) == 1),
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


def _padded(site: Site, op: str, x: Tensor, *weights: Tensor, **attrs: Any) -> Tensor:
    """A window's own pads are numbers, so symbolic ones become a Pad before it."""
    if symbols((attrs["before"], attrs["after"])):
        lowest = -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
        pads = {side: (0, 0, *attrs[side]) for side in ("before", "after")}
        x = site.add("Pad", x, value=lowest if op == "MaxPool" else 0, **pads)
        attrs |= dict.fromkeys(pads, (0,) * (x.ndim - 2))
    return site.add(op, x, *weights, **attrs)


@converts("Conv")
def _conv(site: Site) -> Tensor:
    window = geometry(site, site.operands[1].shape[2:], site.run.is_native)
    return _padded(site, "Conv", *site.operands, groups=site.attrs.get("group", 1), **window)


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
            site.require(site.run.is_native and not symbols((before, after)), SYMBOLIC)
            # The most that any size needs, short of a window that starts in the padding.
            pads.append(max(after, min(after + stride - 1, (kernel[axis] - 1) * dilation)))
            continue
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
    attrs = geometry(site, kernel, site.run.is_native)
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
            symbols(tuple(pads)) or max(pads) < width
            for width, *pads in zip(kernel, attrs["before"], attrs["after"], strict=True)
        ),
        "a window lies wholly in the padding",
    )

    def pool(image: Tensor, **more: bool) -> Tensor:
        return _padded(site, op, image, kernel=kernel, **attrs, **more)

    if op != "AveragePool":
        return pool(x)
    if counts_pads or not (site.run.is_native and symbols(x.shape[2:])):
        return pool(x, count_include_pad=counts_pads)
    if not any((*attrs["before"], *attrs["after"])):
        return pool(x, count_include_pad=True)
    # The mean of ones is the share of each window that lies inside.
    wide = site.cast(x, widened(x.dtype))
    ones = site.add("Expand", site.scalar(1, wide.dtype), shape=(1, 1, *x.shape[2:]))
    means = (pool(each, count_include_pad=True) for each in (wide, ones))
    return site.cast(site.add("Div", *means), x.dtype)
