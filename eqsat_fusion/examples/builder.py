"""A graph that makes up its own weights."""

import math

import numpy as np

from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor


class Builder(Graph):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._random = np.random.default_rng(0)

    def random_weight(self, name: str, *shape: int) -> Tensor:
        """Scaled so that a product or a convolution keeps the size of its values."""
        depth = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        return self.constant(name, self._random.standard_normal(shape, "f") / math.sqrt(depth))

    def bias(self, name: str, *shape: int) -> Tensor:
        return self.constant(name, 0.1 * self._random.standard_normal(shape, "f"))

    def scale(self, name: str, *shape: int) -> Tensor:
        return self.constant(name, self._random.uniform(0.5, 1.5, shape).astype("f"))

    def linear(self, name: str, x: Tensor, width: int) -> Tensor:
        weight = self.random_weight(f"{name}_weight", x.type.sizes[-1], width)
        return x @ weight + self.bias(f"{name}_bias", width)
