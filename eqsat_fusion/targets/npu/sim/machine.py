"""Runs a whole program on values: launches on addressed SRAM and DRAM, host calls outside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.evaluate import bind_sizes, evaluate_node
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.allocation import dram_top
from eqsat_fusion.targets.npu.isa.code import Code, HostCall, Launch
from eqsat_fusion.targets.npu.sim.execution import Memory, execute


class Machine:
    def __init__(self, code: Code, hardware: Hardware, sram: Memory, is_body: bool = False) -> None:
        self.code = code
        self.hardware = hardware
        self.sram = sram
        self.dram = Memory(dram_top(code, hardware), hardware)
        self.owners = code.storage()
        self.last_use = {name: last for name, (_, last) in code.live_ranges().items()}
        # A body runs many times, so it keeps its weights. Others are read launch by launch.
        self.weights = {name: c.value() for name, c in code.constants.items()} if is_body else {}
        self.on_host: dict[str, Any] = {}
        self.bodies: dict[Code, Machine] = {}

    def run(self, inputs: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        sizes = dict(outer_sizes)
        for name, value in zip(self.code.inputs, inputs, strict=True):
            bind_sizes(self.code.types[name], value, sizes)
            self._write(name, value)
        for index, step in enumerate(self.code.steps):
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, HostCall):
                self._call(step, sizes)
            for name in step.inputs:
                if self.last_use[self.owners[name]] == index:
                    self.on_host.pop(self.owners[name], None)
        return [self._copy_out(tensor) for _, tensor in self.code.outputs]

    def _launch(self, launch: Launch) -> None:
        ports = [
            self.sram.array(launch.routine.on_chip[port], tensor_type.sizes, tensor_type.dtype)
            if port in launch.routine.on_chip
            else np.require(self._read(launch.tensors[port]), requirements="C")
            for port, tensor_type in enumerate(launch.routine.ports)
        ]
        try:
            execute(launch.routine.uops, self.sram, ports)
        except Error as error:
            raise Error(f"the kernel that computes {launch.outputs[-1]!r}: {error}") from None

    def _call(self, call: HostCall, sizes: dict[str, int]) -> None:
        def run_body(index: int, arguments: Sequence[Any]) -> list[Any]:
            body = call.bodies[index]
            if body not in self.bodies:
                self.bodies[body] = Machine(body, self.hardware, self.sram, is_body=True)
            return self.bodies[body].run(arguments, sizes)

        results = evaluate_node(call.node, list(map(self._copy_out, call.inputs)), sizes, run_body)
        for name, value in zip(call.outputs, results, strict=True):
            self._write(name, value)

    def _read(self, name: str) -> Any:
        owner, tensor_type = self.owners[name], self.code.types[name]
        if owner in self.code.addresses:
            return self.dram.array(self.code.addresses[owner], tensor_type.sizes, tensor_type.dtype)
        if owner in self.code.constants:
            value = self.weights[owner] if self.weights else self.code.constants[owner].value()
        else:
            value = self.on_host[owner]
        return value if owner == name else np.reshape(value, tensor_type.sizes)

    def _copy_out(self, name: str) -> Any:
        """Its bytes in DRAM will be used again, and a caller may write to what it is given."""
        value = self._read(name)
        return value.copy() if isinstance(value, np.ndarray) else value

    def _write(self, name: str, value: Any) -> None:
        if name not in self.code.addresses:
            self.on_host[name] = value
            return
        value, expected = np.asarray(value), self.code.types[name]
        if (actual := TensorType(value.shape, value.dtype)) != expected:
            raise Error(f"{name!r} came out as {actual}, but its kernels were made for {expected}")
        self._read(name)[...] = value
