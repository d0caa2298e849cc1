"""The inputs on which the two sides of a rule are compared."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, FLOATS

# Each of these draws is ordinary numbers with a third of them replaced.
SPECIAL = {
    "ordinary": (),
    "simple": (0.0, 1.0, -1.0, 2.0),
    "nan": (np.nan,),
    "large": (100.0, -100.0),
    "extreme": (np.inf, -np.inf, -0.0, 0.0),  # for exact rules alone
    "huge": (1e4, -1e4, 1e9, -1e9, 1e30, -1e30, 1e-9, -1e-9),
}
DRAWS = (*SPECIAL, "literals", "cancelling")
EXACT_DRAWS = ("extreme", "ordinary", "huge")  # once more, with no inexact rule at work
SIDES = (1, 0.99, 1.01, 0.5, 2, -1, -1.01)  # times a literal
SMALL = (0.0, 1.0, -1.0, 2.0, -2.0, 1.0, -1.0)
MAX_INTEGER = 10_000  # so that a product of two does not wrap


def draw(graph: Graph, kind: str, literals: Iterable[float]) -> dict[Tensor, np.ndarray]:
    """`literals` are the rule's own numbers, to which the graph's are added."""
    random = np.random.default_rng(DRAWS.index(kind))
    numbers = sorted({*literals, *_numbers(graph)} - {0}) or [1.0]
    others = [t.constant.value() for n in graph.nodes for t in n.inputs if t.constant is not None]
    inputs = {}
    for tensor in graph.inputs:
        shape, dtype = tensor.type.sizes, tensor.dtype
        values = _ordinary(random, shape, dtype)
        special: Any = None
        if kind == "literals":
            special = random.choice(numbers, shape) * random.choice(SIDES, shape)
        elif kind == "cancelling":
            special = _cancelling(random, shape, numbers, others)
        elif SPECIAL[kind] and dtype in FLOATS:
            special = random.choice(SPECIAL[kind], shape)
        if special is not None and dtype != BOOL:
            is_taken = random.random(shape) < (1 / 3 if kind in SPECIAL else 0.9)
            values = np.where(is_taken & _suits(special, dtype, kind), special, values)
        inputs[tensor] = np.asarray(values).astype(dtype)
        others.append(inputs[tensor])
    return inputs


def can_broadcast(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    return array.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)


def _numbers(graph: Graph) -> list[float]:
    found = [value for node in graph.nodes for value in node.attrs.values() if type(value) is float]
    for constant in (tensor.constant for node in graph.nodes for tensor in node.inputs):
        if constant is not None and constant.type.size == 1:
            found.append(float(constant.value().item()))
    return [value for value in found if math.isfinite(value)]


def _ordinary(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if dtype in FLOATS:
        return random.normal(0, 2, shape)
    if dtype == BOOL:
        return random.random(shape) < 0.5
    return random.integers(1, 10, shape) * random.choice([1, -1 if dtype.kind == "i" else 1], shape)


def _cancelling(
    random: np.random.Generator,
    shape: tuple[int, ...],
    numbers: list[float],
    others: list[np.ndarray],
) -> np.ndarray:
    """Small integers, roots of a · x ± b, and the elements of other tensors with either sign."""
    a, b = (random.choice([*numbers, 1.0], shape) for _ in range(2))
    small = random.choice(SMALL, shape)
    choices = [small, small, b, b / a]
    for other in others:
        if can_broadcast(other, shape):
            choices.append(np.broadcast_to(other.astype(np.float64), shape))
    which = random.integers(len(choices), size=(1, *shape))
    return np.take_along_axis(np.stack(choices), which, 0)[0] * random.choice([1, -1], shape)


def _suits(values: np.ndarray, dtype: np.dtype, kind: str) -> np.ndarray:
    """Where the dtype holds the values. An integer is never 0, since it may be a divisor."""
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return np.isfinite(np.asarray(values).astype(dtype)) | (kind in ("nan", "extreme"))
    limits = np.iinfo(dtype)
    is_held = (values >= max(limits.min, -MAX_INTEGER)) & (values <= min(limits.max, MAX_INTEGER))
    return is_held & (np.abs(values) >= 1)
