"""The names by which users see and impose the loops of a nest."""

from collections import Counter
from collections.abc import Sequence

from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Access, Split, measure
from eqsat_fusion.targets.npu.tiling.nest import LoopKind, Nest, Step

SPATIAL = ("d", "h", "w")


def _axis_names(step: Step) -> tuple[list[str], str]:
    """Of a step's output, and of the axis that it sums over."""
    assert step.node is not None
    rank, product = len(step.access), step.product
    spatial = sorted({a.axis or 0 for a in step.node.description.windows if a.axis and a.axis > 1})
    if spatial:
        leading = ["n", "group", "c_out"] if spatial[0] > 2 else ["n", "c_out"]
        if len(spatial) <= len(SPATIAL):
            return [*leading, *SPATIAL[-len(spatial) :]], "c_in"
    if spatial or product is None:
        return [f"axis{axis}" for axis in range(rank)], "c_in"
    names = ["batch"] * rank
    for axis, name in ((product.columns, "n"), (max(product.rows, default=None), "m")):
        if axis is not None:
            names[axis] = name
    return names, "k"


def loop_names(nest: Nest) -> list[str]:
    """After the axes of the last product or window that a loop moves; or else of the output."""
    found: dict[int, str] = {}

    def name_after(access: Access, axes: Sequence[str]) -> None:
        for interval, name in zip(access, axes, strict=True):
            if interval.loop != NO_LOOP:
                refined = nest.loops[interval.loop].refines
                found.setdefault(interval.loop if refined == NO_LOOP else refined, name)

    for step in reversed(nest.steps):
        if step.node and (step.product or step.node.description.windows):
            axes, depth = _axis_names(step)
            name_after(step.access, axes)
            found |= dict.fromkeys((*step.own_loops[:1], step.depth), depth)
    output = nest.steps[-1].access
    name_after(output, [f"axis{axis}" for axis in range(len(output))])
    if nest.online:
        found[nest.online.keys] = "keys"
    names: list[str] = []
    seen = Counter[str]()
    for number, loop in enumerate(nest.loops):
        name = found.get(number, "reduced" if loop.kind is LoopKind.REDUCTION else "k")
        if loop.cuts_tiles:
            part = "panel" if loop.kind is LoopKind.MICRO_PANEL else "strip"
            part = "bank" if nest.banking and number == nest.banking.strips else part
            whole = "columns" if loop.owner and loop.owner.product else "row"
            name = f"{whole if loop.refines == NO_LOOP else names[loop.refines]}.{part}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def tile_sizes(nest: Nest, splits: Sequence[Split], order: Sequence[int]) -> dict[str, int]:
    """Each loop's largest tile, from the outermost loop in."""
    names = loop_names(nest)
    inner = [loop for step in reversed(nest.steps) for loop in step.own_loops]
    strips = [loop for loop in order if nest.loops[loop].kind is LoopKind.STRIP]
    loops = [*(loop for loop in order if loop not in strips), *inner, *strips]
    return {names[n]: measure(nest.loops[n].interval, splits[n])[1] for n in loops}
