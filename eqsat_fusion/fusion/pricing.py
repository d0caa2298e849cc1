"""Prices cuts as kernels. Equal kernels share one graph, and are priced once."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.fusion.cuts import Cut
from eqsat_fusion.fusion.extensions import EXTENSION_PREFIX, find_extensions, head_prefix
from eqsat_fusion.fusion.forms import is_alias, kind_of
from eqsat_fusion.fusion.names import class_names
from eqsat_fusion.fusion.objective import Objective
from eqsat_fusion.fusion.online import OnlineForms
from eqsat_fusion.fusion.plan import Cost, Kernel, Role
from eqsat_fusion.fusion.shortcuts import shortcuts
from eqsat_fusion.fusion.target import WEIGHT_PREFIX, Shortcut, Target, Unschedulable
from eqsat_fusion.ir.dims import NOMINAL_SIZE, Dim, Symbolic, nominal
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.types import TensorType


@dataclass(eq=False, slots=True)
class Candidate:
    """A way to store `outputs`, the root's class last, given that `inputs` are stored."""

    cut: Cut
    nodes: Sequence[ENode]  # in order
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    role: Role
    cost: Cost
    graph: Graph | None = None
    measure: float = 0.0  # of its cost, by the objective
    shortcuts: tuple[tuple[int, Shortcut, str], ...] = ()  # each with its node's place and its rule


def is_projection(node: ENode) -> bool:
    """The e-graph's own node for one output of a foreign op. The op table has no entry for it."""
    return node.op == OUTPUT and not node.is_foreign


def node_origins(node: ENode) -> tuple[str, ...]:
    return node.source.origins if node.source else ()


class Pricer:
    """Classes are named by a `preferred` name where they have one.

    A body extends nothing in place, since the host hands it its inputs.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        target: Target,
        objective: Objective,
        preferred: Collection[str] = (),
        is_body: bool = False,
    ) -> None:
        self.snapshot, self.target, self.objective = snapshot, target, objective
        self.names = class_names(snapshot, preferred)
        classes = snapshot.classes
        self._size = functools.cache(self._assumed_size)
        self.bytes = [self._bytes(eclass.type, bool(eclass.constant)) for eclass in classes]
        self._is_tileable = [
            eclass.type.is_regular and 0 not in eclass.type.shape for eclass in classes
        ]
        self._prefixes = [
            WEIGHT_PREFIX if eclass.constant and target.tells_weights_apart else "in"
            for eclass in classes
        ]
        may_extend = target.extends_in_place and not is_body
        self.extensions = find_extensions(snapshot, self.has_kernel) if may_extend else {}
        self.extending = {node.eclass: node for node in self.extensions.values()}
        for head, node in self.extensions.items():
            self._prefixes[head] = head_prefix(classes[node.eclass].type.sizes)
        self._types = [f"{self._prefixes[n]} {eclass.type}" for n, eclass in enumerate(classes)]
        self._scalars = {
            index: (self._types[index], eclass.constant.value().tobytes())
            for index, eclass in enumerate(classes)
            if eclass.constant
            and not eclass.constant.absence
            and self._is_tileable[index]
            and eclass.type.size == 1
        }
        self._described: dict[ENode, tuple[str, bool]] = {}
        self._shortcuts = shortcuts(snapshot, target)
        self.online = OnlineForms(snapshot, target)

    def alone(self, node: ENode) -> Candidate:
        """A Reshape for free, an op on the host, or a kernel of one op."""
        cut, outputs = Cut.of(node), (node.eclass,)
        if not self.has_kernel(node):
            cost = self._host(node)
            measure = self.objective.measure(cost)
            return Candidate(cut, [node], node.children, outputs, Role.HOST, cost, measure=measure)
        if is_alias(node) and node.children[0] not in self.extensions:  # a head is not dense
            return Candidate(cut, [node], node.children, outputs, Role.ALIAS, Cost())
        return self.tiled(cut)

    def tiled(self, cut: Cut, also_stored: Sequence[int] = ()) -> Candidate:
        """Raises Unschedulable."""
        self.online.check(cut)
        nodes = cut.in_order()
        inner = {node.eclass: ~index for index, node in enumerate(nodes)}
        inputs: dict[int, int] = {}
        signature: list[Any] = []
        for node in nodes:
            text, takes_scalars = self._described.get(node) or self._describe(node)
            signature.append(text)
            for child in node.children:
                if child in inner:
                    signature.append(inner[child])
                elif takes_scalars and child in self._scalars:
                    signature.append(self._scalars[child])
                else:
                    signature += (inputs.setdefault(child, len(inputs)), self._types[child])
        outputs = (*sorted(also_stored, key=lambda eclass: -inner[eclass]), cut.root.eclass)
        tradeoffs, priced = not self.objective.is_speed, self.target.priced
        stores = tuple([(inner[eclass], eclass in self.extending) for eclass in outputs])
        key = (*signature, stores, tradeoffs)
        if (found := priced.get(key)) is None:
            graph = self._graph(nodes, tuple(inputs), outputs)
            try:
                found = priced[key] = graph, self.target.prices(graph, tradeoffs)
            except Unschedulable as failure:
                found = priced[key] = failure
        if isinstance(found, Unschedulable):
            raise found.with_traceback(None)
        graph, costs = found
        candidate = Candidate(cut, nodes, tuple(inputs), outputs, Role.TILED, costs[0], graph)
        if len(costs) > 1:
            candidate.cost = self.objective.best(self.kernel(candidate), costs)
        for place, node in enumerate(nodes if self._shortcuts else ()):
            if node in self._shortcuts:
                shortcut, rule = self._shortcuts[node]
                cost = candidate.cost + shortcut.saving * -1
                # It saves cycles, but moves more bytes.
                if self.objective.measure(cost) < self.objective.measure(candidate.cost):
                    candidate.shortcuts += ((place, shortcut, rule),)
                    candidate.cost = cost
        candidate.measure = self.objective.measure(candidate.cost)
        return candidate

    def kernel(self, candidate: Candidate, origins: Sequence[str] = ()) -> Kernel:
        """A candidate as users see it."""
        own = (name for node in candidate.nodes for name in node_origins(node))
        return Kernel(
            tuple(node.op for node in candidate.nodes),
            tuple(dict.fromkeys(origins or own)),
            tuple(self.names[eclass] for eclass in candidate.inputs),
            tuple(self.names[eclass] for eclass in candidate.outputs),
            candidate.cost,
            candidate.role,
            candidate.graph,
            tuple((place, shortcut.method) for place, shortcut, _ in candidate.shortcuts),
            input_shapes=tuple(self.snapshot.classes[c].type.known_shape for c in candidate.inputs),
            output_shapes=tuple(
                result.known_shape
                for result in self._results(candidate.cut.root, candidate.outputs)
            ),
        )

    def algorithm_rules(self, candidate: Candidate) -> set[str]:
        """The rules that allow the algorithms which it takes."""
        taken = self.target.algorithms(candidate.graph, candidate.cost) if candidate.graph else ()
        fast = (rule for _, _, rule in candidate.shortcuts)
        return {*fast, *self.online.rules(candidate.nodes, taken)}

    def has_kernel(self, node: ENode) -> bool:
        classes = (node.eclass, *node.children)
        if kind_of(node) is None or not all(self._is_tileable[each] for each in classes):
            return False
        types = [self.snapshot.classes[each].type for each in classes]
        return self.target.has_kernel(node.op, node.attrs, types)

    def class_traits(self, eclass: int) -> Hashable:
        """All that a kernel's graph and price take from a class."""
        return self._scalars.get(eclass, self._types[eclass]), eclass in self.extending

    def node_traits(self, node: ENode) -> Hashable:
        """Likewise from a node. Each that is foreign is unlike any other."""
        if node.is_foreign:
            return node
        if not self.has_kernel(node):
            return node.op, node.attrs
        algorithms = self.snapshot.algorithms.get(node, {}).items()
        described = self._described.get(node) or self._describe(node)
        return described, self._shortcuts.get(node), *algorithms

    def _results(self, root: ENode, outputs: Sequence[int]) -> list[TensorType]:
        """A foreign node's class stands for all its outputs."""
        if root.is_foreign and root.source is not None:
            return [tensor.type for tensor in root.source.outputs]
        return [self.snapshot.classes[eclass].type for eclass in outputs]

    def _describe(self, node: ENode) -> tuple[str, bool]:
        op, attrs = self.online.form(node)
        self._described[node] = f"{op}({attrs!r})", kind_of(node) is Kind.ELEMENTWISE
        return self._described[node]

    def _graph(
        self, nodes: Sequence[ENode], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Graph:
        classes, graph = self.snapshot.classes, Graph("kernel")
        graph.nominal_sizes = self.snapshot.graph.nominal_sizes
        tensors = {
            eclass: graph.add_input(f"{self._prefixes[eclass]}{index}", classes[eclass].type)
            for index, eclass in enumerate(inputs)
        }
        for node in nodes:
            takes_scalars = self._described[node][1]
            operands = [
                graph.add_constant(None, constant)
                if takes_scalars
                and child in self._scalars
                and (constant := classes[child].constant)
                else tensors[child]
                for child in node.children
            ]
            op, attrs = self.online.form(node)
            if node.eclass in self.extending and len(operands) > 2:  # the tail is stored as one
                operands[1:] = [graph.add(op, operands[1:], attrs)]
            tensors[node.eclass] = graph.add(op, operands, attrs)
        for index, eclass in enumerate(outputs):
            prefix = EXTENSION_PREFIX if eclass in self.extending else "out"
            graph.output(f"{prefix}{index}", tensors[eclass])
        return graph

    def _host(self, node: ENode) -> Cost:
        """A launch that streams its operands once. Bodies pay for their own traffic."""
        if is_projection(node):
            return Cost()
        if node.bodies:
            return self.target.launch
        moved = sum(self.bytes[child] for child in set(node.children))
        moved += sum(map(self._bytes, self._results(node, [node.eclass])))
        return self.target.launch + self.target.latency + self.target.transfer(moved)

    def _bytes(self, tensor_type: TensorType, is_weight: bool = False) -> int:
        if tensor_type.known_shape is None or tensor_type.known_dtype is None:
            return 0
        elements = math.prod(map(self._size, tensor_type.shape))
        return self.target.stored_bytes(elements, tensor_type.dtype, is_weight)

    def _assumed_size(self, dim: Dim) -> int:
        if not isinstance(dim, Symbolic):
            return dim
        if not self.target.takes_symbols:
            return NOMINAL_SIZE
        return max(1, nominal(dim, self.snapshot.graph.nominal_sizes))
