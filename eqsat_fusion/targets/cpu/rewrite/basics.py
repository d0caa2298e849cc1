"""Rewrites a kernel into the ops that native code is generated for.

Those are views, Concat, Mix, the gathers, and any description with one result whose access maps are
whole multiples of the loops' indices, and stay inside the operands or clamp to their edges.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, call, is_nonnegative, symbols
from eqsat_fusion.ir.evaluate import evaluate_op
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.moves import resize_taps
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor, copied
from eqsat_fusion.ir.types import widened
from eqsat_fusion.kernel.description import typed
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.forms import (
    is_concat,
    is_counting,
    is_integer_product,
    is_mix,
    permutation,
)

MOST_PHASES = 16  # of a ConvTranspose; each is a loop nest to compile
LARGEST_WHOLE_FLOAT32 = 1 << 24


class SizesNeeded(Error):
    """Native code for this op needs a size that is known only at run time."""


def _require_fixed(*sizes: Any) -> None:
    if symbols(sizes):
        raise SizesNeeded


class SharingGraph(Graph):
    """Adding an op again gives the first one's result."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Tensor] = {}

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        attrs: Mapping[str, Any] | None = None,
        **names: Any,
    ) -> Tensor:
        key = (op, tuple(inputs), OPS[op].attrs(attrs or {}))
        if key not in self._known:
            self._known[key] = super().add(op, inputs, attrs, **names)
        return self._known[key]


def rewritten(graph: Graph, visit: Callable[..., Tensor]) -> Graph:
    return copy_graph(graph, SharingGraph(), visit)


def in_basic_ops(graph: Graph) -> Graph:
    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node.op in REWRITES:
            result = REWRITES[node.op](node, *operands)
            return result.astype(node.output.dtype).reshape(node.output.shape)
        # Stacked statistics as plain ops share x − mean or exp(x − maximum) with their reader.
        if node.spec.internal and node.spec.decompose and not node.spec.is_quantised:
            return node.spec.decompose(node.attrs, *operands)
        return repeated(node, *operands)

    result = rewritten(primitives(graph), visit)
    for node in result.live_nodes():
        if reason := _obstacle(node):
            raise Error(f"native code cannot compute {node.op}: {reason}")
    return result


def _obstacle(node: Node) -> str | None:
    if node.spec.kind in (Kind.VIEW, Kind.GATHER) or is_concat(node) or is_counting(node):
        return None
    if node.spec.move is not None and not is_mix(node):
        return "its access maps only bound what it reads"
    description, (output, *inputs) = node.description, node.shapes
    for maps, shape in zip(description.maps, inputs, strict=True):
        for access, size in zip(maps, shape, strict=True):
            _require_fixed(*access)
            if access.divisor > 1 or (access.axis is access.reduced is None and size != 1):
                return "an access map is fractional, or leaves an axis open"
            last = 0 if access.axis is None else output[access.axis] - 1
            taps = 0 if access.reduced is None else description.extents[access.reduced] - 1
            corners = [access.index(i, r) for i in (0, last) for r in (0, taps)]
            is_known = is_fixed(size, *corners)  # or else the driver checks the sizes
            if (
                is_known
                and access.border != "edge"
                and not 0 <= min(corners) <= max(corners) < size
            ):
                return "it reads outside an operand"
    return None


def _wide(x: Tensor) -> Tensor:
    return x.astype(widened(x.dtype))


def _filled(x: Tensor, value: Any, shape: Sequence[Dim]) -> Tensor:
    return x.lift(value).apply("Expand", shape=tuple(shape))


def _table(x: Tensor, values: np.ndarray) -> Tensor:
    return x.graph.add_constant(None, copied(values))


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].apply("Concat", *parts[1:], axis=axis) if parts[1:] else parts[0]


def sliced(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    if start == 0 and size == x.shape[axis]:
        return x
    starts = tuple(start if at == axis else 0 for at in range(x.ndim))
    sizes = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return x.apply("Slice", starts=starts, sizes=sizes, steps=(1,) * x.ndim)


def padded_axis(x: Tensor, axis: int, low: Dim, high: Dim, value: Any) -> Tensor:
    sizes = x.type.sizes
    length, first, last = sizes[axis] + low + high, low, low + sizes[axis]
    if not is_nonnegative(low) or not is_nonnegative(high):
        first, last = (call("min", call("max", end, 0), length) for end in (first, last))
    parts = [
        _filled(x, value, (*sizes[:axis], size, *sizes[axis + 1 :]))
        for size in (first, length - last)
    ]
    parts.insert(1, sliced(x, axis, first - low, last - first))
    joined = _joined([part for part in parts if part.type.size], axis)
    return joined.reshape(*sizes[:axis], length, *sizes[axis + 1 :])


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: Any) -> Tensor:
    """Pads the last axes."""
    for axis, (low, high) in enumerate(zip(before, after, strict=True), x.ndim - len(before)):
        x = padded_axis(x, axis, low, high, value)
    return x


def _pad(node: Node, x: Tensor) -> Tensor:
    attrs = node.attrs
    if attrs["mode"] == "constant":
        return padded(x, attrs["before"], attrs["after"], attrs["value"])
    _require_fixed(attrs["before"], attrs["after"])
    if attrs["mode"] == "edge" and x.ndim:
        # A clamped index is cheap, but not along a vector.
        (*before, low), (*after, high) = attrs["before"], attrs["after"]
        if any(before + after):
            x = x.apply("Pad", before=(*before, 0), after=(*after, 0), mode="edge")
        left, right = (
            [sliced(x, x.ndim - 1, edge, 1).apply("Expand", shape=(count,))] if count else []
            for edge, count in ((0, low), (x.shape[-1] - 1, high))
        )
        return _joined([*left, x, *right], x.ndim - 1)
    for axis, pads in enumerate(zip(attrs["before"], attrs["after"], strict=True)):
        if any(pads):
            _require_fixed(x.shape[axis])
            source = np.pad(np.arange(x.type.sizes[axis], dtype="int32"), pads, "reflect")
            x = x.apply("Gather", _table(x, source), axis=axis)
    return x


def _resize(node: Node, x: Tensor) -> Tensor:
    for axis, (size, length) in enumerate(zip(x.type.sizes, node.attrs["sizes"], strict=True)):
        if node.attrs["scales"][axis] == 1 and size == length:
            continue
        _require_fixed(size, length, node.attrs["scales"][axis])
        taps = resize_taps(node.attrs, axis, size)
        parts = [x.apply("Gather", _table(x, i.astype("int32")), axis=axis) for i, _ in taps]
        if len(taps) > 1:
            real = np.result_type(widened(x.dtype), "float32")
            shape = (length, *[1] * (x.ndim - axis - 1))
            near, far = (_table(x, weight.reshape(shape).astype(real)) for _, weight in taps)
            parts = [parts[0].astype(real) * near + parts[1].astype(real) * far]
        x = parts[0]
    return x


def _unpadded(node: Node, x: Tensor, *weights: Tensor) -> Tensor:
    attrs, none = node.attrs, (0,) * (x.ndim - 2)
    x = padded(x, attrs["before"], attrs["after"], typed(node.description.fill, x.dtype))
    return x.apply(node.op, *weights, **attrs.replace(before=none, after=none))


def _integer_conv(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """A depthwise one has no use for dot products, and its short sums are exact in float32."""
    _require_fixed(node.taps)
    largest = node.taps << 8 * (x.dtype.itemsize + w.dtype.itemsize)
    if is_integer_product(node) or largest > LARGEST_WHOLE_FLOAT32:
        return _unpadded(node, x, w)
    attrs, none = dict(node.attrs), (0,) * (x.ndim - 2)
    x = padded(x.astype("float32"), attrs["before"], attrs["after"], attrs.pop("fill"))
    return x.apply("Conv", w.astype("float32"), **attrs | {"before": none, "after": none})


def _average_pool(node: Node, x: Tensor) -> Tensor:
    mean = _unpadded(node, _wide(x))
    if node.attrs["count_include_pad"] or not any(node.attrs["before"] + node.attrs["after"]):
        return mean
    shape = (1, 1, *x.type.sizes[2:])
    if not is_fixed(*shape):
        return mean / _unpadded(node, _filled(mean, 1, shape))
    ones = np.ones(shape, mean.dtype)
    return mean / evaluate_op(node.op, node.attrs.replace(count_include_pad=True), [ones])


class _Phases:
    """One axis of a ConvTranspose. Outputs that lie a stride apart use the same taps."""

    def __init__(self, size: int, window: int, stride: int, dilation: int, before: int) -> None:
        self.stride, self.length = stride, (size + stride - 1) // stride
        common = math.gcd(stride, dilation)
        self.tap_step, self.dilation = stride // common, dilation // common
        # For each phase and its taps: output stride·i + phase reads input i + shift.
        self.shifts: list[dict[int, int]] = [{} for _ in range(stride)]
        for tap in range(window):
            shift, phase = divmod(dilation * tap - before, stride)
            self.shifts[phase][tap] = -shift
        every = [shift for taps in self.shifts for shift in taps.values()]
        self.first, self.end = min(every), max(every) + self.length

    def parts(self, taps: Mapping[int, int]) -> tuple[tuple[int, int], slice]:
        """The start and the size of the padded input's part, and the window's."""
        start, end = min(taps.values()), max(taps.values()) + self.length
        return (start - self.first, end - start), slice(max(taps), None, -self.tap_step)


def _conv_transpose(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """A Conv with the window mirrored for each phase, and then their outputs interleaved."""
    attrs, sizes, rank = node.attrs, node.output.type.sizes, x.ndim - 2
    strides, ones, none = attrs["strides"], (1,) * rank, (0,) * rank
    _require_fixed(w.shape, attrs["before"])
    if math.prod(strides) > MOST_PHASES:
        x, strides = _with_zeros_between(x, strides), ones
    w = w.reshape(attrs["groups"], -1, *w.shape[1:]).transpose(0, 2, 1, *range(3, w.ndim + 1))
    w = w.reshape(-1, *w.shape[2:])
    axes = [
        *map(_Phases, sizes[2:], w.type.sizes[2:], strides, attrs["dilations"], attrs["before"])
    ]
    after = [axis.end - size for axis, size in zip(axes, x.type.sizes[2:], strict=True)]
    x = padded(x, [-axis.first for axis in axes], after, 0)
    lengths, dilations = [axis.length for axis in axes], tuple(axis.dilation for axis in axes)
    plain = attrs.replace(before=none, after=none, strides=ones, dilations=dilations)

    def convolved(phase: Sequence[Mapping[int, int]]) -> Tensor:
        if not all(phase):
            return _filled(x, 0, (*sizes[:2], *lengths))
        ranges, window = zip(*map(_Phases.parts, axes, phase), strict=True)
        part = x
        for axis, (start, size) in enumerate(ranges, 2):
            part = sliced(part, axis, start, size)
        return part.apply("Conv", w[:, :, *window], **plain)

    phases = itertools.product(*(axis.shifts for axis in axes))
    y = _joined([convolved(phase)[:, :, None] for phase in phases], 2)
    y = y.reshape(*sizes[:2], *strides, *lengths)
    y = y.transpose(0, 1, *(axis + half for axis in range(2, x.ndim) for half in (rank, 0)))
    y = y.reshape(*sizes[:2], *(axis.length * axis.stride for axis in axes))
    for axis, size in enumerate(sizes):
        y = sliced(y, axis, 0, size)
    return y


def _with_zeros_between(x: Tensor, strides: Sequence[int]) -> Tensor:
    gaps = [gap for stride in strides for gap in (0, stride - 1)]
    spread = padded(x[:, :, *[slice(None), None] * len(strides)], [0] * len(gaps), gaps, 0)
    return spread.reshape(*x.shape[:2], *map(operator.mul, x.shape[2:], strides))


def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """One column, or one row against a transposed matrix, is vectorised along the sum."""
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    last, columns, view = b.ndim - 1, b.type.sizes[-1], b.producer
    is_transposed = view is not None and (permutation(view) or [])[-1:] == [last - 1]
    is_read_once = node.output.type.size * a.type.sizes[-1] == b.type.size
    is_dotted = is_integer_product(node)  # which is faster from packed weights
    if columns != 1 and (is_dotted or not (is_transposed and is_read_once)):
        return a.apply(node.op, b).reshape(node.output.shape)
    dtype = widened(node.output.dtype)
    terms = a.astype(dtype) * b.transpose(*range(last - 1), last, last - 1).astype(dtype)
    return terms.apply("ReduceSum", axes=(terms.ndim - 1,)).reshape(node.output.shape)


# By name, since each is a choice of algorithm for one op, which its description leaves open.
REWRITES: dict[str, Callable[..., Tensor]] = {
    "Pad": _pad,
    "Resize": _resize,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Conv": _unpadded,
    "ConvInteger": _integer_conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _unpadded,
    "AveragePool": _average_pool,
}
