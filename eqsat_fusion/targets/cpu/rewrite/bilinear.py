"""What Winograd's and Strassen's algorithms share: mix the operands, multiply, mix the results."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor


class Bilinear(Protocol):
    """One way to compute a product with constant weights."""

    def __hash__(self) -> int: ...

    def suits(self, node: Node) -> bool: ...

    def shapes(self, weights: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Of what `prepared` gives."""

    def prepared(self, weights: np.ndarray) -> list[np.ndarray]:
        """The constants that take the place of the weights."""

    def product(self, node: Node, x: Tensor, *prepared: Tensor) -> Tensor:
        """Without any bias."""


def mixed(matrix: np.ndarray, parts: Sequence[Tensor], inner_axes: int) -> Tensor:
    """matrix · parts. Its rows go along the axes before the `inner_axes`, where parts have 1."""
    rows = (*matrix.shape[:-1], *[1] * inner_axes)
    return parts[0].apply("Mix", *parts[1:], matrix=tuple(matrix.ravel().tolist()), rows=rows)


def pointwise_products(left: Tensor, right: Tensor) -> list[Tensor]:
    """[…, points, depth] by [points, depth, columns]: each point's […, columns]."""
    *rows, points, depth = left.type.sizes
    products = left.reshape(math.prod(rows), points, depth).transpose(1, 0, 2) @ right
    return [products[at : at + 1].reshape(*rows, right.shape[-1]) for at in range(points)]
