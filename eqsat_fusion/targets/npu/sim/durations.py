"""How long each uOp keeps its engine busy, and what it moves and computes.

The functions work on the columns of a form, so each quantity is an array or one shared number.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.strided import box_shape, volume
from eqsat_fusion.targets.npu.hardware import Hardware, rates, systolic
from eqsat_fusion.targets.npu.isa.hazards import engine_numbers
from eqsat_fusion.targets.npu.isa.table import Form, Routine
from eqsat_fusion.targets.npu.isa.uops import Tile, Uop
from eqsat_fusion.targets.npu.sim.issue import CHANNEL
from eqsat_fusion.targets.npu.tiling.nest import Engine


class UopWork(NamedTuple):
    cycles: Any
    dram_bytes: Any = 0
    macs: Any = 0
    array_cycles: Any = 0  # what those MACs take at the array's peak rate
    energy_pj: Any = 0


def durations(routine: Routine, hardware: Hardware) -> tuple[np.ndarray, np.ndarray, UopWork]:
    """By uOp, its cycles and its engine or the DRAM channel; and the sum of all their work."""
    cycles, on_channel = np.zeros(len(routine.uops), np.int64), np.zeros(len(routine.uops), bool)
    totals = [0] * len(UopWork._fields)
    products = [form for form in routine.uops.forms if form.columns.engine is Engine.MATRIX]
    array_queue = np.sort(np.concatenate([[], *(form.places for form in products)]))
    for form in routine.uops.forms:
        work = _work(form, routine, array_queue, hardware)
        work = work._replace(cycles=np.ceil(work.cycles - 1e-6))
        cycles[form.places], on_channel[form.places] = work.cycles, work.dram_bytes
        sums = UopWork(*(form.column(value).sum().item() for value in work))
        if (remote := form.columns.remote) and remote.port >= routine.outputs.stop:
            sums = sums._replace(dram_bytes=rates.whole_bytes(sums.dram_bytes))  # a prefetch
        totals = [*map(operator.add, totals, sums)]
    total = UopWork(*totals)
    total = total._replace(
        dram_bytes=rates.whole_bytes(total.dram_bytes), energy_pj=round(total.energy_pj, 3)
    )
    return cycles, np.where(on_channel, CHANNEL, engine_numbers(routine.uops)), total


def _shape(operand: Any) -> tuple[Any, ...]:
    return box_shape(operand.box) if isinstance(operand, Tile) else operand.shape


def _work(form: Form, routine: Routine, array_queue: np.ndarray, hardware: Hardware) -> UopWork:
    uop = form.columns
    tiles = [*uop.tiles, *filter(None, [uop.target])]
    touched = sum(volume(tile.box) * tile.itemsize for tile in tiles)
    if uop.remote is not None:
        return _transfer(uop, routine, hardware, touched)
    assert uop.operation and uop.target
    if uop.engine is Engine.MATRIX:
        operands = [source.dtype for source in uop.sources]
        turns, macs = array_queue.searchsorted(form.places), volume(uop.target.box) * _terms(uop)
        rate, is_held = (
            rates.macs_per_cell(hardware, operands),
            _array_still_holds(form, turns, hardware) & (not _is_rescaled(uop, routine, hardware)),
        )
        cycles = systolic.exec_cycles(hardware.array, _piece(uop), rate, is_held)
        # The first operands enter the array in the cycle that starts it.
        cycles = cycles - (turns == 0) * hardware.array.fill_and_drain
        energy = rates.energy_pj(hardware, macs, sram_bytes=touched, operands=uop.tiles)
        at_peak = macs / rates.peak_macs(hardware, operands)
        return UopWork(np.maximum(cycles, 1), 0, macs, at_peak, energy)
    work = volume(uop.target.box) * _terms(uop)
    energy = rates.energy_pj(hardware, vector_ops=work, sram_bytes=touched, operands=uop.tiles)
    return UopWork(rates.vector_cycles(hardware, uop.operation.op, work), energy_pj=energy)


def _terms(uop: Uop) -> Any:
    """Of one output element: the whole op's, in proportion to the chunks of the reduced axes."""
    assert uop.operation is not None
    op, attrs, shapes = uop.operation
    terms, chunks = OPS[op].taps(attrs, *shapes), {}
    for operand in zip(
        OPS[op].regions(attrs, *shapes), map(_shape, uop.sources), shapes[1:], strict=True
    ):
        for region, length, size in zip(*operand, strict=True):
            if region.reduced is not None:
                chunks[region.reduced] = length, size
    for length, size in chunks.values():
        terms = terms // size * length
    return terms


def _array_still_holds(form: Form, turns: np.ndarray, hardware: Hardware) -> np.ndarray:
    """Whether the array's previous uOp left the same stationary tile in it."""
    tile: Any = form.columns.target
    if not rates.holds_outputs(hardware):
        tile = form.columns.sources[hardware.array.dataflow == "weight_stationary"]
    same = np.diff(turns) == 1
    for pair in tile.box if isinstance(tile, Tile) else ():
        for end in pair:
            same &= np.diff(form.column(end)) == 0
    return np.concatenate([[False], same])


def _is_rescaled(uop: Uop, routine: Routine, hardware: Hardware) -> bool:
    """Whether the vector unit works on its sums between chunks, for which they leave the array."""
    assert uop.target is not None
    return rates.holds_outputs(hardware) and any(
        other.engine is Engine.VECTOR and other.target and other.target.value == uop.target.value
        for other, _ in routine.uops.forms
    )


def _piece(uop: Uop) -> systolic.Piece:
    assert uop.product and uop.operation and uop.target
    (op, attrs, shapes), product, output = uop.operation, uop.product, box_shape(uop.target.box)
    window = systolic.window_of(OPS[op].describe(attrs, *shapes), product)
    *outer, width = [output[axis] for axis in product.rows] or [1]
    columns = product.group or (1 if product.columns is None else output[product.columns])
    lines, channels = math.prod(outer), _terms(uop) // (window.taps if window else 1)
    count = math.prod(output) // (lines * width * columns)
    return systolic.Piece(count, lines, width, channels, columns, window, uop.chunk.of > 1)


def _transfer(uop: Uop, routine: Routine, hardware: Hardware, touched: Any) -> UopWork:
    assert uop.remote is not None
    port, view, size, layout, box = uop.remote
    lengths = list(box_shape(box))
    if uop.target and uop.operation:
        # A gather fetches a run for each index, along the axes that it does not index.
        op, attrs, shapes = uop.operation
        data = OPS[op].regions(attrs, *shapes)[0]
        lengths = [1 if r.axis is None else n for r, n in zip(data, lengths, strict=True)]
        elements = moved = volume(uop.target.box)
    else:
        elements = volume(box)
        moved = math.prod(n for n, stride in zip(lengths, view.strides, strict=True) if stride)
    if port in routine.on_chip:
        energy = rates.energy_pj(hardware, sram_bytes=2 * touched)
        return UopWork(rates.on_chip_cycles(hardware, elements), energy_pj=energy)
    run = np.maximum(rates.contiguous_run(lengths, view.strides, layout), 1) * size
    energy = rates.energy_pj(hardware, sram_bytes=touched, dram_bytes=moved * size)
    return UopWork(
        rates.channel_cycles(hardware, moved * size, run), moved * size, energy_pj=energy
    )
