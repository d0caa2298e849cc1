"""Prices cuts as kernels. Equal kernels share one graph, and are tiled once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.egraph.snapshot import OUTPUT, ENode, Snapshot
from eqsat_fusion.fusion.cuts import Cut
from eqsat_fusion.fusion.forms import kind_of
from eqsat_fusion.fusion.plan import Cost, Role
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import itemsize
from eqsat_fusion.targets.npu.tiling.nest import Unschedulable
from eqsat_fusion.targets.npu.tiling.search import Tiling, choose_tiling

UNKNOWN_SIZE = 128  # assumed for an axis whose size depends on the data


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
    tiling: Tiling | None = None


Tilings = dict[Any, tuple[Graph, Tiling] | Unschedulable]  # by a kernel's signature


class Pricer:
    def __init__(self, snapshot: Snapshot, hardware: Hardware, tilings: Tilings) -> None:
        self.snapshot = snapshot
        self.hardware = hardware
        self.tilings = tilings
        classes = snapshot.classes
        self.bytes = [self._bytes(eclass.type) for eclass in classes]
        self._is_tileable = [
            eclass.type.is_regular and eclass.type.is_static and eclass.type.size > 0
            for eclass in classes
        ]
        self._types = [str(eclass.type) for eclass in classes]
        self._scalars = {
            index: (self._types[index], eclass.constant.value().tobytes())
            for index, eclass in enumerate(classes)
            if eclass.constant and self._is_tileable[index] and eclass.type.size == 1
        }
        self._described: dict[ENode, tuple[str, bool]] = {}

    def is_tileable(self, node: ENode) -> bool:
        classes = (node.eclass, *node.children)
        return kind_of(node) is not None and all(self._is_tileable[each] for each in classes)

    def alone(self, node: ENode) -> Candidate:
        """A Reshape for free, an op on the host, or a kernel of one op."""
        cut = Cut.of(node)
        if not self.is_tileable(node):
            return Candidate(
                cut, [node], node.children, (node.eclass,), Role.HOST, self._host(node)
            )
        if node.op == "Reshape":
            return Candidate(cut, [node], node.children, (node.eclass,), Role.ALIAS, Cost())
        return self.tiled(cut)

    def tiled(self, cut: Cut, also_stored: Sequence[int] = ()) -> Candidate:
        """Raises Unschedulable."""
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
        key = (*signature, tuple(inner[eclass] for eclass in outputs))
        if key not in self.tilings:
            graph = self._graph(nodes, tuple(inputs), outputs)
            try:
                self.tilings[key] = graph, choose_tiling(graph, self.hardware)
            except Unschedulable as failure:
                self.tilings[key] = failure
        found = self.tilings[key]
        if isinstance(found, Unschedulable):
            raise found.with_traceback(None)
        return Candidate(cut, nodes, tuple(inputs), outputs, Role.TILED, found[1].cost, *found)

    def _describe(self, node: ENode) -> tuple[str, bool]:
        self._described[node] = f"{node.op}({node.attrs!r})", kind_of(node) is Kind.ELEMENTWISE
        return self._described[node]

    def _graph(
        self, nodes: Sequence[ENode], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Graph:
        classes, graph = self.snapshot.classes, Graph("kernel")
        tensors = {
            eclass: graph.add_input(f"in{index}", classes[eclass].type)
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
            tensors[node.eclass] = graph.add(node.op, operands, node.attrs)
        for index, eclass in enumerate(outputs):
            graph.output(f"out{index}", tensors[eclass])
        return graph

    def _host(self, node: ENode) -> Cost:
        """A launch that streams its operands once. Bodies pay for their own traffic."""
        if node.op == OUTPUT and not node.is_foreign:
            return Cost()
        if node.bodies:
            return Cost(1, 0, self.hardware.launch_cycles)
        moved = sum(self.bytes[child] for child in set(node.children))
        if node.source is not None:
            moved += sum(self._bytes(tensor.type) for tensor in node.source.outputs)
        else:
            moved += self.bytes[node.eclass]
        dram = self.hardware.dram
        streaming = dram.latency_cycles + math.ceil(moved / dram.bytes_per_cycle)
        return Cost(1, moved, self.hardware.launch_cycles + streaming)

    def _bytes(self, tensor_type: TensorType) -> int:
        if tensor_type.known_shape is None or tensor_type.known_dtype is None:
            return 0
        sizes = (UNKNOWN_SIZE if isinstance(dim, Symbolic) else dim for dim in tensor_type.shape)
        return math.prod(sizes) * itemsize(self.hardware, tensor_type.dtype)
