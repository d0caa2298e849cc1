"""What each engine takes for one piece of work.

The cost model calls these on arrays of tilings, and the simulator on single uOps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.targets.npu.hardware.machine import Hardware


def itemsize(hardware: Hardware, dtype: np.dtype) -> int:
    return (hardware.element_bytes or 0) * len(dtype.names or [dtype]) or dtype.itemsize


def holds_outputs(hardware: Hardware) -> bool:
    return hardware.array.dataflow == "output_stationary"


def fill_cycles(hardware: Hardware) -> int:
    """Filling and draining the array, once for each tile that it holds."""
    array = hardware.array
    loading_weights = 0 if holds_outputs(hardware) else array.rows
    return loading_weights + array.rows + array.cols - 2 if array.fill_and_drain else 0


def vector_cycles(hardware: Hardware, op: str, work: Any) -> Any:
    return work * (dict(hardware.vector.op_cycles).get(op, OPS[op].cycles) / hardware.vector.lanes)


def contiguous_run(lengths: Sequence[Any], strides: Sequence[int]) -> Any:
    """The elements of a box that lie side by side in storage."""
    run: Any = 1
    for axis in sorted(range(len(strides)), key=lambda axis: abs(strides[axis])):
        if strides[axis]:
            run = run * (1 + (lengths[axis] - 1) * (run == abs(strides[axis])))
    return run


def channel_cycles(hardware: Hardware, size: Any, run: Any) -> Any:
    """Moving `size` bytes in runs of `run` bytes. Each run takes whole bursts."""
    dram = hardware.dram
    return size * (
        ceil_div(run, dram.burst_bytes) * (dram.burst_bytes / dram.bytes_per_cycle) / run
    )


def on_chip_cycles(hardware: Hardware, elements: Any) -> Any:
    """Copying between two places in SRAM, which is as wide as the vector unit."""
    return elements / hardware.vector.lanes


def energy_pj(
    hardware: Hardware, macs: Any = 0, vector_ops: Any = 0, sram_bytes: Any = 0, dram_bytes: Any = 0
) -> Any:
    energy = hardware.energy
    computing = macs * energy.mac_pj + vector_ops * energy.vector_pj
    return computing + sram_bytes * energy.sram_byte_pj + dram_bytes * energy.dram_byte_pj
