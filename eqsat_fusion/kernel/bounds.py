"""Bounds inference: the part of each operand that a part of an op's output needs.

It works on regions, which are access maps in the form of bounds. A region keeps `reduced` only
where that axis may be taken in chunks.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.kernel.description import WHOLE, AccessMap, Description, Maps


def regions(description: Description, output: Sequence[Any], *inputs: Sequence[Any]) -> Maps:
    windowed = {access.reduced for access in description.windows}

    def region(access: AccessMap, size: Any) -> AccessMap:
        if access.axis is None:
            return WHOLE if access.reduced in windowed else access
        if access.modulo or (isinstance(access.scale, int) and access.scale < 0):
            return WHOLE
        if access.border == "reflect":
            pads = output[access.axis] - size
            return AccessMap(access.axis, start=-access.start - 2 * pads, width=2 * pads + 1)
        if access.reduced is None:
            return access
        span = (description.extents[access.reduced] - 1) * abs(access.dilation)
        rounding = access.divisor - 1  # up, to the first index that divides
        start = access.start + rounding - (span if access.dilation < 0 else 0)
        width, divisor = span + 1 - rounding, access.divisor * access.group
        return AccessMap(access.axis, access.scale, start, width, divisor)

    operands = zip(description.maps, inputs, strict=True)
    return tuple(tuple(region(*pair) for pair in zip(*each, strict=True)) for each in operands)


def needed_ranges(low: Any, high: Any, region: AccessMap, size: int) -> tuple[Any, Any]:
    """What the outputs [low, high) need of an axis of `size`. The ends may be arrays."""
    near, far = (low, high - 1) if region.scale >= 0 else (high - 1, low)
    first = (near * region.scale + region.start) // region.divisor
    last = (far * region.scale + region.start + region.width - 1) // region.divisor + 1
    least = region.border == "edge"  # a range outside still needs the nearest element
    first = np.minimum(np.maximum(first, 0), size - least)
    last = np.minimum(np.maximum(last, first + least), size)
    return first, first + (last - first) * (high > low)


@functools.lru_cache(1 << 14)
def needed_range(output: tuple[int, int], region: AccessMap, size: int) -> tuple[int, int]:
    low, high = needed_ranges(*output, region, size)
    return int(low), int(high)


def needed_box(
    output: Sequence[tuple[int, int]], operand: Sequence[AccessMap], shape: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    return tuple(
        (0, size) if region.axis is None else needed_range(output[region.axis], region, size)
        for region, size in zip(operand, shape, strict=True)
    )


def composed(outer: AccessMap, operand: Sequence[AccessMap]) -> AccessMap | None:
    """`outer` bounds its `axis` of an op's output from a loop. This does so for the operand."""
    for axis, region in enumerate(operand):
        if region.axis == outer.axis and region.divisor == 1:
            start = outer.start * region.scale + region.start
            width = (outer.width - 1) * region.scale + region.width
            return AccessMap(axis, outer.scale * region.scale, start, width)
    return None


def joined(first: AccessMap | None, second: AccessMap | None) -> AccessMap | None:
    """One bound for two that move together."""
    if not first or not second or (first.axis, first.scale) != (second.axis, second.scale):
        return None
    start = min(first.start, second.start)
    end = max(first.start + first.width, second.start + second.width)
    return first._replace(start=start, width=end - start)
