"""Chooses how a product takes its factors: the terms in one instruction, and where its weights
get the type and the order that the instruction needs.
"""

import enum
import math
from typing import NamedTuple

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.types import FLOAT32, NIBBLES
from eqsat_fusion.targets.cpu.hints import elements, hint, is_fixed
from eqsat_fusion.targets.cpu.rewrite.dots import PAIRS, dot_terms
from eqsat_fusion.targets.cpu.rewrite.forms import (
    column_axis,
    depth_axis,
    is_conversion,
    is_convolution,
    is_integer_product,
)
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts
from eqsat_fusion.targets.cpu.schedule.stages import Stage
from eqsat_fusion.targets.host import Core

NIBBLES_IN_A_WORD = 8
# For more rows than this, it pays to dequantise weights into a buffer.
FEW_ROWS = 16


class Unpacking(enum.Enum):
    INLINED = enum.auto()  # in registers, each time that they are read
    BY_PANEL = enum.auto()  # in a buffer, which all rows then pass
    AT_ONCE = enum.auto()  # in one small buffer, before the loops
    LEVELS = enum.auto()  # nowhere: quantised levels are summed, and each block's sum is scaled


class Factors(NamedTuple):
    dot: int = 1  # the terms that one instruction adds to a lane
    unpacking: Unpacking = Unpacking.INLINED

    @property
    def goes_by_panels(self) -> bool:
        return self.unpacking in (Unpacking.BY_PANEL, Unpacking.LEVELS)

    def spare_registers(self, core: Core) -> int:
        """For words and masks, or for a product before it is added. None in a plain FMA loop."""
        if self.unpacking is Unpacking.LEVELS:
            return 3
        return int(self.dot == PAIRS and not core.has_vnni)


def choose_factors(
    stage: Stage, layouts: Layouts, core: Core, is_exact: bool, has_few_rows: bool = False
) -> Factors:
    """For a stage whose vectors lie along the columns of its product."""
    product = stage.anchor
    assert product is not None
    weights, dot = product.inputs[1], _dot(product, core)
    source = base_of(weights).producer
    if layouts.is_constant(weights):
        return Factors(dot)
    if not layouts.is_unpacked(weights) or source not in stage.inlined:
        return Factors(dot, Unpacking.BY_PANEL if dot > 1 else Unpacking.INLINED)
    if is_conversion(source) and layouts.is_constant(source.inputs[0]):
        return Factors(dot)
    has_few_rows |= hint(product.output.type.size * product.taps) <= FEW_ROWS * elements(weights)
    if dot == 1 and has_few_rows:
        sums_levels = not is_exact and _can_sum_levels(product, layouts)
        return Factors(dot, Unpacking.LEVELS if sums_levels else Unpacking.INLINED)
    is_small = weights.type.size * weights.dtype.itemsize <= core.cache_bytes // 4
    # What a batch of weights is computed from may itself run in the batch's loop.
    is_single = {region.axis for region in product.regions[1]} <= {None, column_axis(product)}
    return Factors(dot, Unpacking.AT_ONCE if is_small and is_single else Unpacking.BY_PANEL)


def _dot(product: Node, core: Core) -> int:
    terms = dot_terms(product, core) if is_integer_product(product) else 1
    depth = product.description.extents[-1]
    return terms if is_fixed(depth) and depth % terms == 0 else 1


def _can_sum_levels(product: Node, layouts: Layouts) -> bool:
    """Whether rows alone meet constant levels, in blocks that share a scale and a zero point."""
    weights, depth = product.inputs[1], depth_axis(product, 1)
    if not weights.producer.spec.unpacks or weights.dtype != FLOAT32:
        return False
    levels, *parameters = weights.producer.inputs
    size, place = weights.type.sizes[depth], depth - weights.ndim
    return (
        is_convolution(product)
        and product.attrs["groups"] == 1
        and math.prod(product.output.type.sizes[2:]) == 1
        and layouts.is_constant(levels)
        and levels.shape == weights.shape
        and (size % NIBBLES_IN_A_WORD == 0 or levels.dtype not in NIBBLES)
        and all(x.ndim < -place or x.shape[place] == 1 for x in parameters)
    )
