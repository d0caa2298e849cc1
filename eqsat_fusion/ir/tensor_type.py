"""A tensor's type. Saved native programs need it, and start faster without ml_dtypes."""

import functools
import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from eqsat_fusion.ir.dims import Shape, Symbolic

FLOAT8_KINDS = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
_OF_ML_DTYPES = {
    "bfloat16",
    "int4",
    "uint4",
    "float4_e2m1fn",
    *(f"float8_{k}" for k in FLOAT8_KINDS),
}


@functools.cache
def _is_regular(dtype: np.dtype) -> bool:
    if dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64"):
        return dtype.isnative
    return dtype.name in _OF_ML_DTYPES


@dataclass(frozen=True, slots=True)
class TensorType:
    """A shape and a dtype. Beside opaque ops either may be unknown (None), as for a sequence."""

    known_shape: Shape | None
    known_dtype: np.dtype | None

    @property
    def shape(self) -> Shape:
        assert self.known_shape is not None
        return self.known_shape

    @property
    def dtype(self) -> np.dtype:
        assert self.known_dtype is not None
        return self.known_dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_regular(self) -> bool:
        """Whether ops of the table can take it: a known rank and a dtype of numbers."""
        if self.known_shape is None or self.known_dtype is None:
            return False
        return _is_regular(self.known_dtype)

    @property
    def is_static(self) -> bool:
        return self.known_shape is not None and Symbolic not in map(type, self.known_shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static type."""
        return cast(tuple[int, ...], self.known_shape)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def __str__(self) -> str:
        shape = "?" if self.known_shape is None else ", ".join(map(str, self.known_shape))
        return f"{'?' if self.known_dtype is None else self.known_dtype}[{shape}]"
