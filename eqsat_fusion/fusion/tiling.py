"""Chooses a kernel's tiling. The cost model and the scheduler share this one decision."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from eqsat_fusion.fusion.choices import Effort, choices_for
from eqsat_fusion.fusion.nest import Nest, Unschedulable, build_nest
from eqsat_fusion.fusion.pipeline import Buffering, Pipeline
from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.fusion.slots import assign_slots
from eqsat_fusion.fusion.spans import Split
from eqsat_fusion.fusion.workload import Workload
from eqsat_fusion.hardware import Hardware
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.primitives import primitives

# Between tilings of nearly equal cycles, take the one that moves fewer bytes in fewer uOps.
CHANNEL_WEIGHT = 0.1
ITERATION_WEIGHT = 2
# With room for this many array tiles, smaller blocks are tried only if nothing else fits.
ROOMY_TILES = 64


@dataclass(frozen=True, eq=False)
class Tiling:
    nest: Nest
    splits: tuple[Split, ...]  # by loop
    order: tuple[int, ...]  # of the grid loops, outermost first
    buffering: Buffering
    cost: Cost


class TooLarge(Unschedulable):
    def __init__(self, needed: int, capacity: int) -> None:
        super().__init__(f"its smallest tiles need {needed:,} bytes of SRAM, of {capacity:,}")
        self.needed = needed


def choose_tiling(
    graph: Graph,
    hardware: Hardware,
    *,
    naive: bool = False,
    reserved: int = 0,
    on_chip: frozenset[int] = frozenset(),
) -> Tiling:
    """The best tiling of a kernel's graph, or with `naive` its plain unrolling in array tiles.

    `reserved` bytes of SRAM are not the kernel's, and the ports `on_chip` are kept there.
    """
    simple = primitives(graph)
    capacity = hardware.sram.bytes - reserved
    efforts = [Effort.NAIVE if naive else Effort.FINE]
    tile_bytes = hardware.array.rows * hardware.array.cols * (hardware.element_bytes or 4)
    if not naive and capacity >= ROOMY_TILES * tile_bytes:
        efforts.insert(0, Effort.COARSE)
    needed = math.inf
    for frugal in (False, True):
        nest = build_nest(simple, frugal)
        slots = assign_slots(nest)
        for effort in efforts:
            choices = choices_for(nest, hardware, effort)
            pipeline = Pipeline(Workload(nest, choices.knobs, hardware, on_chip), slots, capacity)
            needed = min(needed, np.min(pipeline.sram_bytes))
            if needed <= capacity:
                options = [_best(pipeline, order, naive) for order in choices.orders]
                return min(options, key=lambda option: option[0])[1]
    raise TooLarge(int(needed), capacity)


def _best(pipeline: Pipeline, order: tuple[int, ...], naive: bool) -> tuple[float, Tiling]:
    prediction = pipeline.predict(order)
    score = prediction.cycles + CHANNEL_WEIGHT * prediction.channel_cycles
    score = prediction.iterations if naive else score + ITERATION_WEIGHT * prediction.iterations
    score = np.where(prediction.sram_bytes <= pipeline.capacity, score, np.inf)
    best = np.unravel_index(score.argmin(), score.shape) if score.ndim else (0, 0, 0)

    def chosen(values: np.ndarray) -> float:
        if not np.ndim(values):
            return float(values)
        return float(values[tuple(map(min, best, np.subtract(values.shape, 1)))])

    tiling = Tiling(
        pipeline.nest,
        tuple(knob.splits[best[knob.axis]] for knob in pipeline.workload.knobs),
        order,
        Buffering.SINGLE if naive else Buffering(int(chosen(prediction.buffering))),
        Cost(1, round(chosen(prediction.dram_bytes)), round(chosen(prediction.cycles))),
    )
    return chosen(score), tiling
