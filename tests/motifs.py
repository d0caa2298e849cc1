"""The fuzzer's steps that spell what real models hold, and near misses of it."""

import functools
import math

import numpy as np


def _for_floats(lowest_rank, highest_rank=5, float64=False):
    def limited(step):
        @functools.wraps(step)
        def where_it_applies(f, x):
            fits = lowest_rank <= x.rank <= highest_rank and 0 not in x.shape
            is_float = x.dtype.kind == "f" and (float64 or x.dtype != "float64")
            return step(f, x) if fits and is_float else None

        return where_it_applies

    return limited


def _near(f, value):
    return value if f.chance(0.9) else value * 1.05


def _product(f, *factors):
    factors = f.random.sample(factors, len(factors))
    return functools.reduce(lambda a, b: f.either_way("Mul", a, b), factors)


def _linear(f, x, columns):
    depth = x.shape[-1]
    y = f.op("MatMul", x, f.weight((depth, columns), x.dtype, depth**-0.5))
    return f.either_way("Add", y, f.weight((columns,), x.dtype)) if f.chance(0.6) else y


@_for_floats(0)
def activation(f, x):
    kind = f.pick("erf", "tanh", "swish")
    if kind == "swish":
        return f.either_way("Mul", x, f.op("Sigmoid", f.op("Mul", x, f.pick(1, 1.702))))
    if kind == "erf":
        gate = f.op("Erf", f.op("Div", x, _near(f, math.sqrt(2))))
    else:
        inner = f.either_way("Add", x, f.op("Mul", f.op("Pow", x, 3), _near(f, 0.044715)))
        gate = f.op("Tanh", f.op("Mul", inner, math.sqrt(2 / math.pi)))
    return _product(f, x, f.either_way("Add", gate, 1), _near(f, 0.5))


@_for_floats(1, float64=True)
def norm(f, x):
    epsilon = f.pick(0.01, 0.1, 0.5)
    if f.opset >= 17 and x.dtype != "float64" and f.chance(0.25):
        axis = f.axis(x)
        affine = [f.weight(x.shape[axis:], x.dtype) for _ in range(f.pick(1, 2))]
        return f.op("LayerNormalization", x, *affine, axis=axis, epsilon=epsilon)
    axes = f.pick([-1], [-1], [f.axis(x)], list(range(x.rank))[-2:])
    y = f.op("Sub", x, f.along("ReduceMean", x, axes)) if f.chance(0.6) else x
    square = f.op("Pow", y, 2) if f.chance(0.6) else f.op("Mul", y, y)
    root = f.op("Sqrt", f.either_way("Add", f.along("ReduceMean", square, axes), epsilon))
    y = f.op("Div", y, root) if f.chance(0.6) else f.op("Mul", y, f.op("Reciprocal", root))
    for op in ("Mul", "Add")[: f.pick(0, 1, 2, 2)]:
        shape = x.shape[-1:] if f.chance(0.7) else f.broadcast_shape(x)
        y = f.either_way(op, y, f.weight(shape, x.dtype))
    return y


@_for_floats(3, 4)
def channel_norm(f, x):
    channels = x.shape[1]
    scale, bias, mean = (f.weight((channels,), x.dtype) for _ in range(3))
    if f.chance(0.6):
        return f.op("BatchNormalization", x, scale, bias, mean, f.positive((channels,), x.dtype))
    groups = f.pick(*(count for count in (1, 2, 3, channels) if channels % count == 0))
    plain = [f.constant([value] * groups, x.dtype) for value in (f.pick(1, 1, 2), 0)]
    rows = f.op("InstanceNormalization", f.op("Reshape", x, [0, groups, -1]), *plain, epsilon=0.1)
    y = f.op("Reshape", rows, list(x.shape))
    for op in ("Mul", "Add")[: f.pick(0, 2, 2)]:
        y = f.op(op, y, f.weight((channels, *[1] * (x.rank - 2)), x.dtype))
    return y


def product(f, x):
    if not x.rank:
        return None
    columns, depth = f.pick(1, 2, 3, 5, 8, 33), x.shape[-1]
    if 0 in x.shape or x.dtype.kind != "f" or f.chance(0.3):
        batch = [dim if f.chance(0.7) else 1 for dim in x.shape[:-2]][f.pick(0, 1) :]
        shape = (*batch, depth, columns) if f.chance(0.85) or 0 in x.shape else (depth,)
        is_input = depth < 9 and f.chance(0.5)
        w = f.input(shape, x.dtype) if is_input else f.weight(shape, x.dtype, (depth or 1) ** -0.5)
        return f.op("MatMul", x, w)
    if x.rank == 2 and f.chance(0.5):
        turns = {"transA": f.pick(0, 0, 1), "transB": f.pick(0, 1)}
        rows, depth = x.shape[:: -1 if turns["transA"] else 1]
        w = f.weight((depth, columns)[:: -1 if turns["transB"] else 1], x.dtype, depth**-0.5)
        bias = f.weight(f.pick((), (columns,), (rows, 1), (rows, columns)), x.dtype)
        return f.op("Gemm", x, w, bias, alpha=f.pick(1.0, 0.5), beta=f.pick(1.0, 2.0), **turns)
    if f.chance(0.3):
        f.values += [_linear(f, x, f.pick(columns, 4)) for _ in range(f.pick(1, 2))]
    return _linear(f, x, columns)


@_for_floats(3, 4)
def convolution(f, x):
    channels, count = x.shape[1], x.rank - 2
    groups = f.pick(1, 1, channels, 2 - channels % 2)
    outputs, kernel = groups * f.pick(1, 2, 3), [f.pick(1, 2, 3, 3) for _ in range(count)]
    attrs = {"group": groups, "strides": [f.pick(1, 1, 2) for _ in kernel]}
    scale = (channels // groups * math.prod(kernel)) ** -0.5
    bias = [f.weight((outputs,), x.dtype)] * f.pick(0, 1)
    if f.chance(0.2):
        w = f.weight((channels, outputs // groups, *kernel), x.dtype, scale)
        extra = [f.random.randrange(stride) for stride in attrs["strides"]]
        y = f.op("ConvTranspose", x, w, *bias, output_padding=extra, **attrs)
    else:
        if x.dtype == "float32" and f.chance(0.3):
            x = f.op("Pad", x, [0, 0, *(f.pick(0, 1, 2) for _ in kernel)] * 2)
        if f.chance(0.2) and all(k >= s for k, s in zip(kernel, attrs["strides"], strict=True)):
            attrs["auto_pad"] = f.pick("SAME_UPPER", "SAME_LOWER")
        else:
            attrs["dilations"] = [f.pick(1, 1, 2) for _ in kernel]
            reach = [(k - 1) * d + 1 for k, d in zip(kernel, attrs["dilations"], strict=True)]
            lacking = [max(0, r - size) for r, size in zip(reach, x.shape[2:], strict=True)]
            attrs["pads"] = [f.pick(0, 1) for _ in kernel] + [n + f.pick(0, 1) for n in lacking]
        w = f.weight((outputs, channels // groups, *kernel), x.dtype, scale)
        y = f.op("Conv", x, w, *bias, **attrs)
    return channel_norm(f, y) if f.chance(0.4) else y


@_for_floats(3, 4)
def pooling(f, x):
    if f.chance(0.2):
        return f.op(f.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if x.rank == 4 and x.dtype == "float32" and f.chance(0.25):
        scales = f.constant([1, 1, f.pick(1, 2), f.pick(2, 3)], "float32")
        return f.op(
            "Resize", x, f.constant([], "float32"), scales, mode=f.pick("nearest", "linear")
        )
    kernel = [min(size, f.pick(2, 3)) for size in x.shape[2:]]
    attrs = {
        "kernel_shape": kernel,
        "strides": [f.pick(1, 2) for _ in kernel],
        "pads": [f.random.randrange(width) for width in kernel * 2],
    }
    if f.opset >= 10 and f.chance(0.3):
        return _ceiling_pool(f, x, attrs)
    if f.chance(0.5):
        return f.op("MaxPool", x, **attrs)
    return f.op("AveragePool", x, count_include_pad=f.pick(0, 1), **attrs)


def _ceiling_pool(f, x, attrs):
    """Its sizes are inferred at opset 22: before that, ONNX's inference disagrees with runtimes."""
    opset, f.opset = f.opset, max(f.opset, 22)
    if f.chance(0.4):
        y = f.op("MaxPool", x, ceil_mode=1, **attrs)
    else:
        y = f.op("AveragePool", x, ceil_mode=1, count_include_pad=f.pick(0, 1), **attrs)
    f.opset = opset
    return y


def _rotated(f, x, tables):
    half = x.shape[-1] // 2
    first, second = (f.op("Slice", x, [at], [at + half], [-1]) for at in (0, half))
    turned = f.op("Concat", f.op("Neg", second), first, axis=-1)
    return f.either_way("Add", f.op("Mul", x, tables[0]), f.op("Mul", turned, tables[1]))


@_for_floats(3, 3)
def attention(f, x):
    (batch, length, _), width, groups = x.shape, f.pick(2, 4), f.pick(1, 2)
    heads = groups * f.pick(1, 2)
    q, k, v = (
        f.op("Reshape", _linear(f, x, count * width), [0, 0, count, width])
        for count in (heads, groups, groups)
    )
    q, k, v = (f.op("Transpose", each, perm=[0, 2, 1, 3]) for each in (q, k, v))
    if f.chance(0.4):
        angles = f.numbers.uniform(0, 3, (length, width))
        angles = np.tile(angles[:, : width // 2], 2) if f.chance(0.8) else angles
        tables = [f.constant(function(angles), x.dtype) for function in (np.cos, np.sin)]
        q, k = _rotated(f, q, tables), _rotated(f, k, tables)
    if heads > groups:
        wide = [batch, groups, heads // groups, length, width]
        k, v = (f.op("Expand", f.along("Unsqueeze", each, [2]), wide) for each in (k, v))
        k, v = (f.op("Reshape", each, [batch, heads, length, width]) for each in (k, v))
    scores = f.op("MatMul", q, f.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = f.op("Div", scores, f.pick(2, 3, -2))
    is_guarded = x.dtype == "float32" and f.chance(0.5)
    if x.dtype == "float32" and f.chance(0.7):
        shape = f.pick((length, length), (batch, 1, 1, length), (batch, 1, length, 1))
        kept = (
            f.input(shape, bool)
            if f.chance(0.5)
            else f.constant(f.numbers.random(shape) < 0.6, bool)
        )
        fill = f.pick(np.finfo("float32").min, -np.inf if is_guarded else -1e30)
        scores = f.op("Add", scores, f.op("Where", kept, f.constant(0, x.dtype), fill))
    weights = f.op("Softmax", scores, axis=3)
    if is_guarded:
        weights = f.op("Where", f.op("IsNaN", weights), 0, weights)
    y = f.op("Transpose", f.op("MatMul", weights, v), perm=[0, 2, 1, 3])
    return f.op("Reshape", y, [0, 0, -1])


def _requantised(f, x, step, zero):
    parameters = f.constant(step, "float32"), f.constant(zero, "uint8")
    return f.op("DequantizeLinear", f.op("QuantizeLinear", x, *parameters), *parameters)


def _dequantised_weight(f, shape, axis):
    codes = f.constant(f.numbers.integers(-20, 20, shape), "int8")
    if f.opset < 13 or f.chance(0.5):
        return f.op("DequantizeLinear", codes, f.constant(2**-6, "float32"), f.constant(0, "int8"))
    steps = f.constant(2.0 ** f.numbers.integers(-7, -5, shape[axis]), "float32")
    zeros = f.constant(np.zeros(shape[axis]), "int8")
    return f.op("DequantizeLinear", codes, steps, zeros, axis=axis)


def quantised_group(f, x):
    """Every scale is a power of two, so that sums are exact and no order rounds another way."""
    if x.dtype != "float32" or not x.is_exact or not 2 <= x.rank <= 4 or 0 in x.shape:
        return None
    columns = f.pick(2, 5, 8)
    if f.chance(0.15):
        codes, step, zero = f.op("DynamicQuantizeLinear", x, outputs=3)
        w = f.constant(f.numbers.integers(0, 20, (x.shape[-1], columns)), "uint8")
        y = f.op("Cast", f.op("MatMulInteger", codes, w, zero, f.constant(9, "uint8")), to=1)
        y = f.op("Add", f.op("Mul", y, f.op("Mul", step, 0.02)), f.weight((columns,), x.dtype))
        return f.op("Mul", y, 0.5) if f.chance(0.5) else y
    y = _requantised(f, x, 2**-4, 128)
    for view in f.random.sample(("Flatten", "Transpose", "Reshape"), f.pick(0, 0, 1, 2)):
        y = f.op(view, y, [-1, y.shape[-1]]) if view == "Reshape" else f.op(view, y)
    if y.rank == 4 and f.chance(0.6):
        y = f.op("Conv", y, _dequantised_weight(f, (columns, y.shape[1], 1, 1), 0))
    elif f.chance(0.6):
        y = f.op("MatMul", y, _dequantised_weight(f, (y.shape[-1], columns), 1))
    else:
        w = _dequantised_weight(f, (columns, y.shape[-1]), 0)
        is_gemm = y.rank == 2 and f.chance(0.5)
        y = f.op("Gemm", y, w, transB=1) if is_gemm else f.op("MatMul", y, f.op("Transpose", w))
    if f.chance(0.4):
        y = f.op("Add", y, f.constant(f.numbers.integers(-9, 9, y.shape[-1:]) / 8, "float32"))
    y = f.op("Relu", y) if f.chance(0.4) else y
    return _requantised(f, y, 2**-4, f.pick(0, 128)) if f.chance(0.7) else y


MOTIFS = (activation, channel_norm, pooling, attention, *[norm, convolution] * 2, *[product] * 4)
