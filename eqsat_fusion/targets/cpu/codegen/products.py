"""Accumulators of sums of products: plain ones, integer dot products, and sums of levels."""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl

from eqsat_fusion.ir.types import FLOAT32, INT32, NIBBLES
from eqsat_fusion.kernel.description import INTEGER_SUM, State
from eqsat_fusion.targets.cpu.codegen.elements import Elements, Index, clamped
from eqsat_fusion.targets.cpu.codegen.prefetch import Prefetch
from eqsat_fusion.targets.cpu.codegen.sums import Accumulator, Level, schedule_tile
from eqsat_fusion.targets.cpu.codegen.values import Value
from eqsat_fusion.targets.cpu.codegen.weights import Weights
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD, Unpacking

# Nibbles are masked where they lie in their word, and the left factor makes up for their place.
# The last would reach the sign, so it is shifted down.
MASKED_NIBBLES = NIBBLES_IN_A_WORD - 1
# With more steps at once, LLVM adds their products to each other first, and spills them.
UNROLLED_DOTS = 2


class Product(Accumulator):
    _prefetch: Prefetch | None = None

    def _in_tile(self, extents: Sequence[int]) -> State:
        if self.tile.factors.unpacking is Unpacking.LEVELS:
            return self._of_levels(extents)
        if self.tile.factors.dot > 1:
            return self._of_dots(extents)
        return super()._in_tile(extents)

    def _schedule_steps(self, update: Any, steps: Sequence[Any], extents: Sequence[int]) -> None:
        if self._prefetch is not None:
            self._prefetch.schedule(update, steps[0], self._steps_at_once(extents[0]))
        super()._schedule_steps(update, steps, extents)

    def _indices(self, steps: Sequence[Any]) -> list[list[Any]]:
        """Of both factors. `steps` are innermost first."""
        steps = steps[::-1]
        left, right = self.sources.operand_indices(self.node, self.index, steps)
        for axis, access in enumerate(self.description.maps[0]):
            if access.group > 1 and access.axis == self.tile.columns.axis:
                # A vector lies within one group, so its first lane says which.
                size = self.sources.sizes(self.node.output.shape[access.axis or 0])
                first = clamped(self.index[access.axis or 0] - self.point.lane, size)
                left[axis] = access.index(first, steps[access.reduced or 0])
        return [left, right]

    def _weights(self, variables: Sequence[Any], index: Index) -> Weights:
        return Weights(self.sources, variables, self.node, self.tile, self.point, index)

    def _term(self, elements: Elements, steps: Sequence[Any]) -> State:
        left, right = self._factors(elements, steps)
        if self.reducer is INTEGER_SUM:
            return (Value(hl.i32(left.expr) * hl.i32(right.expr), INT32),)
        return (elements.math.cast(left * right, self.dtypes[0]),)

    def _factors(self, elements: Elements, steps: Sequence[Any]) -> tuple[Value, Value]:
        at, right_at = self._indices(steps)
        left = elements.at(self.node.inputs[0], at)
        if self.tile.factors.unpacking is not Unpacking.INLINED:
            return left, self._unpacked(steps)
        weights = self._weights(elements.math.variables or (), right_at)
        right = weights.value()
        self._prefetch = weights.prefetch
        return left, right

    def _unpacked(self, steps: Sequence[Any]) -> Value:
        """The weights from a buffer, where they lie as the loops read them."""
        point, dot = self.point, self.tile.factors.dot
        own = {access.axis for access in self.description.maps[1]}
        batch = [at for axis, at in zip(self.tile.axes, point.outer, strict=True) if axis in own]
        term, *free = (hl.Var() for _ in range(len(steps) + 1))
        variables = [term, point.lane, point.vector, *free, point.panel, *batch]
        _, index = self._indices([free[0] * dot + term, *free[1:]])
        value, func = self._weights(variables, index).value(), hl.Func()
        func[variables] = value.expr
        width, runs = self.tile.columns.width, self.tile.columns.runs
        func.bound(term, 0, dot).bound(point.lane, 0, width).bound(point.vector, 0, runs)
        if dot > 1 and self.sources.layouts.is_unpacked(self.node.inputs[1]):
            func.vectorize(term).vectorize(point.lane).unroll(point.vector)  # as they are packed
        else:
            schedule_tile(func, width, point.lane, point.vector, term)
        func.unroll(free[0], math.gcd(self.description.extents[-1] // dot, NIBBLES_IN_A_WORD))
        is_once = self.tile.factors.unpacking is Unpacking.AT_ONCE
        self.funcs[func] = Level.ROOT if is_once else Level.PANEL
        at = [steps[0] % dot, point.lane, point.vector, steps[0] // dot, *steps[1:]]
        return Value(func[[*at, point.panel, *batch]], value.dtype)

    def _of_dots(self, extents: Sequence[int]) -> State:
        """Halide makes one instruction of a vectorised sum of two or four widened products."""
        point, dot = self.point, self.tile.factors.dot
        free, terms, func = [hl.Var() for _ in extents], hl.Func(), hl.Func()
        variables = [*point.variables, *free]
        terms[variables] = self._term(Elements(self.sources, variables), free)[0].expr
        counts = [extents[0] // dot, *extents[1:]]
        domain = hl.RDom([(0, self.sources.sizes(count)) for count in (dot, *counts)])
        term, *steps = (domain[number] for number in range(len(counts) + 1))
        func[point.variables] = hl.i32(0)
        func[point.variables] += terms[[*point.variables, steps[0] * dot + term, *steps[1:]]]
        func.update().atomic().vectorize(term)
        self._schedule_sums(func, [term], steps)
        unrolled = math.gcd(counts[0], UNROLLED_DOTS)
        if self._prefetch is not None:
            self._prefetch.schedule(func.update(), steps[0], unrolled)
        func.update().unroll(steps[0], unrolled)
        self.funcs[func] = Level.TILE
        return (Value(func[point.variables], INT32),)

    def _of_levels(self, extents: Sequence[int]) -> State:
        """Σ x · (q − zero) · scale = scale · (Σ x · q − zero · Σ x), for each block."""
        point, (size, *others) = self.point, extents
        depth, *block = free = [hl.Var() for _ in extents]
        variables = [*point.variables, *free]
        at, index = self._indices(free)
        dequantise, weights = self.node.inputs[1].producer, self._weights(variables, index)
        (q, q_at), *parameters = zip(
            dequantise.inputs, self.sources.operand_indices(dequantise, index), strict=True
        )
        scale, *zero = (weights.math.cast(weights.at(*each), FLOAT32).expr for each in parameters)
        row = [depth, *block, point.row, point.tile]
        left, factor, level = hl.Func(), hl.Func(), hl.Func()
        left[row] = Elements(self.sources, row).at(self.node.inputs[0], at).expr
        if q.dtype in NIBBLES:
            word, nibble = weights.word(q, q_at), hl.u32(depth % NIBBLES_IN_A_WORD)
            place = nibble % MASKED_NIBBLES * 4
            if q.dtype.name == "int4":  # as unsigned levels, 8 higher
                word, zero = word ^ (hl.u32(0x08888888) | hl.u32(1) << 31), [sum(zero, hl.f32(8))]
            masked = word >> (4 * nibble - place) & hl.u32(15) << place
            level[variables] = hl.f32(hl.reinterpret(hl.Int(32), masked))
            factor[row] = left[row] * hl.reinterpret(hl.Float(32), (127 - place) << 23)
            self._at_root(factor.vectorize(depth, NIBBLES_IN_A_WORD))
        else:
            level[variables] = weights.math.cast(weights.at(q, q_at), FLOAT32).expr
            factor = left
        part, step = hl.Func(), hl.RDom([(0, size)])[0]
        place_in_sum = [*point.variables, *block]
        part[place_in_sum] = hl.f32(0)
        part[place_in_sum] += factor[[step, *row[1:]]] * level[[*point.variables, step, *block]]
        self._schedule_sums(part, [], [step])
        part.update().unroll(step, math.gcd(size, NIBBLES_IN_A_WORD))
        total = part[place_in_sum]
        if zero:
            total = total - zero[0] * self._block_sums(left, row, size)
        terms, func = hl.Func(), hl.Func()
        terms[variables] = total * scale
        domain = hl.RDom([(0, extent) for extent in (1, *others)])
        steps = [domain[number] for number in range(len(extents))]
        func[point.variables] = hl.f32(0)
        func[point.variables] += terms[[*point.variables, *steps]]
        self._schedule_sums(func, [], steps)
        part.compute_at(func, steps[0])
        self.funcs[func] = Level.TILE
        return (Value(func[point.variables], FLOAT32),)

    def _block_sums(self, left: Any, row: Sequence[Any], size: int) -> Any:
        func, step = hl.Func(), hl.RDom([(0, size)])[0]
        func[row[1:]] = hl.f32(0)
        func[row[1:]] += left[[step, *row[1:]]]
        if (lanes := math.gcd(size, 4 * self.tile.columns.width)) > 1:
            func.update().atomic().vectorize(step, lanes)
        return self._at_root(func)[row[1:]]

    def _at_root(self, func: Any) -> Any:
        self.funcs[func] = Level.ROOT
        return func
