"""Turns one written rule into the rule that egglog runs.

egglog does the matching. An action that builds tensors is not run there: its bindings go to a
table of their own, and `apply.py` builds the terms, because only Python knows types and weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions import FUNCTIONS
from eqsat_fusion.egraph.language.sexpr import (
    Expr,
    calls,
    head,
    is_literal,
    is_number,
    render,
    substitute,
)
from eqsat_fusion.egraph.store.polynomial import ARITHMETIC
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.ops import OPS

FACTS = "fact-rules"  # run to a fixed point before each round of the others
EQUATIONS = "equation-rules"
EQUATING = ("union", "wherever", "by-law")

Tables = Mapping[str, list[Expr]]  # that rule files declare, with the sorts of their columns


class Output(NamedTuple):
    table: str
    sorts: tuple[str, ...]


class Effect(NamedTuple):
    """An action for Python. In its templates an int is a column, and a tuple is a call."""

    action: str
    output: Output
    templates: tuple[Any, ...]
    matched: tuple[tuple[int, str | None], ...]  # each e-node of the premises: its column and op


@dataclass(eq=False)
class Clause:
    """One `rule` or `rewrite`. Several may share a name."""

    name: str
    label: str
    path: str
    line: int
    is_shipped: bool
    error: float  # the most by which an approximate rule changes a value
    written: tuple[list[Expr], list[Expr]]  # the premises and the actions, as in the file
    premises: list[Expr] = field(default_factory=list)
    actions: list[Expr] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def ruleset(self) -> str:
        return EQUATIONS if any(effect.action in EQUATING for effect in self.effects) else FACTS

    def text(self, key: str) -> str:
        tables = "".join(
            f"(relation {table} ({' '.join(sorts).replace(TENSOR, 'i64')}))"
            for table, sorts in (effect.output for effect in self.effects)
        )
        rule = f"{render(self.premises)} {render(self.actions)}"
        return f'{tables} (rule {rule} :ruleset {self.ruleset} :name "{key}")'


_numbers = itertools.count()


def signature(name: str | None) -> tuple[str, ...] | None:
    """The argument sorts of an op or a function that builds terms."""
    if name in FUNCTIONS:
        return FUNCTIONS[name].sorts
    table = schema.table(name) if name in OPS else None
    return table.columns if table else {"Scalar": ("f64",), "Absent": ()}.get(name or "")


def translate(clause: Clause, tables: Tables) -> None:
    """Fill in the clause."""
    premises, actions = clause.written
    for premise in map(_marked, premises):
        clause.premises.append(_pattern(premise, None, clause))
    bound: dict[str, Expr] = {}
    for action in map(_marked, actions):
        if head(action) == "let" and len(action) == 3 and isinstance(action[1], str):
            bound[action[1]] = substitute(action[2], bound)
            continue
        action = substitute(action, bound)
        if head(action) in EQUATING:
            _add_effect(clause, action, TENSOR, tables)
        elif head(action) in schema.FUSION_RESULTS:
            _add_effect(clause, action, "i64", tables)
        elif built := [call[0] for call in calls(action) if signature(call[0])]:
            raise Error(
                f"{clause.where}: only `union` and `wherever` may build a tensor, as {built[0]} "
                "does here; to name one that exists, match it among the premises"
            )
        else:
            clause.actions.append(action)

    def mentioned(exprs: list[Expr]) -> frozenset[str]:
        names = {call[0] for expr in exprs for call in calls(expr)}
        return frozenset(name for name in names if name in tables or schema.table(name))

    clause.reads, clause.writes = mentioned(clause.premises), mentioned(clause.actions)


def _marked(expr: Expr) -> Expr:
    """With "?" before each variable: egglog refuses one that is named like a table."""
    if isinstance(expr, list):
        return [*expr[:1], *map(_marked, expr[1:])]
    return expr if is_literal(expr) or expr[0] in "?_" else f"?{expr}"


def _pattern(expr: Expr, sort: str | None, clause: Clause) -> Expr:
    """The premise with `near`, `Scalar` and numbers written out, and each inner op named."""
    if sort == TENSOR and (is_number(expr) or head(expr) == "Scalar"):
        tensor, value = f"tensor-{next(_numbers)}", f"value-{next(_numbers)}"
        if head(expr):
            clause.premises.append(["scalar", tensor, _pattern(expr[1], "f64", clause)])
        else:
            clause.premises += [["scalar", tensor, value], _near(value, _float(expr), tensor)]
        return tensor
    if isinstance(expr, str):
        return _float(expr) if sort == "f64" and is_number(expr) else expr
    if head(expr) == "near":
        return _near(*expr[1:])
    sorts: Any = signature(head(expr)) or [None] * len(expr[1:])
    call = [*expr[:1], *(_pattern(*pair, clause) for pair in zip(expr[1:], sorts, strict=True))]
    is_definition = head(call) == "=" and len(call) == 3 and isinstance(call[1], str)
    for place in () if is_definition else range(1, len(call)):
        if head(call[place]) in OPS:
            clause.premises.append(["=", f"tensor-{next(_numbers)}", call[place]])
            call[place] = clause.premises[-1][1]
    return _with_axes_counted(call, clause) if head(call) in OPS else call


def _with_axes_counted(call: list[Expr], clause: Clause) -> Expr:
    """An op's pattern, with each negative axis as a variable that premises tie to the rank."""
    keys = schema.attribute_sorts(call[0])
    for place, key in enumerate(keys, 1 + schema.slots(call[0])):
        is_list = head(call[place]) == "vec-of"
        axes = call[place][1:] if is_list else [call[place]]
        is_axis = key in schema.AXIS_ATTRIBUTES and is_list == (keys[key] == "Ints")
        if not is_axis or not any(map(_is_negative, axes)):
            continue
        if key == "axes" and all(map(is_number, axes)):
            axes = sorted(axes, key=lambda axis: (_is_negative(axis), float(axis)))
        call[1] = f"tensor-{next(_numbers)}" if call[1][0] == "_" else call[1]
        rank, call[place] = f"rank-{next(_numbers)}", f"axes-{next(_numbers)}"
        counted = [["+", rank, axis] if _is_negative(axis) else axis for axis in axes]
        value = ["vec-of", *counted] if is_list else counted[0]
        clause.premises += [["=", rank, ["rank", call[1]]], ["=", call[place], value]]
    return call


def _is_negative(word: Expr) -> bool:
    return is_number(word) and float(word) < 0


def _float(number: str) -> str:
    return repr(float(number))


def _near(value: Expr, wanted: Expr, tensor: Expr) -> Expr:
    size = repr(abs(float(wanted))) if is_number(wanted) else ["abs", wanted]
    return ["<=", ["abs", ["-", value, wanted]], ["*", ["tolerance", tensor], size]]


def _add_effect(clause: Clause, action: Expr, sort: str, tables: Tables) -> None:
    columns: dict[tuple[str, str], int] = {}
    if action[0] == "wherever":
        for name in (call[0] for call in calls(action[1])):
            if signature(name) is not None and name not in (*ARITHMETIC, "Scalar"):
                raise Error(
                    f"{clause.where}: the pattern of `wherever` may use only "
                    f"{', '.join(ARITHMETIC)}; match {name} among the premises"
                )

    def template(expr: Expr, sort: str) -> Any:
        if sort == TENSOR and is_number(expr):
            expr = ["Scalar", expr]
        sorts = signature(head(expr))
        if sorts is not None:
            return (expr[0], *(template(*pair) for pair in zip(expr[1:], sorts, strict=True)))
        text = _float(expr) if sort == "f64" and is_number(expr) else render(expr)
        return columns.setdefault((text, sort), len(columns))

    sorts = ("String" if action[0] in ("by-law", "by-algorithm") else sort, sort)
    templates = tuple(template(*pair) for pair in zip(action[1:], sorts, strict=True))
    if action[0] == "wherever" and not _names_a_tensor(templates[0]):
        raise Error(f"{clause.where}: the pattern of `wherever` holds no tensor; name one")
    matched = tuple(
        (columns.setdefault((name, TENSOR), len(columns)), op)
        for name, op in _matched(clause, tables)
    )
    cells = []
    for text, column_sort in columns:
        if column_sort == TENSOR:
            cells.append(f"id-{next(_numbers)}")
            clause.premises.append(["=", cells[-1], ["term-id", text]])
        else:
            cells.append(text)
    output = Output(f"effect-{next(_numbers)}", tuple(sort for _, sort in columns))
    clause.actions.append([output.table, *cells])
    clause.effects.append(Effect(action[0], output, templates, matched))


def _matched(clause: Clause, tables: Tables) -> Iterator[tuple[str, str | None]]:
    """The variables that stand for e-nodes, with their ops where the premises give them."""
    for premise in list(clause.premises):
        if premise[0] == "=" and head(premise[-1]) in OPS:
            yield premise[1], premise[-1][0]
        elif clause.label == "exact" and premise[0] in tables:
            # Its fact may be about a form that an inexact rule made, which must be named too.
            for cell, sort in zip(premise[1:], tables[premise[0]], strict=False):
                if sort == TENSOR and isinstance(cell, str) and cell.startswith("?"):
                    yield cell, None


def _names_a_tensor(template: Any) -> bool:
    if isinstance(template, int):
        return True
    return template[0] != "Scalar" and any(map(_names_a_tensor, template[1:]))
