"""A routine as it runs: registers and memory for each caller, and arrays in and out."""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Symbolic, substitute, symbols
from eqsat_fusion.ir.tensor_type import TensorType
from eqsat_fusion.targets.cpu.runtime.image import (
    MOST_ELEMENTS,
    NEXT,
    STATUS,
    TEAM,
    THREADS,
    Failure,
    HostStep,
    Place,
    Routine,
)
from eqsat_fusion.targets.cpu.runtime.lending import SMALLEST_LENT, Lender
from eqsat_fusion.targets.cpu.runtime.machine import Machine

_NOTHING = np.zeros(8, np.int64)  # where careful code reads in place of an empty array


class Process(NamedTuple):
    """What all the routines of a loaded program share."""

    machine: Machine
    addresses: Mapping[str, int]
    weights: np.ndarray
    constant: Callable[[int], np.ndarray]


class Caller(NamedTuple):
    team: int
    threads: int
    # If given, it is told each instruction's number and seconds, and the sizes.
    observe: Callable[[int, float, Callable[[], dict[str, int]]], None] | None = None


class Lent(NamedTuple):
    """An input of this shape at the start of `memory`, in which its extension is to grow."""

    shape: tuple[int, ...]
    memory: np.ndarray


class Runner:
    """Several threads may run it at once. Each takes a frame that is idle, or makes one."""

    def __init__(self, routine: Routine, process: Process) -> None:
        self.routine, self.process = routine, process
        self.code = routine.code.ctypes.data
        self.hosts = {
            at: _Host(stop, process)
            for at, stop in routine.stops.items()
            if isinstance(stop, HostStep)
        }
        self._idle: list[_Frame] = []

    def run(
        self, inputs: Sequence[Any], outer_sizes: Mapping[str, int], caller: Caller
    ) -> list[Any]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self.routine, self.process)
        try:
            return frame.run(self, inputs, outer_sizes, caller)
        finally:
            frame.values.clear()
            self._idle.append(frame)


class _Host:
    def __init__(self, step: HostStep, process: Process) -> None:
        self.step = step
        self.bodies = [Runner(body, process) for body in step.bodies]

    @cached_property
    def evaluate(self) -> Callable[..., Sequence[Any]]:
        from eqsat_fusion.targets.saved_nodes import evaluator  # which imports onnx

        return evaluator(self.step.node)


class _Frame:
    def __init__(self, routine: Routine, process: Process) -> None:
        self.routine, self.process = routine, process
        words = routine.registers.copy()
        self.address = words.ctypes.data
        words[routine.in_frame] += self.address
        words[routine.in_weights] += process.weights.ctypes.data
        for name, register in routine.functions.items():
            words[register] = process.addresses[name]
        self.registers: Any = words.data
        self.values: dict[str, Any] = {}  # the tensors that only Python has
        self._lender = Lender(process.machine, self.registers)
        freeing = weakref.finalize(self, _free_slots, process.machine, words, routine.slots)
        freeing.atexit = False  # a daemon thread may still be in a call

    def sizes(self) -> dict[str, int]:
        return {name: self.registers[register] for name, register in self.routine.sizes.items()}

    def run(
        self, runner: Runner, inputs: Sequence[Any], outer: Mapping[str, int], caller: Caller
    ) -> list[Any]:
        routine, registers, run = self.routine, self.registers, self.process.machine.run
        registers[NEXT], registers[TEAM], registers[THREADS] = 0, caller.team, caller.threads
        for name, size in outer.items():
            if name in routine.sizes:
                registers[routine.sizes[name]] = size
        grown = set()
        for each in routine.extensions:
            registers[each.capacity] = 0
            if isinstance(lent := inputs[each.input], Lent):
                registers[each.capacity] = lent.memory.shape[each.axis]
                grown.add(each.output)
        held = [self._take(routine.inputs, inputs)]  # and the latest host step's results
        while True:
            at, started = registers[NEXT], time.perf_counter()
            run(self.address, runner.code, caller.observe is not None)
            if registers[STATUS]:
                stop = registers[NEXT] - 1
                if stop == len(routine.code) - 1:
                    return self._give(routine.outputs, grown)
                if stop not in runner.hosts:
                    raise self._error(routine.stops.get(stop))
                held[1:] = [self._on_host(runner.hosts[stop], caller._replace(observe=None))]
            if caller.observe is not None:
                caller.observe(at, time.perf_counter() - started, self.sizes)

    def _on_host(self, host: _Host, caller: Caller) -> list[np.ndarray]:
        step, sizes = host.step, self.sizes()
        operands = [self._read(place, sizes) for place in step.inputs]
        results = host.evaluate(
            operands, dict(sizes), lambda i, x: host.bodies[i].run(x, sizes, caller)
        )
        for name in step.dropped:
            del self.values[name]
        return self._take(step.outputs, results)

    def _take(self, places: Sequence[Place], values: Sequence[Any]) -> list[np.ndarray]:
        """Gives the arrays that registers now point into."""
        registers, held = self.registers, []
        for place, value in zip(places, values, strict=True):
            for axis, register in place.reveals:
                shape = value.shape if isinstance(value, Lent) else np.shape(value)
                registers[register] = shape[axis] if axis < len(shape) else 0
        sizes = self.sizes()
        for place, value in zip(places, values, strict=True):
            if place.pointer is None:
                self.values[place.name] = value
                continue
            if isinstance(value, Lent):
                registers[place.pointer] = value.memory.ctypes.data
                continue
            array, shape = np.asarray(value), sized(place.type.shape, sizes)
            if array.shape != shape or array.dtype != place.type.dtype:
                actual, expected = (
                    TensorType(array.shape, array.dtype),
                    TensorType(shape, place.type.dtype),
                )
                name = place.name.partition("\0")[0]
                raise Error(f"{name!r} turned out as {actual}, but the model declares {expected}")
            if array.size > MOST_ELEMENTS:
                raise Error(
                    f"{array.shape} is over {MOST_ELEMENTS:,} elements; use a smaller batch"
                )
            if not (array.flags.c_contiguous and array.flags.aligned):
                array = array.copy()
            held.append(array)
            registers[place.pointer] = (array if array.size else _NOTHING).ctypes.data
        return held

    def _read(self, place: Place, sizes: Mapping[str, int]) -> Any:
        if place.constant is not None:
            return self.process.constant(place.constant)
        if place.pointer is None:
            return self.values[place.name]
        shape, dtype, address = (
            sized(place.type.shape, sizes),
            place.type.dtype,
            self.registers[place.pointer],
        )
        size = math.prod(shape) * dtype.itemsize
        if place.slot is not None and size >= SMALLEST_LENT:
            return self._lender.lend(place.slot, size).view(dtype).reshape(shape)
        array = np.empty(shape, dtype)
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array

    def _give(self, places: Sequence[Place], grown: Collection[int]) -> list[Any]:
        """The outputs share memory with no input, weight or other output. The `grown` are None."""
        sizes = self.sizes()
        values = [
            None if at in grown else self._read(each, sizes) for at, each in enumerate(places)
        ]
        return [
            np.array(value, order="C")
            if place.pointer is None and isinstance(value, np.ndarray | np.generic)
            else value
            for place, value in zip(places, values, strict=True)
        ]

    def _error(self, failure: HostStep | Failure | None) -> Error:
        sizes = self.sizes()
        names = symbols(tuple(place.type.known_shape for place in self.routine.inputs))
        given = ", ".join(f"{name}={size}" for name, size in sizes.items() if name in names)
        at = f" (at the sizes {given})" if given else ""
        if not isinstance(failure, Failure):
            return Error(
                f"a kernel got no memory, or refused its arguments{at}; use smaller inputs"
            )

        def text(part: Any) -> str:
            if part is None:
                return str(ctypes.c_int64.from_address(self.registers[STATUS]).value)
            return str(
                list(sized(part, sizes)) if isinstance(part, tuple) else substitute(part, sizes)
            )

        return Error("".join(map(text, failure.parts)) + at)


def sized(shape: Any, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Most symbolic sizes are bare names, for which `substitute` is slow."""
    return tuple(
        [
            dim
            if not isinstance(dim, Symbolic)
            else sizes[dim.name]
            if dim.name
            else substitute(dim, sizes)
            for dim in shape
        ]
    )


def _free_slots(machine: Machine, words: np.ndarray, slots: Sequence[int]) -> None:
    for slot in slots:
        machine.free(int(words[slot]))
