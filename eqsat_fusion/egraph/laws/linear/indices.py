"""The axes of one region, which are split as far as its Reshapes need."""

from collections.abc import Iterable, Mapping
from typing import Any

from eqsat_fusion.egraph.laws.linear.axes import Axis, Group, Layout, flat
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.store.terms import Refused, require
from eqsat_fusion.ir.dims import Dim, exact_quotient


class Indices:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._made: dict[Any, Axis] = {}
        self._halves: dict[Axis, Group] = {}

    @property
    def splits(self) -> int:
        return len(self._halves)

    def new(self, place: Any, size: Dim, is_averaged: bool = False) -> Group:
        """The axis for a place in the region, in the parts that it has by now."""
        if size == 1:
            return ()
        if (place, size) not in self._made:
            self._made[place, size] = self._axis(size, is_averaged)
        return self._parts(self._made[place, size])

    def regrouped(self, group: Group, dims: Iterable[Dim], sizes: Mapping[Axis, Dim]) -> Layout:
        """The same axes in the same order, in groups of these sizes."""
        pending, layout = list(flat(map(self._parts, group)))[::-1], []
        for dim in dims:
            taken = []
            while dim != 1:
                require(pending, "the sizes are not known to be equal")
                axis = pending.pop()
                if (rest := exact_quotient(dim, sizes.get(axis, axis.size))) is not None:
                    taken.append(axis)
                    dim = rest
                elif axis not in sizes and (rest := exact_quotient(axis.size, dim)) is not None:
                    self._halves[axis] = tuple(self._axis(n, axis.is_averaged) for n in (dim, rest))
                    pending += self._halves[axis][::-1]
                else:
                    raise Refused("the Reshape cuts across an axis")
            layout.append(tuple(taken))
        require(not pending, "the sizes are not known to be equal")
        return tuple(layout)

    def _axis(self, size: Dim, is_averaged: bool) -> Axis:
        return Axis(size, max(1, self._program.extent([size])), is_averaged)

    def _parts(self, axis: Axis) -> Group:
        return flat(map(self._parts, self._halves[axis])) if axis in self._halves else (axis,)
