"""Random small programs that are nearly all linear, with every odd geometry that the ops allow."""

import math
from contextlib import suppress

import numpy as np

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.ir.dims import substitute

MAX_ELEMENTS = 6000


class Draft:
    """With `batch` a name, the first axis of every tensor is symbolic, and no step touches it."""

    def __init__(self, seed, batch=None):
        self.random, self.graph, self.batch = np.random.default_rng(seed), ef.Graph(), batch
        spatial = [self.pick(4, 6, 7, 8) for _ in range(self.pick(1, 2, 2, 2))]
        self.made = [self.input([batch or self.pick(1, 2), self.pick(2, 4, 6), *spatial])]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def input(self, shape):
        return self.graph.input(f"x{len(self.graph.inputs)}", shape)

    def weights(self, *shape):
        values = self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
        return values.astype("float32")

    def operand(self, *shape):
        return self.input(shape) if self.pick(0, 0, 0, 1) else self.weights(*shape)

    def axis(self, x):
        return int(self.random.integers(1 if self.batch else 0, x.ndim))

    def each(self, x, *choices):
        return tuple(self.pick(*choices) for _ in x.shape[2:])

    def like(self, x):
        """Another tensor of x's shape: an earlier one, a new input, or a branch of an earlier."""
        alike = [y for y in self.made if y.shape == x.shape]
        y = self.pick(*alike, *alike, None) if alike else None
        y = self.input(x.shape) if y is None else y
        return self.pick(lambda _, y: y, same_conv, same_conv, scale, same_pool)(self, y)

    def broadcast_shape(self, x, is_input=False):
        """An input's batch may have a symbol of its own."""
        batches = (1, self.batch, "m") if is_input else (1,)
        return [self.pick(1, n) if isinstance(n, int) else self.pick(*batches) for n in x.shape]


def groups_of(d, *channels):
    return d.pick(1, *[g for g in range(1, 7) if all(c % g == 0 for c in channels)])


def window(d, x):
    pads = {key: d.each(x, 0, 0, 1, 2) for key in ("before", "after")}
    return {"strides": d.each(x, 1, 1, 1, 2), "dilations": d.each(x, 1, 1, 1, 2), **pads}


def conv(d, x):
    out = d.pick(1, 2, 4, 6, x.shape[1])
    groups = groups_of(d, x.shape[1], out)
    w = d.operand(out, x.shape[1] // groups, *d.each(x, 1, 1, 2, 3))
    bias = [d.weights(out)] * d.pick(0, 1)
    plain = {"strides": d.each(x, 1), "dilations": d.each(x, 1)}
    plain |= {"before": d.each(x, 0), "after": d.each(x, 0)}
    return x.apply("Conv", w, *bias, groups=groups, **d.pick(plain, window(d, x)))


def same_conv(d, x, stride=1):
    channels, kernel, dilation = x.shape[1], d.each(x, 1, 1, 3), d.pick(1, 1, 2)
    groups = groups_of(d, channels)
    w, bias = d.weights(channels, channels // groups, *kernel), d.pick(None, d.weights(channels))
    return ops.conv(x, w, bias, stride, [k // 2 * dilation for k in kernel], dilation, groups)


def strided_branches(d, x):
    return same_conv(d, x, 2) + same_conv(d, x, 2)


def transposed_conv(d, x):
    groups = groups_of(d, x.shape[1])
    w = d.weights(x.shape[1], d.pick(1, 2), *d.each(x, 1, 1, 2, 3, 4))
    geometry = window(d, x) | {"before": d.each(x, 0, 0, 1), "after": d.each(x, 0, 0, 1)}
    return x.apply("ConvTranspose", w, groups=groups, **geometry)


def pool(d, x):
    kernel = d.each(x, 1, 2, 2, 3)
    pads = {key: tuple(d.pick(0, 0, k - 1) for k in kernel) for key in ("before", "after")}
    geometry = {"strides": d.each(x, 1, 2), "dilations": d.each(x, 1), **pads}
    return x.apply("AveragePool", kernel=kernel, count_include_pad=d.pick(True, False), **geometry)


def same_pool(d, x):
    return x.apply(
        "AveragePool",
        **{key: d.each(x, 1) for key in ("strides", "dilations", "before", "after")},
        kernel=d.each(x, 3),
        count_include_pad=d.pick(True, False),
    )


def resize(d, x):
    if x.ndim != 4:
        raise ValueError("runtimes interpolate images alone")
    return ops.resize(x, d.pick(2, 2, 3, (1, 2)), d.pick("nearest", "nearest", "linear"))


def matmul(d, x):
    return x @ d.operand(x.shape[-1], d.pick(1, 2, 4, x.shape[-1]))


def batched_matmul(d, x):
    batch = d.broadcast_shape(x, is_input=True)[:-2]
    if d.pick(0, 1):
        return x @ d.input([*batch, x.shape[-1], d.pick(1, 3, 4)])
    return d.input([*batch, d.pick(1, 3, 4), x.shape[-2]]) @ x


def reduce(d, x):
    axes = sorted({d.axis(x), d.pick(0, d.axis(x), d.axis(x))})
    return d.pick(ops.reduce_mean, ops.reduce_sum)(x, axes, keepdims=d.pick(True, True, False))


def scale(d, x):
    factor = d.pick(0.5, -1.0, -3.0, d.operand(*d.broadcast_shape(x)))
    gate = ops.exp(d.input(d.broadcast_shape(x, is_input=True)))
    return d.pick(lambda: x * factor, lambda: x * gate, lambda: x / gate)()


def shift(d, x):
    return d.pick(ops.add, ops.sub)(x, x.lift(d.operand(*d.broadcast_shape(x))))


def batch_norm(d, x):
    scale, bias, mean, spread = (d.weights(x.shape[1]) for _ in range(4))
    return ops.batch_norm(x, scale, bias, mean, spread**2 + 0.5)


def add(d, x):
    return d.pick(ops.add, ops.add, ops.sub)(x, d.like(x))


def twin(d, x):
    """One op, with one set of weights, on two tensors."""
    step, other, state = d.pick(conv, matmul, resize, pool, shift), d.like(x), d.random.random()
    results = []
    for operand in (x, other):
        d.random = np.random.default_rng(int(state * 1e9))
        results.append(step(d, operand))
    return results[0] + results[1] if d.pick(0, 1) else ops.concat(results, d.axis(results[0]))


def concat(d, x):
    axis = d.axis(x)
    other = d.input([d.pick(1, 2) if at == axis else n for at, n in enumerate(x.shape)])
    return ops.concat(d.pick([x, d.like(x)], [other, x], [x, other, d.like(x)]), axis)


def cut(d, x):
    index = [slice(None)] * x.ndim
    for axis in {d.axis(x), d.axis(x)}:
        start = int(d.random.integers(x.shape[axis]))
        index[axis] = slice(start, d.pick(None, None, start + 1, -1), d.pick(1, 1, 2))
        index[axis] = d.pick(*[index[axis]] * 7, slice(None, None, -1))
    return x[tuple(index)]


def gather(d, x):
    size = x.shape[axis := d.axis(x)]
    chance = d.random.integers(-size, size, d.pick((), (1,), (2,), (size + 2,), (2, 1)))
    regular = np.tile(np.arange(size).repeat(d.pick(1, 2)), d.pick(1, 2))
    return ops.gather(x, np.asarray(d.pick(chance, chance, regular)), axis)


def pad(d, x):
    widths = [(d.pick(0, 1), d.pick(0, 2)) for _ in x.shape[2:]]
    return ops.pad(x, widths, *d.pick((), (), (), ("edge",), ("constant", 1.5)))


def repeat(d, x):
    axis, count = d.axis(x), d.pick(2, 3)
    at = axis + d.pick(0, 1)
    wide = ops.expand(
        x.reshape(*x.shape[:at], 1, *x.shape[at:]), (*x.shape[:at], count, *x.shape[at:])
    )
    return wide.reshape(*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])


def transpose(d, x):
    first = 1 if d.batch else 0
    return x.transpose(*range(first), *d.random.permutation(range(first, x.ndim)).tolist())


def reshape(d, x):
    rest, shape = math.prod(x.shape[1:]), []
    for _ in range(d.pick(1, 2, 2)):
        shape.append(d.pick(*[n for n in range(1, 13) if rest % n == 0]))
        rest //= shape[-1]
    return x.reshape(x.shape[0], *shape, rest)


def curve(d, x):
    along = d.pick(ops.softmax, lambda x, axis: ops.reduce_max(x, axis, keepdims=True))
    return d.pick(ops.tanh, ops.relu, lambda x: along(x, d.axis(x)))(x)


STEPS = [
    *(conv, conv, conv, strided_branches, transposed_conv, pool, resize, matmul, matmul),
    *(batched_matmul, reduce, scale, shift, batch_norm, add, add, twin, concat, cut, gather),
    *(pad, repeat, transpose, reshape, curve),
]


def program(seed, batch=None):
    d = Draft(seed, batch)
    length = d.pick(3, 4, 5, 7)
    for _ in range(100):
        with suppress(ef.Error, ValueError, IndexError):  # the step does not fit this tensor
            y = d.pick(*STEPS)(d, d.made[-1])
            sizes = [n for n in y.shape if isinstance(n, int)]
            if 0 < math.prod(sizes) <= MAX_ELEMENTS and y.ndim > 1:
                d.made.append(y)
        if len(d.made) > length:
            break
    d.graph.output("y", d.made[-1])
    return d.graph


def feed(graph, batch=2, other=None):
    """`other` is the size of the symbol m, which broadcasts against the batch."""
    sizes = {"n": batch, "m": other or batch}
    random = np.random.default_rng(0)
    return {x.name: random.standard_normal(substitute(x.shape, sizes), "f") for x in graph.inputs}
