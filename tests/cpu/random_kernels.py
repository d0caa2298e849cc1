"""Random graphs with sizes that leave partial tiles, and chains that can run in step."""

import random

import numpy as np

import eqsat_fusion as ef
from eqsat_fusion import ops

SIZES = (1, 2, 3, 5, 8, 12, 16, 17, 24, 35, 48)
MOST_ELEMENTS = 200_000


class Maker:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.pick = ef.Graph(), self.random.choice
        self.values = []

    def operand(self, shape, scale=1.0):
        """A constant or an input."""
        name = f"t{len(self.graph.tensors)}"
        if self.random.random() < 0.3:
            return self.graph.input(name, shape) * scale
        return self.graph.constant(name, (self.numbers.standard_normal(shape) * scale).astype("f"))

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def axes(self, x):
        return tuple({self.axis(x), self.pick([x.ndim - 1, self.axis(x)])})

    def unary(self, x):
        return self.pick([ops.relu, ops.tanh, ops.gelu, ops.sigmoid, ops.neg])(x)

    def binary(self, x):
        shape = [self.pick([size, size, 1]) for size in x.shape][self.axis(x) :]
        earlier = [value for value in self.values if value.shape == x.shape]
        other = self.pick([self.operand(shape), *earlier])
        return self.pick([ops.add, ops.mul, ops.maximum])(*self.random.sample([x, other], 2))

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        factor = self.pick([n for n in range(1, 9) if shape[axis] % n == 0])
        if x.ndim < 4 or (x.ndim < 5 and self.random.random() < 0.3):
            return x.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :])
        return x.reshape(*shape[:axis], -1, *shape[axis + 2 :])

    def slice(self, x):
        chosen = self.pick([slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(1)])
        return x[(slice(None),) * self.axis(x) + (chosen,)]

    def stencil(self, x):
        lead = (slice(None),) * self.axis(x)
        return x[(*lead, slice(1, None))] - x[(*lead, slice(-1))]

    def concat(self, x):
        parts = [self.pick([x, self.unary(x), self.operand(x.shape)]) for _ in range(3)]
        return ops.concat([x, *parts[: self.pick([1, 1, 3])]], self.axis(x))

    def pad(self, x):
        mode = self.pick(["constant", "edge", "reflect"])
        amounts = [0, 0, 1, -1 if mode == "constant" else 2]
        widths = [[min(self.pick(amounts), size - 1) for _ in "ab"] for size in x.shape]
        return ops.pad(x, widths, mode, 0.5 * (mode == "constant"))

    def gather(self, x):
        axis = self.axis(x)
        indices = self.numbers.integers(-x.shape[axis], x.shape[axis], self.pick(SIZES))
        return ops.gather(x, self.graph.constant(f"i{len(self.graph.tensors)}", indices), axis)

    def reduce(self, x):
        reduce = self.pick([ops.reduce_mean, ops.reduce_max, ops.reduce_min])
        kept = reduce(x, self.axes(x), keepdims=True)
        return self.pick([x - kept, x - kept, kept, ops.reduce_sum(x, self.axis(x)) / 4])

    def norm(self, x):
        axis = self.pick([x.ndim - 1, self.axis(x)])
        normed = ops.layer_norm(x, axis=axis, epsilon=0.1), ops.rms_norm(x, axis=axis, epsilon=0.1)
        return self.pick([ops.softmax(x, axis), ops.log_softmax(x, axis), *normed])

    def matmul(self, x):
        depth, batch = x.shape[-1], self.pick([(), x.shape[:-2]])
        if x.ndim > 1 and self.random.random() < 0.3:
            return x @ x.transpose(*range(x.ndim - 2), -1, -2) / depth
        return x @ self.operand((*batch, depth, self.pick([*SIZES, 70, 130])), depth**-0.5)

    def conv(self, x):
        channels, window = x.shape[1], [self.pick([1, 3, 3, 2]) for _ in x.shape[2:]]
        groups = self.pick([1, 1, channels, self.pick([n for n in (1, 2, 3) if channels % n == 0])])
        each = self.pick([1, 1, 2] if groups == channels > 1 else SIZES)
        geometry = {"stride": self.pick([1, 1, 2]), "padding": [size // 2 for size in window]}
        scale, depth = (channels // groups * np.prod(window)) ** -0.5, channels // groups
        if self.random.random() < 0.15:
            weight = self.operand((channels, each, *window), scale)
            return ops.conv_transpose(x, weight, groups=groups, **geometry)
        weight = self.operand((groups * each, depth, *window), scale)
        return ops.conv(x, weight, groups=groups, dilation=self.pick([1, 1, 2]), **geometry)

    def pool(self, x):
        if x.ndim == 4 and self.random.random() < 0.3:
            return ops.resize(x, 2, self.pick(["nearest", "linear"]))
        pool = self.pick([ops.max_pool, ops.average_pool])
        return pool(x, self.pick([2, 3]), self.pick([1, 2]), self.pick([0, 1]))


def random_kernel(seed):
    maker = Maker(seed)
    shape = [maker.pick(SIZES) for _ in range(maker.pick([1, 2, 3, 3]))]
    shape = [maker.pick([1, 1, 2]), *shape] if len(shape) > 1 or seed % 2 else shape
    maker.values.append(maker.graph.input("x", shape))
    steps = (
        "unary binary binary transpose reshape slice stencil concat pad gather reduce norm matmul"
    )
    while len(maker.values) < 3 + seed % 5:
        x = maker.values[-1]
        windows = ["conv"] * 5 + ["pool"] if 3 <= x.ndim <= 5 else []
        try:
            y = getattr(maker, maker.pick(steps.split() + windows))(x)
        except ef.Error:  # the op does not fit this shape
            continue
        if (
            y.ndim
            and y.type.size <= MOST_ELEMENTS
            and all(t.type.size for t in [y, *y.graph.inputs])
        ):
            maker.values.append(y)
    if seed % 3 == 0:
        maker.graph.output("inner", ops.neg(maker.pick(maker.values)))
    maker.graph.output("y", ops.relu(maker.values[-1]) if seed % 2 else maker.values[-1] * 2)
    return maker.graph
