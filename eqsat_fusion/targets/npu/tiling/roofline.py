"""Lower bounds on a kernel's cycles and DRAM bytes."""

import math

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import Usage, itemsize, peak_macs
from eqsat_fusion.targets.npu.tiling.nest import stored_part, weights_of


def least_work(graph: Graph, hardware: Hardware) -> Cost:
    """It moves its tensors once, or the I/O bound of its products (2·MNK/√S + MN) if that is more.

    That is an estimate for a Conv, whose windows overlap, and for an input that is read in part.
    """

    weights = weights_of(graph)

    def width(tensor: Tensor) -> float:
        usage = Usage.WEIGHT if tensor in weights else Usage.ACTIVATION
        return itemsize(hardware, tensor.dtype, usage)

    computing, operands = 0.0, 0.0
    for node in graph.nodes:
        if node.spec.product(node.attrs, *node.shapes):
            sums = itemsize(hardware, node.output.dtype, Usage.ACCUMULATOR)
            macs = node.output.type.size * node.taps
            computing += macs / peak_macs(hardware, [x.dtype for x in node.inputs])
            narrowest = min(map(width, node.inputs))
            operands += 2 * macs * narrowest / math.sqrt(hardware.sram.bytes / sums)
    stored = [stored_part(graph, index)[0] for index in range(len(graph.outputs))]
    needed = set(stored)  # which leaves out a head that is only extended
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
    loaded = max(operands, sum(x.type.size * width(x) for x in graph.inputs if x in needed))
    moved = int(loaded) + math.ceil(sum(y.type.size * width(y) for y in stored))
    busiest = max(computing, moved / hardware.dram.bytes_per_cycle)
    return Cost(1, moved, hardware.launch_cycles + int(busiest))
