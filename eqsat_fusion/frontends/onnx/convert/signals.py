"""Ops of signal processing that native code computes in parts."""

import functools
import math

import numpy as np

from eqsat_fusion.frontends.onnx.convert.registry import converts_natively
from eqsat_fusion.frontends.onnx.importer.scope import NOT_IN_TABLE, Site
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, widened

_MAX_FRAME = 2048  # beyond it, a fast transform beats a Conv with the whole basis
# Cephes' atanf: atan(t) = t + t³ · P(t²) where |t| ≤ tan(π/8), highest power first.
_ARCTANGENT = (8.05374449538e-2, -1.38776856032e-1, 1.99777106478e-1, -3.33329491539e-1)


@converts_natively("STFT")
def _stft(site: Site) -> Tensor:
    """Of a real signal: a strided Conv with the windowed Fourier basis."""
    x, window, step = site.x, site.input(2), site.number(1)
    length = site.number(3) if window is None else window.shape[0] if window.ndim == 1 else None
    is_real = x.ndim >= 2 and x.shape[2:] in ((), (1,)) and x.dtype == FLOAT32
    site.require(is_real and isinstance(length, int) and 0 < length <= _MAX_FRAME, NOT_IN_TABLE)
    site.require(site.number(3) in (None, length) and step > 0, NOT_IN_TABLE)
    assert isinstance(length, int)
    bins = length // 2 + 1 if site.attrs.get("onesided", 1) else length
    turns = np.outer(np.arange(bins), np.arange(length)) % length / length
    # Rounded, so that the imaginary parts of the first and the middle bin are exactly zero.
    basis = np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], 1).round(12)
    weights = site.constant(basis.reshape(2 * bins, 1, length).astype(x.dtype))
    weights = weights if window is None else site.add("Mul", weights, window)
    signal = site.reshaped(x, (x.shape[0], 1, x.shape[1]))
    y = site.add("Conv", signal, weights, strides=(step,), dilations=(1,), before=(0,), after=(0,))
    return site.reshaped(
        site.add("Transpose", y, perm=(0, 2, 1)), (x.shape[0], y.shape[2], bins, 2)
    )


@converts_natively("Atan")
def _arctangent(site: Site) -> Tensor:
    site.require(widened(site.x.dtype) == FLOAT32, NOT_IN_TABLE)
    x, add = site.cast(site.x, FLOAT32), site.add
    number = functools.partial(site.scalar, dtype=FLOAT32)
    size, one = add("Abs", x), number(1)
    is_middle, is_far = (add("Greater", size, number(math.tan(k * math.pi / 8))) for k in (1, 3))

    def by_range(near: Tensor, middle: Tensor, far: Tensor) -> Tensor:
        return add("Where", is_far, far, add("Where", is_middle, middle, near))

    above = by_range(size, add("Sub", size, one), number(-1))
    t = add("Div", above, by_range(one, add("Add", size, one), size))
    square, series = add("Mul", t, t), number(_ARCTANGENT[0])
    for coefficient in (*_ARCTANGENT[1:], 1):
        series = add("Add", add("Mul", series, square), number(coefficient))
    start = by_range(*map(number, (0, math.pi / 4, math.pi / 2)))
    angle = add("Add", add("Mul", series, t), start)
    return site.cast(
        add("Where", add("Less", x, number(0)), add("Neg", angle), angle), site.x.dtype
    )
