"""A saturated e-graph as plain data: all that the later stages see of egglog."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from eqsat_fusion.egraph.language.rulebook import Rulebook
from eqsat_fusion.egraph.store.terms import Terms
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType


@dataclass(eq=False, slots=True)
class ENode:
    op: str
    attrs: Attrs
    children: tuple[int, ...]
    eclass: int
    source: Node | None = None  # the input graph's node, unless a rule made this one
    rules: tuple[str, ...] = ()  # the rules that its place in this class relies on
    bodies: tuple[Snapshot, ...] = ()  # of a foreign node, each saturated by itself
    born: int = 0  # the iteration that made it; 0 for the input graph's
    terms: tuple[int, ...] = ()  # its own term and its operands', in `Snapshot.terms`

    @property
    def is_foreign(self) -> bool:
        return self.source is not None and self.source.foreign is not None


@dataclass(eq=False, slots=True)
class EClass:
    """Equal tensors. A graph input and a constant need no computing, and have no nodes."""

    type: TensorType
    nodes: list[ENode] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # of the input graph, in its order
    constant: Constant | None = None
    input: Tensor | None = None
    term: int | None = None  # of that input or constant


@dataclass(frozen=True)
class Iteration:
    nodes: int  # e-nodes after it
    classes: int
    matches: dict[str, int]  # by the rules that fired
    seconds: dict[str, float]  # by rule


@dataclass(eq=False)
class Snapshot:
    graph: Graph
    classes: list[EClass]  # an e-class's id is its place here
    class_of: dict[Tensor, int]  # every live tensor of the graph
    stop_reason: str  # "saturated", "node_limit", "iteration_limit" or "time_limit"
    iterations: list[Iteration]
    labels: dict[str, str]  # of each loaded rule: "exact", "reassociate" or "approximate"
    # (producer, consumer): the rule that lets the consumer take that operand on chip.
    fusible: dict[tuple[ENode, ENode], str] = field(default_factory=dict)
    # (earlier, later): the rule that lets two contractions, windows or reductions share a kernel.
    paired: dict[tuple[ENode, ENode], str] = field(default_factory=dict)
    # For a node, by the name of each algorithm that may compute it: the rule that says so.
    algorithms: dict[ENode, dict[str, str]] = field(default_factory=dict)
    # By rule, with those of bodies: the matches that took effect, and why the others did not.
    matches: Counter[str] = field(default_factory=Counter)
    drops: dict[str, Counter[str]] = field(default_factory=dict)
    users_rules: tuple[str, ...] = ()
    # What saturation left: why terms are equal, and all that an export needs to go on from there.
    terms: Terms = field(default_factory=Terms)
    term_of: dict[Tensor, int] = field(default_factory=dict)
    book: Rulebook = field(default_factory=lambda: Rulebook({}, ()))

    @property
    def nodes(self) -> list[ENode]:
        return [node for eclass in self.classes for node in eclass.nodes]
