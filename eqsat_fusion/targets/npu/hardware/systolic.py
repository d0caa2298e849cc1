"""The array's cycles for one EXEC. Sizes are numbers, or arrays over uOps or over tilings."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.kernel.description import Description, Product
from eqsat_fusion.targets.npu.hardware.sections import Array


class Window(NamedTuple):
    """Of a Conv. Its width and stride are those along the innermost axis."""

    taps: int = 1
    width: int = 1
    stride: int = 1


class Piece(NamedTuple):
    """The products of one EXEC. Each is `lines` × `width` by `channels` × taps by `columns`."""

    count: Any
    lines: Any
    width: Any
    channels: Any
    columns: Any
    window: Window | None
    is_split: Any  # whether its sums take several chunks


def window_of(description: Description, product: Product) -> Window | None:
    spatial = [a for a in description.maps[0] if a.is_window and a.axis in product.rows]
    if not spatial:
        return None
    sizes = [ceil_div(description.extents[a.reduced or 0], a.divisor) for a in spatial]
    return Window(math.prod(sizes), sizes[-1], spatial[-1].scale)


@functools.lru_cache(64)
def is_plain(array: Array) -> bool:
    """Whether it holds outputs or weights, and has no structure beyond SCALE-Sim's."""
    basic = array.rows, array.cols, array.dataflow, array.fill_and_drain, array.macs_per_cell
    return array.dataflow != "input_stationary" and array == Array(*basic)


def fill_cycles(array: Array) -> int:
    """Filling and draining the array around a block."""
    loading = 0 if array.dataflow == "output_stationary" else array.rows
    return loading + array.rows + array.cols - 2 if array.fill_and_drain else 0


def exec_cycles(array: Array, piece: Piece, rate: float, is_held: Any = False) -> Any:
    """A cell takes `rate` terms a cycle. If `is_held`, the EXEC before had the same block."""
    blocks, streaming, columns = _blocks(array, piece, rate)
    resuming = array.resume_cycles * piece.is_split
    least = array.least_block_cycles + array.column_cycles * columns + resuming
    if array.overlaps_blocks and array.dataflow != "output_stationary":
        least = np.maximum(least, array.rows)  # the next block's operand shifts in meanwhile
    period = np.maximum(streaming + array.block_cycles, least)
    if array.overlaps_blocks:
        return (
            (blocks - 1) * period + streaming + fill_cycles(array) + resuming + array.start_cycles
        )
    fills = np.where((blocks == 1) & is_held, 0, blocks)
    return blocks * period + fills * fill_cycles(array) + array.start_cycles


def _blocks(array: Array, piece: Piece, rate: float) -> tuple[Any, Any, Any]:
    """How many blocks the array takes in turn, the cycles that each streams, and its columns."""
    count, lines, width, channels, columns, window, _ = piece
    if window is None or array.conv_rows == "pixels":
        lines, width = 1, lines * width
    taps = window.taps if window else 1
    passes, depth = (taps, channels) if array.conv_depth == "channels" else (1, channels * taps)
    across = width if array.dataflow == "input_stationary" else columns
    used = _used(array, across, array.cols)
    blocks = count * lines * ceil_div(across, used)
    if array.dataflow != "output_stationary":
        streaming = columns if array.dataflow == "input_stationary" else width
        return blocks * passes * ceil_div(depth, array.rows * rate), streaming, used
    rows, streaming = _used(array, width, array.rows), passes * ceil_div(depth, rate)
    if array.feeder_rate:
        # A word of weights that is used in part is out of line, and takes two reads.
        weights = streaming * np.where(used == array.cols, 1, 2)
        streaming = np.maximum(weights, _feeding(array, rows, channels, window or Window()) / rate)
    return blocks * ceil_div(width, rows), streaming, used


def _used(array: Array, size: Any, side: int) -> Any:
    """The rows or columns of the array that a block takes."""
    if not array.equal_blocks:
        return np.clip(size, 1, side)
    sizes, places = np.unique(size, return_inverse=True)
    candidates = np.arange(1, min(side, max(1, sizes[-1])) + 1)
    divisors = np.where(sizes[:, None] % candidates == 0, candidates, 1).max(axis=1)
    return divisors[places].reshape(np.shape(size))


def _feeding(array: Array, rows: Any, channels: Any, window: Window) -> Any:
    """Reading a block's inputs: a word a cycle, with one element for each row of the array."""
    word = array.rows
    span = (rows - 1) * window.stride + (window.width | 1)
    reads = ceil_div(span + 1 + word, word)  # a line may start anywhere in a word
    if window.taps == window.stride == 1:
        reads = np.where((rows == word) & (channels % word == 0), 1, reads)
    # A row that needs more of a word than it takes in a cycle holds up all the others.
    waits = ceil_div(span, word) * (ceil_div(min(window.width, word), array.feeder_rate) - 1)
    return channels * (window.taps // window.width) * (reads + waits)
