"""Examples made from a rule's own premises, over several dtypes and ways to broadcast."""

import itertools
from collections.abc import Iterable, Iterator

from eqsat_fusion.egraph.check.examples import Example, graph_of, variants
from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.language.clauses import Clause
from eqsat_fusion.egraph.language.sexpr import Expr, calls, head, is_literal, is_number
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.ops import OPS

# The pattern's tensors take these shapes in turn.
SHAPES: tuple[list[tuple[int, ...]], ...] = (
    [(4, 4, 4)],
    [(4, 4)],
    [(2, 4, 4), (4,), (4, 1)],
    [(4, 1), (1, 4)],
    [(4,), (2, 4, 4)],
    [(1, 4, 5, 5), (4, 4, 2, 2), (4,)],
)
# Then one tensor after another takes each of the first shapes, beside others of the second.
ODD_SHAPES: tuple[tuple[int, ...], ...] = ((), (4,), (4, 1))
FULL_SHAPES = ((4, 4, 4), (4, 4))
MAX_TENSORS = 4
DTYPES = ("float32", "int32")
LOGICAL = ("And", "Or", "Xor", "Not")  # by name, like Where: the table lists no operand dtypes
SCALARS = ("3", "-2", "0.25")  # for a (Scalar k) that the rule leaves open
RARE_SCALARS = (0.0, 1.0, -1.0, 1e6, -1e6, 1e-8)
SIDES = (1, 0.99, 1.01, -1)  # times each of the rule's own numbers

# For attributes that it leaves open, taken in turn. A draft that they do not fit is dropped.
ATTRIBUTES: dict[str, list[Expr]] = {
    "perm": [["1", "2", "0"], ["1", "0", "2"], ["0", "2", "1"]],
    "axes": [["0"], ["1"], ["1", "2"]],
    "axis": ["0", "1"],
    "keepdims": ["false", "true"],
    "approximate": ['"tanh"', '"none"'],
    "to": ['"int32"', '"float64"', '"float32"'],
    "min": ["-0.5", "0.25"],
    "max": ["0.75", "3.0"],
    "strides": [["2", "1"], ["1", "1"]],
    **{key: [["1", "1"], ["0", "0"]] for key in ("before", "after")},
    **{key: ["0.375", "1.5"] for key in ("alpha", "beta", "epsilon")},
    **{key: ["true", "false"] for key in ("transA", "transB")},
}


def generated_examples(clause: Clause) -> Iterator[Example]:
    seen = set()
    for draft, is_varied in _drafts(clause):
        try:
            forms = draft.forms()
            graphs = variants(forms) if is_varied else [graph_of(forms)]
        except (Error, TypeError, ValueError, IndexError, OverflowError, RecursionError):
            continue
        if graphs[0].inputs and graphs[0].outputs and str(forms) not in seen:
            seen.add(str(forms))
            yield from (Example(clause.name, None, graph, clause.where) for graph in graphs)


def literals(clause: Clause) -> list[float]:
    """The numbers that a rule is written with."""
    words = (word for part in clause.written for call in calls(list(part)) for word in call)
    return sorted({float(word) for word in words if is_number(word)})


def _drafts(clause: Clause) -> Iterator[tuple["_Draft", bool]]:
    """Each with whether to vary its weights too."""
    for shapes, dtype, turn in itertools.product(SHAPES, DTYPES, range(len(SCALARS))):
        yield _Draft(clause, shapes, dtype, SCALARS[turn:] + SCALARS[:turn], turn), not turn
    for odd in ODD_SHAPES:
        yield _Draft(clause, [odd], DTYPES[0], SCALARS), False
        for full, place in itertools.product(FULL_SHAPES, range(MAX_TENSORS)):
            shapes = [odd if other == place else full for other in range(MAX_TENSORS)]
            yield _Draft(clause, shapes, DTYPES[0], SCALARS), False
    beside = (number * side for number in literals(clause) for side in SIDES)
    for scalar in map(repr, dict.fromkeys([*RARE_SCALARS, *beside])):
        for shapes, scalars in itertools.product(
            (SHAPES[0], SHAPES[-1]), ([scalar, *SCALARS], [SCALARS[0], scalar])
        ):
            yield _Draft(clause, shapes, DTYPES[0], scalars), False


class _Draft:
    def __init__(
        self, clause: Clause, shapes: list, dtype: str, scalars: Iterable[str], turn: int = 0
    ) -> None:
        self._premises, actions = clause.written
        self._shapes, self._dtype = itertools.cycle(shapes), dtype
        self._scalars = itertools.cycle(scalars)
        # The first draft leaves attributes at their usual values.
        self._turns = itertools.count(turn - 1) if turn else None
        self._patterns = [action[1] for action in actions if head(action) == "wherever"]
        self._defined: dict[str, Expr] = {}
        for call in self._premises:
            for name, value in (call[1:], call[:0:-1]) if head(call) == "=" else ():
                if isinstance(name, str) and (head(value) in OPS or is_number(value)):
                    self._defined.setdefault(name, value)
            if head(call) in ("scalar", "number"):
                self._defined[call[1]] = ["Scalar", call[2]]
            if head(call) == "near" and isinstance(call[1], str):
                self._defined[call[1]] = call[2]
        self._lets: dict[str, Expr] = {}

    def forms(self) -> list[Expr]:
        roots = [item for call in self._premises for item in call[1:] if head(item) in OPS]
        outputs = [self._tensor(root) for root in roots + self._patterns]
        return [*(["let", name, value] for name, value in self._lets.items()), *outputs]

    def _tensor(self, expr: Expr, dtype: str | None = None) -> Expr:
        if isinstance(expr, str):
            if is_number(expr):
                return expr
            if expr in self._defined:
                return self._tensor(self._defined[expr], dtype)
            if expr not in self._lets:
                is_constant = ["constant", expr] in calls(self._premises)
                sizes = map(str, next(self._shapes))
                kind = "weights" if is_constant else "input"
                self._lets[expr] = [kind, dtype or self._dtype, *sizes]
            return expr
        if head(expr) == "Scalar":
            if isinstance(expr[1], str) and not is_literal(expr[1]):
                return self._defined.setdefault(expr[1], next(self._scalars))
            return expr[1]
        op, count = expr[0], schema.slots(expr[0]) if expr[0] in OPS else 0
        form = [op]
        for place, operand in enumerate(expr[1 : 1 + count]):
            if head(operand) != "Absent":
                is_truth = op in LOGICAL or (op, place) == ("Where", 0)
                form.append(self._tensor(operand, "bool" if is_truth else None))
        for key, value in zip(
            schema.attribute_sorts(op) if count else (), expr[1 + count :], strict=True
        ):
            if head(value) == "vec-of" or (isinstance(value, str) and is_literal(value)):
                form += [f":{key}", value]
            elif self._turns and isinstance(value, str) and key in ATTRIBUTES and op != "Pad":
                choice = ATTRIBUTES[key][next(self._turns) % len(ATTRIBUTES[key])]
                form += [f":{key}", self._defined.setdefault(value, choice)]
        return form
