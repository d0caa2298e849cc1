"""Winograd's F(m, 3): m outputs of a Conv with three taps from m + 2 products, in place of 3m.

Floats take it along both axes. Integers take F(4, 3) along the rows, where it is exact. Their
operands outgrow bytes, so it suits only products that take 16-bit pairs anyway.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import hint, is_fixed
from eqsat_fusion.targets.cpu.rewrite.basics import padded, sliced
from eqsat_fusion.targets.cpu.rewrite.bilinear import mixed, pointwise_products

TAPS = 3


class Transforms(NamedTuple):
    """y = outputs · ((inputs · x) ⊙ (weights · w) / divisors)"""

    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray
    divisors: np.ndarray

    @classmethod
    def at(cls, *points: float) -> "Transforms":
        """By Toom and Cook's interpolation at these points and at infinity."""
        others = [np.delete(points, place) for place in range(len(points))]
        inputs = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]]
        divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        outputs = powers(len(points) + 2 - TAPS).T
        return cls(np.array(inputs), powers(TAPS), outputs, np.array([*divisors, 1]))


# By the outputs of a tile. These points have a third of the error of ±1 and ±2.
REAL = {2: Transforms.at(0, 1, -1), 4: Transforms.at(0, 0.625, -0.625, 1.5, -1.5)}
# With fewer channels, vectors along them are not full.
FEWEST_REAL_CHANNELS = 16

WHOLE = Transforms.at(0, 1, -1, 2, -2)
INPUTS, WEIGHTS = WHOLE.inputs.astype(int), WHOLE.weights.astype(int)
OUTPUTS = (24 * WHOLE.outputs / WHOLE.divisors).astype(int)
# The 3 in 24 has an inverse modulo 2³², and the 8 is a shift.
THIRD, SHIFT = pow(3, -1, 2**32), 3
GROWTH = 14  # no sum on the way exceeds the plain Conv's largest by more
STEP, POINTS = OUTPUTS.shape
# With fewer channels, or fewer groups of four outputs, the transforms cost what it saves.
FEWEST_CHANNELS, FEWEST_GROUPS = 48, 12
MOST_PRODUCTS = 0.6  # of the plain Conv's, since a line is rounded up to whole groups


@dataclass(frozen=True)
class Winograd:
    """For floats, in tiles of so many outputs."""

    height: int
    width: int

    def suits(self, node: Node) -> bool:
        w, attrs = node.inputs[1], node.attrs
        return (
            w.shape[2:] == (TAPS, TAPS)
            and (attrs["groups"], *attrs["strides"], *attrs["dilations"]) == (1,) * 5
            and is_fixed(*attrs["before"], *attrs["after"], node.inputs[0].shape[1])
            and min(*attrs["before"], *attrs["after"]) >= 0
            and min(w.type.sizes[:2]) >= FEWEST_REAL_CHANNELS
        )

    def shapes(self, weights: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [((self.height + TAPS - 1) * (self.width + TAPS - 1), weights[1], weights[0])]

    def prepared(self, weights: np.ndarray) -> list[np.ndarray]:
        axes = REAL[self.height], REAL[self.width]
        matrix = np.kron(*(axis.weights / axis.divisors[:, None] for axis in axes))
        points = matrix @ weights.transpose(2, 3, 1, 0).reshape(TAPS * TAPS, -1)
        return [points.astype(weights.dtype).reshape(*self.shapes(weights.shape))]

    def product(self, node: Node, x: Tensor, *prepared: Tensor) -> Tensor:
        (batch, filters, *sizes), channels = node.output.type.sizes, x.shape[1]
        steps, down, across = (self.height, self.width), REAL[self.height], REAL[self.width]
        tall, wide = len(down.inputs), len(across.inputs)
        tiles = [*map(ceil_div, sizes, steps)]
        whole = [*map(operator.mul, tiles, steps)]
        after = [
            pad + n - size for pad, n, size in zip(node.attrs["after"], whole, sizes, strict=True)
        ]
        x = padded(x, node.attrs["before"], after, 0).transpose(0, 2, 3, 1)

        def tap(row: int, column: int) -> Tensor:
            shape = (batch, *tiles, channels)
            taps = x.apply("Slice", starts=(0, row, column, 0), sizes=shape, steps=(1, *steps, 1))
            return taps.reshape(batch, *tiles, 1, 1, channels)

        columns = [mixed(down.inputs, [tap(i, j) for i in range(tall)], 2) for j in range(wide)]
        points = mixed(across.inputs, columns, 1).reshape(batch, *tiles, tall * wide, channels)
        sums = [
            each.reshape(batch, tiles[0], 1, tiles[1], 1, filters)
            for each in pointwise_products(points, *prepared)
        ]
        y = mixed(across.outputs, [mixed(down.outputs, sums[j::wide], 3) for j in range(wide)], 1)
        y = y.reshape(batch, *whole, filters)
        return sliced(sliced(y, 1, 0, sizes[0]), 2, 0, sizes[1]).transpose(0, 3, 1, 2)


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


def by_winograd(node: Node, x: Tensor, w: Tensor) -> Tensor:
    attrs, (batch, filters, height, width) = node.attrs, node.output.type.sizes
    groups, (below, right) = ceil_div(width, STEP), attrs["after"]
    x = padded(x.astype("int16"), attrs["before"], (below, right + -width % STEP), attrs["fill"])
    x = x.transpose(0, 2, 3, 1)
    taps = [x[:, None, :, first::STEP][:, :, :, :groups] for first in range(POINTS)]
    # The weights stay bytes, and element-wise ops let the product transform them a panel at a time.
    columns = WEIGHTS.T.astype("int16").reshape(TAPS, POINTS, 1, 1, 1, 1)
    terms = (w[None, ..., tap : tap + 1].astype("int16") * columns[tap] for tap in range(TAPS))
    sums = (
        mixed(INPUTS, taps, 3)
        .transpose(0, 1, 4, 2, 3)
        .apply(
            "BatchedConvInteger",
            functools.reduce(operator.add, terms),
            **attrs.replace(before=(0, 0), after=(0, 0)),
        )
    )
    sums = sums.transpose(0, 3, 4, 1, 2)
    points = [sums[..., point : point + 1, :].astype("uint32") for point in range(POINTS)]
    # Only unsigned numbers can be shifted, so an offset goes on and comes off again.
    y = (mixed(OUTPUTS, points, 1) * THIRD + 2**31).apply("BitShift", SHIFT, direction="RIGHT")
    y = (y.astype("int32") - (2**31 >> SHIFT)).reshape(batch, height, STEP * groups, filters)
    return y[:, :, :width].transpose(0, 3, 1, 2)
