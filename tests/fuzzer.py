"""Seeded random models that ONNX Runtime can run, and whose outputs are well conditioned."""

import math
import random
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, checker, helper, shape_inference

from tests import runtimes
from tests.drafting import Draft, Unsupported, Value
from tests.motifs import MOTIFS, quantised_group

SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 13, 33)
DTYPES = ("float32",) * 12 + ("float16", "float16", "float64", "int32", "int64")
OPSETS = (7, 8, 9, 10, 11, 12, 13, 14, 17, 18, 20, 21, 23)
MAX_ELEMENTS = 6000
WIDE = 112  # a second copy of such a matrix shows in the file's size


class Fuzzer(Draft):
    """Each step takes a value and gives a new one, or None where it does not apply."""

    def __init__(self, seed, attempt):
        self.random = random.Random(f"{seed} {attempt}")
        self.numbers = np.random.default_rng([seed, attempt])
        super().__init__(OPSETS[seed % len(OPSETS)])
        self.values = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def weight(self, shape, dtype, scale=1.0):
        if dtype.kind != "f":
            return self.constant(self.numbers.choice([-3, -2, -1, 1, 2, 3], shape), dtype)
        if self.chance(0.15):
            return self.constant(np.full(shape, self.pick(0, 1, -1, 0.5, 2) * scale), dtype)
        return self.constant(self.numbers.uniform(-scale, scale, shape), dtype)

    def positive(self, shape, dtype):
        return self.constant(self.numbers.uniform(0.5, 2, shape), dtype)

    def broadcast_shape(self, x):
        shape = [dim if self.chance(0.6) else 1 for dim in x.shape]
        if 1 in x.shape and self.chance(0.1):
            shape[x.shape.index(1)] = 3
        if self.chance(0.6):
            return shape[self.random.randint(0, x.rank) :]
        return [self.pick(1, 2), *shape] if x.rank < 5 and self.chance(0.2) else shape

    def partner(self, x):
        """An operand that broadcasts with x: an earlier value, a constant or a new input."""
        earlier = [
            y
            for y in self.values
            if y.dtype == x.dtype
            and all(a == b or b == 1 for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
            and math.prod(y.shape[: max(0, y.rank - x.rank)]) < 9
        ]
        if earlier and self.chance(0.45):
            return self.pick(*earlier)
        if self.chance(0.2):
            return self.input(self.broadcast_shape(x), x.dtype)
        return self.weight(self.broadcast_shape(x), x.dtype)

    def either_way(self, op, a, b):
        return self.op(op, *self.pick((a, b), (b, a)))

    def axis(self, x):
        return self.random.randrange(-x.rank if self.opset > 10 else 0, x.rank)


def arithmetic(f, x):
    ops = ("Add", "Add", "Sub", "Mul", "Mul") + ("Min", "Max") * (f.opset > 11)
    if x.dtype == "float32" and f.chance(0.05):
        return f.op(f.pick("Sum", "Max"), x, x, f.partner(x))
    return f.either_way(f.pick(*ops), x, f.partner(x))


def division(f, x):
    if x.dtype.kind != "f":
        return f.op(f.pick("Div", "Mod"), x, f.weight(f.broadcast_shape(x), x.dtype))
    if f.chance(0.5):
        return f.op("Div", x, f.positive(f.broadcast_shape(x), x.dtype))
    return f.op("Div", x, f.op("Add", f.op("Abs", f.partner(x)), 0.5))


def unary(f, x):
    if x.dtype.kind != "f":
        return f.op(f.pick("Neg", "Abs", "Sign", "Identity"), x)
    ops = ["Relu", "Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Identity", "Dropout"]
    if x.dtype != "float64":
        ops += ["Erf", "LeakyRelu", "Elu", "HardSigmoid", "Softsign", "Atan", "Softplus"]
        ops += ["HardSwish"] * (f.opset > 13) + ["Gelu"] * (f.opset > 19)
    if x.is_exact:
        ops += ["Floor", "Sign", "Sin"]
    return f.op(f.pick(*ops), x)


def guarded_function(f, x):
    if x.dtype.kind != "f":
        return None
    if f.chance(0.3):
        return f.op("Exp", f.op("Tanh", x))
    if x.is_exact and f.chance(0.2):  # NaN where x is negative, and then taken out again
        root = f.op("Sqrt", x)
        return f.op("Where", f.op("IsNaN", root), 1, root) if x.dtype == "float32" else None
    y = f.op("Add", f.op("Abs", x), 0.5)
    if f.chance(0.4):
        return f.op("Pow", y, f.pick(2, 0.5, -0.5, -1, 1))
    return f.op(f.pick("Sqrt", "Log", "Reciprocal"), y)


def epsilon_guard(f, x):
    """A value that is often exactly zero, and the epsilon that keeps its Log or inverse finite."""
    if x.dtype != "float32" or not x.is_exact:
        return None
    bounded = f.op("Clip", x, -1, 1)
    y = f.op("Add", bounded, 1) if f.chance(0.6) else f.op("Sub", f.constant(1, x.dtype), bounded)
    for _ in range(f.pick(0, 1, 1, 2)):
        y = f.op(f.pick("Mul", "Div"), y, f.pick(2, 0.5, 3))
    y = f.either_way("Add", y, f.pick(1e-6, 1e-8, 1e-12))
    kind = f.pick("Log", "Log", "Sqrt", "Div")
    if kind == "Log":
        return f.op("Mul", f.op("Log", y), 0.1)
    inverse = (
        f.op("Reciprocal", f.op("Sqrt", y))
        if kind == "Sqrt"
        else f.op("Div", f.constant(2, x.dtype), y)
    )
    return f.op("Mul", f.op("Log", inverse), 0.1)


def in_half_precision(f, x):
    if x.dtype != "float32" or not x.rank:
        return None
    y = f.op("Cast", x, to=TensorProto.FLOAT16)
    for step in f.random.sample(MOTIFS, f.pick(1, 2)):
        y = step(f, y) or y
    return f.op("Cast", y, to=TensorProto.FLOAT)


def clip(f, x):
    if x.dtype != "float32" and f.opset < 12:
        return None
    return f.op("Clip", x, f.pick(None, -1, 0, 1), f.pick(None, 0, 1, 6))


def selection(f, x):
    other = f.partner(x)
    if not (x.is_exact and other.is_exact) or x.dtype not in ("float32", "int32", "int64"):
        return None
    condition = f.op(f.pick("Less", "Greater", "Equal"), x, other)
    if f.chance(0.3):
        condition = f.op(f.pick("And", "Or", "Xor"), f.op("Not", condition), f.op("Less", x, 0))
    if f.chance(0.3):
        return f.op("Cast", condition, to=helper.np_dtype_to_tensor_dtype(x.dtype))
    return f.op("Where", condition, x, f.pick(other, 0))


def cast(f, x):
    dtype = np.dtype(f.pick(*DTYPES[-6:]))
    if dtype.kind != "f" and x.dtype.kind == "f" and not x.is_exact:
        return None
    if dtype.kind == "f" and x.dtype.kind != "f":
        x = f.op("Mod", x, 5)
    return f.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def reshape(f, x):
    shape = list(x.shape)
    for _ in range(f.pick(1, 1, 2)):
        at = f.random.randint(0, len(shape))
        factor = next((k for k in (2, 3) if shape[at:] and shape[at] % k == 0), 1)
        if at + 1 < len(shape) and f.chance(0.5):
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        elif len(shape) < 5:
            shape[at : at + 1] = [factor, *(dim // factor for dim in shape[at : at + 1])]
    if 0 in shape:
        return f.op("Reshape", x, shape, allowzero=1) if f.opset > 13 else None
    if shape and f.chance(0.5):
        shape[f.random.randrange(len(shape))] = -1
    if x.rank and shape[:1] == [x.shape[0]] and f.chance(0.5):
        shape[0] = 0
    return f.op("Reshape", x, shape)


def unit_axes(f, x):
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if ones and f.chance(0.5):
        return f.along("Squeeze", x, [f.pick(*ones)])
    if x.rank and f.chance(0.3):
        return f.op("Flatten", x, axis=f.axis(x))
    return f.along("Unsqueeze", x, [f.random.randint(0, x.rank)]) if x.rank < 5 else None


def transpose(f, x):
    return f.op("Transpose", x, perm=f.random.sample(range(x.rank), x.rank)) if x.rank else None


def expand(f, x):
    if x.rank and x.dtype != "float16" and f.chance(0.2):
        return f.op("Tile", x, [f.pick(1, 1, 2) for _ in x.shape])
    return f.op("Expand", x, f.broadcast_shape(x))


def part(f, x):
    if not x.rank or 0 in x.shape:
        return None
    axis = f.axis(x)
    size = x.shape[axis]
    if size > 1 and f.chance(0.4):
        cut = f.random.randint(1, size - 1)
        sizes = [cut, size - cut]
        given = {"split": sizes} if f.opset < 13 else {}
        first, second = f.op("Split", x, *[sizes] * (not given), axis=axis, outputs=2, **given)
        f.values.append(first)
        return second
    step = f.pick(1, 1, 1, 2, -1, -2)
    start = f.random.randint(-size, size - 1)
    end = f.pick(size + 1, size + 1, -1, start + 2) if step > 0 else f.pick(-99, -99, 0)
    return f.op("Slice", x, [start], [end], [axis], [step])


def concat(f, x):
    if not x.rank:
        return None
    axis, shape = f.axis(x), list(x.shape)
    shape[axis] = f.pick(0, 1, 2)
    other = f.pick(*(y for y in f.values if (y.shape, y.dtype) == (x.shape, x.dtype)))
    other = other if f.chance(0.6) else f.weight(shape, x.dtype)
    return f.op("Concat", *f.pick((x, other), (other, x), (x, other, x)), axis=axis)


def pad(f, x):
    if not x.rank or 0 in x.shape or x.dtype == "float16":
        return None
    mode = f.pick("constant", "constant", "edge", "reflect")
    amounts = (0, 0, 1, 2, -1) if mode == "constant" else (0, 1)
    pads = [f.pick(*amounts) if dim > 2 else 0 for dim in x.shape * 2]
    return f.op("Pad", x, pads, f.pick(None, 0, 2), mode=mode)


def gather(f, x):
    if not 0 < x.rank < 5 or 0 in x.shape:
        return None
    axis = f.axis(x)
    indices = f.numbers.integers(-x.shape[axis], x.shape[axis], f.pick((), (3,), (2, 2)))
    return f.op("Gather", x, f.constant(indices), axis=axis)


def reduction(f, x):
    if not x.rank:
        return None
    axes = f.random.sample(range(x.rank), f.random.randint(1, min(2, x.rank)))
    count = math.prod(x.shape[axis] for axis in axes)
    ops = ["ReduceMax", "ReduceMin"] * (count > 0 and x.dtype != "float64")
    ops += ["ReduceSum"] * (count < 14) + ["ReduceMean"] * (count > 0 and x.dtype.kind == "f")
    if x.dtype == "float32" and 0 < count < 14 and f.chance(0.3):
        ops = ["ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceSumSquare"]
    return f.along(f.pick(*ops), x, axes, keepdims=f.pick(0, 1, 1)) if ops else None


def softmax(f, x):
    if not x.rank or x.dtype.kind != "f":
        return None
    return f.op(f.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=f.axis(x))


def _subgraph(f, inputs, build):
    """The nodes that `build` adds, as a graph that captures the outer one's values."""
    nodes, values, f.nodes = f.nodes, list(f.values), []
    outputs = [f.op("Identity", y).info() for y in build()]
    graph = helper.make_graph(f.nodes, f.fresh("body"), [x.info() for x in inputs], outputs)
    f.nodes, f.values = nodes, values
    return graph


def control_flow(f, x):
    def step(y):
        other = f.partner(y)
        is_kept = np.broadcast_shapes(y.shape, other.shape) == y.shape
        return unary(f, f.op(f.pick("Add", "Sub"), y, other if is_kept else y))

    return _repeated(f, x, step)


def shared_weights(f, x):
    """Products with the same large weights, in two bodies or in one and around it."""
    if x.dtype != "float32":
        return None
    weights = [f.weight((WIDE, WIDE), np.dtype(f.pick(*DTYPES[-6:-3])), WIDE**-0.5) for _ in "qk"]
    turns = f.chance(0.4)

    def product(y, w):
        w = w if w.dtype == y.dtype else f.op("Cast", w, to=TensorProto.FLOAT)
        y = f.op("MatMul", y, f.op("Transpose", w) if turns else w)
        return f.op("Mul", y, f.pick(0.5, 0.125)) if f.chance(0.5) else y

    def step(y):
        first = product(y, weights[0])
        return f.op("Add", f.op("Tanh", first), product(y, weights[1])) if f.chance(0.6) else first

    x = f.input((f.pick(1, 2, 3), WIDE))
    return _repeated(f, step(x) if f.chance(0.5) else x, step)


def _repeated(f, x, step):
    """`step` in each branch of an If, or as the body of a Loop."""
    y = Value(f.fresh("flow"), x.shape, x.dtype, is_exact=x.dtype.kind != "f")
    if f.chance(0.5):
        condition = f.input((), bool) if f.chance(0.7) else f.constant(f.chance(0.5), bool)
        branches = {f"{k}_branch": _subgraph(f, [], lambda: [step(x)]) for k in ("then", "else")}
        f.nodes.append(helper.make_node("If", [condition.name], [y.name], **branches))
        return y
    trip, going = (Value(f.fresh("loop"), (), np.dtype(dtype)) for dtype in ("int64", bool))
    carried = Value(f.fresh("loop"), x.shape, x.dtype, y.is_exact)
    body = _subgraph(f, [trip, going, carried], lambda: [going, step(carried)])
    reads = [f.constant(f.pick(1, 2, 3)).name, f.constant(True, bool).name, x.name]
    f.nodes.append(helper.make_node("Loop", reads, [y.name], body=body))
    return y


STEPS = (
    *[arithmetic] * 7, *[unary] * 4, *[reshape, transpose, reduction] * 2, division,
    guarded_function, clip, selection, cast, unit_axes, expand, part, concat, pad, gather, softmax,
    control_flow, shared_weights, epsilon_guard, in_half_precision, quantised_group, *MOTIFS,
)  # fmt: skip


def random_inputs(model, seed):
    numbers, inputs = np.random.default_rng(seed), {}
    for value in model.graph.input:
        declared = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        shape = [dim.dim_value for dim in declared.shape.dim]
        values = numbers.normal(size=shape) if dtype.kind == "f" else numbers.integers(-3, 5, shape)
        inputs[value.name] = np.asarray(values > 0 if dtype.kind == "b" else values, dtype)
    return inputs


def random_model(seed):
    """An onnx.ModelProto with static shapes, of about 3 to 30 nodes."""
    for attempt in range(50):  # at old opsets, ONNX Runtime lacks many types
        model = _drafted(Fuzzer(seed, attempt))
        with suppress(Exception):  # its errors have no common base class
            onnx.checker.check_model(model, full_check=True)
            runtimes.onnxruntime(model)(random_inputs(model, seed))
            return model
    raise AssertionError(f"ONNX Runtime runs no model of seed {seed}")


def _drafted(f):
    shape = [f.pick(*SIZES) for _ in range(f.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4))]
    while math.prod(shape) > MAX_ELEMENTS // 4:
        shape[shape.index(max(shape))] = 3
    if shape and f.chance(0.04):
        shape[f.random.randrange(len(shape))] = 0
    f.values.append(f.input(shape, f.pick(*DTYPES)))
    wanted = f.random.randint(3, 9)
    while len(f.values) < wanted:
        x = f.values[-1] if f.chance(0.75) else f.pick(*f.values)
        before = list(f.inputs), list(f.nodes), dict(f.initializers), list(f.values)
        try:
            y = f.pick(*STEPS)(f, x)
        except (Unsupported, checker.ValidationError, shape_inference.InferenceError):
            f.inputs, f.nodes, f.initializers, f.values = before  # too new for this opset
            continue
        if y is not None and math.prod(y.shape) <= MAX_ELEMENTS:
            f.values.append(y)
    read = {name for node in f.nodes for name in node.input}
    others = [y for y in f.values[1:-1] if y.name not in read or f.chance(0.1)]
    return f.model(*others, f.values[-1])
