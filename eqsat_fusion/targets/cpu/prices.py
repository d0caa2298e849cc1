"""The CPU as a target. A kernel costs a call, its arithmetic and its traffic, one after another.

No schedule is searched: the code generator chooses register tiles and loops later, for the host.
What two kernels both compute is paid for in each.
"""

from collections import defaultdict

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.fusion.target import Target
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import bits
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.npu.hardware import Hardware, rates

CACHE_SPEEDUP = 4  # the cache's bandwidth over that of memory
CACHED_SHARE = 1 / 4  # of the cache, which one tensor can count on
REREADING = (Kind.CONTRACTION, Kind.WINDOW, Kind.GATHER)


class Processor(Target):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware.launch_cycles, hardware.dram.latency_cycles)
        self.hardware = hardware
        self._cached = int(CACHED_SHARE * hardware.sram.bytes)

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
        costs = [self.transfer(_bytes(tensor)) for tensor in outputs]
        costs += [self.transfer(_bytes_read(tensor, graph)) for tensor in graph.inputs]
        for node in graph.nodes:
            if node.spec.kind is not Kind.VIEW:
                costs.append(self._arithmetic(node))
                if node.output not in outputs:
                    costs.append(self._handover(node, readers[node.output]))
            elif node.output.type.size > node.inputs[0].type.size and any(
                reader.spec.kind is Kind.CONTRACTION for reader in readers[node.output]
            ):
                costs.append(self.transfer(_bytes(node.output)))  # a product reads each repeat anew
        return [sum(costs, self.launch)]

    def _in_cache(self, size: int) -> Cost:
        cycles = size / (CACHE_SPEEDUP * self.hardware.dram.bytes_per_cycle)
        return Cost(0, 0, round(cycles), round(rates.energy_pj(self.hardware, sram_bytes=size)))

    def _arithmetic(self, node: Node) -> Cost:
        hardware, work = self.hardware, node.output.type.size * node.taps
        if node.spec.kind is Kind.CONTRACTION:
            cycles = work / rates.peak_macs(hardware, [x.dtype for x in node.inputs])
            return Cost(0, 0, round(cycles), round(rates.energy_pj(hardware, macs=work)))
        cycles = rates.vector_cycles(hardware, node.op, work)
        return Cost(0, 0, round(cycles), round(rates.energy_pj(hardware, vector_ops=work)))

    def _handover(self, node: Node, readers: list[Node]) -> Cost:
        """An inner value stays in registers, unless loops of their own make it and read it."""
        if node.spec.unpacks and all(_is_weight(node.output, reader) for reader in readers):
            return Cost()  # the product unpacks them as it goes
        size = _bytes(node.output)
        if any(map(self._has_large_weights, readers)):
            # Its reader passes over all of it for each panel of the weights, so it is stored whole.
            return self.transfer(size) * 2 + Cost(cycles=self.launch.cycles)
        is_reread = any(
            reader.spec.kind in REREADING or reader.output.type.size > node.output.type.size
            for reader in readers
        )
        is_reduced = any(reader.spec.kind is Kind.REDUCTION for reader in readers)
        if is_reread or (is_reduced and (len(readers) > 1 or node.spec.kind in REREADING)):
            return self._in_cache(2 * size)
        return Cost()

    def _has_large_weights(self, node: Node) -> bool:
        """Those of one product count, and not those of a whole batch."""
        if not (product := node.spec.product(node.attrs, *node.shapes)) or product.columns is None:
            return False
        weights = product.depth * node.output.type.sizes[product.columns]
        return weights * node.inputs[1].dtype.itemsize > self._cached


def _bytes(tensor: Tensor) -> int:
    return ceil_div(tensor.type.size * bits(tensor.dtype), 8)


def _is_weight(tensor: Tensor, reader: Node) -> bool:
    return reader.spec.kind is Kind.CONTRACTION and base_of(reader.inputs[1]) is tensor


def _readers(graph: Graph) -> dict[Tensor, list[Node]]:
    """The ops that compute with each tensor. A view only changes their strides."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        for operand in dict.fromkeys(node.inputs):
            readers[operand] += readers[node.output] if node.spec.kind is Kind.VIEW else [node]
    return readers


def _bytes_read(tensor: Tensor, graph: Graph) -> int:
    """A view or a gather reads no more than it gives."""
    parts = (
        node.output if node.spec.kind in (Kind.VIEW, Kind.GATHER) else tensor
        for node in graph.nodes
        if tensor in node.inputs
    )
    return min(_bytes(tensor), sum(map(_bytes, parts)))
