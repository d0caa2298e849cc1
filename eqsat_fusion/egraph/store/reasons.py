"""Why two terms are equal: a proof forest, with the rules of each union on its edge."""

from collections.abc import Iterator

Rules = tuple[str, ...]


class Reasons:
    def __init__(self) -> None:
        self._towards_root: dict[int, tuple[int, Rules]] = {}

    def join(self, a: int, b: int, rules: Rules) -> None:
        """Record that these rules make equal two terms that were not."""
        edge: tuple[int, Rules] | None = (a, rules)
        while edge is not None:  # b becomes its tree's root, and hangs from a
            above = self._towards_root.get(b)
            self._towards_root[b] = edge
            b, edge = (above[0], (b, above[1])) if above else (b, None)

    def between(self, a: int, b: int) -> Rules:
        """The rules that make two terms of one class equal."""
        steps = () if a == b else sorted({*self._steps(a)} ^ {*self._steps(b)})
        return tuple(rule for step in steps for rule in self._towards_root[step][1])

    def _steps(self, term: int) -> Iterator[int]:
        while term in self._towards_root:
            yield term
            term = self._towards_root[term][0]
