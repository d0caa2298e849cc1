"""Why two terms are equal: a proof forest, with the reason for each union on its edge."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

Rules = tuple[str, ...]
Pair = tuple[int, int]


@dataclass(frozen=True)
class Step:
    """One use of a rule. It may be on a part of the form that the step before it gave."""

    rule: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.before} = {self.after}"


class Reason(NamedTuple):
    sides: Pair
    rules: Rules  # those that it relies on, and last its own
    premises: tuple[Pair, ...] = ()  # the equal terms that the match relied on
    steps: tuple[Step, ...] = ()  # of a search, whose other forms never became terms
    is_congruence: bool = False


class Reasons:
    def __init__(self) -> None:
        self._towards_root: dict[int, tuple[int, Reason]] = {}

    def join(self, reason: Reason) -> None:
        """Record why two terms are equal that were not."""
        a, b = reason.sides
        edge: tuple[int, Reason] | None = (a, reason)
        while edge is not None:  # b becomes its tree's root, and hangs from a
            above = self._towards_root.get(b)
            self._towards_root[b] = edge
            b, edge = (above[0], (b, above[1])) if above else (b, None)

    def between(self, a: int, b: int) -> Rules:
        """The rules that make two terms of one class equal."""
        edges = () if a == b else sorted({*self._upwards(a)} ^ {*self._upwards(b)})
        return tuple(rule for edge in edges for rule in self._towards_root[edge][1].rules)

    def path(self, a: int, b: int) -> Iterator[tuple[int, Reason]]:
        """The unions from a to b, each with the side from which it is entered."""
        up, down = list(self._upwards(a)), list(self._upwards(b))
        shared = {*up} & {*down}
        yield from ((term, self._towards_root[term][1]) for term in up if term not in shared)
        yield from (self._towards_root[term] for term in down[::-1] if term not in shared)

    def _upwards(self, term: int) -> Iterator[int]:
        while term in self._towards_root:
            yield term
            term = self._towards_root[term][0]
