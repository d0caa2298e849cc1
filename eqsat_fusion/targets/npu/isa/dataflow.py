"""Proves that a program's steps hand their tensors on intact, in DRAM and in SRAM."""

from __future__ import annotations

import itertools

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Kernel, Role
from eqsat_fusion.targets.addresses import Extent
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.allocation import moved_through_dram, tensor_bytes
from eqsat_fusion.targets.npu.isa.code import Code, Launch, bodies_of
from eqsat_fusion.targets.npu.isa.faults import Fault
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.isa.uops import BoundUop
from eqsat_fusion.targets.npu.isa.verifier import verify_routine


class _Contents:
    """Which tensors a memory holds. A write loses those that it overlaps."""

    def __init__(self) -> None:
        self.held: dict[str, Extent] = {}

    def clobber(self, extent: Extent) -> None:
        self.held = {
            name: other
            for name, other in self.held.items()
            if other.end <= extent.start or extent.end <= other.start
        }

    def write(self, name: str, extent: Extent) -> None:
        self.clobber(extent)
        self.held[name] = extent


def verify_code(code: Code, hardware: Hardware) -> None:
    _check_order(code)
    _check_extensions(code)
    walk = _Walk(code, hardware)
    for number, step in enumerate(code.steps):
        try:
            walk.step(step)
        except Fault as fault:
            where = f"step {number}, which computes {', '.join(map(repr, step.outputs))}"
            if isinstance(step, Launch) and fault.index is not None:
                uop = next(itertools.islice(step.routine.uops, fault.index, None))
                line = BoundUop(uop, step.tensors, True)
                where += f", uOp {fault.index} ({line})"
            raise Error(f"the program is not sound: {where}: {fault}") from None
    try:
        walk.require_off_chip([tensor for _, tensor in code.outputs])
    except Fault as fault:
        raise Error(f"the program is not sound: at its end, {fault}") from None


def _check_order(code: Code) -> None:
    defined = {*code.inputs, *code.constants}
    uses = [(step.inputs, step.outputs) for step in code.steps]
    for inputs, outputs in [*uses, ([tensor for _, tensor in code.outputs], ())]:
        for name in inputs:
            if name not in defined:
                raise Error(f"the program is not sound: {name!r} is read before it is computed")
        if not defined.isdisjoint(outputs):
            raise Error(f"the program is not sound: one of {list(outputs)} is computed twice")
        defined.update(outputs)
    for name in moved_through_dram(code):
        if code.addresses.get(name, -1) < 0:
            raise Error(f"the program is not sound: {name!r} has no address in DRAM")


def _check_extensions(code: Code) -> None:
    """A launch that stores only a tail has a head in place, or else nothing needs its result."""
    head_of = {extension: head for head, extension in code.extensions.items()}
    launches = code.own_launches()
    launched = {name for launch in launches for name in launch.outputs}
    for head, extension in code.extensions.items():
        if head not in code.inputs or extension not in launched or head_of[extension] != head:
            raise Error(f"the program is not sound: no launch extends an input {head!r} in place")
    read = {name for step in code.steps for name in step.inputs} | {x for _, x in code.outputs}
    for launch in launches:
        for port, name in enumerate(launch.tensors):
            is_output = port in launch.routine.outputs
            has_head = name in (head_of if is_output else code.extensions)
            sizes = code.types[head_of.get(name, name)].sizes if has_head else None
            is_unused = is_output and name not in read
            is_resident = has_head and port in launch.routine.on_chip
            if is_resident or (launch.routine.heads.get(port) != sizes and not is_unused):
                raise Error(f"the program is not sound: a launch mistakes the head of {name!r}")


class _Walk:
    def __init__(self, code: Code, hardware: Hardware) -> None:
        self.code = code
        self.hardware = hardware
        self.owners = code.storage()
        self.dram, self.sram = _Contents(), _Contents()
        self.on_host = set(code.constants)
        self.verified: dict[Routine, dict[int, Extent]] = {}
        for name in code.inputs:
            self._write_off_chip(self.owners[name])

    def step(self, step: Kernel) -> None:
        if isinstance(step, Launch):
            self._launch(step)
        elif step.role is Role.HOST:
            self.require_off_chip(list(step.inputs))
            for body in bodies_of(step):
                verify_code(body, self.hardware)
                self.sram = _Contents()
            for name in step.outputs:
                self._write_off_chip(name)
        else:
            before, after = (self.code.types[names[0]] for names in (step.inputs, step.outputs))
            if (before.size, before.dtype) != (after.size, after.dtype):
                raise Fault(f"{after} is no reshape of {before}")
            if step.inputs[0] in self.code.extensions:
                raise Fault(f"{step.inputs[0]!r} is not dense, so it has no free reshape")

    def _launch(self, launch: Launch) -> None:
        routine = launch.routine
        if routine not in self.verified:
            self.verified[routine] = verify_routine(routine, self.hardware)
        self.sram.clobber(Extent(routine.reserved, self.hardware.sram.bytes))
        for port, extent in self.verified[routine].items():
            self.sram.write(self.owners[launch.tensors[port]], extent)
        for port in routine.outputs:
            if port in launch.routine.on_chip:
                self.sram.write(launch.tensors[port], self._on_chip(launch, port))
            else:
                if launch.tensors[port] in self.code.extensions.values():
                    self.require_off_chip([launch.tensors[port]])  # its head
                self._write_off_chip(launch.tensors[port])
        # Checked after the writes, which overlap in time with every read.
        for port, name in enumerate(launch.tensors):
            if port not in launch.routine.on_chip:
                self.require_off_chip([name])
            elif self.sram.held.get(self.owners[name]) != self._on_chip(launch, port):
                raise Fault(f"{name!r} is not in SRAM at {launch.routine.on_chip[port]:#06x}")

    def _on_chip(self, launch: Launch, port: int) -> Extent:
        extent = self._extent(launch.tensors[port], launch.routine.on_chip[port])
        if extent.start < 0 or extent.end > launch.routine.reserved:
            raise Fault(f"{launch.tensors[port]!r} lies outside the SRAM that is reserved")
        return extent

    def _extent(self, name: str, address: int) -> Extent:
        return Extent(address, address + tensor_bytes(self.code, self.owners[name], self.hardware))

    def _write_off_chip(self, name: str) -> None:
        if name in self.code.addresses:
            self.dram.write(name, self._extent(name, self.code.addresses[name]))
        else:
            self.on_host.add(name)

    def require_off_chip(self, names: list[str]) -> None:
        for name in names:
            if self.owners[name] not in self.on_host and self.owners[name] not in self.dram.held:
                raise Fault(f"{name!r} is not in DRAM: it was overwritten, or never stored")
