"""Runs a whole program on values, with its launches on addressed SRAM and DRAM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Kernel, Plan
from eqsat_fusion.fusion.run import Executor
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.allocation import dram_top, tensor_itemsize
from eqsat_fusion.targets.npu.isa.code import Code, Launch
from eqsat_fusion.targets.npu.sim.execution import Memory, execute


def sram_for(code: Code, size: int) -> Memory:
    elements = set()
    for routine in {launch.routine for launch in code.launches()}:
        for uop, _ in routine.uops.forms:
            elements |= {(tile.dtype, tile.itemsize) for tile in [*uop.tiles, uop.target] if tile}
            if uop.remote and uop.remote.port in routine.on_chip:
                elements.add((routine.ports[uop.remote.port].dtype, uop.remote.itemsize))
    return Memory(size, elements)


class Machine(Executor):
    def __init__(self, code: Code, hardware: Hardware, sram: Memory, is_body: bool = False) -> None:
        self.hardware, self.sram = hardware, sram
        elements = {
            (code.types[name].dtype, tensor_itemsize(code, name, hardware))
            for name in code.addresses
        }
        dram, self.owners = Memory(dram_top(code, hardware), elements), code.storage()
        self.in_dram = {
            name: dram.array(code.addresses[owner], code.types[name].sizes, code.types[name].dtype)
            for name, owner in self.owners.items()
            if owner in code.addresses
        }
        for head, extension in code.extensions.items():
            self.in_dram[head] = self.in_dram[extension][tuple(map(slice, code.types[head].sizes))]
        self.launched: set[str] = set()
        super().__init__(code, is_repeated=is_body)

    def body(self, plan: Plan) -> Machine:
        assert isinstance(plan, Code)
        return Machine(plan, self.hardware, self.sram, is_body=True)

    def add_kernel(self, step: Kernel) -> None:
        if isinstance(step, Launch):
            self.launched.update(step.outputs)
            self.calls.append((self._launch, [step, list(map(self.reader, step.tensors))]))
        elif (
            step.inputs[0] not in self.in_dram and self.owners[step.inputs[0]] not in self.launched
        ):
            super().add_kernel(step)  # a Reshape of what only the host holds

    def provide(self, name: str, value: Any) -> None:
        if name in self.in_dram:
            self.in_dram[name][...] = self.checked(name, value)
        else:
            super().provide(name, value)

    def reader(self, name: str) -> Callable[[], Any]:
        return self.in_dram[name].copy if name in self.in_dram else super().reader(name)

    def _launch(self, launch: Launch, readers: list[Callable[[], Any]]) -> None:
        routine, ports = launch.routine, []
        for port, (name, of) in enumerate(zip(launch.tensors, routine.ports, strict=True)):
            if port in routine.on_chip:
                ports.append(self.sram.array(routine.on_chip[port], of.sizes, of.dtype))
            elif name in self.in_dram:
                ports.append(self.in_dram[self.plan.extensions.get(name, name)])
            else:
                ports.append(np.require(readers[port](), requirements="C"))
        try:
            execute(routine.uops, self.sram, ports)
        except Error as error:
            raise Error(f"the kernel that computes {launch.outputs[-1]!r}: {error}") from None
