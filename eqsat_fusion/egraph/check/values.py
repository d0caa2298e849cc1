"""Evaluates both sides of each equality that a rule made, and looks for a difference."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from eqsat_fusion.egraph.clauses import Clause
from eqsat_fusion.egraph.terms import Terms, tolerance
from eqsat_fusion.ir.evaluate import evaluate_op
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, FLOATS

# Each draw is ordinary numbers with a third of them replaced by these.
DRAWS = {
    "ordinary": (),
    "simple": (0.0, 1.0, -1.0, 2.0),
    "nan": (np.nan,),
    "large": (100.0, -100.0),  # the new form must stay finite where the old one does
    "extreme": (np.inf, -np.inf, -0.0, 0.0),  # for exact rules alone
}


def draw(graph: Graph, kind: str) -> dict[Tensor, np.ndarray]:
    random = np.random.default_rng(list(DRAWS).index(kind))
    inputs = {}
    values: np.ndarray
    for tensor in graph.inputs:
        shape, dtype = tensor.type.sizes, tensor.dtype
        if dtype in FLOATS:
            values = random.normal(0, 2, shape)
            if DRAWS[kind]:
                special = random.choice(DRAWS[kind], shape)
                values = np.where(random.random(shape) < 1 / 3, special, values)
        elif dtype == BOOL:
            values = random.random(shape) < 0.5
        else:
            signs = random.choice([1, -1 if dtype.kind == "i" else 1], shape)
            values = random.integers(1, 10, shape) * signs
        inputs[tensor] = np.asarray(values).astype(dtype)
    return inputs


class Evaluation:
    def __init__(self, terms: Terms, inputs: dict[Tensor, np.ndarray]) -> None:
        self._terms, self._inputs = terms, inputs
        self._values: list[np.ndarray] = [np.zeros(())]

    def value(self, number: int) -> np.ndarray:
        for term in self._terms.terms[len(self._values) : number + 1]:
            if term.constant is not None:
                self._values.append(term.constant.value())
            elif term.input is not None:
                self._values.append(self._inputs[term.input])
            else:
                operands = [self._values[child] for child in term.children]
                self._values.append(evaluate_op(term.op or "", term.attrs, operands))
        return self._values[number]

    def counter_example(self, clause: Clause, old: int, new: int, kind: str) -> str | None:
        before, after = (self.value(side).astype(np.float64) for side in (old, new))
        limit = 5 * tolerance(self._terms[old].type.dtype)
        with np.errstate(all="ignore"):
            scale = np.abs(before[np.isfinite(before)]).mean() if np.isfinite(before).any() else 0
            same = np.isclose(after, before, limit, limit * scale + clause.error, equal_nan=True)
        if kind == "large":
            same = np.isfinite(after) | ~np.isfinite(before)
        if kind == "extreme":
            same &= (before != 0) | (after != 0) | (np.signbit(before) == np.signbit(after))
        if same.all():
            return None
        at = tuple(map(int, np.argwhere(~same)[0]))
        lines = [
            f"{self._text(old)} is {before[at]:.7g} at {list(at)}",
            f"{self._text(new)} is {after[at]:.7g}",
            *self._input_lines(before.shape, at),
        ]
        return "\n".join(lines)

    def _input_lines(self, shape: tuple[int, ...], at: tuple[int, ...]) -> Iterator[str]:
        is_pointwise = all(OPS[t.op].kind is Kind.ELEMENTWISE for t in self._terms.terms if t.op)
        for tensor, array in self._inputs.items():
            shown: Any = np.array2string(array, precision=7, threshold=64).replace("\n", "")
            fits = array.ndim <= len(shape) and all(
                size in (1, full)
                for size, full in zip(array.shape[::-1], shape[::-1], strict=False)
            )
            if is_pointwise and fits:
                shown = f"{np.broadcast_to(array, shape)[at]!s} there"
            yield f"with {tensor.name}: {tensor.type} = {shown}"

    def _text(self, number: int, depth: int = 5) -> str:
        term = self._terms[number]
        if term.input is not None:
            return term.input.name
        if term.constant is not None:
            return str(term.type) if term.value is None else f"{term.value:.7g}"
        parts = [self._text(child, depth - 1) if depth else "…" for child in term.children]
        return f"{term.op}({', '.join(parts + [repr(term.attrs)] * bool(term.attrs))})"
