"""The primitives that bodies and reducers are written in, on numpy arrays.

A code generator supplies an object with the same names. They also use Python's operators.
"""

import math

import numpy as np
from numpy import (
    absolute,
    ceil,
    cos,
    exp,
    floor,
    fmod,
    isnan,
    log,
    log1p,
    logical_not,
    maximum,
    minimum,
    mod,
    rint,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)

__all__ = [
    "absolute", "cast", "ceil", "constant", "cos", "divide", "erf", "exp", "floor", "fmod", "isnan",
    "log", "log1p", "logical_not", "maximum", "minimum", "mod", "power", "rint", "rounded", "sign",
    "sin", "sqrt", "tanh", "where",
]  # fmt: skip


def erf(x: np.ndarray) -> np.ndarray:
    x = np.asarray(x)
    values = np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """ONNX's Div: integers truncate toward zero."""
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind == "f":
        return np.power(base, exponent.astype(base.dtype))
    if exponent.dtype.kind == "f" or np.any(exponent < 0):
        return np.power(base.astype(np.float64), exponent)
    return np.power(base, exponent.astype(base.dtype))


def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(x).astype(dtype)


constant = rounded = cast
