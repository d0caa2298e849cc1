"""Matrix products and what fuses around them."""

import math

from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder


def mlp(g: Builder) -> None:
    x = g.input("x", (128, 128))
    w1, w2, w3 = (g.random_weight(name, 128, 128) for name in ("w1", "w2", "w3"))
    h1 = ops.relu(x @ w1).named("h1")
    h2 = ops.relu(h1 @ w2).named("h2")
    g.output("y", h2 @ w3)


def matmul_relu(g: Builder) -> None:
    g.output("y", ops.relu(g.input("x", (128, 256)) @ g.random_weight("w", 256, 256)))


def matmul_silu(g: Builder) -> None:
    h = (g.input("x", (128, 256)) @ g.random_weight("w", 256, 256)).named("h")
    g.output("y", h * ops.sigmoid(h))


def softmax_dropout(g: Builder) -> None:
    x, mask = g.input("x", (256, 256)), g.input("mask", (256, 256), "bool")
    g.output("y", ops.dropout(ops.softmax(x).named("p"), mask, 0.1))


def lstm_cell(g: Builder) -> None:
    x, h, c = (g.input(name, (64, 128)) for name in ("x", "h", "c"))
    gates = (g.linear("input", x, 512) + h @ g.random_weight("recurrent", 128, 512)).named("gates")
    entering, keeping, candidate, leaving = ops.split(gates, 4, axis=1)
    memory = ops.sigmoid(keeping) * c + ops.sigmoid(entering) * ops.tanh(candidate)
    g.output("next_h", ops.sigmoid(leaving) * ops.tanh(memory))
    g.output("next_c", memory)


def matmul_transpose(g: Builder) -> None:
    h = (g.input("x", (128, 256)) @ g.random_weight("w", 256, 256)).named("h")
    g.output("y", h.reshape(128, 4, 64).transpose(1, 0, 2))


def matmul_chain(g: Builder) -> None:
    h = ops.gelu(g.linear("up", g.input("x", (512, 64)), 256)).named("h")
    g.output("y", g.linear("down", h, 64))


def gelu(g: Builder) -> None:
    """The erf form, distributed: ½·x + ½·x·erf(x / √2)."""
    x = g.input("x", (512, 2048))
    half = 0.5 * x
    g.output("y", half + half * ops.erf(x / math.sqrt(2)))


def rms_norm(g: Builder) -> None:
    """With a Reciprocal, as Llama is exported."""
    x = g.input("x", (512, 2048))
    mean_square = ops.reduce_mean(x**2, -1, keepdims=True)
    g.output("y", g.scale("scale", 2048) * (x * ops.reciprocal(ops.sqrt(mean_square + 1e-6))))


def cheap_producer(g: Builder) -> None:
    """Two products read one scaled input, and each scales it again."""
    shared = ops.relu(g.input("x", (512, 256)) * 0.5).named("shared")
    g.output("a", shared @ g.input("left", (256, 32)))
    g.output("b", shared.T @ g.input("right", (512, 32)))


def expensive_producer(g: Builder) -> None:
    """The same two products read a large product, which is stored once."""
    shared = ops.relu(g.input("x", (512, 1024)) @ g.random_weight("w", 1024, 256)).named("shared")
    g.output("a", shared @ g.input("left", (256, 32)))
    g.output("b", shared.T @ g.input("right", (512, 32)))


EXAMPLES = (
    *(mlp, matmul_relu, matmul_silu, softmax_dropout, lstm_cell, matmul_transpose, matmul_chain),
    *(gelu, rms_norm, cheap_producer, expensive_producer),
)
