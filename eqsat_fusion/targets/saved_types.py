"""Dimensions and types as JSON data, and back."""

import importlib
from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import Call, Symbolic
from eqsat_fusion.ir.tensor_type import TensorType

LARGEST = 1 << 50


def plain(value: Any) -> Any:
    """An attribute or a shape."""
    if isinstance(value, Symbolic):
        return {"terms": plain(value.terms)}
    if isinstance(value, Call):
        return {"call": plain((value.function, value.left, value.right))}
    if isinstance(value, tuple):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def frozen(data: Any) -> Any:
    if isinstance(data, dict):
        return Symbolic(frozen(data["terms"])) if "terms" in data else Call(*frozen(data["call"]))
    return tuple(map(frozen, data)) if isinstance(data, list) else data


def dump_type(tensor_type: TensorType) -> list[Any]:
    dtype = tensor_type.known_dtype
    return [None if dtype is None else str(dtype), plain(tensor_type.known_shape)]


def read_type(data: Any) -> TensorType:
    dtype, shape = data
    if shape is not None:
        shape = tuple(dim if isinstance(dim, Symbolic) else natural(dim) for dim in frozen(shape))
    return TensorType(shape, None if dtype is None else read_dtype(dtype))


def read_dtype(name: Any) -> np.dtype:
    if not isinstance(name, str):
        raise ValueError(f"{name!r} is no dtype")
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # which adds its names, and can take a second
    return np.dtype(name)


def natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= LARGEST:
        raise ValueError(f"{value!r} is no whole number up to 2^50")
    return value
