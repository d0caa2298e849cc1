"""How energy and area follow a design, from figures for a 45 nm process.

docs/hardware.md gives their sources.
"""

import math
from collections.abc import Sequence

import numpy as np

from eqsat_fusion.targets.npu.hardware.sections import Array, Sram, Vector

# A multiplier and an adder: int8 with an int32 sum, float16, and float32.
MAC_BYTES = (1, 2, 4)
MAC_PJ = (0.2 + 0.1, 1.1 + 0.4, 3.7 + 0.9)
MAC_UM2 = (282 + 137, 1640 + 1360, 7700 + 4184)
SRAM_BIT_UM2 = 0.37
REFERENCE_SRAM_BYTES = 1 << 20


def _at_widths(figures: tuple[float, ...], *widths: float) -> float:
    """On a log scale between the published widths. Beyond them it grows as a multiplier does."""
    width = math.prod(widths) ** (1 / len(widths))
    within = min(max(width, MAC_BYTES[0]), MAC_BYTES[-1])
    if within in MAC_BYTES:
        figure = figures[MAC_BYTES.index(within)]
    else:
        figure = math.exp(np.interp(math.log(within), np.log(MAC_BYTES), np.log(figures)))
    return figure * (width / within) ** 2


def arithmetic_scale(widths: Sequence[float]) -> float:
    """The energy of an op on operands of so many bytes, over that on float32."""
    return _at_widths(MAC_PJ, *widths) / MAC_PJ[-1]


def sram_scale(sram: Sram) -> float:
    """The energy of an access to a buffer of the mean size, over that to 1 MiB."""
    buffers = (1 + bool(sram.weight_share) + bool(sram.accumulator_share)) * (1 + sram.ping_pong)
    return math.sqrt(sram.bytes / buffers / REFERENCE_SRAM_BYTES)


def estimated_area_mm2(
    array: Array, vector: Vector, sram: Sram, widths: tuple[float, float]
) -> float:
    """A cell is as large as its largest mode needs. A vector lane counts as one MAC."""
    rates = dict(array.macs_per_cell)
    modes = [rate * _at_widths(MAC_UM2, np.dtype(name).itemsize) for name, rate in rates.items()]
    cell = max([*modes, _at_widths(MAC_UM2, *widths) * rates.get("float32", 1)])
    lane = _at_widths(MAC_UM2, widths[0])
    um2 = array.rows * array.cols * cell + vector.lanes * lane + 8 * sram.bytes * SRAM_BIT_UM2
    return um2 / 1e6
