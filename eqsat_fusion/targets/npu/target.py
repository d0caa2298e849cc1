"""The accelerator as a target: a kernel costs what its tiling is predicted to."""

import math

import numpy as np

from eqsat_fusion.fusion.objective import Objective
from eqsat_fusion.fusion.plan import Cost, Kernel
from eqsat_fusion.fusion.target import MASKED_BLOCKS, ONLINE, Target
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.tiling.search import Tiling, search_tilings


class Accelerator(Target):
    has_online_softmax = True
    extends_in_place = True

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware.launch_cycles, hardware.dram.latency_cycles)
        self.hardware = hardware
        self.tells_weights_apart = rates.tells_weights_apart(hardware)
        self._tilings: dict[Graph, dict[Cost, Tiling]] = {}

    def stored_bytes(self, elements: int, dtype: np.dtype, is_weight: bool) -> int:
        usage = rates.Usage.WEIGHT if is_weight else rates.Usage.ACTIVATION
        return rates.whole_bytes(elements * rates.itemsize(self.hardware, dtype, usage))

    def transfer(self, size: int) -> Cost:
        cycles = math.ceil(size / self.hardware.dram.bytes_per_cycle)
        return Cost(0, size, cycles, round(rates.energy_pj(self.hardware, dram_bytes=size)))

    def prices(self, kernel: Graph, tradeoffs: bool) -> list[Cost]:
        self._tilings[kernel] = search_tilings(kernel, self.hardware, tradeoffs)
        return list(self._tilings[kernel])

    def algorithms(self, kernel: Graph, cost: Cost) -> list[str]:
        tiling = self._tilings[kernel][cost]
        if tiling.nest.online is None:
            return []
        return [ONLINE, MASKED_BLOCKS] if tiling.kept < 1 else [ONLINE]

    def tiling(self, kernel: Kernel, objective: Objective) -> Tiling:
        """The tiling that the kernel was priced by; if another target priced it, the best."""
        assert kernel.graph is not None
        if kernel.graph not in self._tilings:
            self.prices(kernel.graph, not objective.is_speed)
        tilings = self._tilings[kernel.graph]
        return tilings.get(kernel.cost) or tilings[objective.best(kernel, list(tilings))]
