"""What each engine takes for one piece of work.

The cost model calls these on arrays of tilings, and the simulator on single uOps.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.types import FLOAT32, bits
from eqsat_fusion.targets.npu.hardware.machine import Hardware
from eqsat_fusion.targets.npu.hardware.sections import Energy, Sram, Table
from eqsat_fusion.targets.npu.hardware.silicon import arithmetic_scale, sram_scale

_ROUNDING_NOISE = 1e-3


class Usage(enum.Enum):
    """What a value is to the machine. Each names the key that sets its width."""

    WEIGHT = "weight_bytes"
    ACTIVATION = "activation_bytes"
    ACCUMULATOR = "accumulator_bytes"
    RESULT = "result_bytes"

    __hash__ = object.__hash__  # Enum's own is slow


class Layout(enum.Enum):
    """How a transfer's elements lie in DRAM, for its timing."""

    STRIDED = "strided"  # as its view says
    PACKED = "packed"  # side by side
    PIXELS = "pixels"  # a run for each pixel, along axis 1

    __hash__ = object.__hash__


def itemsize(hardware: Hardware, dtype: np.dtype, usage: Usage = Usage.ACTIVATION) -> float:
    """The bytes of one element, which may be a fraction."""
    if usage is Usage.RESULT and not hardware.result_bytes:
        usage = Usage.ACTIVATION
    if given := getattr(hardware, usage.value) or hardware.element_bytes:
        return given * len(dtype.names or [dtype])
    return dtype.itemsize if dtype.itemsize != 1 or bits(dtype) == 8 else bits(dtype) / 8


def whole_bytes(size: Any) -> Any:
    """Rounded up, where the elements are fractions of a byte."""
    if isinstance(size, np.ndarray):
        return np.ceil(size - _ROUNDING_NOISE).astype(np.int64) if size.dtype.kind == "f" else size
    return math.ceil(size - _ROUNDING_NOISE) if size % 1 else int(size)


def tells_weights_apart(hardware: Hardware) -> bool:
    is_laid_out = hardware.dram.packed_weights or hardware.dram.channels_last
    return is_laid_out or hardware.weight_bytes != hardware.activation_bytes


def _by_type(table: Table, operands: Sequence[np.dtype], default: float) -> list[float]:
    """A signed and an unsigned type share an entry, unless each has its own."""
    if not table:
        return [default]
    entries = {name.removeprefix("u"): value for name, value in table}
    names = [(dtype[0] if dtype.names else dtype).name for dtype in operands]
    return [dict(table).get(name, entries.get(name.removeprefix("u"), default)) for name in names]


def macs_per_cell(hardware: Hardware, operands: Sequence[np.dtype]) -> float:
    """In a cycle. The slower operand decides."""
    return min(_by_type(hardware.array.macs_per_cell, operands, 1))


def peak_macs(hardware: Hardware, operands: Sequence[np.dtype]) -> float:
    return hardware.array.rows * hardware.array.cols * macs_per_cell(hardware, operands)


def holds_outputs(hardware: Hardware) -> bool:
    return hardware.array.dataflow == "output_stationary"


def vector_cycles(hardware: Hardware, op: str, work: Any) -> Any:
    return work * (dict(hardware.vector.op_cycles).get(op, OPS[op].cycles) / hardware.vector.lanes)


def contiguous_run(lengths: Sequence[Any], strides: Sequence[int], layout: Layout) -> Any:
    """The elements of a box that lie side by side in storage."""
    if layout is Layout.PACKED:
        return math.prod(n for n, stride in zip(lengths, strides, strict=True) if stride)
    if layout is Layout.PIXELS:
        return lengths[1] if strides[1] else 1
    run: Any = 1
    for axis in sorted(range(len(strides)), key=lambda axis: abs(strides[axis])):
        if strides[axis]:
            run = run * (1 + (lengths[axis] - 1) * (run == abs(strides[axis])))
    return run


def channel_cycles(hardware: Hardware, size: Any, run: Any) -> Any:
    """Moving `size` bytes in runs of `run` bytes. Each run takes whole bursts."""
    dram = hardware.dram
    cycles = ceil_div(run, dram.burst_bytes) * (dram.burst_bytes / dram.bytes_per_cycle)
    if dram.bursts_in_flight:
        bursts = ceil_div(run, dram.longest_burst_bytes) if dram.longest_burst_bytes else 1
        cycles = np.maximum(cycles, (cycles + bursts * dram.latency_cycles) / dram.bursts_in_flight)
    return size * ((cycles + dram.command_cycles if dram.command_cycles else cycles) / run)


def trailing_latency(hardware: Hardware) -> int:
    """From when a transfer leaves the channel until it completes."""
    dram = hardware.dram
    spent = dram.latency_cycles // dram.bursts_in_flight if dram.bursts_in_flight else 0
    return dram.latency_cycles - spent


def pays_for_runs(hardware: Hardware) -> bool:
    """Whether a transfer takes longer when it is cut into parts."""
    return bool(hardware.dram.command_cycles or hardware.dram.bursts_in_flight == 1)


def on_chip_cycles(hardware: Hardware, elements: Any) -> Any:
    """Copying between two places in SRAM, which is as wide as the vector unit."""
    return elements / hardware.vector.lanes


def energy_pj(
    hardware: Hardware,
    macs: Any = 0,
    vector_ops: Any = 0,
    sram_bytes: Any = 0,
    dram_bytes: Any = 0,
    operands: Sequence[Any] = (),
) -> Any:
    """The `operands` of the MACs or vector ops have a dtype and an itemsize. If none, float32."""
    kinds = tuple([(each.dtype, each.itemsize) for each in operands])
    mac_pj, vector_pj, sram_pj = _unit_energies(hardware.energy, hardware.sram, kinds)
    computing = macs * mac_pj + vector_ops * vector_pj
    return computing + sram_bytes * sram_pj + dram_bytes * hardware.energy.dram_byte_pj


@functools.lru_cache(256)
def _unit_energies(
    energy: Energy, sram: Sram, operands: tuple[tuple[np.dtype, float], ...]
) -> tuple[float, float, float]:
    """Of a MAC, a vector op and a byte of SRAM."""
    operands = operands or ((FLOAT32, FLOAT32.itemsize),)
    mac_pj, vector_pj, sram_pj = energy.mac_pj, energy.vector_pj, energy.sram_byte_pj
    if energy.scales:
        widths = [size / len(dtype.names or [dtype]) for dtype, size in operands]
        mac_pj *= arithmetic_scale(widths[:2])
        vector_pj *= arithmetic_scale([max(widths)])
        sram_pj *= sram_scale(sram)
    dtypes = [dtype for dtype, _ in operands]
    return max(_by_type(energy.mac_pj_by_type, dtypes, mac_pj)), vector_pj, sram_pj
