"""Hands the matches of `by-law` to the laws, and the terms that they make back to the rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from eqsat_fusion.egraph.language.clauses import Clause
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.questions import join_equal_weights
from eqsat_fusion.egraph.laws.stages import Laws
from eqsat_fusion.egraph.proof import names_of
from eqsat_fusion.egraph.store.terms import Terms
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor


class LawRunner:
    """In a question each output is a program by itself, and is brought to a normal form."""

    def __init__(
        self, graph: Graph, terms: Terms, term_of: dict[Tensor, int], is_question: bool
    ) -> None:
        outputs = sorted(terms.outputs)
        self._programs = [
            Program(terms, each, graph.nominal_sizes, names_of(term_of), is_question)
            for each in ([[output] for output in outputs] if is_question else [outputs])
        ]
        self._terms, self._laws = terms, list(map(Laws, self._programs))
        self.clauses: dict[str, Clause] = {}
        # A class matches once, but a law may add an op to it that the others should see.
        self._matched: dict[str, set[int]] = defaultdict(set)

    def facts(self) -> Iterator[tuple[str, list[tuple[int]]]]:
        for laws in self._laws:
            yield from ((name, [(y,) for y in ops]) for name, ops in laws.facts().items())

    def apply(
        self, matches: Iterable[tuple[Clause, str, int]], deadline: float
    ) -> Iterator[tuple[list[Clause], int, int]]:
        """Each equality, with the rules that it took."""
        for clause, law, y in matches:
            self.clauses.setdefault(law, clause)
            self._matched[law].add(y)
        if not any(laws.has_work for laws in self._laws):
            return
        classes = {law: set(map(self._terms.find, ops)) for law, ops in self._matched.items()}
        rules = {law: clause.name for law, clause in self.clauses.items()}
        self._terms.law_rules.update(rules.values())
        for laws in self._laws if classes else ():
            for old, new, used in laws.apply(rules, classes, deadline):
                yield [self.clauses[law] for law in used], old, new
        if len(self._programs) == 2 and "compose" in classes:
            join_equal_weights(self._programs[0], self._programs[1], rules["compose"])
