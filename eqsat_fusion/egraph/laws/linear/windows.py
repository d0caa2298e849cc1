"""Two windows on one axis as one: in a row, or side by side."""

import math

from eqsat_fusion.egraph.laws.linear.axes import Axis, Slide, extent
from eqsat_fusion.egraph.laws.linear.expressions import Indicator
from eqsat_fusion.egraph.store.terms import require


def _with_taps(
    like: Slide, steps: list[tuple[Axis, int]], offset: int, width: int, dilation: int
) -> tuple[Slide, Indicator]:
    """A new tap, and where it equals the offset plus the old taps times their steps."""
    tap = Axis((width - 1) // dilation + 1)
    layout = ((tap,), *((axis,) for axis, _ in steps))
    indicator = Indicator(layout, (dilation, *(-step for _, step in steps)), offset)
    return like._replace(tap=tap, dilation=dilation), indicator


def in_a_row(inner: Slide, outer: Slide) -> tuple[Slide, Indicator | None]:
    """The one window, and the indicator that takes the two old taps to its own, if it has a new."""
    require(not outer.is_transposed, "the second window spreads its input")
    if inner.is_transposed:
        return _after_transposed(inner, outer)
    # The outer window's zeros must be what the inner one gives beyond its own ends.
    is_clear_before = outer.before <= 0 or inner.width <= inner.stride + inner.before
    is_clear_after = outer.after <= 0 or inner.width <= inner.after + 1
    require(is_clear_before and is_clear_after, "the padding is not the first window's result")
    both = Slide(
        inner.source,
        outer.target,
        stride=inner.stride * outer.stride,
        before=inner.before + outer.before * inner.stride,
        after=inner.after + outer.after * inner.stride,
    )
    steps = [(tap, inner.dilation) for tap in inner.taps]
    steps += [(tap, outer.dilation * inner.stride) for tap in outer.taps]
    if len(steps) < 2:
        return both._replace(tap=steps[0][0], dilation=steps[0][1]) if steps else both, None
    width = inner.width + (outer.width - 1) * inner.stride
    return _with_taps(both, steps, 0, width, math.gcd(*(step for _, step in steps)))


def _after_transposed(inner: Slide, outer: Slide) -> tuple[Slide, Indicator | None]:
    is_clear = all(min(pair) <= 0 for pair in zip(_pads(inner), _pads(outer), strict=True))
    require(outer.stride == 1 and is_clear, "the padding is not the first window's result")
    reach = outer.width - 1
    before, after = (a - b + reach for a, b in zip(_pads(inner), _pads(outer), strict=True))
    require(before >= 0 and after > -inner.stride, "no ConvTranspose pads that much")
    both = inner._replace(target=outer.target, before=before, after=after)
    if outer.tap is None:
        return both, None
    steps = [*((tap, inner.dilation) for tap in inner.taps), (outer.tap, -outer.dilation)]
    return _with_taps(both, steps, reach, inner.width + reach, 1)


def _pads(slide: Slide) -> tuple[int, int]:
    return slide.before, slide.after


def side_by_side(one: Slide, other: Slide) -> tuple[Slide, list[Indicator]]:
    """The least window that holds both, and for each the indicator of its taps among the new."""
    movements = {(slide.target, slide.stride, slide.is_transposed) for slide in (one, other)}
    require(len(movements) == 1, "the windows move differently")
    before = max(one.before, other.before)
    offsets = [before - slide.before for slide in (one, other)]
    width = max(one.width + offsets[0], other.width + offsets[1])
    spacings = [slide.dilation for slide in (one, other) if slide.tap]
    both = one._replace(before=before, after=one.after + width - one.width - offsets[0])
    if width == 1:
        return both, []
    dilation = math.gcd(*offsets, *spacings)
    both = both._replace(tap=Axis((width - 1) // dilation + 1), dilation=dilation)
    indicators = [
        Indicator((both.taps, slide.taps), (dilation, -slide.dilation), offset)
        for slide, offset in zip((one, other), offsets, strict=True)
    ]
    return both, indicators


def is_same_window(one: Slide, other: Slide) -> bool:
    placed = [(extent(slide.taps), slide.dilation, slide.before) for slide in (one, other)]
    return placed[0] == placed[1]
