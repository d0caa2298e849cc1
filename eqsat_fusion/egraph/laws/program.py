"""The one program that the laws work on: the graph as written, with what they have replaced."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS
from eqsat_fusion.egraph.store.terms import ABSENT, Terms
from eqsat_fusion.ir.dims import Dim, nominal

MAX_USERS = 16


class Program:
    """`users` has each live term's readers, once for each operand. An output's reader is ABSENT."""

    def __init__(
        self,
        terms: Terms,
        outputs: Iterable[int],
        sizes: Mapping[str, int],
        names: Mapping[int, str],
        is_question: bool,
    ) -> None:
        self.terms, self.sizes, self.names, self.is_question = terms, sizes, names, is_question
        self.users: dict[int, list[int]] = {}
        self.linear_places: dict[int, list[int]] = {}  # of each op's operands, once asked for
        self._replaced: dict[int, int] = {}
        for output in outputs:
            self._link(output, [ABSENT])
        # A file stores tied weights once, though the graph also holds their Transpose.
        stored = {term: terms[term].constant for term in self.users}
        large = {t: c.leaves() for t, c in stored.items() if c and c.type.size > SMALL_ELEMENTS}
        counts = Counter(leaf for leaves in large.values() for leaf in leaves)
        shared = {leaf for leaf, n in counts.items() if n > 1 and leaf.type.size > SMALL_ELEMENTS}
        self.tied = {term for term, leaves in large.items() if not shared.isdisjoint(leaves)}

    def current(self, term: int) -> int:
        while term in self._replaced:
            term = self._replaced[term]
        return term

    def operands(self, term: int) -> list[int]:
        return [self.current(child) for child in self.terms[term].children]

    def uses(self, term: int) -> int:
        return len(self.users.get(term, ())) or 1

    def few_users(self, term: int) -> list[int]:
        """Its readers, or ABSENT alone if they are too many to rewrite together."""
        return self.users.get(term, []) if self.uses(term) <= MAX_USERS else [ABSENT]

    def extent(self, dims: Iterable[Dim]) -> int:
        """Their product at the nominal sizes."""
        return math.prod(nominal(dim, self.sizes) for dim in dims)

    def replace(self, old: int, new: int) -> list[int]:
        """Let the readers of `old` read `new`. Gives the terms that this brings to life."""
        new = self.current(new)
        if old not in self.users or self._needs(new, old):
            return []
        readers = self.users[old]
        added = self._link(new, readers)
        self._release(old)
        self._replaced[old] = new
        return added

    def _needs(self, new: int, old: int) -> bool:
        """Equal terms stand in for each other, so a new form may read the one that it replaces."""
        reached = [new]
        for term in reached:
            if term not in self.users:
                reached += [x for x in dict.fromkeys(self.operands(term)) if x not in reached]
        return old in reached

    def _link(self, root: int, readers: list[int]) -> list[int]:
        added, pending = [], [(root, readers)]
        while pending:
            term, readers = pending.pop()
            if term not in self.users:
                added.append(term)
                pending += [(operand, [term]) for operand in self.operands(term)]
            self.users.setdefault(term, []).extend(readers)
        return added

    def _release(self, root: int) -> None:
        dead = [root]
        for term in dead:
            del self.users[term]
            for operand in self.operands(term):
                self.users[operand].remove(term)
                if not self.users[operand]:
                    dead.append(operand)
