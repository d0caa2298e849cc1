"""Nests whose partial sums pass through DRAM, in the place of the output that they become."""

import dataclasses

from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP
from eqsat_fusion.targets.npu.tiling.nest import Engine, Nest, Step


def with_loaded_sums(nest: Nest, on_chip: frozenset[int]) -> Nest:
    """The last product loads its tile of the output first, if the two have the same tiles."""
    store = nest.steps[-1]
    step = next((step for step in reversed(nest.steps) if step.product), None)
    if step is None or step.sums or step.access != store.access or store.port in on_chip:
        return nest
    step.sums = Step(Engine.LOAD, store.tensor, step.access, step.loops, step.dtype)
    step.sums.written, step.sums.itemsize = step.access, step.itemsize
    step.sums.port, step.sums.view, step.sums.layout = store.port, store.view, store.layout
    step.sources.append(step.sums)
    nest.steps.insert(nest.steps.index(step), step.sums)
    return nest


def spilled(nest: Nest, depth: int, on_chip: frozenset[int]) -> Nest:
    """The loop `depth` joins the grid, so that a tile's sums leave SRAM between two chunks."""
    (step,) = with_loaded_sums(nest, on_chip).steps[-1].sources
    is_stored_as_it_is = step.depth == depth and step.dtype == step.tensor.dtype
    if not is_stored_as_it_is or step.sums is None or step.store or depth == NO_LOOP:
        raise Unschedulable(
            "partial sums can leave SRAM only where a kernel stores its product to DRAM as it is, "
            "or through a Relu or Clip"
        )
    nest.loops[step.own_loops.pop(0)].owner = None
    step.loops |= {depth}
    return dataclasses.replace(nest, spilled=step)
