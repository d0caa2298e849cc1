"""Handles to constant data, which is read or computed only when it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.tensor_type import TensorType

if TYPE_CHECKING:
    from eqsat_fusion.ir.types import Attrs

# Smaller values are kept once computed. Larger ones are not, so weights are never held twice.
CACHED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Recipe:
    """The op that computes a constant from others; an exporter may write it instead of the data."""

    op: str
    inputs: tuple[Constant, ...]
    attrs: Attrs
    foreign: Any = None  # the `Foreign` behind an op outside the table


@dataclass(eq=False)
class Constant:
    """A tensor that is known before the program runs. Its type is static."""

    type: TensorType
    load: Callable[[], np.ndarray]
    recipe: Recipe | None = None
    source: Any = None  # the file's own tensor, where the data is untouched
    _cached: np.ndarray | None = field(default=None, repr=False)
    is_merged: bool = False  # a law made it to save time, so a file holds it even if it is larger
    # If it has no values, why. Rules then take it for ordinary trained weights.
    absence: str = ""

    @classmethod
    def absent(cls, tensor_type: TensorType, why: str) -> Constant:
        return cls(tensor_type, lambda: np.empty(0), absence=why)

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        return cls(TensorType(array.shape, array.dtype), lambda: array)

    def leaves(self, stops_at_merged: bool = False) -> set[Constant]:
        """The stored tensors that it is computed from. Merged weights may count as stored."""
        pending, seen, found = [self], set(), set()
        while pending:
            if (each := pending.pop()) not in seen:
                seen.add(each)
                if each.recipe is None or (each.is_merged and stops_at_merged):
                    found.add(each)
                else:
                    pending += each.recipe.inputs
        return found

    def value(self) -> np.ndarray:
        """The data. Callers must not write to it."""
        if self.absence:
            raise Error(self.absence)
        if self._cached is not None:
            return self._cached
        array = self.load()
        if array.size <= CACHED_ELEMENTS:
            self._cached = array
        return array


def absence_of(parts: Iterable[Constant | None]) -> str:
    """Why a constant that is made from these has no values; empty if it has."""
    return next((part.absence for part in parts if part and part.absence), "")
