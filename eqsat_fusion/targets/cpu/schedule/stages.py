"""Cuts a kernel into stages. A stage is one loop nest; every other value is inlined in one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import elements, when_large
from eqsat_fusion.targets.cpu.rewrite.forms import (
    column_axis,
    group_size,
    is_clamping,
    is_concat,
    is_conversion,
    is_convolution,
    is_mix,
)
from eqsat_fusion.targets.cpu.rewrite.views import base_of, coordinates
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts

# An inlined Concat evaluates all its parts for each element.
MOST_INLINED_PARTS = 3


@dataclass(eq=False)
class Stage:
    """`result` is its `anchor`, if it has one, and the element-wise ops that follow it."""

    result: Tensor
    anchor: Node | None = None  # an op with a reducer, or a Concat that is written part by part
    readers: list[Stage] = field(default_factory=list)
    inlined: list[Node] = field(default_factory=list)
    needs_storage: bool = False  # it is read from outside the kernel, or as flat memory

    @property
    def bytes(self) -> int:
        return elements(self.result) * self.result.dtype.itemsize


class _Use(NamedTuple):
    """Two equal uses read the same element at the same time."""

    stage: Stage
    path: tuple[tuple[Node, Tensor], ...] = ()  # the ops on the way that change the index
    repeats: bool = False  # some element is read more than once


def cut_into_stages(layouts: Layouts) -> list[Stage]:
    """The stages, each after those that it reads."""
    nodes = layouts.graph.live_nodes()
    stored = {base_of(tensor) for _, tensor in layouts.graph.outputs}
    stored |= {base_of(node.output) for node in nodes if coordinates(node.output) is None}
    # Indices are checked between two stages.
    stored |= {base_of(node.inputs[1]) for node in nodes if node.spec.kind is Kind.GATHER}
    uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
    stages = []
    for node in reversed(nodes):
        own = list(uses[node.output])
        if node.output in stored or not _can_inline(node, own, layouts):
            readers = list(dict.fromkeys(use.stage for use in own))
            stages.append(Stage(node.output, None, readers, [], node.output in stored))
            own = [_Use(stages[-1])]
        for use in own:
            use.stage.inlined.append(node)
            if _is_anchor(node, use, layouts):
                use.stage.anchor = node
            for operand in node.inputs:
                uses[operand][_through(node, operand, use)] = None
    return stages[::-1]


def _is_anchor(node: Node, use: _Use, layouts: Layouts) -> bool:
    if is_concat(node):
        return use.stage.result is node.output or (not use.path and _needs_loops(node, layouts))
    return node.description.reducer is not None


def _needs_loops(node: Node, layouts: Layouts) -> bool:
    if is_concat(node):
        across_lanes = layouts.order(node.output)[-1:] == (node.attrs["axis"],)
        return across_lanes or len(node.inputs) > MOST_INLINED_PARTS
    return node.description.reducer is not None


def _can_inline(node: Node, uses: list[_Use], layouts: Layouts) -> bool:
    if node.spec.kind is Kind.VIEW:
        return True
    if layouts.is_unpacked(node.output) and all(map(_is_weight, uses)):
        return True
    if len(uses) == 1 and _is_cheap_padding(node, uses[0], layouts):
        return True
    if len(uses) > 1 or uses[0].repeats:
        # Converting or clamping a stored value again costs less than storing the result.
        return (
            (is_conversion(node) or is_clamping(node))
            and base_of(node.inputs[0]).producer is None
            and layouts.order(node.output)[-1:] == layouts.order(node.inputs[0])[-1:]
            and not any(column_axis(step) is not None for use in uses for step, _ in use.path)
        )
    if is_mix(node):  # its rows must be those of the stage's tile
        stage, path, _ = uses[0]
        return stage.anchor is None and all(is_mix(step) for step, _ in path)
    if not _needs_loops(node, layouts):
        return True
    stage, path, _ = uses[0]
    same_lanes = layouts.order(node.output)[-1:] == layouts.order(stage.result)[-1:]
    return same_lanes and not path and stage.anchor is None and not any(map(is_mix, stage.inlined))


def _is_weight(use: _Use) -> bool:
    """A product unpacks its weights itself, in registers or a panel at a time."""
    return any(
        step.spec.kind is Kind.CONTRACTION and operand is not step.inputs[0]
        for step, operand in use.path
    )


def _is_cheap_padding(node: Node, use: _Use, layouts: Layouts) -> bool:
    """A pool or a depthwise Conv has too little work for each element to pay for a padded copy."""
    if not is_concat(node) or _needs_loops(node, layouts) or not use.path:
        return False
    window, *steps = (step for step, _ in use.path)
    is_light = window.spec.kind is Kind.WINDOW or (
        is_convolution(window) and group_size(window) == 1
    )
    is_padding = sum(base_of(part).constant is None for part in node.inputs) == 1
    return is_light and is_padding and all(is_concat(step) for step in steps)


def _through(node: Node, operand: Tensor, use: _Use) -> _Use:
    kind = node.spec.kind
    if kind is Kind.ELEMENTWISE and operand.shape == node.output.shape:
        return use
    grows = when_large(operand.type.size) < when_large(node.output.type.size)
    spreads = grows and kind in (Kind.ELEMENTWISE, Kind.VIEW)
    repeats = spreads or kind in (Kind.CONTRACTION, Kind.WINDOW, Kind.GATHER)
    return _Use(use.stage, (*use.path, (node, operand)), use.repeats or repeats)
