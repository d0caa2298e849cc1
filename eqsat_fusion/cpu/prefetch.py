"""Fetches the next panel of packed weights bit by bit, while the rows pass the current one.

Otherwise the first tile of each panel waits for memory. What follows the last panel is the first
of the next layer.
"""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl

from eqsat_fusion.cpu.elements import Argument, Sources, position
from eqsat_fusion.cpu.values import Value, as_bits
from eqsat_fusion.ir.strided import Strided

LINE_BYTES = 64


class Prefetch:
    """Halide prefetches only around what a loop reads, so this adds a read that LLVM removes.

    `index` is of the packed weights. This is pass number `done` of `passes` over the panel.
    """

    def __init__(
        self, sources: Sources, weights: Argument, index: Sequence[Any], done: Any, passes: int
    ) -> None:
        assert weights.packing is not None
        panels, *steps, vectors, lanes = weights.packing.shape
        depth, width = math.prod(steps), vectors * lanes
        pace = min(-(-width // passes), LINE_BYTES // weights.dtype.itemsize)
        start = index[0] * (depth * width) + hl.min(done * (depth * pace), depth * (width - pace))
        at = start + position(Strided.dense(steps), index[1:-2]) * pace
        again = weights._replace(is_prefetched=True)
        self._read = sources.load(again, Strided.dense([panels * depth * width]), [at])
        self._buffer = sources.buffers[again]
        self._steps_ahead = depth * width // pace

    def beside(self, weight: Value) -> Value:
        zero = weight.lift(0).expr
        unseen_by_halide = hl.cast(as_bits(zero).type(), hl.strict_float(hl.f32(0) < zero))
        return weight.with_bits(as_bits(weight.expr) | as_bits(self._read.expr) & unseen_by_halide)

    def schedule(self, stage: Any, innermost: Any) -> None:
        # By keyword, or the bindings take the buffer for a Func.
        stage.prefetch(
            image=self._buffer,
            offset=self._steps_ahead,
            strategy=hl.PrefetchBoundStrategy.NonFaulting,
            **dict.fromkeys(("at", "from"), innermost),
        )
