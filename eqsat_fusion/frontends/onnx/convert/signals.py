"""A spectrum and its phase, for native code."""

import functools
import math

from eqsat_fusion.frontends.onnx.convert.registry import converts_natively
from eqsat_fusion.frontends.onnx.importer.scope import NOT_IN_TABLE, Inexpressible, Site
from eqsat_fusion.ir.dims import product
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, TensorType, widened

# Cephes' atanf: atan(t) = t + t³ · P(t²) where |t| ≤ tan(π/8), highest power first.
_ARCTANGENT = (8.05374449538e-2, -1.38776856032e-1, 1.99777106478e-1, -3.33329491539e-1)


@converts_natively("STFT")
def _stft(site: Site) -> Tensor:
    """Only its sizes. Models take the phase of its real bins from the sign of a runtime's rounding
    errors, so a Conv with the exact Fourier basis would change their output.
    """
    x, window, step = site.x, site.input(2), site.number(1)
    length = site.number(3) if window is None else product(window.shape)
    site.require(x.ndim >= 2 and isinstance(length, int) and min(length, step) > 0, NOT_IN_TABLE)
    assert isinstance(length, int)
    bins = length // 2 + 1 if site.attrs.get("onesided", 1) else length
    frames = (x.shape[1] - length) // step + 1
    raise Inexpressible(NOT_IN_TABLE, TensorType((x.shape[0], frames, bins, 2), x.dtype))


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
