"""The expression for one element of a tensor: a load, a call of another stage, or inlined ops."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import halide as hl
import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.mixes import mix_matrix
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import INT64, bits
from eqsat_fusion.kernel.description import WHOLE, AccessMap
from eqsat_fusion.targets.cpu.codegen.functions import Math
from eqsat_fusion.targets.cpu.codegen.mixes import mix
from eqsat_fusion.targets.cpu.codegen.quantising import gives_whole_levels, whole_level
from eqsat_fusion.targets.cpu.codegen.sizes import Sizes
from eqsat_fusion.targets.cpu.codegen.values import Value, halide_type, stored_dtype
from eqsat_fusion.targets.cpu.rewrite.forms import is_concat, is_counting, is_mix
from eqsat_fusion.targets.cpu.rewrite.views import base_of, coordinates, is_view
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts
from eqsat_fusion.targets.cpu.schedule.packing import WORD, Packing

Index: TypeAlias = Sequence[Any]  # an expression or a number for each axis


class Argument(NamedTuple):
    """A flat buffer that a pipeline reads: the storage of a tensor, or a packed copy of it."""

    base: Tensor
    packing: Packing | None = None
    is_prefetched: bool = False  # the same buffer under a second name
    is_in_words: bool = False  # a constant of 4 bits, eight elements to a word

    @property
    def dtype(self) -> np.dtype:
        return WORD if self.is_in_words else self.base.dtype


class TilePosition(NamedTuple):
    """One element of a stage, by its place in the loops."""

    lane: Any
    vector: Any
    row: Any
    tile: Any
    panel: Any
    outer: tuple[Any, ...]

    @property
    def variables(self) -> list[Any]:
        return [*self[:-1], *self.outer]


class Sources:
    """What the stages of one pipeline can read."""

    def __init__(self, layouts: Layouts, stored: Collection[Tensor], sizes: Sizes) -> None:
        self.layouts = layouts
        self.sizes = sizes
        self.stored = stored
        self.buffers: dict[Argument, Any] = {}
        self.funcs: dict[Tensor, Any] = {}
        self.zero = hl.Param(hl.UInt(8))
        self.threads = hl.Param(hl.Int(32))

    def buffer(self, argument: Argument) -> Any:
        if argument not in self.buffers:
            self.buffers[argument] = hl.ImageParam(halide_type(stored_dtype(argument.dtype)), 1)
            self.buffers[argument].dim(0).set_min(0)
        return self.buffers[argument]

    def load(self, argument: Argument, view: Strided, index: Index) -> Value:
        buffer, at = self.buffer(argument), hl.i32(self.sizes.position(view, index))
        place = at // NIBBLES_IN_A_WORD if argument.is_in_words else at
        if self.sizes.clamps and argument.packing is None:
            place = confined(place, buffer.dim(0).extent())
        if not argument.is_in_words:
            return Value.loaded(buffer[place], argument.dtype)
        word = buffer[place] >> hl.u32(4 * (at % NIBBLES_IN_A_WORD))
        return Value.loaded(word, argument.base.dtype)

    def arguments_of(self, tensor: Tensor, index: Index) -> list[Any]:
        """A stage's Func has the tensor's long axes, innermost first."""
        return [index[axis] for axis in reversed(self.layouts.order(tensor))] or [0]

    def operand_indices(self, node: Node, index: Index, steps: Index = ()) -> list[list[Any]]:
        """What the access maps give for an element, and for `steps` along the reduced axes."""

        def coordinate(access: AccessMap, size: int) -> Any:
            i = 0 if access.axis is None else index[access.axis]
            at = access.index(i, 0 if access.reduced is None else steps[access.reduced])
            return clamped(at, self.sizes(size)) if access.border == "edge" else at

        operands = zip(node.description.maps, node.inputs, strict=True)
        return [[*map(coordinate, maps, x.type.sizes)] for maps, x in operands]


class Elements:
    """Elements whose indices are functions of `variables`."""

    def __init__(self, sources: Sources, variables: Sequence[Any]) -> None:
        self.sources = sources
        self.math = Math(variables, sources.zero)
        self._known: dict[tuple[Tensor, str], Value] = {}

    def assume(self, tensor: Tensor, index: Index, value: Value) -> None:
        self._known[tensor, repr(list(index))] = value

    def at(self, tensor: Tensor, index: Index) -> Value:
        key = tensor, repr(list(index))
        if key not in self._known:
            self._known[key] = self._new(tensor, index)
        return self._known[key]

    def load(self, tensor: Tensor, index: Index) -> Value:
        layouts = self.sources.layouts
        is_in_words = bits(tensor.dtype) == 4 and layouts.is_constant(tensor)
        argument = Argument(base_of(tensor), is_in_words=is_in_words)
        value = self.sources.load(argument, layouts.view(tensor), index)
        return self.math.guarded(value, tensor.dtype)

    def _new(self, tensor: Tensor, index: Index) -> Value:
        base, sources = base_of(tensor), self.sources
        if base.constant is not None and base.type.size == 1:
            return Value.of(base.constant.value().reshape(()), base.dtype)
        if base.producer is None or base in sources.stored:
            return self.load(tensor, index)
        if is_view(tensor):
            views = coordinates(tensor) or ()
            return self.at(base, [sources.sizes.position(view, index) for view in views])
        if tensor in sources.funcs:
            arguments = [hl.i32(at) for at in sources.arguments_of(tensor, index)]
            value = Value.loaded(sources.funcs[tensor][arguments], tensor.dtype)
            return self.math.guarded(value, tensor.dtype)
        node = tensor.producer
        if is_concat(node):
            value = self._concatenated(node, index)
        elif is_mix(node):
            parts = [*map(self.at, node.inputs, sources.operand_indices(node, index))]
            rows = index[len(index) - len(node.attrs["rows"]) :]
            value = mix(self.math, mix_matrix(node.attrs), rows, parts)
        elif is_counting(node):
            step = self.at(node.inputs[0], [0] * node.inputs[0].ndim)
            start = self.math.cast(sources.sizes.as_number(node.attrs["start"]), step.dtype)
            value = start + step * Value(hl.i32(index[0]), step.dtype)
        elif node.spec.kind is Kind.GATHER:
            value = self._gathered(node, index)
        elif gives_whole_levels(node):
            value = whole_level(
                self.math,
                node,
                *map(self.at, node.inputs, self.sources.operand_indices(node, index)),
            )
        else:
            operands = map(self.at, node.inputs, self.sources.operand_indices(node, index))
            value = self.math.rounded(node.description.body(self.math, *operands), tensor.dtype)
        return self.math.bind(value)

    def _concatenated(self, node: Node, index: Index) -> Value:
        axis, start, result = node.attrs["axis"], 0, None
        for part in node.inputs:
            size = self.sources.sizes(part.shape[axis])
            inside = clamped(index[axis] - start, size)
            value = self.at(part, [*index[:axis], inside, *index[axis + 1 :]])
            if result is not None:
                chosen = hl.select(hl.i32(index[axis]) < start, result.expr, value.expr)
                value = Value(chosen, value.dtype)
            start, result = start + size, value
        assert result is not None
        return result

    def _gathered(self, node: Node, index: Index) -> Value:
        data, indices = node.inputs
        source, chosen = self.sources.operand_indices(node, index)
        for axis in indexed_axes(node):
            if WHOLE in node.regions[1]:  # the last axis holds an index for each indexed axis
                chosen[-1] = axis
            size = self.sources.sizes(data.shape[axis])
            at = hl.i32(self.math.cast(self.at(indices, chosen), INT64).expr)
            source[axis] = clamped(hl.select(at < 0, at + size, at), size)
        return self.at(data, source)


def clamped(at: Any, size: Any) -> Any:
    return 0 if isinstance(size, int) and size == 1 else hl.clamp(hl.i32(at), 0, size - 1)


def confined(at: Any, size: Any) -> Any:
    """Halide drops a clamp that a loop needs only when empty, and then finds it out of bounds."""
    return hl.unsafe_promise_clamped(hl.i32(clamped(at, size)), 0, size - 1)


def indexed_axes(gather: Node) -> list[int]:
    return [axis for axis, region in enumerate(gather.regions[0]) if region.axis is None]
