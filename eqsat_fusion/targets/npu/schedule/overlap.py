"""Orders a routine's uOps so that the engines overlap.

The hardware's queues are in order, so one uOp that waits would hold up all behind it. Here each
form has a queue of its own, and the order in which the uOps then start becomes the program's.
"""

import dataclasses
from typing import Any

import numpy as np

from eqsat_fusion.ir.strided import Box, box_shape, volume
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.isa.hazards import Hazards, hazards, in_order
from eqsat_fusion.targets.npu.isa.table import Form, Routine, UopTable
from eqsat_fusion.targets.npu.isa.uops import Tile, Uop
from eqsat_fusion.targets.npu.sim.durations import durations
from eqsat_fusion.targets.npu.sim.issue import issue

SMALLEST_PART = 256  # elements
MOST_PARTS = 32


def overlapped(routine: Routine, hardware: Hardware) -> Routine:
    uops = routine.uops
    cycles, resources, _ = durations(routine, hardware)
    waits = hazards(uops)
    ranks = _urgency(uops, waits)
    waits = waits.joined(in_order(uops.form_numbers))
    starts, order = issue(resources, cycles, waits, rates.trailing_latency(hardware), ranks)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    forms = [_rejoined(form, starts, starts + cycles) for form in uops.forms]
    forms = [form._replace(places=places[form.places]) for form in forms]
    return dataclasses.replace(routine, uops=UopTable(forms))


def _urgency(uops: UopTable, waits: Hazards) -> np.ndarray:
    """A uOp ranks by its place in the nest, and a transfer by that of the uOp that awaits it."""
    ranks, deadlines = np.arange(len(uops)), np.full(len(uops), len(uops), np.int32)
    np.minimum.at(deadlines, waits.before[waits.completes], waits.after[waits.completes])
    for form in uops.forms:
        if form.columns.remote is not None:
            ranks[form.places[::-1]] = np.minimum.accumulate(deadlines[form.places[::-1]])
    return ranks


def in_parts(transfer: Form, most: int = MOST_PARTS) -> Form:
    """Each transfer cut into parts, which fit between those of an inner loop's stream.

    It is cut along its outermost axis in storage, which keeps its runs long.
    """
    remote = transfer.columns.remote
    assert remote is not None
    lengths, strides = box_shape(remote.box), remote.view.strides
    axes = [a for a, stride in enumerate(strides) if stride and np.max(lengths[a], initial=0) > 1]
    if not axes:
        return transfer
    axis = max(axes, key=lambda axis: abs(strides[axis]))
    limit = np.minimum(lengths[axis], volume(remote.box) // SMALLEST_PART)
    counts = transfer.column(limit).clip(1, max(1, min(most, MOST_PARTS)))
    rows = np.arange(len(counts)).repeat(counts)
    count, number = counts[rows], np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    uop, places = transfer.select(rows)
    assert uop.remote is not None
    box: Any = list(uop.remote.box)
    low, high = box[axis]
    box[axis] = tuple(low + (high - low) * cut // count for cut in (number, number + 1))
    return Form(_moving(uop, tuple(box)), places)


def _rejoined(form: Form, starts: np.ndarray, ends: np.ndarray) -> Form:
    """Parts of one transfer that nothing came between are one uOp again."""
    uop = form.columns
    near = uop.target or uop.sources[0]
    if uop.remote is None or not isinstance(near, Tile) or (uop.target and uop.operation):
        return form
    follows = starts[form.places[1:]] == ends[form.places[:-1]]
    for column in (near.address, *uop.position, uop.chunk.number):
        follows &= np.diff(form.column(column)) == 0
    if not follows.any():
        return form
    first, last = np.flatnonzero(np.r_[True, ~follows]), np.flatnonzero(np.r_[~follows, True])
    box: Any = [(form.column(low)[first], form.column(high)[last]) for low, high in uop.remote.box]
    return Form(_moving(form.select(first).columns, tuple(box)), form.places[first])


def _moving(uop: Uop, box: Box) -> Uop:
    return uop._replace(
        target=uop.target and uop.target._replace(box=box),
        sources=tuple(tile._replace(box=box) for tile in uop.tiles) or uop.sources,
        remote=uop.remote and uop.remote._replace(box=box),
    )
