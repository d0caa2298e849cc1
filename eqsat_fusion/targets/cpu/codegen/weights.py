"""The right factor of a product: packed constants, and what is computed from them."""

from collections.abc import Sequence
from typing import Any, cast

import halide as hl

from eqsat_fusion.ir.dims import Dim, call, symbols
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import bits
from eqsat_fusion.targets.cpu.codegen.elements import (
    Argument,
    Elements,
    Index,
    Sources,
    TilePosition,
)
from eqsat_fusion.targets.cpu.codegen.prefetch import Prefetch
from eqsat_fusion.targets.cpu.codegen.values import Value
from eqsat_fusion.targets.cpu.rewrite.forms import is_matmul
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD, Unpacking
from eqsat_fusion.targets.cpu.schedule.packing import Packing
from eqsat_fusion.targets.cpu.schedule.tiles import RegisterTile, inside_panels


class Weights(Elements):
    """The weights of `product` at `index`. Each constant on the way is packed for the tile."""

    def __init__(
        self,
        sources: Sources,
        variables: Sequence[Any],
        product: Node,
        tile: RegisterTile,
        point: TilePosition,
        index: Index,
    ) -> None:
        super().__init__(sources, variables)
        self.product, self.tile, self.point, self.index = product, tile, point, index
        self.prefetch: Prefetch | None = None

    def value(self) -> Value:
        return self.at(self.product.inputs[1], self.index)

    def word(self, tensor: Tensor, index: Index) -> Any:
        """The packed word that holds an element of 4 bits."""
        argument, at = self._packed(tensor, index) or (None, ())
        assert argument is not None and argument.packing is not None
        words = Strided.dense(argument.packing.shape[:-1])
        return self.sources.buffer(argument)[hl.i32(self.sources.sizes.position(words, at[:-1]))]

    def load(self, tensor: Tensor, index: Index) -> Value:
        if (found := self._packed(tensor, index)) is None:
            return super().load(tensor, index)
        argument, at = found
        assert argument.packing is not None
        if bits(tensor.dtype) == 4:
            return Value.loaded(self.word(tensor, index) >> hl.u32(4 * at[-1]), tensor.dtype)
        value = self.sources.load(argument, Strided.dense(argument.packing.shape), at)
        is_whole = tensor.shape == self.product.inputs[1].shape and self.prefetch is None
        if not (
            self.tile.prefetches and self.tile.factors.unpacking is Unpacking.INLINED and is_whole
        ):
            return value
        counters = dict(zip(self.tile.axes, self.point.outer, strict=True))
        done, passes = 0, cast(Dim, 1)
        for loop, extent in inside_panels(self.tile.loops).items():
            done, passes = done * extent + counters.get(loop, self.point.tile), passes * extent
        if self.tile.block:
            rows, block = self.tile.rows, self.tile.block
            tiles = (rows.size(self.product.output.type.sizes) + rows.runs - 1) // rows.runs
            done, passes = self.point.tile % block, call("min", tiles, block)
        self.prefetch = Prefetch(self.sources, argument, at, done, passes)
        return self.prefetch.beside(value)

    def _packed(self, tensor: Tensor, index: Index) -> tuple[Argument, Index] | None:
        """None unless the tensor is a constant that varies along the vectors."""
        columns, layouts, sizes = self.tile.columns, self.sources.layouts, tensor.type.sizes
        if columns.axis is None or not layouts.is_constant(tensor) or symbols(layouts.view(tensor)):
            return None
        # An index that reached the constant unchanged tells which loop its axis follows.
        own = [*zip(self.index, self.product.description.maps[1], strict=True)]
        followed = {
            axis: access
            for axis, at in enumerate(index)
            for given, access in own
            if at is given and sizes[axis] > 1
        }
        across = [axis for axis, access in followed.items() if access.axis == columns.axis]
        if not across or sizes[across[0]] != self.product.output.type.sizes[columns.axis]:
            return None

        def nesting(axis: int) -> tuple[bool, int]:
            reduced = followed[axis].reduced if axis in followed else None
            return sizes[axis] > 1, -1 if reduced is None else reduced

        others = sorted((axis for axis in range(len(sizes)) if axis != across[0]), key=nesting)
        depth = NIBBLES_IN_A_WORD if bits(tensor.dtype) == 4 else self.tile.factors.dot
        runs = columns.runs // columns.grouped
        split = columns._replace(axis=across[0], runs=runs, grouped=1)
        # The loops of a batch of weights lie outside that of the panels.
        batch = sum(nesting(axis)[1] < 0 or sizes[axis] == 1 for axis in others[:-1])
        batch *= self.tile.prefetches and is_matmul(self.product)
        packing = Packing(layouts.view(tensor), split, tuple(others), depth, batch)
        panel, vector = self.point.panel, self.point.vector
        if columns.grouped > 1:
            panel, vector = panel * columns.grouped + vector // runs, vector % runs
        at = packing.locate(index, panel, vector, self.point.lane)
        return Argument(base_of(tensor), packing, is_in_words=bits(tensor.dtype) == 4), at
