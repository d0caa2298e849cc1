"""A schedule for a product whose operands cannot stay in SRAM.

Its accumulator lies in banks, one a sliver, so that each is stored while the others are computed
and no second copy is needed. Every other block of columns takes the chunks backward, and so starts
on the two chunks of the left operand that are still in SRAM.
"""

import dataclasses

from eqsat_fusion.targets.npu.tiling.buffers import readers_of
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Span, is_sliver
from eqsat_fusion.targets.npu.tiling.nest import LoopKind, Nest, Step, Unschedulable, Weave


def weaving_axis(nest: Nest) -> int | None:
    """The output's axis that runs along the columns of the nest's only product."""
    products, output = [step for step in nest.steps if step.product], nest.steps[-1].access
    own_loops = [nest.loops[loop] for step in products for loop in step.own_loops]
    if len(products) != 1 or [loop.kind for loop in own_loops] != [LoopKind.DEPTH, LoopKind.SLIVER]:
        return None
    columns = own_loops[1].span.sources[0]
    return output.index(columns) if columns.loop != NO_LOOP and columns in output else None


def woven(nest: Nest) -> Nest:
    """The nest has strips along `weaving_axis`. They will be as wide as the product's slivers."""
    step, *others = (step for step in nest.steps if step.product)
    assert step.product is not None and step.product.columns is not None
    strips = next(span for span in nest.steps[-1].access if is_sliver(span))
    axis, readers = step.product.columns, readers_of(nest)
    bank = (*step.access[:axis], strips, *step.access[axis + 1 :])
    reads = {o.access for reader in readers[step] for o in reader.operands if o.step is step}
    if others or step.store or strips.sources != (step.access[axis],) or reads != {bank}:
        raise Unschedulable("the product is not read sliver by sliver")
    (depth, slivers), columns = step.own_loops, step.access[axis].loop
    held = step.operands[0].step
    if held is not None and not (
        readers[held] == [step]
        and columns not in held.loops
        and _loads_each_chunk(held, nest.loops[depth].span)
    ):
        held = None
    return dataclasses.replace(nest, weave=Weave(step, held, columns, depth, slivers, strips.loop))


def _loads_each_chunk(step: Step, depth: Span) -> bool:
    if step.view is None or step.node is not None or step.store is not None:
        return False
    axes = zip(step.access, step.view.strides, strict=True)
    return [(span, bool(stride)) for span, stride in axes if span.loop == depth.loop] == [
        (depth, True)
    ]
