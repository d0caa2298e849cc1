"""Which tensors are never negative. A sum of such terms cannot cancel, whatever its order.

By name: a description does not give the range of its body.
"""

import math

from eqsat_fusion.egraph.functions.rounding import POSITIVE, singular_uses
from eqsat_fusion.egraph.laws.descriptions import application, linear_operands
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.ir.ops import Kind

NEVER_NEGATIVE = (*POSITIVE, "Abs", "HardSigmoid", "Relu", "Sqrt", "ReduceL1", "ReduceL2")
SINGULAR_AT_ZERO = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")
MAX_DEPTH = 24


class Signs:
    def __init__(self, program: Program) -> None:
        self._program, self._known = program, dict[int, float]()

    def is_only_near_zero_singular(self, y: int) -> bool:
        """Whether all the divisors, Logs and roots that y reaches are never negative."""
        uses = singular_uses(self._program.terms, y)
        return all(node.op in SINGULAR_AT_ZERO and self.least(x) >= 0 for x, node in uses)

    def cannot_cancel(self, term: int) -> bool:
        """Whether it only adds and multiplies what is never negative."""
        node, operands = self._program.terms[term], self._program.operands(term)
        is_sum = node.kind is not None and _keeps_signs(node.op or "", node.kind)
        return is_sum and all(self.least(operand) >= 0 for operand in operands)

    def least(self, term: int, depth: int = MAX_DEPTH) -> float:
        """A lower bound."""
        if term not in self._known:
            self._known[term] = self._bound(term, depth - 1) if depth else -math.inf
        return self._known[term]

    def _bound(self, term: int, depth: int) -> float:
        terms = self._program.terms
        node, applied = terms[term], application(terms, term)
        if node.constant and not node.constant.absence and node.type.is_regular and node.type.size:
            return float(node.constant.value().min())
        if applied is None:
            return -math.inf
        operands = self._program.operands(term)
        is_square = node.op == "Pow" and terms[operands[1]].value == 2
        if node.op in NEVER_NEGATIVE or is_square or (node.op == "Mul" and len({*operands}) == 1):
            return 0
        if node.op == "Elu":
            return min(0, -node.attrs["alpha"])
        if node.op == "Clip":
            low, high = node.attrs["min"], node.attrs["max"]
            bound = max(self.least(operands[0], depth), -math.inf if low is None else low)
            return bound if high is None else min(bound, high)
        if node.op in ("Add", "Max"):
            bounds = [self.least(operand, depth) for operand in operands]
            return sum(bounds) if node.op == "Add" else max(bounds)
        if not linear_operands(applied) or not _keeps_signs(applied.op, applied.kind):
            return -math.inf
        operands = operands[:1] if applied.kind is Kind.GATHER else operands
        return 0 if all(self.least(operand, depth) >= 0 for operand in operands) else -math.inf


def _keeps_signs(op: str, kind: Kind) -> bool:
    """Whether a linear op only adds and multiplies."""
    adds = op in ("Add", "Mul", "Div", "MatMul", "Conv", "ReduceSum", "ReduceMean")
    return adds or kind in (Kind.VIEW, Kind.MOVE, Kind.GATHER, Kind.WINDOW)
