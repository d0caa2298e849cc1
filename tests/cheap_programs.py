"""Random token and image programs, written as an expert would: the start of each disguise."""

import math
import random

import numpy as np

from tests.terms import constant, op, placeholder, reshape, transpose

ACTIVATIONS = ("Relu", "Gelu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu")
WIDTHS = (128, 192, 256, 384)
CHANNELS = (32, 48, 64, 96, 128)
NEAREST = {"mode": "nearest", "nearest_mode": "floor"}
NEAREST["coordinate_transformation_mode"] = "asymmetric"


class Builder:
    """The random choices and the layers of one program."""

    def __init__(self, seed, attempt):
        self.random = random.Random(f"{seed} {attempt}")
        self.numbers = np.random.default_rng([seed, attempt])
        self.inputs = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape, depth=1):
        return self.numbers.standard_normal(shape, "float32") / math.sqrt(depth)

    def positive(self, *shape):
        return self.numbers.uniform(0.5, 1.5, shape)

    def input(self, *dims):
        self.inputs += 1
        return placeholder(f"x{self.inputs}", *dims)

    def input_like(self, x):
        return self.input(*map(x.dim, range(x.rank)))

    def bias(self, width):
        return [self.normal(width, depth=4)] if self.chance(0.6) else []

    def activation(self, x):
        return op(self.pick(*ACTIVATIONS), x)

    def dense(self, x, width=None):
        depth, width = x.shape[-1], width or self.pick(*WIDTHS)
        return op("MatMul", x, self.normal(depth, width, depth=depth), *self.bias(width))

    def layer_norm(self, x):
        return op("LayerNormalization", x, self.positive(x.shape[-1]), *self.bias(x.shape[-1]))

    def conv(self, x, width=None, taps=1, groups=1, stride=1):
        depth, width = x.shape[1] // groups, width or self.pick(*CHANNELS)
        w = self.normal(width, depth, taps, taps, depth=depth * taps**2)
        window = {"pads": [taps // 2] * 4, "strides": [stride] * 2}
        return op("Conv", x, w, *self.bias(width), group=groups, **window)

    def batch_norm(self, x):
        scale, variance = self.positive(2, x.shape[1])
        shift, mean = self.normal(2, x.shape[1], depth=4)
        return op("BatchNormalization", x, scale, shift, mean, variance)

    def finish(self, x):
        """What follows a Conv."""
        return self.activation(self.batch_norm(x) if self.chance(0.4) else x)

    def pointwise(self, x, width=None):
        return self.conv(x, width, groups=self.pick(1, 1, 1, 4))

    def resize(self, x, scale, is_nearest):
        how = NEAREST if is_nearest else {"mode": "linear"}
        if not is_nearest and self.chance(0.3):
            how["coordinate_transformation_mode"] = "align_corners"
        return op("Resize", x, None, [1.0, 1.0, scale, scale], **how)


# Blocks on tokens, [batch, rows, width].


def feed_forward(b, x):
    hidden = b.activation(b.dense(x, x.shape[-1] * b.pick(2, 3)))
    return b.layer_norm(op("Add", b.dense(hidden, x.shape[-1]), x))


def projection(b, x):
    y = b.dense(x)
    return op("Softmax", y, axis=-1) if b.chance(0.2) else b.activation(y)


def _heads(x, size):
    return transpose(op("Reshape", x, [0, 0, x.shape[-1] // size, size]), 0, 2, 1, 3)


def _merged(x):
    return op("Reshape", transpose(x, 0, 2, 1, 3), [0, 0, x.shape[1] * x.shape[3]])


def _attend(q, k, v):
    scores = op("Mul", op("MatMul", q, transpose(k)), q.shape[-1] ** -0.5)
    return op("MatMul", op("Softmax", scores, axis=-1), v)


def _some_rows(b, x):
    rows = min(shape[1] for shape in x.shapes)
    return b.pick(
        lambda: op("Slice", x, [0], [1], [1]),
        lambda: op("Slice", x, [-b.pick(1, 8)], [2**62], [1]),
        lambda: op("Slice", x, [0], [rows // 8 * 8], [1], [b.pick(2, 4)]),
        lambda: op("Gather", x, b.random.sample(range(rows), rows // 6), axis=1),
    )()


def selected_rows(b, x):
    rows = op("Gather", x, b.pick(0, -1), axis=1) if b.chance(0.4) else _some_rows(b, x)
    return b.pick(feed_forward, projection)(b, rows)


def selected_queries(b, x):
    rows, width = _some_rows(b, x), x.shape[-1]
    q, k, v = (_heads(b.dense(source, width), 64) for source in (rows, x, x))
    y = b.layer_norm(op("Add", b.dense(_merged(_attend(q, k, v)), width), rows))
    return feed_forward(b, y) if b.chance(0.5) else y


def pooled_rows(b, x):
    pooled = op(b.pick("ReduceMean", "ReduceMean", "ReduceSum"), x, [1], keepdims=b.pick(0, 1))
    return b.activation(b.dense(pooled, b.pick(256, 384, 512)))


def repeated_rows(b, x):
    width = x.shape[-1]
    if b.chance(0.5) and not x.is_symbolic(1):
        rows = projection(b, x) if b.chance(0.6) else feed_forward(b, x)
        y = op("Tile", rows, [1, b.pick(2, 4), 1])
    else:
        context = b.activation(b.dense(b.input(x.dim(0), 1, b.pick(*WIDTHS)), width))
        if x.is_symbolic(1):
            return projection(b, op("Mul", x, context))
        y = op("Concat", x, op("Expand", context, [1, x.shape[1], 1]), axis=2)
    return op("Mul", y, b.input_like(y)) if b.chance(0.5) else y


def summed_streams(b, x):
    return projection(b, op(b.pick("Add", "Sub"), x, b.input_like(x)))


def joined_streams(b, x):
    if b.chance(0.5) and not x.is_symbolic(1):
        return projection(b, op("Concat", x, b.input(x.dim(0), 32, x.shape[2]), axis=1))
    return projection(b, op("Concat", x, b.input(x.dim(0), x.dim(1), 64), axis=2))


def conditioned(b, x):
    """A layer on each row beside one context row, or beside each of several."""
    width, depth = b.pick(128, 192), b.pick(*WIDTHS)
    if b.chance(0.5):
        context = b.input(x.dim(0), 1, depth)
        return b.activation(op("Add", b.dense(x, width), b.dense(context, width)))
    rows, context = op("Unsqueeze", x, [1]), b.input(x.dim(0), b.pick(8, 16), 1, depth)
    pairs = b.activation(op("Add", b.dense(rows, width), b.dense(context, width)))
    return op("ReduceMax", pairs, [1], keepdims=0)


def linear_attention(b, x):
    q, k, v = (_heads(y, 32) for y in (x, b.input_like(x), b.input_like(x)))
    f, t = op("Sigmoid", q), transpose(op("Sigmoid", k))
    y = op("MatMul", f, op("MatMul", t, v))
    return _merged(op("Div", y, op("MatMul", f, op("ReduceSum", t, [-1]))))


def weighted_rows(b, x):
    """A sum over many terms, and then a factor."""
    if b.chance(0.5):
        weights = op("Sigmoid", b.input(x.dim(0), b.pick(256, 512), x.dim(1)))
        narrow = b.activation(b.dense(x, 32))
        return op("Div", op("MatMul", weights, narrow), op("ReduceSum", weights, [-1]))
    if b.chance(0.5):
        gate = op("Sigmoid", b.input(x.dim(0), x.dim(1), 1))
        return b.activation(op("Mul", op("MatMul", x, b.normal(x.shape[2], 32, depth=256)), gate))
    queries, scale = b.input(x.dim(0), b.pick(4, 16), x.dim(1)), b.input(x.dim(0), 1, x.shape[2])
    return op("Mul", op("MatMul", queries, x), scale)


TOKEN_BLOCKS = (
    feed_forward, projection, selected_rows, selected_queries, pooled_rows, repeated_rows,
    summed_streams, joined_streams, conditioned, linear_attention, weighted_rows,
)  # fmt: skip


def tokens(b, batch, length):
    x = b.input(batch, length or b.pick(96, 128, 196, 256), b.pick(*WIDTHS))
    x = b.pick(x, x, b.layer_norm(x), projection(b, x))
    for _ in range(b.pick(1, 1, 2)):
        if x.rank == 3 and 64 <= x.shape[1] <= 256 and x.shape[2] in WIDTHS:
            x = b.pick(*TOKEN_BLOCKS)(b, x)
    return projection(b, x) if b.chance(0.3) else x


def decoding(b, batch, length):
    """A few queries on a long cache, which is shared by groups of heads or is compressed."""
    keys, size = length or b.pick(512, 1024), b.pick(32, 64)
    if b.chance(0.7):
        groups, rows = b.pick(1, 2, 4), b.pick(4, 8, 16)
        q = b.input(batch, groups, rows, size)
        k, v = (b.input(batch, groups, keys, size) for _ in "kv")
        y = _attend(q, k, v) if b.chance(0.7) else b.activation(op("MatMul", q, transpose(k)))
    else:
        heads, latent = b.pick(4, 8), b.pick(128, 192)
        q, cache = b.input(batch, heads, 1, size), b.input(batch, 1, keys, latent)
        q = op("MatMul", q, b.normal(heads, size, latent, depth=size))
        y = op("MatMul", _attend(q, cache, cache), b.normal(heads, latent, size, depth=latent))
    if y.is_symbolic(3) or y.size > 1024 or b.chance(0.5):
        return y
    return projection(b, reshape(y, batch, 1, math.prod(y.shape[1:])))


# Blocks on images, [batch, channels, height, width].


def convolution(b, x):
    groups = b.pick(1, 1, 1, 2, 4)
    return b.finish(b.conv(x, taps=b.pick(1, 3, 3), groups=groups, stride=b.pick(1, 1, 1, 2)))


def residual(b, x):
    y = b.finish(b.conv(x, x.shape[1], taps=3))
    return b.activation(op("Add", b.pointwise(y, x.shape[1]), x))


def separable(b, x):
    x = b.finish(b.conv(x)) if b.chance(0.5) else x
    y = b.finish(b.conv(x, x.shape[1], taps=b.pick(3, 5, 7), groups=x.shape[1]))
    return b.finish(b.conv(y)) if b.chance(0.5) else y


def pooled(b, x):
    window = b.pick(2, 2, 4)
    y = b.pick(
        lambda: op("AveragePool", x, kernel_shape=[window] * 2, strides=[window] * 2),
        lambda: op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        lambda: op("GlobalAveragePool", x),
        lambda: op(b.pick("ReduceMean", "ReduceSum"), x, b.pick([2, 3], [2], [3])),
        lambda: b.resize(x, 0.5, is_nearest=False),
    )()
    if b.chance(0.25):
        gate = op("Sigmoid", b.input(x.dim(0), x.shape[1], 1, 1))
        return op("Mul", y, gate)
    return b.finish(b.pointwise(y))


def cropped(b, x):
    side = min(x.shape[2:])
    y = b.pick(
        lambda: op("Slice", x, [side // 4] * 2, [side * 3 // 4] * 2, [2, 3]),
        lambda: op("Slice", x, [0, 0], [side, side], [2, 3], [2, 2]),
        lambda: op("Gather", x, b.random.sample(range(side), side // 4), axis=b.pick(2, 3)),
    )()
    return b.finish(b.pointwise(y))


def upsampled(b, x):
    is_nearest, y = b.chance(0.5), b.pointwise(x, b.pick(32, 48))
    if is_nearest and b.chance(0.7):
        y = op("Softmax", y, axis=1) if b.chance(0.2) else b.finish(y)
    elif b.chance(0.4):
        y = b.batch_norm(y)
    return b.resize(y, b.pick(2.0, 2.0, 4.0 if x.shape[2] < 20 else 2.0), is_nearest)


def pyramid(b, x):
    """A coarse level is projected, enlarged and added to a fine one."""
    width, scale = b.pick(32, 64), b.pick(2, 4)
    coarse = b.input(x.dim(0), b.pick(64, 128), x.shape[2] // scale, x.shape[3] // scale)
    enlarged = b.resize(b.conv(coarse, width), float(scale), is_nearest=b.chance(0.3))
    return b.finish(op("Add", b.conv(x, width), enlarged))


def deconvolution(b, x):
    depth, width = x.shape[1], b.pick(32, 48, 64)
    if b.chance(0.3):
        w = b.normal(depth, width, 2, 2, depth=depth)
        return b.finish(op("ConvTranspose", x, w, *b.bias(width), strides=[2, 2]))
    # Only such weights are also a 3×3 Conv's, on the doubled image.
    small = b.normal(width, depth, 3, 3, depth=9 * depth)
    taps = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    w = constant(np.einsum("ar,bs,oirs->ioab", taps, taps, small), doubled=small)
    return b.finish(op("ConvTranspose", x, w, *b.bias(width), strides=[2, 2], pads=[1] * 4))


def merged_maps(b, x):
    other = b.input_like(x)
    both = b.pick(op("Add", x, other), op("Sub", x, other), op("Concat", x, other, axis=1))
    return b.pick(convolution, convolution, pooled)(b, both)


IMAGE_BLOCKS = (
    convolution, residual, separable, pooled, pooled, cropped, upsampled, pyramid, deconvolution,
    merged_maps,
)  # fmt: skip


def images(b, batch, _):
    side = b.pick(16, 24, 32, 40)
    x = b.input(batch, b.pick(*CHANNELS), side, side)
    x = b.finish(b.pointwise(x)) if b.chance(0.3) else x
    for _ in range(b.pick(1, 1, 2)):
        if all(16 <= side <= 40 and side % 4 == 0 for side in x.shape[2:]):
            x = b.pick(*IMAGE_BLOCKS)(b, x)
    return x


def cheap_program(b):
    """A third of the programs have a symbolic batch or sequence."""
    family = b.pick(tokens, tokens, tokens, images, images, images, decoding)
    symbol = b.pick(None, None, None, None, "batch", "batch" if family is images else "sequence")
    batch = "batch" if symbol == "batch" else b.pick(1, 1, 1, 2)
    return family(b, batch, "sequence" if symbol == "sequence" else None)
