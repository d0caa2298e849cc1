"""Attention, norms, and whole encoder layers written as exporters write them."""

import math

from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.ir.tensor import Tensor


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    scores = query @ keys.transpose(0, 1, 3, 2) / math.sqrt(query.type.sizes[-1])
    return ops.softmax(scores + mask) @ values


def _spelled_layer_norm(g: Builder, name: str, x: Tensor) -> Tensor:
    width = x.type.sizes[-1]
    centred = x - ops.reduce_mean(x, -1, keepdims=True)
    deviation = ops.sqrt(ops.reduce_mean(centred**2, -1, keepdims=True) + 1e-5)
    scaled = centred / deviation * g.scale(f"{name}_scale", width)
    return (scaled + g.bias(f"{name}_bias", width)).named(name)


def attention(g: Builder, sequence: int = 256, heads: int = 4) -> None:
    query, keys, values = (g.input(name, (1, heads, sequence, 64)) for name in "qkv")
    g.output("y", _attend(query, keys, values, g.input("mask", (1, 1, 1, sequence))))


def attention_long(g: Builder) -> None:
    attention(g, sequence=2048, heads=1)


def attention_decode(g: Builder) -> None:
    """One new token against a cache of 511, which grows by it."""
    query, key, value = (g.input(name, (1, 4, 1, 64)) for name in "qkv")
    keys = ops.concat([g.input("past_keys", (1, 4, 511, 64)), key], axis=2)
    values = ops.concat([g.input("past_values", (1, 4, 511, 64)), value], axis=2)
    g.output("y", _attend(query, keys, values, g.input("mask", (1, 1, 1, 512))))
    g.output("keys", keys)
    g.output("values", values)


def norm_matmul_gelu(g: Builder) -> None:
    """Rows too long to hold whole, so the product applies the norm's second half as it loads."""
    normed = _spelled_layer_norm(g, "h", g.input("x", (128, 4096)))
    g.output("y", ops.gelu(g.linear("up", normed, 256)))


def matmul_norm_statistics(g: Builder) -> None:
    """The sum is stored for the next residual, so only its statistics are gathered beside it."""
    x, mask = g.input("x", (128, 256)), g.input("mask", (128, 4096), "bool")
    dropped = ops.dropout(g.linear("out", x, 4096), mask, 0.1)
    total = g.output("residual", dropped + g.input("shortcut", (128, 4096)))
    g.output("y", g.linear("up", _spelled_layer_norm(g, "h", total), 256))


def encoder(g: Builder, layers: int = 2, sequence: int = 64, width: int = 128) -> None:
    """BERT's layers."""
    x, mask = g.input("x", (1, sequence, width)), g.input("mask", (1, 1, 1, sequence))
    for layer in range(layers):
        query, keys, values = (
            g.linear(f"{name}{layer}", x, width).reshape(1, sequence, -1, 32).transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        mixed = _attend(query, keys, values, mask).transpose(0, 2, 1, 3).reshape(x.shape)
        x = _spelled_layer_norm(g, f"attended{layer}", g.linear(f"out{layer}", mixed, width) + x)
        h = g.linear(f"up{layer}", x, 4 * width)
        h = (h * (ops.erf(h / math.sqrt(2)) + 1) * 0.5).named(f"gelu{layer}")
        x = _spelled_layer_norm(g, f"layer{layer}", g.linear(f"down{layer}", h, width) + x)
    g.output("y", x)


EXAMPLES = (
    *(attention, attention_long, attention_decode),
    *(norm_matmul_gelu, matmul_norm_statistics, encoder),
)
