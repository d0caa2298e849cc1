import math

import numpy as np

import eqsat_fusion as ef

HOSTILE = '</script><b>"x'


def spelled_gelu(name="h"):
    graph = ef.Graph(name)
    x = graph.input("x", (64, 64))
    h = (x @ graph.constant(f"{name}w", np.eye(64, dtype="float32"))).named(name)
    graph.output("y", h * (ef.ops.erf(h / math.sqrt(2)) + 1) * 0.5)
    return graph


def chain(length):
    graph = ef.Graph("chain")
    value = graph.input("x", (8, 8))
    for number in range(length):
        value = ef.ops.tanh(value).named(f"t{number}")
    graph.output("y", value)
    return graph
