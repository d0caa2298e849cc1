"""Decides whether the input model's sensitivity to rounding explains a difference."""

from typing import Any

import numpy as np

from eqsat_fusion.check.comparison import TOLERANCES, Difference, distances
from eqsat_fusion.ir.types import FLOAT32, FLOATS

MARGIN = 3
# A value that rounding alone moves by this share of its size, plus the tensor's, says nothing.
WILD = 0.1
GAP_BITS = 8


class Noise:
    """How far other roundings have moved each element of one output that differs."""

    def __init__(self, difference: Difference) -> None:
        self.expected, self.error, self.fault, self._excess = difference
        self.largest, self.runs = 0.0, 0
        self.is_explained = self.is_chaotic = False
        self.wild_share = 0.0  # of the elements, those that cannot be judged
        self._moved: Any = 0

    @property
    def is_settled(self) -> bool:
        return self.is_explained or self.is_chaotic

    def add(self, rerounded: np.ndarray | None) -> None:
        """Take in the output of one more run."""
        self.runs += 1
        if self.is_settled or not isinstance(self.expected, np.ndarray):
            return
        if rerounded is None or rerounded.shape != self.expected.shape:
            self.largest, self.wild_share = np.inf, 1.0  # its very shape hangs on rounding
            self.is_chaotic = True
        elif self._excess is not None:
            self._moved = np.asarray(np.maximum(self._moved, distances(rerounded, self.expected)))
            self.largest = float(self._moved.max())
            self._judge(self.expected, self._excess, self._moved)
        if self.is_settled:
            self.expected = self._excess = self._moved = None  # they may be large

    def _judge(self, expected: np.ndarray, excess: np.ndarray, moved: np.ndarray) -> None:
        # A NaN or an infinity is excused only in the very place where rounding makes one.
        is_lost = np.isinf(moved)
        sizes = np.nan_to_num(np.abs(expected.astype(moved.dtype)), posinf=0)
        # What is left of a sum that cancels is no chaos.
        floor = TOLERANCES[FLOAT32].floor if expected.dtype in FLOATS else 0
        is_wild = _wild(sizes, moved, floor) & ~is_lost
        calm = ~(is_wild | is_lost)
        self.wild_share = float(np.mean(~calm))
        self.is_chaotic = self.wild_share > 0.5 or bool(
            moved[calm].mean(dtype=float) > WILD * sizes[calm].mean(dtype=float) + floor
        )
        # Another rounding disturbs other elements, so errors are matched by rank, not by place.
        huge = _huge(sizes)
        self.is_explained = all(
            np.all(np.sort(excess[group]) <= MARGIN * np.sort(moved[group]))
            for group in (calm & huge, calm & ~huge)
        ) and bool(excess[is_wild].max(initial=0) <= MARGIN * moved[is_wild].max(initial=0))


def _huge(sizes: np.ndarray) -> np.ndarray:
    """The elements far above all the rest, such as masked logits: their noise is theirs alone."""
    exponents = np.frexp(np.maximum(sizes, 1))[1]
    present = np.flatnonzero(np.bincount(exponents.ravel()))
    below_a_gap = present[:-1][np.diff(present) >= GAP_BITS]
    return np.asarray(exponents > below_a_gap.min(initial=present.max(initial=0)))


def _wild(sizes: np.ndarray, moved: np.ndarray, floor: float) -> np.ndarray:
    """The elements of rows, along any axis, that are mostly noise, such as fully masked ones."""
    limit = WILD * sizes + WILD * (np.median(sizes[sizes > 0]) if sizes.any() else 0) + floor
    is_noisy = moved > limit
    in_noisy_row = is_noisy if moved.size == 1 else np.zeros(moved.shape, bool)
    for axis in (axis for axis, size in enumerate(moved.shape) if size > 1):
        in_noisy_row = in_noisy_row | (is_noisy.mean(axis, keepdims=True) > 0.5)
    return np.asarray(in_noisy_row & (moved > WILD * limit))
