"""What an extractor is given and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eqsat_fusion.errors import Error


class Choice(NamedTuple):
    """One e-node: a way to obtain `eclass` from the classes `children`."""

    eclass: int
    cost: float
    children: tuple[int, ...]
    op: str = ""


@dataclass(frozen=True)
class Problem:
    """An e-graph with additive costs. Class ids are small non-negative integers.

    The names, where given, are indexed by class id and by position in `nodes`.
    """

    nodes: Sequence[Choice]
    roots: tuple[int, ...]
    class_names: Sequence[str] | None = None
    node_names: Sequence[str] | None = None

    def class_name(self, eclass: int) -> str:
        return str(eclass) if self.class_names is None else self.class_names[eclass]

    def node_name(self, node: int) -> str:
        return str(node) if self.node_names is None else self.node_names[node]


@dataclass(frozen=True)
class Extraction:
    """`choices` maps each class that the roots reach to an index in `nodes`, children first."""

    choices: dict[int, int]
    cost: float
    lower_bound: float | None
    method: str
    seconds: float

    @property
    def gap(self) -> float | None:
        """The share of the cost that a better choice could still save; None if nothing is known."""
        if self.lower_bound is None:
            return None
        return relative_gap(self.cost, self.lower_bound)


def relative_gap(cost: float, bound: float) -> float:
    """Their difference, as a share of the one that is farther from zero."""
    return (cost - bound) / max(abs(cost), abs(bound)) if cost > bound else 0.0


class Infeasible(Error):
    """The root `eclass` has no choice that is complete and free of cycles."""

    def __init__(self, eclass: int, message: str | None = None) -> None:
        super().__init__(eclass, message or f"class {eclass} has no acyclic choice")
        self.eclass = eclass

    def __str__(self) -> str:
        return str(self.args[1])
