"""A large output takes its slot's memory to the caller, and gives it back when it is dropped.

Fresh pages cost more than most memory-bound kernels do.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from eqsat_fusion.targets.cpu.runtime.machine import Machine

SMALLEST_LENT = 1 << 15  # in bytes; a smaller output is copied
MOST_SPARE = 2  # one for the result that a loop still holds, and one for its next call


class _Block:
    """Memory of the machine's that no slot holds."""

    def __init__(self, machine: Machine, address: int, capacity: int) -> None:
        self.address, self.capacity, self._free = address, capacity, machine.free

    def __del__(self) -> None:
        self._free(self.address)


class _Lease:
    """The base of an output, and of every view of it."""

    def __init__(self, block: _Block, size: int, spare: list[_Block]) -> None:
        self._block, self._spare = block, spare
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (block.address, False),
        }

    def __del__(self, most: int = MOST_SPARE) -> None:
        if len(self._spare) < most:
            self._spare.append(self._block)


class Lender:
    """For the slots among one frame's registers."""

    def __init__(self, machine: Machine, registers: Any) -> None:
        self._machine, self._registers = machine, registers
        self._spare: dict[int, list[_Block]] = defaultdict(list)

    def lend(self, slot: int, size: int) -> np.ndarray:
        registers, spare = self._registers, self._spare[slot]
        address, capacity = registers[slot], registers[slot + 1]
        registers[slot] = registers[slot + 1] = 0
        block = _Block(self._machine, address, capacity)
        if spare:
            other = spare.pop()
            registers[slot], registers[slot + 1], other.address = other.address, other.capacity, 0
        return np.asarray(_Lease(block, size, spare))
