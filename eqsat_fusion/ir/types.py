"""Element types, broadcasting, and the attributes of ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, call, conflict
from eqsat_fusion.ir.tensor_type import FLOAT8_KINDS, TensorType

BOOL = np.dtype("bool")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")
INT32 = np.dtype("int32")
INT64 = np.dtype("int64")
HALVES = (np.dtype("float16"), np.dtype(ml_dtypes.bfloat16))
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, BOOL)
NIBBLES = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))
FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)
FLOAT8S = tuple(np.dtype(f"float8_{kind}") for kind in FLOAT8_KINDS)
# These only hold quantised values: they are moved and converted, and have no arithmetic.
# Ops on any other element type (strings, complex) stay opaque.
NARROW = (*NIBBLES, FLOAT4, *FLOAT8S)


def bits(dtype: np.dtype) -> int:
    """The stored width of an element. numpy gives a 4-bit one a whole byte."""
    return 4 if dtype in NIBBLES or dtype == FLOAT4 else 8 * dtype.itemsize


def packed_bytes(elements: int, dtype: np.dtype) -> int:
    """With two elements of 4 bits to a byte."""
    return -(-elements * bits(dtype) // 8)


def widened(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic on `dtype` runs in."""
    return FLOAT32 if dtype in HALVES else dtype


class Attrs(Mapping[str, Any]):
    """An op's attributes: immutable, hashable, and equal only if they print alike.

    Comparing the text keeps 0.0 and -0.0 apart and makes NaN equal itself. Values are plain
    Python numbers, strings, None, dimensions, and tuples of those.
    """

    __slots__ = ("_items", "_text")

    def __init__(self, **items: Any) -> None:
        self._items = dict(sorted(items.items()))
        self._text = ", ".join(f"{key}={value!r}" for key, value in self._items.items())

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attrs) and self._text == other._text

    def __repr__(self) -> str:
        return self._text

    def replace(self, **changes: Any) -> Attrs:
        return Attrs(**(self._items | changes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            seen = result[axis]
            if dim == 1 or dim == seen:
                continue
            if isinstance(dim, Symbolic):
                if seen == 1:
                    result[axis] = dim
                elif isinstance(seen, Symbolic):
                    result[axis] = call("broadcast", seen, dim)
            elif seen == 1 or isinstance(seen, Symbolic):
                result[axis] = dim
            else:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise Error(f"shapes {listed} do not broadcast ({seen} against {dim})")
    return tuple(result)


def broadcasts_to(target: Shape, *shapes: Shape) -> bool:
    """Whether the shapes may broadcast against `target` and leave it as it is."""
    shape = broadcast_shapes(target, *shapes)
    return len(shape) == len(target) and not any(map(conflict, shape, target))


def common_dtype(*types: TensorType) -> np.dtype:
    if any(other.dtype != types[0].dtype for other in types):
        listed = " and ".join(str(other.dtype) for other in types)
        raise Error(f"the operands are {listed}, and must have one dtype; add a Cast")
    return types[0].dtype
