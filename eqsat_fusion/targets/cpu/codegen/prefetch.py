"""Fetches the next panel of packed weights bit by bit, while the rows pass the current one.

Otherwise the first tile of each panel waits for memory. What follows the last panel is the first
of the next layer.
"""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl

from eqsat_fusion.ir.dims import Dim, call
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.targets.cpu.codegen.elements import Argument, Sources
from eqsat_fusion.targets.cpu.codegen.values import Value, as_bits

LINE_BYTES = 64


class Prefetch:
    """Halide prefetches only around what a loop reads, so this adds a read that LLVM removes.

    `index` is of the packed weights. This is pass number `done` of `passes` over the panel.
    """

    def __init__(
        self, sources: Sources, weights: Argument, index: Sequence[Any], done: Any, passes: Dim
    ) -> None:
        assert weights.packing is not None
        panels, *steps, vectors, lanes, terms = weights.packing.shape
        depth, width = math.prod(steps), vectors * lanes * terms
        each = call("min", (passes + width - 1) // passes, LINE_BYTES // weights.dtype.itemsize)
        pace, self._steps_ahead = sources.sizes(each), sources.sizes(depth * width // each)
        start = index[0] * (depth * width) + hl.min(done * (depth * pace), depth * (width - pace))
        at = start + sources.sizes.position(Strided.dense(steps), index[1:-3]) * pace
        again = weights._replace(is_prefetched=True)
        self._read = sources.load(again, Strided.dense([panels * depth * width]), [at])
        self._buffer = sources.buffers[again]

    def beside(self, weight: Value) -> Value:
        # A constant would not do: Halide lifts it out of a parallel loop, and out of LLVM's sight.
        read, bits = hl.f32(self._read.expr), as_bits(weight.expr)
        return weight.with_bits(bits | hl.cast(bits.type(), hl.strict_float(read < read)))

    def schedule(self, stage: Any, innermost: Any, unrolled: int) -> None:
        """Halide counts the offset in trips of the loop, each of so many `unrolled` steps."""
        # By keyword, or the bindings take the buffer for a Func.
        stage.prefetch(
            image=self._buffer,
            offset=self._steps_ahead // unrolled,
            strategy=hl.PrefetchBoundStrategy.NonFaulting,
            **dict.fromkeys(("at", "from"), innermost),
        )
