"""A schedule for a product whose operands cannot stay in SRAM.

Its accumulator lies in banks, one a micro-panel, so that each is stored while the others are
computed and no second copy is needed. The order is serpentine: every other block of columns takes
the chunks backward, and so starts on the two chunks of the left operand that are still in SRAM.
"""

import dataclasses

from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.targets.npu.tiling.buffers import readers_of
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Interval, is_micro_panel
from eqsat_fusion.targets.npu.tiling.nest import Banking, LoopKind, Nest, Step


def banking_axis(nest: Nest) -> int | None:
    """The output's axis that runs along the columns of the nest's only product."""
    products, output = [step for step in nest.steps if step.product], nest.steps[-1].access
    own_loops = [nest.loops[loop] for step in products for loop in step.own_loops]
    if len(products) != 1 or [loop.kind for loop in own_loops] != [
        LoopKind.DEPTH,
        LoopKind.MICRO_PANEL,
    ]:
        return None
    columns = own_loops[1].interval.sources[0]
    return output.index(columns) if columns.loop != NO_LOOP and columns in output else None


def banked(nest: Nest) -> Nest:
    """The nest's strips along `banking_axis` become as wide as the product's micro-panels."""
    step, *others = (step for step in nest.steps if step.product)
    assert step.product is not None and step.product.columns is not None
    strips = next(interval for interval in nest.steps[-1].access if is_micro_panel(interval))
    axis, readers = step.product.columns, readers_of(nest)
    bank = (*step.access[:axis], strips, *step.access[axis + 1 :])
    reads = {o.access for reader in readers[step] for o in reader.operands if o.step is step}
    if others or step.store or strips.sources != (step.access[axis],) or reads != {bank}:
        raise Unschedulable("the product is not read micro-panel by micro-panel")
    if step.itemsize % 1:
        raise Unschedulable("its banks would not start on whole bytes")
    (depth, micro_panels), columns = step.own_loops, step.access[axis].loop
    held = step.operands[0].step
    if held is not None and not (
        readers[held] == [step]
        and columns not in held.loops
        and _loads_each_chunk(held, nest.loops[depth].interval)
    ):
        held = None
    return dataclasses.replace(
        nest, banking=Banking(step, held, columns, depth, micro_panels, strips.loop)
    )


def _loads_each_chunk(step: Step, depth: Interval) -> bool:
    if step.view is None or step.node is not None or step.store is not None:
        return False
    axes = zip(step.access, step.view.strides, strict=True)
    return [
        (interval, bool(stride)) for interval, stride in axes if interval.loop == depth.loop
    ] == [(depth, True)]
