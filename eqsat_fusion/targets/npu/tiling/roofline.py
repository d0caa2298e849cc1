"""Lower bounds on a kernel's cycles and DRAM bytes."""

import math

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import itemsize


def least_work(graph: Graph, hardware: Hardware) -> Cost:
    """It moves its tensors once, or the I/O bound of its products (2·MNK/√S + MN) if that is more.

    That is an estimate for a Conv, whose windows overlap, and for an input that is read in part.
    """

    def size(tensor: Tensor) -> int:
        return tensor.type.size * itemsize(hardware, tensor.dtype)

    macs, operands = 0, 0.0
    for node in graph.nodes:
        if node.spec.product(node.attrs, *node.shapes):
            side = math.sqrt(hardware.sram.bytes / itemsize(hardware, node.output.dtype))
            macs += node.output.type.size * node.taps
            operands += 2 * size(node.output) * node.taps / side
    loaded = max(operands, sum(map(size, graph.inputs)))
    moved = int(loaded) + sum(size(tensor) for _, tensor in graph.outputs)
    peak = hardware.array.rows * hardware.array.cols
    busiest = max(macs / peak, moved / hardware.dram.bytes_per_cycle)
    return Cost(1, moved, hardware.launch_cycles + int(busiest))
