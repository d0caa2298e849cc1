"""The ways to lay a contraction out as one op: a MatMul in either order, or a Conv."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eqsat_fusion.egraph.laws.linear.axes import (
    Axes,
    Group,
    Layout,
    Slide,
    extent,
    flat,
    is_static,
    only,
)
from eqsat_fusion.egraph.laws.linear.layouts import Value, refined, restricted, separated
from eqsat_fusion.ir.types import Attrs

MAX_SPATIAL_AXES = 3  # runtimes have no Conv of more


class Arrangement(NamedTuple):
    op: str
    operands: tuple[tuple[Value, Layout], ...]
    result: Layout
    attrs: Attrs = Attrs()
    slides: tuple[Slide, ...] = ()  # one for each spatial axis


def _in_order(axes: Axes, *orders: Group) -> Group:
    return only(dict.fromkeys(flat(orders)), axes)


def matmul(a: Value, b: Value, summed: Axes, hint: Layout, is_stored: bool) -> Arrangement:
    """`is_stored` says that b is constant, and so takes any layout for nothing."""
    left, right = frozenset(a.order), frozenset(b.order)
    leader = a if is_stored or extent(a.order) >= extent(b.order) else b
    depth, rows = only(leader.order, summed), only(a.order, left - right)
    columns = _in_order(right - left, flat(hint) if is_stored else (), b.order)
    if shared := (left & right) - summed:
        groups = refined(leader.layout, lambda x: x in shared and (a.size(x) == b.size(x) or -x))
        ones = next(at for at, group in enumerate(groups) if group)
        batch = (*groups[:ones], *filter(None, restricted(groups, shared)))
        layouts = (*batch, rows, depth), (*batch, depth, columns)
        return Arrangement("MatMul", ((a, layouts[0]), (b, layouts[1])), (*batch, rows, columns))
    leading: Layout = (rows,)
    if len(a.layout) > 1 and a.layout[-1] == depth:
        leading = a.layout[:-1]
    return Arrangement(
        "MatMul", ((a, (*leading, depth)), (b, (depth, columns))), (*leading, columns)
    )


def _image(like: Layout, channels: Group, slides: Sequence[Slide]) -> tuple[Group, list[Slide]]:
    """The batch, and a window for each spatial axis. Other axes stay where `like` has them."""
    by_source = {slide.source: slide for slide in slides}
    for source in by_source:
        like = separated(like, source)
    order, mixed = flat(like), {*channels, *flat(by_source)}
    first = min(map(order.index, mixed))
    is_channel_first = not channels or order[first] in channels
    behind = frozenset(order[first:] if is_channel_first else flat(by_source)).difference(channels)
    spatial = [by_source.get(g) or Slide(g, g) for g in restricted(like, behind) if g]
    if len(spatial) > MAX_SPATIAL_AXES:
        spatial = [slide for slide in spatial if slide.source in by_source]
    placed = {*channels, *flat(slide.source for slide in spatial)}
    return tuple(axis for axis in order if axis not in placed), spatial


def _geometry(spatial: Sequence[Slide]) -> dict[str, Any]:
    """A negative pad is cropped beforehand. A ConvTranspose's is its output padding."""
    return {
        "strides": tuple(slide.stride for slide in spatial),
        "dilations": tuple(slide.dilation if slide.tap else 1 for slide in spatial),
        "before": tuple(max(slide.before, 0) for slide in spatial),
        "after": tuple(s.after if s.is_transposed else max(s.after, 0) for s in spatial),
    }


def convolutions(
    x: Value, w: Value, summed: Axes, slides: Sequence[Slide], likes: Sequence[Layout], hint: Layout
) -> Iterator[Arrangement]:
    own, weights = frozenset(x.order), frozenset(w.order)
    groups, inputs = only(x.order, weights - summed), only(x.order, summed)
    outputs = _in_order(weights - own - summed, flat(hint), w.order)
    is_transposed = any(slide.is_transposed for slide in slides)
    for like in (like for like in likes if len(flat(like)) == len(own)):
        batch, spatial = _image(like, groups + inputs, slides)
        is_image = 0 < len(spatial) <= MAX_SPATIAL_AXES and (slides or len(like) > 2)
        if is_image and is_static(groups):
            channels = (groups + inputs, outputs) if is_transposed else (groups + outputs, inputs)
            image = (batch, groups + inputs, *(slide.source for slide in spatial))
            yield Arrangement(
                "ConvTranspose" if is_transposed else "Conv",
                ((x, image), (w, (*channels, *(slide.taps for slide in spatial)))),
                (batch, groups + outputs, *(slide.target for slide in spatial)),
                Attrs(**_geometry(spatial), groups=extent(groups)),
                tuple(spatial),
            )


def untouched_channels(x: Value, slides: Sequence[Slide]) -> Group:
    """The axes to take for the channels, where a window treats all alike."""
    others = frozenset(x.order).difference(flat(slide.source for slide in slides))
    groups = restricted(x.layout, others)
    return next((group for group in groups[:0:-1] if group), ())


def pool(x: Value, slides: Sequence[Slide]) -> Arrangement:
    channels = untouched_channels(x, slides)
    batch, spatial = _image(x.layout, channels, slides)
    kernel = tuple(extent(slide.taps) for slide in spatial)
    return Arrangement(
        "AveragePool",
        ((x, (batch, channels, *(slide.source for slide in spatial))),),
        (batch, channels, *(slide.target for slide in spatial)),
        Attrs(**_geometry(spatial), kernel=kernel, count_include_pad=True),
        tuple(spatial),
    )
