"""Quantisation to whole levels, with the op table's values in half of its instructions."""

import operator

import halide as hl

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops.quantised import WHOLE_LEVELS, level_range
from eqsat_fusion.ir.types import FLOAT32, INT32
from eqsat_fusion.targets.cpu.codegen.functions import ROUNDER, Math
from eqsat_fusion.targets.cpu.codegen.values import Value, as_bits
from eqsat_fusion.targets.cpu.rewrite.forms import held

# By name, since this is another algorithm for their bodies. Each gives the steps from zero.
STEPS = {"QuantizeLinear": operator.truediv, "Requantize": operator.mul}


def gives_whole_levels(node: Node) -> bool:
    return node.op in STEPS and node.output.dtype in WHOLE_LEVELS


def whole_level(m: Math, node: Node, x: Value, factor: Value, zero: Value) -> Value:
    """NaN takes the lowest level."""
    low, high = level_range(node.output.dtype)
    steps = m.bind(STEPS[node.op](m.cast(x, FLOAT32), factor))
    least = m.bind(low - m.cast(zero, FLOAT32))
    rounded = m.bind(m.where(steps > least, steps, least) + ROUNDER)
    # Past the reach of the rounder the bits still grow with the number, so they saturate.
    offset = as_bits(steps.lift(ROUNDER).expr) - hl.u32(hl.i32(zero.expr))
    level = hl.reinterpret(hl.Int(32), as_bits(rounded.expr) - offset)
    wide = m.bind(Value(hl.min(level, int(high)), INT32))
    return Value(hl.clamp(level, int(low), int(high)), held(node.output.dtype), wide=wide)
