"""A small decoder with a cache and grouped heads, spelled as exporters spell it."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.cpu.plans import weights

LOWEST = np.finfo("float32").min
_TEXT = """
<ir_version: 9, opset_import: ["": 18]>
decoder (float[b, n, 128] x, float[b, 1, n, total] mask,
         float[b, 2, past, 32] "past_key_values.key", float[b, 2, past, 32] "past_key_values.value")
    => (float[b, n, 128] y, float[b, 2, all, 32] "present.key",
        float[b, 2, all, 32] "present.value")
<int64[4] apart = {0, 0, -1, 32}, int64[1] third = {2}, int64[5] twice = {1, 1, 2, 1, 1},
 int64[4] heads = {0, 4, -1, 32}, int64[3] joined = {0, 0, 128}, float scale = {0.25}>
"""


def decoder():
    lines = []
    for name in "qkv":
        lines += [
            f"{name}_flat = MatMul(x, w{name})",
            f"{name}_apart = Reshape({name}_flat, apart)",
            f"{name} = Transpose <perm = [0, 2, 1, 3]> ({name}_apart)",
        ]
    for name, kind in (("k", "key"), ("v", "value")):
        lines += [
            f'"present.{kind}" = Concat <axis = 2> ("past_key_values.{kind}", {name})',
            f'{name}_single = Unsqueeze("present.{kind}", third)',
            f"{name}_double = Expand({name}_single, twice)",
            f"{name}_all = Reshape({name}_double, heads)",
        ]
    lines += [
        "k_turned = Transpose <perm = [0, 1, 3, 2]> (k_all)",
        "scores = MatMul(q, k_turned)",
        "scaled = Mul(scores, scale)",
        "masked = Add(scaled, mask)",
        "shares = Softmax <axis = -1> (masked)",
        "sums = MatMul(shares, v_all)",
        "rows = Transpose <perm = [0, 2, 1, 3]> (sums)",
        "mixed = Reshape(rows, joined)",
        "y = MatMul(mixed, wo)",
    ]
    model = onnx.parser.parse_model(_TEXT + "{" + "\n".join(lines) + "}")
    for seed, (name, columns) in enumerate({"wq": 128, "wk": 64, "wv": 64, "wo": 128}.items()):
        model.graph.initializer.append(
            numpy_helper.from_array(weights(128, columns, seed=seed), name)
        )
    return model


def causal_mask(count, past, padding=(0,), fill=LOWEST):
    """For `count` new tokens. Each sequence starts with its `padding`."""
    keys, queries = np.arange(past + count), np.arange(past, past + count)[:, None]
    sees = (keys <= queries) & (keys >= np.array(padding)[:, None, None, None])
    return np.where(sees, np.float32(0), np.float32(fill))
