"""The order in which the laws take their turns in one round of saturation."""

import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress

from eqsat_fusion.egraph.laws.linear.linearity import linear_inputs
from eqsat_fusion.egraph.laws.linear.regrouping import Regrouping, Rewrite
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.questions import reshaped_early
from eqsat_fusion.egraph.laws.reindexing.repetition import own_repeats, readers, repeated_late
from eqsat_fusion.egraph.laws.reindexing.selection import selected_early, selections
from eqsat_fusion.egraph.store.terms import Refused, require

LINEAR_LAWS = ("commute", "compose", "distribute", "factor")
MAX_ROUNDS = 6  # in which the terms that laws have made are offered to them again
MAX_QUESTION_ROUNDS = 24  # a view sinks past one op in each
_MOVERS = {"select": selected_early, "repeat": repeated_late, "commute": reshaped_early}


class Laws:
    """They work on one program at a time, so that what they make does not multiply."""

    def __init__(self, program: Program) -> None:
        self._program, self._terms = program, program.terms
        self._new, self._offered = list(program.users), dict[str, list[int]]()
        self._regrouping = Regrouping(program)
        self._rounds = 0

    def facts(self) -> dict[str, list[int]]:
        """The ops that the laws have not seen yet, by the table that lists their kind."""
        program, new, self._new = self._program, self._new, []
        is_open = self._rounds < (MAX_QUESTION_ROUNDS if program.is_question else MAX_ROUNDS)
        new = [y for y in sorted(new) if y in program.users and is_open]
        self._offered = {
            "linear-op": [y for y in new if linear_inputs(program, y)],
            "selecting-op": [y for y in new if any(selections(program, y))],
            "repeating-op": [y for y in new if own_repeats(program, y)],
        }
        return self._offered

    @property
    def has_work(self) -> bool:
        return any(self._offered.values())

    def apply(
        self, rules: dict[str, str], matches: Mapping[str, Container[int]], deadline: float
    ) -> Iterator[Rewrite]:
        """For each law, `rules` has the rule's name, and `matches` the classes that it matched."""
        self._rounds += 1
        program, regrouping = self._program, self._regrouping
        regrouping.rules = rules

        def matched(table: str, *laws: str) -> list[int]:
            found = [matches[law] for law in laws if law in matches]
            live = (y for y in self._offered[table] if y in program.users)
            return [y for y in live if any(self._terms.find(y) in each for each in found)]

        def each(roots: deque[int], law: Callable[[int], Iterable[Rewrite]]) -> Iterator[Rewrite]:
            while roots and time.monotonic() < deadline:
                for rewrite in law(y) if (y := roots.popleft()) in program.users else ():
                    self._new += program.replace(rewrite.old, rewrite.new)
                    yield rewrite

        def regrouped(with_shared: bool) -> Iterator[Rewrite]:
            regrouping.roots += self._heads(matched("linear-op", *LINEAR_LAWS))
            return each(regrouping.roots, lambda y: regrouping.regrouped(y, with_shared))

        # Also first, so that a target which prefers to select late still has the regrouped form.
        if self._offered["selecting-op"] or self._offered["repeating-op"]:
            yield from regrouped(with_shared=False)
        pending, seen = deque(matched("selecting-op", "select")[::-1]), len(self._new)
        for rewrite in each(pending, lambda y: self._reindexed("select", rules, y)):
            # Where it came to rest, all readers may now be selections.
            ends = [y for y in self._new[seen:] if any(selections(program, y))]
            pending += (y for end in ends for y in program.few_users(program.operands(end)[0]))
            seen = len(self._new)
            yield rewrite
        repeating = matched("repeating-op", "repeat")
        pending = deque([*repeating, *(y for x in repeating for y in readers(program, x))])
        for rewrite in each(pending, lambda y: self._reindexed("repeat", rules, y)):
            pending += readers(program, program.current(rewrite.new))
            yield rewrite
        yield from each(deque(matched("linear-op", "rows")), regrouping.as_rows)
        yield from regrouped(with_shared=True)
        if program.is_question and "commute" in rules:
            # By name: a Transpose has rules of its own.
            views = (y for y in list(program.users) if self._terms[y].op == "Reshape")
            yield from each(deque(views), lambda y: self._reindexed("commute", rules, y))

    def _reindexed(self, law: str, rules: Mapping[str, str], y: int) -> list[Rewrite]:
        terms = self._terms
        terms.start(rules[law])
        with suppress(Refused), terms.attempt():
            new = _MOVERS[law](self._program, y)
            require(new != y, "it is in that form already")
            terms.union(y, new)
            return [Rewrite(y, new, (law,))]
        return []

    def _heads(self, ops: Iterable[int]) -> Iterator[int]:
        """The last op of each region that these are in."""
        program, seen = self._program, set()
        for y in ops:
            while y not in seen:
                seen.add(y)
                user = program.users[y][0]
                if program.uses(y) > 1 or y not in linear_inputs(program, user):
                    yield y
                else:
                    y = user
