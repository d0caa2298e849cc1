"""The chain of rules from one term to an equal one."""

from collections.abc import Iterator

from eqsat_fusion.egraph.normal_forms import have_one_normal_form
from eqsat_fusion.egraph.snapshot import Snapshot
from eqsat_fusion.egraph.store.reasons import Reason, Step
from eqsat_fusion.ir.tensor import Tensor

SHOWN_DEPTH = 6  # of ops whose results have no name
MAX_NESTING = 100  # of proofs within proofs; deeper ones give their rules alone
SUMS_AND_PRODUCTS = "polynomials"  # the rule that stands for their laws


def prove(snapshot: Snapshot, one: Tensor, other: Tensor) -> list[Step] | None:
    """None if the rules do not connect the two."""
    classes = [snapshot.class_of[tensor] for tensor in (one, other)]
    a, b = (snapshot.term_of[tensor] for tensor in (one, other))
    if classes[0] == classes[1]:
        return steps_between(snapshot, a, b)
    if not have_one_normal_form(snapshot, *classes):
        return None
    proof = _Proof(snapshot)
    return [Step(SUMS_AND_PRODUCTS, proof.text(a), proof.text(b))]


def steps_between(snapshot: Snapshot, a: int, b: int) -> list[Step]:
    """For two terms of one class."""
    return list(_Proof(snapshot).steps(a, b, 0))


class _Proof:
    def __init__(self, snapshot: Snapshot) -> None:
        self._terms, self._shown = snapshot.terms, set[tuple[int, int]]()
        self._names = names_of(snapshot.term_of)

    def steps(self, a: int, b: int, nesting: int) -> Iterator[Step]:
        for start, reason in self._terms.reasons.path(a, b):
            if reason.sides in self._shown:
                continue
            self._shown.add(reason.sides)
            steps = list(self._of_union(reason, nesting + 1))
            if start != reason.sides[0]:
                steps = [Step(step.rule, step.after, step.before) for step in steps[::-1]]
            yield from steps

    def _of_union(self, reason: Reason, nesting: int) -> Iterator[Step]:
        a, b = reason.sides
        if reason.steps:
            yield from reason.steps
        elif nesting > MAX_NESTING:
            yield from (Step(rule, self.text(a), self.text(b)) for rule in reason.rules)
        elif reason.is_congruence:
            for pair in zip(self._terms[a].children, self._terms[b].children, strict=True):
                yield from self.steps(*pair, nesting)
        else:
            for start, end in reason.premises:
                yield from self.steps(start, end, nesting)
            matched = next((end for start, end in reason.premises if start == a), a)
            yield Step(reason.rules[-1], self.text(matched), self.text(b))

    def text(self, term: int, depth: int = 0) -> str:
        node = self._terms[term]
        if (
            node.constant
            and not node.constant.absence
            and node.type.is_regular
            and node.type.size == 1
        ):
            return str(node.constant.value().reshape(()))
        if term in self._names and (depth or node.op is None):
            return self._names[term]
        if node.op is None or depth > SHOWN_DEPTH:
            return f"constant{list(node.type.known_shape or ())}" if node.constant else "…"
        return f"{node.op}({', '.join(self.text(child, depth + 1) for child in node.children)})"


def names_of(term_of: dict[Tensor, int]) -> dict[int, str]:
    """The names that the user gave. Of two for one term, the first."""
    return {term: t.name for t, term in reversed(term_of.items()) if not t.is_anonymous}
