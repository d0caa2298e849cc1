"""Carries out the actions of the matches that egglog found."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions import FUNCTIONS
from eqsat_fusion.egraph.functions.rounding import regular
from eqsat_fusion.egraph.functions.views import ROW_OPS
from eqsat_fusion.egraph.language.clauses import Clause, Effect, signature
from eqsat_fusion.egraph.runtime.wherever import PatternSearch
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Terms, require
from eqsat_fusion.ir.types import FLOATS, TensorType

FORMULA_DEPTH = 10

Pairs = list[tuple[int, int]]


def apply_match(terms: Terms, clause: Clause, effect: Effect, row: Sequence[Any]) -> Pairs:
    """Make the two sides equal and return them, or raise Refused and leave nothing behind."""
    cells = zip(row, effect.output.sorts, strict=True)
    tensors = [cell for cell, sort in cells if sort == TENSOR and cell != ABSENT]
    if not tensors or not terms[tensors[0]].type.is_regular:
        raise Refused("the match names no tensor of a known type")
    terms.start(clause.name)
    _rely_on_premises(terms, effect, row, set(tensors))
    like = terms[tensors[0]].type
    if effect.action == "wherever":
        return _apply_wherever(terms, effect, row, like)
    with terms.attempt():
        left, right = (build(terms, side, row, like) for side in effect.templates)
        terms.union(left, right)
    return [(left, right)]


def _apply_wherever(terms: Terms, effect: Effect, row: Sequence[Any], like: TensorType) -> Pairs:
    require(like.dtype in FLOATS, "the laws of sums and products are for real numbers")
    search = PatternSearch(terms, effect.templates[0], row)
    for inner in sorted(terms.recognised.intersection(terms.members(search.atoms[-1]))):
        terms.rely_on(inner)  # a Sigmoid written out
    pairs = []
    for place, quotient, remainder in search.places():
        with suppress(Refused), terms.attempt():
            core = build(terms, effect.templates[1], row, like)
            # A runtime's Sigmoid is 0 where 1 / (1 + exp(u)) is merely small.
            if terms[core].op not in ROW_OPS or remainder:
                regular(terms, place)
            result = search.rebuilt(core, quotient, remainder, place)
            terms.union(place, result)
            terms.recognised.add(core)
            pairs.append((place, result))
    require(pairs, "no sum or product holds the pattern")
    terms.explained |= search.climbed
    level, argument = search.atoms[1:], search.atoms[0]
    for _ in range(FORMULA_DEPTH):
        level = [term for term in dict.fromkeys(map(terms.find, level)) if term != argument]
        terms.explained.update(level)
        level = [child for term in level for child in terms[term].children]
    return pairs


def build(terms: Terms, template: Any, row: Sequence[Any], like: TensorType) -> Any:
    """The template's value. A scalar takes the dtype of the operand beside it, else of `like`."""
    if isinstance(template, int):
        return row[template]
    name, *arguments = template
    if name == "Absent":
        return ABSENT
    if name == "Scalar":
        return terms.scalar(build(terms, arguments[0], row, like), like.dtype)
    values: list[Any] = [None] * len(arguments)
    sorts = signature(name) or ()
    for place in sorted(range(len(arguments)), key=lambda place: _is_scalar(arguments[place])):
        beside = [
            terms[v].type for v, sort in zip(values, sorts, strict=True) if v and sort == TENSOR
        ]
        # By name: the table does not say that Where's first operand has a dtype of its own.
        is_led = _is_scalar(arguments[place]) and beside and name != "Where"
        values[place] = build(terms, arguments[place], row, beside[0] if is_led else like)
    if name in FUNCTIONS:
        return FUNCTIONS[name].call(terms, *values)
    operands, first = values[: schema.slots(name)], terms[values[0]].type
    if not first.is_regular:
        raise Refused(f"the first operand of {name} is absent")
    return terms.add(name, schema.attributes(name, values[len(operands) :], first), operands)


def _is_scalar(template: Any) -> bool:
    return isinstance(template, tuple) and template[0] == "Scalar"


def _rely_on_premises(terms: Terms, effect: Effect, row: Sequence[Any], tensors: set[int]) -> None:
    """A row names classes. The e-nodes that it matched are those that read others of them."""
    for column, op in effect.matched:
        members = [m for m in terms.members(row[column]) if op in (None, terms[m].op)]
        linked = [m for m in members if not tensors.isdisjoint(map(terms.find, terms[m].children))]
        for member in linked or members[: op is not None]:
            terms.rely_on(member)
