"""Constants, shapes, and the ops that move elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.frontends.onnx.importer.opaque import add_foreign, import_opaque
from eqsat_fusion.frontends.onnx.importer.scope import (
    AT_RUN_TIME,
    NOT_IN_TABLE,
    SYMBOLIC,
    Inexpressible,
    Site,
)
from eqsat_fusion.frontends.onnx.limits import MAX_RANK
from eqsat_fusion.frontends.onnx.protos import ALLOWZERO_OPSET, ENDLESS
from eqsat_fusion.ir.dims import (
    Dim,
    Symbolic,
    call,
    conflict,
    exact_quotient,
    is_nonnegative,
    product,
)
from eqsat_fusion.ir.dims import symbols as symbols_in
from eqsat_fusion.ir.ops.moves import PAD_MODES
from eqsat_fusion.ir.ops.views import end_count, end_range
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import DTYPES, INT64, TensorType, broadcast_shapes

_EXPAND_OPSET = 8  # an older model must stay writable at its own opset


@converts("Constant")
def _constant(site: Site) -> Tensor:
    if len(site.attrs) != 1:
        raise Error(f"it needs exactly one value, and has {list(site.attrs)}")
    ((key, value),) = site.attrs.items()
    if key == "value":
        return site.constant(site.run.model.weights.constant(value))
    if key == "sparse_value":
        return site.constant(site.run.model.weights.sparse(value, is_node=True))
    site.require("string" not in key, "it holds strings")
    return site.constant(np.array(value, np.float32 if "float" in key else INT64))


def _target_shape(site: Site, index: int, lowest: int = 0) -> tuple[Dim, ...]:
    tensor = site.operands[index]
    if tensor.dtype != INT64 or (tensor.type.is_static and tensor.type.size > MAX_RANK):
        raise Error(f"the shape is {tensor.type}; it must be at most {MAX_RANK} int64 values")
    if tensor.constant is None and site.values(tensor) is None and site.op != "Expand":
        site.require(tensor.ndim == 1 and tensor.type.is_static, AT_RUN_TIME)
        is_reshape = site.op == "Reshape"
        dtype = site.x.dtype if is_reshape else _fill(site).dtype
        raise Inexpressible(
            AT_RUN_TIME,
            TensorType(tuple(map(site.run.unknown_size, range(tensor.type.size))), dtype),
        )
    shape = site.sizes(index) or ()
    if any(not isinstance(dim, Symbolic) and dim < lowest for dim in shape):
        raise Error(f"the shape {list(shape)} has a negative size")
    return shape


def _fill(site: Site) -> np.ndarray:
    if "value" not in site.attrs:
        return np.zeros((), np.float32)
    return site.run.model.weights.constant(site.attrs["value"]).value().reshape(())


@converts("ConstantOfShape")
def _constant_of_shape(site: Site) -> Tensor:
    shape, value = _target_shape(site, 0), site.constant(_fill(site))
    site.require(value.dtype in DTYPES, f"it fills with {value.dtype}")
    return site.add("Expand", value, shape=shape)


@converts("Shape", "Size", any_type=True)
def _shape(site: Site) -> Tensor:
    site.require(site.x.type.known_shape is not None, "its input's rank is unknown")
    shape = site.x.shape[site.attrs.get("start") : site.attrs.get("end")]
    values = np.array(shape if site.op == "Shape" else product(shape), object)

    def compute() -> Any:
        is_of_inputs = symbols_in(shape) <= site.run.input_symbols
        if site.op == "Size" or not is_of_inputs or site.opset < _EXPAND_OPSET:
            return import_opaque(site, AT_RUN_TIME, [TensorType(values.shape, INT64)])[0]
        # The shape of a stand-in, so that x is not computed only to be measured.
        probe = site.add("Expand", site.constant(np.zeros((), bool)), shape=shape)
        measure = OnnxOp(helper.make_node("Shape", ["x"], site.proto.output), site.run.model.opsets)
        measure.reason = SYMBOLIC
        return add_foreign(site, measure, [probe], [TensorType(values.shape, INT64)])[0]

    return site.known(values, INT64, compute)


@converts("Range")
def _range(site: Site) -> Tensor:
    if site.run.is_native and site.x.dtype.kind == "f":
        return _range_of_floats(site)
    site.require(site.x.dtype.kind == "i", NOT_IN_TABLE)
    (start,), (limit,), step = site.sizes(0) or (), site.sizes(1) or (), site.number(2)
    if step == 0:
        raise Error("its delta is zero")
    count = _count(start, limit, step)
    if site.run.is_native and symbols_in((start, count)):
        return site.iota(count, start, step, site.x.dtype)
    raise Inexpressible(NOT_IN_TABLE, TensorType((count,), site.x.dtype))


def _range_of_floats(site: Site) -> Tensor:
    """As one of integers, if the bounds are sizes and the step is whole."""
    given = [site.ratios(tensor) for tensor in site.operands]
    whole = [a.item().above for a in given if a is not None and a.size == 1 == a.item().below]
    site.require(len(whole) == 3 and symbols_in(tuple(whole)), NOT_IN_TABLE)
    start, limit, step = whole
    site.require(isinstance(step, int) and step, NOT_IN_TABLE)
    return site.cast(site.iota(_count(start, limit, step), start, step), site.x.dtype)


@converts("Tile")
def _tile(site: Site) -> Tensor:
    repeats = _target_shape(site, 1) if site.values(site.operands[1]) is not None else None
    if repeats is None or len(repeats) != site.x.ndim:
        raise Inexpressible(AT_RUN_TIME)
    shape = tuple(dim * count for dim, count in zip(site.x.shape, repeats, strict=True))
    is_written = not site.run.is_native
    if (is_written and site.opset < _EXPAND_OPSET) or 0 in shape:
        raise Inexpressible(
            "it is no broadcast that its opset can write", TensorType(shape, site.x.dtype)
        )
    pairs = list(zip(repeats, site.x.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return site.x if shape == site.x.shape else site.add("Expand", site.x, shape=shape)
    symbolic = sum(isinstance(dim, Symbolic) for dim in shape)
    if is_written and site.opset < ALLOWZERO_OPSET and symbolic > 1:
        reason = "its opset cannot reshape it where a size is 0"
        raise Inexpressible(reason, TensorType(shape, site.x.dtype))
    # Each count gets an axis of its own, before the one that it repeats.
    factors = [[(1, count), (dim, dim)] if count != 1 else [(dim, dim)] for count, dim in pairs]
    narrow, wide = zip(*itertools.chain.from_iterable(factors), strict=True)
    return site.reshaped(site.add("Expand", site.reshaped(site.x, narrow), shape=wide), shape)


@converts("Reshape")
def _reshape(site: Site) -> Tensor:
    x, given = site.x, _target_shape(site, 1, lowest=-1)
    shape, copies_zeros = list(given), not site.attrs.get("allowzero")
    if copies_zeros:
        if 0 in shape[x.ndim :]:
            raise Error(f"the shape {shape} copies an axis that {x.type} lacks")
        shape = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(shape)]
    if shape.count(-1) == 1:
        total, rest = product(x.shape), -product(shape)
        site.require(rest != 0, "its -1 stands beside an empty axis")
        size = exact_quotient(total, rest)
        if size is None and (isinstance(total, Symbolic) or isinstance(rest, Symbolic)):
            size = total // rest
        shape[shape.index(-1)] = -1 if size is None else size
    y = site.reshaped(x, shape)
    if copies_zeros and not symbols_in(given) and y.producer and y.producer.source is site.proto:
        y.producer.given_shape = given
    return y


@converts("Flatten")
def _flatten(site: Site) -> Tensor:
    axis, shape = site.attrs.get("axis", 1), site.x.shape
    if abs(axis) > len(shape):
        raise Error(f"the axis {axis} does not fit {site.x.type}")
    return site.reshaped(site.x, (product(shape[:axis]), product(shape[axis:])))


@converts("Squeeze")
def _squeeze(site: Site) -> Tensor:
    given, shape = site.numbers(1, "axes"), site.x.shape
    site.require(given or (given is None and site.x.type.is_static), "it does not name its axes")
    axes = site.axes(given) if given else [axis for axis, dim in enumerate(shape) if dim == 1]
    if any(not isinstance(shape[axis], Symbolic) and shape[axis] != 1 for axis in axes):
        raise Error(f"the axes {list(axes)} of {site.x.type} are not all of size 1")
    return site.reshaped(site.x, [dim for axis, dim in enumerate(shape) if axis not in axes])


@converts("Unsqueeze")
def _unsqueeze(site: Site) -> Tensor:
    given, shape = site.numbers(1, "axes") or (), list(site.x.shape)
    if len(shape) + len(given) > MAX_RANK:
        raise Error(f"its result has more than {MAX_RANK} axes, which is the limit")
    for axis in sorted(site.axes(given, len(shape) + len(given))):
        shape.insert(axis, 1)
    return site.reshaped(site.x, shape)


@converts("Transpose")
def _transpose(site: Site) -> Tensor:
    unchanged = tuple(range(site.x.ndim))
    perm = site.attrs.get("perm", unchanged[::-1])
    return site.x if perm == unchanged else site.add("Transpose", site.x, perm=perm)


@converts("Expand")
def _expand(site: Site) -> Tensor:
    shape = broadcast_shapes(site.x.shape, _target_shape(site, 1))
    return site.x if shape == site.x.shape else site.add("Expand", site.x, shape=shape)


@converts("Concat")
def _concat(site: Site) -> Tensor:
    (axis,) = site.axes([site.attrs["axis"]])
    parts = [x for x in site.operands if x.ndim != site.x.ndim or x.shape[axis] != 0] or [site.x]
    return parts[0] if len(parts) == 1 else site.add("Concat", *parts, axis=axis)


def _count(start: Dim, stop: Dim, step: int) -> Dim:
    span = stop - start if step > 0 else start - stop
    return call("max", (span + abs(step) - 1) // abs(step), 0)


def _position(site: Site, index: Dim, size: Dim, lowest: int, highest: Dim) -> Dim:
    """A slice's bound, counted from the front and clamped."""
    if isinstance(index, Symbolic):
        if not is_nonnegative(index):
            site.require(site.run.is_native, SYMBOLIC)
            is_negative = call("min", call("max", -index, 0), 1)
            index = call("max", index + is_negative * size, lowest)
    elif isinstance(size, Symbolic) and abs(index) >= ENDLESS:
        return highest if index > 0 else call("min", lowest, highest)
    elif index < 0:
        index = call("max", index + size, lowest)
        if isinstance(size, Symbolic) and highest == size:
            return index
    return call("min", index, highest)


def _sliced(site: Site, x: Tensor, ranges: dict[int, tuple[Dim, Dim, int]]) -> Tensor:
    """`ranges` holds (start, size, step) for some axes."""
    whole = [(0, dim, 1) for dim in x.shape]
    chosen = [ranges.get(axis, entry) for axis, entry in enumerate(whole)]
    chosen = [
        (start if size != 0 else 0, size, step if size not in (0, 1) else 1)
        for start, size, step in chosen
    ]
    if chosen == whole:
        return x
    starts, sizes, steps = zip(*chosen, strict=True)
    # The node as it stands needs no arithmetic on shapes when it is written out again.
    cuts = [(entry, full[1]) for entry, full in zip(chosen, whole, strict=True) if entry != full]
    if not site.run.is_native and any(
        symbols_in(cut) and not (cut[2] == 1 and end_count(dim, *cut[:2])) for cut, dim in cuts
    ):
        site.require(site.op == "Slice", SYMBOLIC)
        raise Inexpressible(SYMBOLIC, TensorType(sizes, x.dtype))
    return site.add("Slice", x, starts=starts, sizes=sizes, steps=steps)


@converts("Slice")
def _slice(site: Site) -> Tensor:
    axes, ranges = site.numbers(3, "axes"), {}
    count = len(site.attrs["starts"]) if site.opset < 10 else site.operands[1].shape[0]
    site.require(not isinstance(count, Symbolic), AT_RUN_TIME)
    axes = site.axes(axes or range(int(count)))  # type: ignore[arg-type]
    try:
        steps = site.numbers(4) or (1,) * len(axes)
        starts, ends = site.sizes(1, "starts") or (), site.sizes(2, "ends") or ()
        if not len(set(axes)) == len(starts) == len(ends) == len(steps) or 0 in steps:
            raise Error("it needs one start, end and step (not zero) for each of its axes")
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            size = site.x.shape[axis]
            last = size if step > 0 else size - 1
            # Runtimes read the largest end as "to the end" backwards too, against the standard.
            site.require(
                step > 0 or isinstance(end, Symbolic) or end < ENDLESS,
                "runtimes disagree with the standard on its end",
            )
            first = _position(site, start, size, 0, last)
            stop = _position(site, end, size, 0 if step > 0 else -1, last)
            ranges[axis] = (first, _count(first, stop, step), step)
            if isinstance(size, Symbolic) and step == 1 and not symbols_in((start, end)):
                is_first, is_last = start == 0 and 0 < end < ENDLESS, start < 0 and end >= ENDLESS
                if (is_first or is_last) and start > -ENDLESS:
                    ranges[axis] = (*end_range(size, end if is_first else start), 1)
    except Inexpressible as kept:
        shape = (site.run.unknown_size() if a in axes else d for a, d in enumerate(site.x.shape))
        raise Inexpressible(kept.reason, TensorType(tuple(shape), site.x.dtype)) from None
    return _sliced(site, site.x, ranges)


@converts("Split")
def _split(site: Site) -> Sequence[Tensor]:
    (axis,) = site.axes([site.attrs.get("axis", 0)])
    total, count = site.x.shape[axis], len(site.proto.output)
    site.require(site.run.is_native or not isinstance(total, Symbolic), SYMBOLIC)
    sizes = site.sizes(1, "split") if site.run.is_native else site.numbers(1, "split")
    if not sizes:
        each = (total + count - 1) // count
        sizes = (*[each] * (count - 1), total - each * (count - 1))
    is_negative = any(is_nonnegative(-size - 1) for size in sizes)
    if len(sizes) != count or conflict(sum(sizes), total) or is_negative:
        raise Error(f"axis {axis} of {site.x.type} does not split into {count} of {list(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [
        _sliced(site, site.x, {axis: (at, size, 1)})
        for at, size in zip(starts, sizes, strict=False)
    ]


@converts("SequenceAt", any_type=True)
def _piece(site: Site) -> Tensor:
    """One of a SplitToSequence's, which is how PyTorch's exporter writes a split."""
    source = site.x.producer
    site.require(source and source.op == "SplitToSequence" and source.source, NOT_IN_TABLE)
    (x, *given), attrs, index = source.inputs, source.foreign.attributes, site.number(1)
    site.require(x.type.is_regular and x.dtype in DTYPES and index >= 0, NOT_IN_TABLE)
    (axis,) = site.axes([attrs.get("axis", 0)], x.ndim)
    sizes, total = site.values(given[0]) if given else np.array(1, object), x.shape[axis]
    if sizes is None:
        raise Inexpressible(AT_RUN_TIME)
    site.require(site.run.is_native or not symbols_in((total, *sizes.flat)), SYMBOLIC)
    if sizes.ndim:
        site.require(index < len(sizes) and not conflict(sum(sizes), total), NOT_IN_TABLE)
        start, size = sum(sizes[:index]), sizes[index]
    else:  # all but the last piece have that size
        start = index * sizes.item()
        size = call("min", sizes.item(), total - start) if given else 1
    site.require(not any(map(is_nonnegative, (-size, start - total))), NOT_IN_TABLE)
    y = _sliced(site, x, {axis: (start, size, 1)})
    is_kept = given or attrs.get("keepdims", 1)
    return y if is_kept else site.reshaped(y, (*y.shape[:axis], *y.shape[axis + 1 :]))


@converts("Gather")
def _gather(site: Site) -> Tensor:
    return site.add("Gather", *site.operands, axis=site.axes([site.attrs.get("axis", 0)])[0])


@converts("GatherND")
def _gather_nd(site: Site) -> Tensor:
    depth = site.operands[1].shape[-1:]
    site.require(
        not site.attrs.get("batch_dims") and not symbols_in(depth) and depth != (0,),
        "it has batch axes, or indices of no known depth",
    )
    return site.add("GatherND", *site.operands)


def _reflected(site: Site, x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    """x between mirror images of its ends, which unlike a Gather leaves its rows contiguous."""

    def along(value: Dim, others: Sequence[Dim]) -> tuple[Dim, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    def mirrored(start: Dim, count: Dim) -> list[Tensor]:
        starts, steps = along(start, [0] * x.ndim), along(-1, [1] * x.ndim)
        sizes = along(count, x.shape)
        return [site.add("Slice", x, starts=starts, sizes=sizes, steps=steps)] if count else []

    if not (before or after):
        return x
    if not symbols_in((x.shape[axis], before, after)):
        none = [0] * x.ndim
        return site.add(
            "Pad", x, before=along(before, none), after=along(after, none), mode="reflect"
        )
    parts = [*mirrored(before, before), x, *mirrored(x.shape[axis] - 2, after)]
    return site.add("Concat", *parts, axis=axis)


@converts("Pad")
def _pad(site: Site) -> Tensor:
    x, mode = site.x, site.attrs.get("mode", "constant")
    pads = (site.sizes if site.run.is_native else site.numbers)(1, "pads") or ()
    given = site.numbers(3)
    axes = site.axes(range(x.ndim) if given is None else given)
    if len(pads) != 2 * len(axes):
        raise Error(f"the pads {list(pads)} need two entries for each of {len(axes)} axes")
    if not any(pads):
        return x
    site.require(
        mode in PAD_MODES
        and (mode == "constant" or (all(map(is_nonnegative, pads)) and 0 not in x.shape)),
        "it wraps, or crops as it reflects or repeats",
    )
    before, after = (
        tuple(dict(zip(axes, side, strict=True)).get(axis, 0) for axis in range(x.ndim))
        for side in (pads[: len(axes)], pads[len(axes) :])
    )
    if mode == "reflect" and site.run.is_native and symbols_in((x.shape, pads)):
        for axis, amounts in enumerate(zip(before, after, strict=True)):
            x = _reflected(site, x, axis, *amounts)
        return x
    value = site.number(2, "value") if mode == "constant" else None
    return site.add(
        "Pad", x, before=before, after=after, mode=mode, value=0 if value is None else value
    )
