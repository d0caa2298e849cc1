"""Half precision and the narrow dtypes: how they are held in registers, and their stored bits."""

import functools
from typing import Any, NamedTuple

import halide as hl
import ml_dtypes
import numpy as np

from eqsat_fusion.ir.types import FLOAT32, NIBBLES, bits

SINGLE_BIAS, SINGLE_FRACTION, SINGLE_INFINITY = 127, 23, 0x7F800000


class _Format(NamedTuple):
    """A small float. The last three are codes."""

    fraction: int  # bits
    lowest: int  # the exponent of the smallest normal number
    sign: int
    largest: int  # of a finite number
    overflow: int
    nan: int

    @property
    def rebias(self) -> int:
        return (SINGLE_BIAS - 1 + self.lowest) << SINGLE_FRACTION


@functools.cache
def _format(dtype: np.dtype) -> _Format:
    info, sign = ml_dtypes.finfo(dtype), 1 << bits(dtype) - 1
    codes = np.array([info.max, np.inf, np.nan], FLOAT32).astype(dtype).view(f"u{dtype.itemsize}")
    return _Format(info.nmant, info.minexp, sign, *map(int, codes))


@functools.cache
def _converts_halves() -> bool:
    """Otherwise Halide's cast may call a library function that its runtime lacks."""
    return bool(hl.get_jit_target_from_environment().has_feature(hl.TargetFeature.F16C))


def _single(code: Any) -> Any:
    return hl.reinterpret(hl.Float(32), hl.u32(code))


def _code(single: Any) -> Any:
    return hl.reinterpret(hl.UInt(32), single)


def decoded(stored: Any, dtype: np.dtype) -> Any:
    """From an unsigned integer. Of 4 bits, the others are ignored."""
    if dtype in NIBBLES:
        if dtype.name == "uint4":
            return hl.u8(stored & 15)
        return hl.i8((hl.i32(stored & 15) ^ 8) - 8)
    if dtype.name == "bfloat16":
        return _single(hl.u32(stored) << 16)
    if dtype.name == "float16" and _converts_halves():
        return hl.strict_float(hl.f32(hl.reinterpret(hl.Float(16), stored)))
    form, code = _format(dtype), hl.u32(stored)
    size = code & (form.sign - 1)
    subnormal = _code(hl.f32(hl.i32(size)) * hl.f32(2.0 ** (form.lowest - form.fraction)))
    normal = (size << SINGLE_FRACTION - form.fraction) + form.rebias
    magnitude = hl.select(size < 1 << form.fraction, subnormal, normal)
    is_nan = (size > form.largest) & ((size != form.overflow) | (size == form.nan))
    if form.nan == form.overflow == form.sign:  # in place of −0
        is_nan = code == form.nan
    magnitude = hl.select(size > form.largest, hl.u32(SINGLE_INFINITY), magnitude)
    magnitude = hl.select(is_nan, hl.u32(SINGLE_INFINITY | 1 << 22), magnitude)
    return _single(magnitude | (code >> bits(dtype) - 1 << 31))


def encoded(value: Any, dtype: np.dtype) -> Any:
    """The nearest code; ties go to even."""
    if dtype in NIBBLES:
        return hl.u8(value) & 15
    single = hl.f32(value)
    code = _code(single)
    size, word = code & 0x7FFFFFFF, hl.UInt(8 * dtype.itemsize)
    if dtype.name == "bfloat16":
        nearest = (code + 0x7FFF + ((code >> 16) & 1)) >> 16
        return hl.u16(hl.select(size > SINGLE_INFINITY, hl.u32(0x7FC0), nearest))
    if dtype.name == "float16" and _converts_halves():
        return hl.reinterpret(word, hl.strict_float(hl.cast(hl.Float(16), single)))
    form = _format(dtype)
    dropped = SINGLE_FRACTION - form.fraction
    # Adding this power of two leaves a subnormal result in the low bits, rounded.
    subnormal = _code(hl.strict_float(_single(size) + hl.f32(2.0 ** (form.lowest + dropped))))
    normal = (size - form.rebias + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
    is_small = size < form.rebias + (1 << SINGLE_FRACTION)
    number = hl.select(is_small, subnormal & (form.sign - 1), hl.min(normal, hl.u32(form.overflow)))
    sign = code >> 31 << bits(dtype) - 1
    if form.nan == form.overflow == form.sign:
        sign = hl.select(number == 0, hl.u32(0), sign)
    return hl.cast(word, hl.select(size > SINGLE_INFINITY, hl.u32(form.nan), number | sign))
