"""One level of Strassen's algorithm: seven products of half the size, in place of eight."""

import math
from dataclasses import dataclass

import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.basics import padded_axis, sliced
from eqsat_fusion.targets.cpu.rewrite.bilinear import mixed, pointwise_products

Q11, Q12, Q21, Q22 = np.eye(4)  # the quarters of a factor
M1, M2, M3, M4, M5, M6, M7 = np.eye(7)  # the products
LEFT = np.array([Q11 + Q22, Q21 + Q22, Q11, Q22, Q11 + Q12, Q21 - Q11, Q12 - Q22])
RIGHT = np.array([Q11 + Q22, Q11, Q12 - Q22, Q21 - Q11, Q22, Q11 + Q12, Q21 + Q22])
RESULT = np.array([[M1 + M4 - M5 + M7, M3 + M5], [M2 + M4, M1 - M2 + M3 + M6]])


def _scales(weights: np.ndarray, axis: int) -> np.ndarray:
    """A power of two near each line's largest weight, or 0 for a line of zeros."""
    largest = np.abs(weights).max(axis, keepdims=True)
    return np.ldexp(np.sign(largest) / 2, np.frexp(largest)[1])


@dataclass(frozen=True)
class Strassen:
    """The halves of the rows are the even and the odd ones, within one item of the batch.

    A sum takes its error from its larger term, so the weights' rows and columns are first brought
    to one size. That would otherwise cost a small column its digits.
    """

    def suits(self, node: Node) -> bool:
        # Open rows may be few, and then the larger weights would take all the time.
        x, w = node.inputs
        is_even = w.ndim == 2 and is_fixed(*w.shape) and not any(n % 2 for n in w.type.sizes)
        return is_even and x.ndim > 2 and is_fixed(*x.shape[1:])

    def shapes(self, weights: tuple[int, ...]) -> list[tuple[int, ...]]:
        depth, columns = (size // 2 for size in weights)
        return [(len(RIGHT), depth, columns), (2, depth), (2, columns)]

    def prepared(self, weights: np.ndarray) -> list[np.ndarray]:
        columns = _scales(weights, 0)
        weights = weights / np.where(columns, columns, 1)
        rows = _scales(weights, 1)
        weights /= np.where(rows, rows, 1)
        quarters = [part for half in np.split(weights, 2) for part in np.split(half, 2, 1)]
        sums = np.tensordot(RIGHT.astype(weights.dtype), quarters, 1)
        return [sums, rows.reshape(2, -1), columns.reshape(2, -1)]

    def product(self, node: Node, x: Tensor, *prepared: Tensor) -> Tensor:
        weights, row_scales, column_scales = prepared
        batch, rows, (_, depth, columns) = x.shape[0], math.prod(x.type.sizes[1:-1]), weights.shape
        pairs = (rows + 1) // 2
        x = padded_axis(x.reshape(batch, rows, 2 * depth), 1, 0, rows % 2, 0)
        x = x.reshape(batch, pairs, 2, 2 * depth)
        quarters = [
            sliced(sliced(x, 2, row, 1), 3, half * depth, depth) * row_scales[half]
            for row in range(2)
            for half in range(2)
        ]
        products = pointwise_products(mixed(LEFT, quarters, 1), weights)
        y = mixed(RESULT, [each.reshape(batch, pairs, 1, 1, columns) for each in products], 1)
        y = (y * column_scales).reshape(batch, 2 * pairs, 2 * columns)
        return sliced(y, 1, 0, rows).reshape(node.output.shape)
