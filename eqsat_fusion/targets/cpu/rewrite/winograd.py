"""Halves the products of an integer Conv with three taps in a row: Winograd's F(4, 3).

In integers it is exact. Its operands outgrow bytes, so it suits only products that take 16-bit
pairs anyway.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import hint, is_fixed
from eqsat_fusion.targets.cpu.rewrite.basics import padded

# Four outputs are OUTPUTS · ((INPUTS · six inputs) ⊙ (WEIGHTS · three weights)) / 24.
INPUTS = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHTS = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [1, 2, 4], [1, -2, 4], [0, 0, 1]])
OUTPUTS = np.array(
    [[6, -4, -4, 1, 1, 0], [0, -4, 4, 2, -2, 0], [0, -4, -4, 4, 4, 0], [0, -4, 4, 8, -8, 24]]
)
# The 3 in 24 has an inverse modulo 2³², and the 8 is a shift.
THIRDS, SHIFT = (OUTPUTS * pow(3, -1, 2**32) % 2**32).astype("uint32"), 3
GROWTH = 14  # no sum on the way exceeds the plain Conv's largest by more
STEP, POINTS = OUTPUTS.shape
# With fewer channels, or fewer groups of four outputs, the transforms cost what it saves.
FEWEST_CHANNELS, FEWEST_GROUPS = 48, 12
MOST_PRODUCTS = 0.6  # of the plain Conv's, since a line is rounded up to whole groups


def suits_winograd(node: Node) -> bool:
    x, w = node.inputs
    if x.ndim != 4 or w.ndim != 4 or not node.description.windows:
        return False
    (batch, filters, height, width), attrs = node.output.type.sizes, node.attrs
    if not is_fixed(*x.shape[1:], *w.shape):
        return False
    groups = ceil_div(width, STEP)
    limits = (np.iinfo(operand.dtype) for operand in (x, w))
    largest_sum = node.taps * math.prod(max(each.max, -each.min) for each in limits)
    return (
        (attrs["groups"], attrs["strides"][1], attrs["dilations"][1], w.shape[3]) == (1, 1, 1, 3)
        and GROWTH * largest_sum < 2**31
        and x.type.sizes[1] % 2 == 0
        and min(x.type.sizes[1], filters) >= FEWEST_CHANNELS
        and hint(batch) * height * groups >= FEWEST_GROUPS
        and POINTS * groups <= MOST_PRODUCTS * 3 * width
    )


def _mixed(matrix: np.ndarray, parts: Sequence[Tensor], inner_axes: int) -> Tensor:
    """matrix · parts. Its rows go along the axis before the `inner_axes`, where parts have 1."""
    columns = (column.reshape(-1, *[1] * inner_axes) for column in matrix.T.astype(parts[0].dtype))
    return functools.reduce(operator.add, map(operator.mul, parts, columns))


def by_winograd(node: Node, x: Tensor, w: Tensor) -> Tensor:
    attrs, (batch, filters, height, width) = node.attrs, node.output.type.sizes
    groups, (below, right) = ceil_div(width, STEP), attrs["after"]
    x = padded(x.astype("int16"), attrs["before"], (below, right + -width % STEP), attrs["fill"])
    taps = [x[:, None, :, :, first::STEP][..., :groups] for first in range(POINTS)]
    filter_taps = [w[None, ..., tap : tap + 1].astype("int16") for tap in range(3)]
    sums = _mixed(INPUTS, taps, 3).apply(
        "BatchedConvInteger",
        _mixed(WEIGHTS, filter_taps, 4),
        **attrs.replace(before=(0, 0), after=(0, 0)),
    )
    sums = sums.transpose(0, 3, 4, 1, 2)
    points = [sums[..., point : point + 1, :].astype("uint32") for point in range(POINTS)]
    # Only unsigned numbers can be shifted, so an offset goes on and comes off again.
    y = (_mixed(THIRDS, points, 1) + 2**31).apply("BitShift", SHIFT, direction="RIGHT")
    y = (y.astype("int32") - (2**31 >> SHIFT)).reshape(batch, height, STEP * groups, filters)
    return y[:, :, :width].transpose(0, 3, 1, 2)
