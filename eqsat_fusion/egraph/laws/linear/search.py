"""Looks for the cheapest form of a region, one law at a time.

A step is judged only after the same search has run on the operands that it makes. So it may be the
first of many that pay only together: over a Concat, then past a Resize, then into the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from eqsat_fusion.egraph.laws.linear import association, broadcasts, distribution, factoring
from eqsat_fusion.egraph.laws.linear.association import Move
from eqsat_fusion.egraph.laws.linear.building import spanning, unshared, with_children
from eqsat_fusion.egraph.laws.linear.expressions import Expression, Sum
from eqsat_fusion.egraph.store.terms import Refused

MAX_MOVES = 800  # that one pass over a region may try
MAX_NESTING = 40
MAX_DETOUR = 4  # times the cost, that one step may lead to
MAX_SECOND_DETOUR = 2
BEAM = 3  # forms that are no better, from which the second pass takes another step


class LawStep(NamedTuple):
    law: str
    before: Expression
    after: Expression


class Derived(NamedTuple):
    form: Expression
    steps: tuple[LawStep, ...] = ()


def moves(x: Expression, laws: Collection[str], are_equal: factoring.Comparison) -> Iterator[Move]:
    """The steps that these laws allow at the top of x. `are_equal` compares constants by value."""
    forms = [x]
    with suppress(Refused):  # the terms of a sum may have a factor in common at any depth
        forms.append(unshared(x, MAX_NESTING if isinstance(x, Sum) else 1))
    for form in dict.fromkeys(forms):
        found = (broadcasts.moves(form), association.moves(form), distribution.moves(form))
        yield from (
            move for move in chain(*found, factoring.moves(form, are_equal)) if move[0] in laws
        )


def cheapest(
    x: Expression,
    laws: Collection[str],
    is_allowed: Callable[[Expression], bool],
    are_equal: factoring.Comparison,
) -> Derived:
    steps = partial(moves, laws=laws, are_equal=are_equal)
    first = _Pass(steps, is_allowed, beam=0).best(x)
    second = _Pass(steps, is_allowed, BEAM).best(first.form)
    return Derived(second.form, first.steps + second.steps)


class _Pass:
    def __init__(
        self,
        moves: Callable[[Expression], Iterator[Move]],
        is_allowed: Callable[[Expression], bool],
        beam: int,
    ) -> None:
        self._moves, self._is_allowed, self._beam = moves, is_allowed, beam
        self._known: dict[Expression, Derived] = {}
        self._moves_left, self._nesting = MAX_MOVES, 0

    def best(self, x: Expression) -> Derived:
        if x in self._known or x.is_constant or not x.children or self._nesting > MAX_NESTING:
            return self._known.get(x) or Derived(x)
        self._known[x] = Derived(x)  # so that a step which leads back here ends
        self._nesting += 1
        found = self._with_best_operands(Derived(x))
        while (better := self._improved(found)) is not None:
            found = better
        self._nesting -= 1
        self._known[x] = found
        self._known.setdefault(found.form, Derived(found.form))
        return found

    def _with_best_operands(self, given: Derived) -> Derived:
        x = given.form
        operands = [] if x.is_constant else [self.best(child) for child in x.children]
        if not any(operand.steps for operand in operands):
            return given
        try:
            form = with_children(x, [operand.form for operand in operands])
        except Refused:
            return given
        return Derived(form, given.steps + tuple(s for each in operands for s in each.steps))

    def _improved(self, given: Derived) -> Derived | None:
        seen = {given.form}
        near = sorted(self._neighbours(given, seen), key=_cost)
        found = self._better(near, given)
        close = [each for each in near if _cost(each) <= MAX_SECOND_DETOUR * _cost(given)]
        for start in close[: self._beam] if found is None else ():
            found = self._better(list(self._neighbours(start, seen)), found or given) or found
        return found

    def _better(self, forms: list[Derived], given: Derived) -> Derived | None:
        cheaper = sorted((each for each in forms if _cost(each) < _cost(given)), key=_cost)
        return next((each for each in cheaper if self._is_allowed(each.form)), None)

    def _neighbours(self, given: Derived, seen: set[Expression]) -> Iterator[Derived]:
        """The most promising first, since the moves may run out."""
        x, found = given.form, []
        for law, build in islice(self._moves(x), max(0, self._moves_left)):
            self._moves_left -= 1
            with suppress(Refused):
                form = spanning(build(), x.axes)
                if form not in seen and form.cost <= MAX_DETOUR * x.cost:
                    seen.add(form)
                    found.append(Derived(form, (*given.steps, LawStep(law, x, form))))
        return map(self._with_best_operands, sorted(found, key=_cost))


def _cost(derived: Derived) -> float:
    return derived.form.cost
