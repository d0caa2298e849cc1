"""The CPU as a target. A kernel costs a call, its arithmetic and its traffic, one after another.

No schedule is searched: the code generator chooses register tiles and loops later, for the host.
What two kernels both compute is paid for in each.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.fusion.target import Shortcut, Target
from eqsat_fusion.ir.dims import Dim, Symbolic, nominal, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.mixes import mix_matrix
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, FLOATS, Attrs, TensorType, packed_bytes
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.algorithms import ALGORITHMS, by_algorithms
from eqsat_fusion.targets.cpu.rewrite.attention import find_attention
from eqsat_fusion.targets.cpu.rewrite.forms import is_mix
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.npu.hardware import Hardware, rates

CACHE_SPEEDUP = 4  # the cache's bandwidth over that of memory
CACHED_SHARE = 1 / 4  # of the cache, which one tensor can count on
HIDDEN_SHARE = 3 / 4  # of the wait for a product's weights, which are prefetched
LEAST_SAVING = 0.065  # that is worth a fast algorithm's larger weights and errors
LONG_CONTEXT = 8  # times the nominal number of keys
REREADING = (Kind.CONTRACTION, Kind.WINDOW, Kind.GATHER)


class Processor(Target):
    """With `nominal_sizes`, it also runs kernels of symbolic sizes, and prices them at those."""

    def __init__(self, hardware: Hardware, nominal_sizes: Mapping[str, int] | None = None) -> None:
        super().__init__(hardware.launch_cycles, hardware.dram.latency_cycles)
        self.hardware = hardware
        self._cached = int(CACHED_SHARE * hardware.sram.bytes)
        self.takes_symbols = nominal_sizes is not None
        self._nominal = functools.cache(lambda dim: max(1, nominal(dim, nominal_sizes or {})))
        self._shortcut = functools.cache(self._best_shortcut)

    def has_kernel(self, op: str, attrs: Attrs, types: Sequence[TensorType]) -> bool:
        if not self.takes_symbols:
            return super().has_kernel(op, attrs, types)
        return not _needs_fixed_sizes(op, attrs, *types[:2])

    def transfer(self, size: int) -> Cost:
        """Of a tensor between kernels, the cache holds the first bytes and memory the rest."""
        beyond = max(0, size - self._cached)
        cycles = beyond / self.hardware.dram.bytes_per_cycle
        energy = rates.energy_pj(self.hardware, dram_bytes=beyond)
        return Cost(0, size, round(cycles), round(energy)) + self._in_cache(size - beyond)

    def prices(self, kernel: Graph, tradeoffs: bool) -> list[Cost]:
        graph = primitives(kernel)
        outputs = dict.fromkeys(tensor for _, tensor in graph.outputs)
        readers = _readers(graph)
        costs = [self.transfer(self._bytes(tensor)) for tensor in outputs]
        costs += [self.transfer(self._bytes_read(tensor, graph)) for tensor in graph.inputs]
        for node in graph.nodes:
            if node.spec.kind is not Kind.VIEW:
                costs.append(self._arithmetic(node))
                if node.output not in outputs:
                    costs.append(self._handover(node, readers[node.output]))
            elif self._size(node.output) > self._size(node.inputs[0]) and any(
                reader.spec.kind is Kind.CONTRACTION for reader in readers[node.output]
            ):
                # A product reads each repeat anew.
                costs.append(self.transfer(self._bytes(node.output)))
        return [sum(costs, self.launch + self._stored_scores(kernel, graph))]

    def _stored_scores(self, kernel: Graph, parts: Graph) -> Cost:
        """Attention that is cut apart stores its scores. Open rows may be far past nominal."""
        # By name: every form of a Softmax ends in this op.
        rows = [node.output for node in parts.nodes if node.op == "SoftmaxScale"]
        rows = [x for x in rows if x.ndim > 1 and not any(map(is_fixed, x.shape[-2:]))]
        if not rows or find_attention(kernel):
            return Cost()
        return self.transfer(LONG_CONTEXT * sum(map(self._bytes, rows))) * 2

    def shortcut(
        self, algorithm: str, op: str, attrs: Attrs, types: Sequence[TensorType]
    ) -> Shortcut | None:
        is_float = all(each.is_regular and each.dtype == FLOAT32 for each in types)
        if not is_float or not (self.takes_symbols or all(each.is_static for each in types)):
            return None
        return self._shortcut(algorithm, op, attrs, *types)

    def _best_shortcut(
        self, algorithm: str, op: str, attrs: Attrs, *types: TensorType
    ) -> Shortcut | None:
        plain = Graph()
        plain.output("y", plain.add(op, [plain.add_input("x", each) for each in types], attrs))
        (node,) = plain.nodes
        methods = [each for each in ALGORITHMS.get((algorithm, op), ()) if each.suits(node)]
        if not methods or 0 in node.output.shape:
            return None
        costs = {each: self._streamed(by_algorithms(plain, ((0, each),))) for each in methods}
        best = min(costs, key=lambda each: costs[each].cycles)
        before = self._streamed(plain)
        saving = before + costs[best] * -1
        if saving.cycles < LEAST_SAVING * before.cycles:
            return None
        # A kernel's own price has the arithmetic of the plain product, and must stay above zero.
        return Shortcut(best, replace(saving, cycles=min(saving.cycles, self._plain_cycles(plain))))

    def _plain_cycles(self, graph: Graph) -> int:
        return self._arithmetic(primitives(graph).nodes[0]).cycles

    def _streamed(self, graph: Graph) -> Cost:
        """Of products and their transforms. Weights come from memory, partly during the sums."""
        total = Cost()
        for node in primitives(graph).live_nodes():
            if node.spec.kind is Kind.CONTRACTION:
                sums, size = self._arithmetic(node), self._bytes(node.inputs[1])
                wait = round(size / self.hardware.dram.bytes_per_cycle)
                hidden = round(HIDDEN_SHARE * min(wait, sums.cycles))
                energy = round(rates.energy_pj(self.hardware, dram_bytes=size))
                total += sums + Cost(0, size, wait - hidden, energy)
                if is_mix(base_of(node.inputs[0]).producer):
                    total += self._in_cache(
                        2 * (self._bytes(node.inputs[0]) + self._bytes(node.output))
                    )
                    total += Cost(cycles=2 * self.launch.cycles)
            elif is_mix(node):
                terms = np.count_nonzero(mix_matrix(node.attrs)) / math.prod(node.attrs["rows"])
                work = self._size(node.output) * terms
                total += Cost(cycles=round(rates.vector_cycles(self.hardware, "Add", work)))
        return total

    def _in_cache(self, size: int) -> Cost:
        cycles = size / (CACHE_SPEEDUP * self.hardware.dram.bytes_per_cycle)
        return Cost(0, 0, round(cycles), round(rates.energy_pj(self.hardware, sram_bytes=size)))

    def _arithmetic(self, node: Node) -> Cost:
        hardware, work = self.hardware, self._size(node.output) * self._count(node.taps)
        if node.spec.kind is Kind.CONTRACTION:
            cycles = work / rates.peak_macs(hardware, [x.dtype for x in node.inputs])
            return Cost(0, 0, round(cycles), round(rates.energy_pj(hardware, macs=work)))
        cycles = rates.vector_cycles(hardware, node.op, work)
        return Cost(0, 0, round(cycles), round(rates.energy_pj(hardware, vector_ops=work)))

    def _handover(self, node: Node, readers: list[Node]) -> Cost:
        """An inner value stays in registers, unless loops of their own make it and read it."""
        if node.spec.unpacks and all(_is_weight(node.output, reader) for reader in readers):
            return Cost()  # the product unpacks them as it goes
        size = self._bytes(node.output)
        if any(map(self._has_large_weights, readers)):
            # Its reader passes over all of it for each panel of the weights, so it is stored whole.
            return self.transfer(size) * 2 + Cost(cycles=self.launch.cycles)
        is_reread = any(
            reader.spec.kind in REREADING or self._size(reader.output) > self._size(node.output)
            for reader in readers
        )
        is_reduced = any(reader.spec.kind is Kind.REDUCTION for reader in readers)
        if is_reread or (is_reduced and (len(readers) > 1 or node.spec.kind in REREADING)):
            return self._in_cache(2 * size)
        return Cost()

    def _has_large_weights(self, node: Node) -> bool:
        """Those of one product count, and not those of a whole batch."""
        if not (found := node.spec.product(node.attrs, *node.shapes)) or found.columns is None:
            return False
        weights = self._count(found.depth * node.output.shape[found.columns])
        return weights * node.inputs[1].dtype.itemsize > self._cached

    def _count(self, dim: Dim) -> int:
        return self._nominal(dim) if isinstance(dim, Symbolic) else dim

    def _size(self, tensor: Tensor) -> int:
        return math.prod(map(self._count, tensor.shape))

    def _bytes(self, tensor: Tensor) -> int:
        return packed_bytes(self._size(tensor), tensor.dtype)

    def _bytes_read(self, tensor: Tensor, graph: Graph) -> int:
        """A view or a gather reads no more than it gives."""
        parts = (
            node.output if node.spec.kind in (Kind.VIEW, Kind.GATHER) else tensor
            for node in graph.nodes
            if tensor in node.inputs
        )
        return min(self._bytes(tensor), sum(map(self._bytes, parts)))


def _needs_fixed_sizes(op: str, attrs: Attrs, y: TensorType, x: TensorType) -> bool:
    """By name: the code of these holds tables or counts that are made from the sizes."""
    match op:
        case "Resize":
            axes = zip(x.shape, y.shape, attrs["scales"], strict=True)
            return any(symbols((old, new)) for old, new, scale in axes if old != new or scale != 1)
        case "Pad" if attrs["mode"] == "reflect":
            axes = zip(x.shape, attrs["before"], attrs["after"], strict=True)
            return any(symbols(axis) for axis in axes if any(axis[1:]))
        case "ReduceMean" if x.dtype not in FLOATS:
            return any(symbols(x.shape[axis]) for axis in attrs["axes"])
        case "AveragePool" if not attrs["count_include_pad"]:
            return bool(symbols(x.shape[2:]))
    return False


def _is_weight(tensor: Tensor, reader: Node) -> bool:
    return reader.spec.kind is Kind.CONTRACTION and base_of(reader.inputs[1]) is tensor


def _readers(graph: Graph) -> dict[Tensor, list[Node]]:
    """The ops that compute with each tensor. A view only changes their strides."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        for operand in dict.fromkeys(node.inputs):
            readers[operand] += readers[node.output] if node.spec.kind is Kind.VIEW else [node]
    return readers
