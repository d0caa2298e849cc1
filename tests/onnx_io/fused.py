"""Models of fused ops as ONNX text. Their inputs are declared, and drawn, by name."""

import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.checks import parsed

# b sequences of s new tokens, p cached and t in all. c is the length of another sequence.
REALS = {
    "q": "b s 64", "k": "b s 32", "v": "b s 32", "qkv": "b s 128", "kk": "b s 64", "vv": "b s 64",
    "q4": "b 4 s 16", "k4": "b 2 s 16", "v4": "b 2 s 16", "ck": "b c 64", "cv": "b c 32",
    "ck4": "b 4 c 16", "cv4": "b 4 c 16", "pk": "b 2 p 16", "pv": "b 2 p 16", "pkk": "b 4 p 16",
    "pvv": "b 4 p 16", "bias": "b 4 s t", "one_bias": "1 1 s t", "head_bias": "4 s t",
    "rows": "s 64", "rowc": "b s 8", "rows8": "b s 8", "buffer_k": "b 2 12 16",
    "buffer_v": "b 2 12 16",
}  # fmt: skip
WEIGHTS = {
    "cos": (40, 8), "sin": (40, 8), "cos4": (40, 4), "sin4": (40, 4), "gamma": (64,),
    "beta": (64,), "offset": (64,), "offsets": (192,), "narrow_offsets": (160,), "sink": (4,),
    "wq": (64, 64), "wk": (64, 32), "wv": (64, 32),
}  # fmt: skip
# As published decoders derive GroupQueryAttention's lengths.
FROM_MASK = """
    one = Constant <value_ints = [1]> ()  second = Constant <value_int = 1> ()
    count = ReduceSum (attention_mask, one)  less = Sub (count, one)  last = Cast <to = 6> (less)
    shape = Shape (attention_mask)  length = Gather (shape, second)  total = Cast <to = 6> (length)
"""


def _others(random, dtype, b, s, p, t, c):
    """The inputs that are no plain reals, each with its axes."""
    ends = random.integers(s if p else 1, t + 1, b)
    ends[0] = t if random.random() < 0.5 else ends[0]
    flags = random.random((b, 1, s, t)) < 0.6
    flags[-1, :, 0] = False
    hidden = random.choice([-np.inf, np.finfo(dtype).min], flags.shape)
    return {
        "attention_mask": ("b t", (np.arange(t) < ends[:, None]).astype("int64")),
        "left": ("b t", (np.arange(t) >= t - ends[:, None]).astype("int32")),
        "ends": ("b", ends.astype("int32")),
        "filled": ("b", random.integers(0, c + 1, b)),
        "given_last": ("b", ends.astype("int32") - 1),
        "given_total": ("", np.array(t, "int32")),
        "flags": ("b 1 s t", flags),
        "pairs": ("b s t", flags[:, 0].astype("int32")),
        "square": ("s t", flags[-1, 0]),
        "added": ("b 1 s t", np.where(flags, 0, hidden).astype(dtype)),
        "ids": ("b s", random.integers(0, 20, (b, s))),
        "first_id": ("1", random.integers(0, 20, 1)),
    }


def drawn(body, dtype, b, s, p, seed=0):
    """For each input that the text names: its axes, and a value."""
    random, sizes = np.random.default_rng(seed), {"b": b, "s": s, "p": p, "t": p + s, "c": 7}
    found = _others(random, dtype, **sizes)
    for name, axes in REALS.items():
        shape = [sizes[axis] if axis in sizes else int(axis) for axis in axes.split()]
        found[name] = axes, random.standard_normal(shape).astype(dtype)
    return {name: entry for name, entry in found.items() if name in _names(body)}


def _names(body):
    return set(re.findall(r"\w+", _whole(body)))


def _whole(body):
    return (FROM_MASK if ", total" in body else "") + body.replace("ort.", "com.microsoft.")


def built(body, inputs, is_symbolic=False, opset=24):
    """Its outputs are those of y, y1, y2 and y3 that the text names."""
    outputs = ", ".join(sorted(_names(body) & {"y", "y1", "y2", "y3"}))
    model = parsed(f"g () => ({outputs}) {{ {_whole(body)} }}", opset)
    model.opset_import.add(domain="com.microsoft", version=1)
    dtype = next(value.dtype for _, value in inputs.values() if value.dtype.kind == "f")
    for name, (axes, value) in inputs.items():
        named = zip(axes.split(), value.shape, strict=True)
        shape = [axis if is_symbolic and axis.isalpha() else size for axis, size in named]
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    random = np.random.default_rng(1)
    for name in sorted(_names(body) & WEIGHTS.keys()):
        value = random.uniform(-1, 1, WEIGHTS[name]) / (4 if name[0] == "w" else 1)
        model.graph.initializer.append(numpy_helper.from_array(value.astype(dtype), name))
    return model


def declare(model, name, *shape):
    """Give an output a type, as exporters do."""
    value = next(value for value in model.graph.output if value.name == name)
    value.CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))


def feed(inputs):
    return {name: value for name, (_, value) in inputs.items()}
