"""Evaluates both sides of each equality that a rule made, and looks for a difference."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from eqsat_fusion.egraph.check.draws import can_broadcast
from eqsat_fusion.egraph.functions.rounding import STEPS
from eqsat_fusion.egraph.language.clauses import Clause
from eqsat_fusion.egraph.store.terms import Term, Terms, tolerance
from eqsat_fusion.ir.evaluate import evaluate_op
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, TensorType

MAX_ORDINARY = 1e7  # with larger values in play, a true rule may overflow
MAX_EXPONENT = 88
MAX_SCALE = 10  # of the values from which the absolute tolerance is taken
TRIALS = 6  # of rounding at random
MARGIN = 4  # times the spread that those trials show
# By name: a description does not say which functions saturate, or how a runtime may round.
SATURATING = ("Exp", "Sigmoid", "Softplus", "Softmax", "Tanh", "Erf")
# IEEE 754 leaves these no freedom, so an exact rule on them keeps every bit.
DETERMINED = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Reciprocal", "Sqrt", "Min", "Max", "Relu")


class _Values:
    """The value of every term, in its own dtype."""

    def __init__(self, terms: Terms, inputs: dict[Tensor, np.ndarray]) -> None:
        self._terms, self._inputs = terms, inputs
        self._known: dict[int, np.ndarray] = {}

    def __getitem__(self, number: int) -> np.ndarray:
        if number not in self._known:
            with np.errstate(all="ignore"):
                self._known[number] = self._computed(self._terms[number])
        return self._known[number]

    def _computed(self, term: Term) -> np.ndarray:
        if term.constant is not None:
            return term.constant.value()
        if term.input is not None:
            return self._inputs[term.input]
        return evaluate_op(term.op or "", term.attrs, self._operands(term))

    def _operands(self, term: Term) -> list[np.ndarray]:
        return [self[child] for child in term.children]


class _Perturbed(_Values):
    """The same in float64, with a random error wherever the term's own dtype could round."""

    def __init__(self, terms: Terms, inputs: dict[Tensor, np.ndarray], seed: int) -> None:
        super().__init__(terms, inputs)
        self._random = np.random.default_rng(seed)

    def _computed(self, term: Term) -> np.ndarray:
        value = super()._computed(term)
        is_given = term.input is not None or (term.constant is not None and not term.rules)
        is_copy = term.kind in (Kind.VIEW, Kind.MOVE)
        if term.type.dtype not in FLOATS:
            return value
        return value.astype(np.float64) if is_given or is_copy else self._rounded(value, term)

    def _operands(self, term: Term) -> list[np.ndarray]:
        operands = super()._operands(term)
        if term.op in DETERMINED or term.type.dtype not in FLOATS or term.op in STEPS:
            return operands
        # A sum or a formula rounds inside too.
        return [self._rounded(x, term) if x.dtype in FLOATS else x for x in operands]

    def _rounded(self, value: np.ndarray, term: Term) -> np.ndarray:
        error = float(ml_dtypes.finfo(term.type.dtype).eps)
        return np.asarray(value * (1 + error * self._random.uniform(-1, 1, value.shape)))


class Evaluation:
    """One example on one draw of its inputs."""

    def __init__(
        self, terms: Terms, inputs: dict[Tensor, np.ndarray], kind: str, is_exact: bool
    ) -> None:
        self._terms, self._inputs, self._kind, self._is_exact = terms, inputs, kind, is_exact
        self._values = _Values(terms, inputs)
        self._trials = [_Perturbed(terms, inputs, seed) for seed in range(TRIALS)]

    def counter_example(self, clause: Clause, old: int, new: int) -> str | None:
        before, after = (self._values[side].astype(np.float64) for side in (old, new))
        with np.errstate(all="ignore"):
            same = self._same(old, new, before, after, clause.error)
        if same.all():
            return None
        at = tuple(map(int, np.argwhere(~same)[0]))
        lines = [
            f"{self._text(old)} is {before[at]:.8g} at {list(at)}",
            f"{self._text(new)} is {after[at]:.8g}",
            *self._input_lines(before.shape, at),
        ]
        return "\n".join(lines)

    def _same(
        self, old: int, new: int, before: np.ndarray, after: np.ndarray, error: float
    ) -> np.ndarray:
        same = (before == after) | (np.isnan(before) & np.isnan(after))
        if not same.all() and not (self._is_exact and self._is_determined):
            limit, is_finite = 5 * tolerance(self._terms[old].type.dtype), np.isfinite(before)
            scale = np.abs(before[is_finite]).clip(max=MAX_SCALE).mean() if is_finite.any() else 0
            allowed = limit * (np.abs(before) + scale) + error
            same |= is_finite & (np.abs(after - before) <= allowed)
            if not same.all() and self._kind != "extreme":
                same |= self._is_rounding(old, new, before, after, allowed)
        if self._kind == "extreme":
            same &= (before != 0) | (after != 0) | (np.signbit(before) == np.signbit(after))
        return same

    def _is_rounding(
        self, old: int, new: int, before: np.ndarray, after: np.ndarray, allowed: np.ndarray
    ) -> np.ndarray:
        """Where the sides differ only as far as their own rounding and range can explain."""
        olds, news = (
            np.stack([trial[side] for trial in self._trials]).astype(np.float64)
            for side in (old, new)
        )
        spread = np.ptp(olds, axis=0) + np.ptp(news, axis=0)
        is_close = np.abs(olds[0] - news[0]) <= allowed + MARGIN * spread
        if not self._is_ordinary:
            return is_close | ~np.isfinite(spread) | ~np.isfinite(before)
        # Next to a pole the trials bound nothing. But the new side must be finite.
        if_finite = (is_close | ~np.isfinite(spread)) & np.isfinite(after)
        # The old side may have overflowed, or cancelled by the luck of its rounding.
        otherwise = np.isfinite(olds).any(0) | (np.isnan(before) & np.isinf(after))
        return np.where(np.isfinite(before), if_finite, otherwise | self._leaves_range)

    @cached_property
    def _is_ordinary(self) -> bool:
        return self._largest <= MAX_ORDINARY and self._kind != "huge"

    @cached_property
    def _leaves_range(self) -> bool:
        """Whether a function could saturate, so that a rule may well mend a NaN."""
        return self._largest >= MAX_EXPONENT and any(t.op in SATURATING for t in self._terms.terms)

    @cached_property
    def _largest(self) -> float:
        constants = [t.constant.value() for t in self._terms.terms if t.constant and not t.rules]
        arrays = (np.abs(a.astype(np.float64)) for a in [*constants, *self._inputs.values()])
        return max(float(sizes[np.isfinite(sizes)].max(initial=0)) for sizes in arrays)

    @cached_property
    def _is_determined(self) -> bool:
        return all(term.op in (None, *DETERMINED) for term in self._terms.terms)

    def _input_lines(self, shape: tuple[int, ...], at: tuple[int, ...]) -> Iterator[str]:
        is_pointwise = all(t.kind is Kind.ELEMENTWISE for t in self._terms.terms if t.op)
        named = {tensor.name: array for tensor, array in self._inputs.items()}
        for number, term in enumerate(self._terms.terms):
            if term.constant is not None and term.value is None and not term.rules:
                named[self._text(number)] = term.constant.value()
        for name, array in named.items():
            shown: Any = np.array2string(array, precision=7, threshold=64).replace("\n", "")
            if is_pointwise and can_broadcast(array, shape):
                shown = f"{np.broadcast_to(array, shape)[at]!s} there"
            yield f"with {name}: {TensorType(array.shape, array.dtype)} = {shown}"

    def _text(self, number: int, depth: int = 5) -> str:
        term = self._terms[number]
        if term.input is not None:
            return term.input.name
        if term.constant is not None:
            return f"c{number}" if term.value is None else f"{term.value:.7g}"
        parts = [self._text(child, depth - 1) if depth else "…" for child in term.children]
        if term.attrs:
            parts.append(repr(term.attrs))
        return f"{term.op}({', '.join(parts)})"
