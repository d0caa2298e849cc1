"""Seeded pairs of equal programs: a cheap one, and the same after the laws are applied backward.

A step takes a term and gives an equal one, or None where it does not apply. It is kept only if it
adds work. Nothing here knows of the optimizer.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from tests.cheap_programs import ACTIVATIONS, NEAREST, Builder, cheap_program
from tests.terms import (
    LAYERS,
    Term,
    expand,
    op,
    reshape,
    rewritten,
    to_onnx,
    transpose,
    walk,
    weight_count,
    work,
)  # fmt: skip

MAX_DEPTH = 4
MIN_RISE = 1.03  # of the work, at each step
MAX_WORK = 1.5e9
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
REDUCTIONS = ("ReduceMean", "ReduceSum")
POOLS = ("AveragePool", "GlobalAveragePool")


def _is_layer(t):
    return t.op in LAYERS and t.args[1].is_constant and (t.op != "MatMul" or t.args[1].rank == 2)


def _is_pointwise(t):
    return t.op == "Conv" and t.args[1].shape[2:] == (1, 1) and t.attributes["strides"] == [1, 1]


def _has_bias(t):
    return t.op in LAYERS and len(t.args) == 3


def _without_bias(t, *operands):
    return op(t.op, *operands, *t.args[len(operands) : 2], **t.attributes)


def _channel_axis(t):
    return t.rank - 1 if t.op == "MatMul" else 1


def _weight_axes(t):
    """Where a layer's weights have its input channels, and its output channels."""
    return (1, 0) if t.op == "Conv" else (0, 1)


# Laws 1 and 4 move one op along a program, past others that leave its axes alone.


def _axes(mover):
    """The axes of its operand that an op changes."""
    if mover.op in REDUCTIONS or mover.op == "Slice":
        axes = mover.args[3 if mover.op == "Slice" else 1].value
        return [int(axis) % mover.args[0].rank for axis in axes]
    if mover.op == "Gather":
        return [mover.attributes["axis"]]
    if mover.op in ("Tile", "Expand"):
        return [k for k in range(mover.rank) if mover.shape[k] != mover.args[0].shape[k]]
    return [2, 3]


def _moved(mover, x, axes):
    """The mover on x, whose axes may lie elsewhere; None if it cannot follow them."""
    if mover.op in REDUCTIONS:
        return mover.on(x, axes)
    if mover.op == "Slice":
        return mover.on(x, *mover.args[1:3], axes)
    if mover.op == "Gather":
        return op("Gather", x, mover.args[1], axis=axes[0])
    return mover.on(x) if axes == _axes(mover) and x.rank == mover.args[0].rank else None


def _passes(t, varying, axes, rank):
    """Where the axes of t's varying operands come out, if it treats each position alike."""
    others = [x for index, x in enumerate(t.args) if index not in varying and x]
    if t.op in ACTIVATIONS or t.op in ARITHMETIC:
        is_even = all(x.is_unit(axis - rank) and x.rank <= rank for x in others for axis in axes)
        return axes if is_even else None
    if t.op == "MatMul" and varying == [1]:
        return axes if axes == [rank - 1] and t.rank == rank and not _has_bias(t) else None
    if t.op == "Concat":
        return axes if not others and t.attributes["axis"] not in axes else None
    if varying != [0]:
        return None
    if t.op == "Transpose":
        return [t.attributes["perm"].index(axis) for axis in axes]
    if t.op == "Reshape":
        return axes if not t.args[1].value[: max(axes) + 1].any() else None
    if t.op == "MatMul":
        return axes if axes == [rank - 2] and t.args[1].rank <= rank else None
    if t.op in ("Softmax", "LayerNormalization"):
        return None if t.attributes.get("axis", -1) % rank in axes else axes
    return axes if (t.op == "BatchNormalization" or _is_pointwise(t)) and 1 not in axes else None


def _commutes(mover, t, varying):
    """Selections and repeats pass any op, means and Resizes affine ones, and sums linear ones."""
    if _is_selection(mover) or _is_repeat(mover) or t.op in ("Reshape", "Transpose", "Concat"):
        return True
    is_sum = mover.op == "ReduceSum"
    if t.op in LAYERS:
        return not (is_sum and _has_bias(t))
    if t.op in ("Add", "Sub"):
        return not is_sum or len(varying) == 2
    if t.op in ("Mul", "Div"):
        return varying == [0]
    return t.op == "BatchNormalization" and not is_sum


def _is_selection(t):
    return t.op in ("Slice", "Gather")


def _is_repeat(t):
    if t.op == "Resize":
        return t.attributes == NEAREST and t.size > t.args[0].size
    return t.op in ("Tile", "Expand")


def _is_mean_or_sum(t):
    return t.op in (*REDUCTIONS, *POOLS) or (t.op == "Resize" and t.size < t.args[0].size)


def _delayed(mover, end):
    """`end`, with the mover applied last, after everything between the two."""
    source = mover.args[0]
    whole = {mover: (source, _axes(mover))}
    for t in walk(end):
        varying = [index for index, x in enumerate(t.args) if x in whole]
        if not varying:
            continue
        x, axes = whole[t.args[varying[0]]]
        if any((whole[t.args[i]][0].rank, whole[t.args[i]][1]) != (x.rank, axes) for i in varying):
            return None
        # Once an axis is dropped, only ops on the last axis mean the same with and without it.
        others = [y for y in t.args if y and y not in whole]
        is_by_row = t.op not in ("Reshape", "Transpose", "Concat") and (
            _is_layer(t) or all(y.rank < 2 for y in others)
        )
        if mover.rank < source.rank and not is_by_row:
            return None
        after = _passes(t, varying, axes, x.rank)
        if after is None or not _commutes(mover, t, varying):
            return None
        whole[t] = t.on(*(whole[y][0] if y in whole else y for y in t.args)), after
    return _moved(mover, *whole[end])


def _delay(b, end, is_mover):
    movers = [t for t in walk(end)[:-1] if is_mover(t)]
    return _delayed(b.pick(*movers), end) if movers else None


def _advance(b, mover):
    """The mover applied first, before a few of the ops that make its operand."""
    axes, rank = _axes(mover), mover.rank
    if mover.args[0].rank != rank:
        return None
    inner = set(walk(mover.args[0])[-b.pick(1, 3, 6, 12, 24) :])
    done = {}

    def moved(t):
        if t not in done:
            is_plain = t.op in ARITHMETIC or t.op == "Concat"
            varying = [i for i, x in enumerate(t.args) if x and not x.is_constant]
            varying = varying if is_plain else [0]
            goes_on = (
                t in inner
                and t.args
                and t.op not in ("Reshape", "Transpose")
                and all(
                    t.args[i].rank == rank and t.args[i].dim(axis) == t.dim(axis)
                    for i in varying
                    for axis in axes
                )
                and _passes(t, varying, axes, rank) == axes
                and _commutes(mover, t, varying)
            )
            if goes_on:
                done[t] = t.on(*(moved(x) if i in varying else x for i, x in enumerate(t.args)))
            else:
                done[t] = mover.on(t)
        return done[t]

    return moved(mover.args[0])


def pool_later(b, t):
    return _delay(b, t, _is_mean_or_sum)


def resize_earlier(b, t):
    is_enlarging = t.op == "Resize" and t.size > t.args[0].size
    return _advance(b, t) if is_enlarging and not _is_repeat(t) else None


def select_later(b, t):
    return _delay(b, t, _is_selection)


def repeat_earlier(b, t):
    return _advance(b, t) if _is_repeat(t) else None


def _widened(b, t, axis, extra):
    """t with further channels at the end, if a dense layer and ops by channel lead to it."""

    def more(w, along):
        return np.concatenate(
            [w.value, b.numbers.permuted(w.value.take(range(extra), along))], along
        )

    if _is_layer(t) and t.attributes.get("group", 1) == 1:
        if axis != _channel_axis(t):
            return None
        w, *bias = t.args[1:]
        return t.on(t.args[0], more(w, _weight_axes(t)[1]), *(more(x, 0) for x in bias))
    is_depthwise = t.op == "Conv" and t.attributes["group"] == t.shape[1] == t.args[0].shape[1]
    by_channel = axis == 1 and (is_depthwise or t.op in ("BatchNormalization", *POOLS))
    x = _widened(b, t.args[0], axis, extra) if by_channel or t.op in ACTIVATIONS else None
    groups = {"group": t.shape[1] + extra} if is_depthwise else {}
    return x and op(t.op, x, *(more(w, 0) for w in t.args[1:]), **t.attributes | groups)


def select_channels(b, t):
    axis = b.pick(1, t.rank - 1)
    width = t.shape[axis]
    wide = _widened(b, t, axis, width // b.pick(1, 2)) if t.args and width > 1 else None
    if wide and b.chance(0.3):
        return op("Gather", wide, np.arange(width), axis=axis)
    return wide and op("Slice", wide, [0], [width], [axis])


# Law 2.


def _frames(b, groups, width, middle):
    """For each group, a [middle, width] matrix q with qᵀq = 1."""
    return np.linalg.qr(b.normal(groups, middle, width))[0]


def _mixing(t, x, matrices, *bias):
    """A layer that applies one [out, in] matrix to each group of channels."""
    if t.op == "MatMul":
        return op("MatMul", x, matrices[0].T, *bias)
    w = matrices.reshape(-1, matrices.shape[2], 1, 1)
    return op("Conv", x, w, *bias, group=len(matrices), pads=[0] * 4, strides=[1, 1])


def _filters(t):
    """A layer's weights as [group, out, in, taps...]."""
    w = t.args[1].value if t.op == "Conv" else t.args[1].value.swapaxes(0, 1)
    return w.reshape(t.attributes.get("group", 1), -1, *w.shape[1:])


def _with_filters(t, x, filters, *bias):
    w = filters.reshape(-1, *filters.shape[2:])
    return op(t.op, x, w if t.op == "Conv" else w.swapaxes(0, 1), *bias, **t.attributes)


def factor_before(b, t):
    """A layer becomes a mixing of channels, and then a layer."""
    if not _is_layer(t):
        return None
    filters, (x, _, *bias) = _filters(t), t.args
    groups, _, depth = filters.shape[:3]
    q = _frames(b, groups, depth, depth * b.pick(1, 1, 2))
    second = np.einsum("goi...,gmi->gom...", filters, q, optimize=True)
    # Padding and a ConvTranspose's gaps would not hold the first bias.
    if bias and t.op != "ConvTranspose" and not any(t.attributes.get("pads", [])) and b.chance(0.7):
        shift = b.normal(*q.shape[:2], depth=4)
        taps = second.reshape(*second.shape[:3], -1).sum(-1)
        rest = bias[0].value - np.einsum("gom,gm->go", taps, shift).ravel()
        return _with_filters(t, _mixing(t, x, q, shift.ravel()), second, rest)
    return _with_filters(t, _mixing(t, x, q), second, *bias)


def factor_after(b, t):
    """A layer becomes a layer, perhaps a BatchNorm, and then a mixing of channels."""
    if not _is_layer(t):
        return None
    filters, (x, _, *bias) = _filters(t), t.args
    groups, width = filters.shape[:2]
    q = _frames(b, groups, width, width * b.pick(1, 1, 2))
    first, back = np.einsum("goi...,gmo->gmi...", filters, q, optimize=True), q.swapaxes(1, 2)
    if not bias or b.chance(0.3):
        return _mixing(t, _with_filters(t, x, first), back, *bias)
    shift = b.normal(*q.shape[:2], depth=4)
    rest = bias[0].value - np.einsum("gom,gm->go", back, shift).ravel()
    y = _with_filters(t, x, first, shift.ravel())
    return _mixing(t, _normalised(b, y) if t.op != "MatMul" and b.chance(0.4) else y, back, rest)


def _normalised(b, t):
    """A Conv with a bias, as another Conv and a BatchNorm."""
    scale, variance = b.positive(2, t.shape[1])
    mean, filters = b.normal(t.shape[1], depth=4), _filters(t)
    gain = scale / np.sqrt(variance + 1e-5)
    y = _with_filters(t, t.args[0], filters / gain.reshape(*filters.shape[:2], 1, 1, 1))
    return op("BatchNormalization", y, scale, t.args[2].value + mean * gain, mean, variance)


def factor_window(b, t):
    """A k×k Conv becomes a k×1 and a 1×k."""
    if t.op != "Conv" or min(t.args[1].shape[2:]) == 1 or t.args[1].shape[1] == 1:
        return None
    filters, (x, _, *bias) = _filters(t), t.args
    groups, width, depth, rows, columns = filters.shape
    q = _frames(b, groups, depth * rows, depth * rows)
    second = np.einsum("gokc,gmk->gomc", filters.reshape(groups, width, -1, columns), q)
    (top, left, bottom, right), (down, across) = t.attributes["pads"], t.attributes["strides"]
    first = q.reshape(-1, depth, rows, 1)
    y = op("Conv", x, first, group=groups, pads=[top, 0, bottom, 0], strides=[down, 1])
    w = second.reshape(groups * width, -1, 1, columns)
    return op("Conv", y, w, *bias, group=groups, pads=[0, left, 0, right], strides=[1, across])


def resize_then_conv(b, t):
    if t.op != "ConvTranspose" or "doubled" not in t.args[1].attributes:
        return None
    x, w, *bias = t.args
    doubled = b.resize(x, 2.0, is_nearest=True)
    return op(
        "Conv", doubled, w.attributes["doubled"], *bias, group=1, pads=[1] * 4, strides=[1, 1]
    )


def reassociate(b, t):
    if t.op != "MatMul":
        return None
    left, right, *bias = t.args
    if right.op == "MatMul" and not _has_bias(right):
        return op("MatMul", op("MatMul", left, right.args[0]), right.args[1], *bias)
    if left.op == "MatMul" and not _has_bias(left) and not (left.args[1].values and right.values):
        return op("MatMul", left.args[0], op("MatMul", left.args[1], right), *bias)
    return None


# Law 3.


def parallel_layers(b, t):
    """A layer becomes the sum of two, of which the second may have a smaller window."""
    if not _is_layer(t):
        return None
    x, w, *bias = t.args
    part, attributes = b.normal(*w.shape) * w.value.std(), t.attributes
    small = part
    if t.op == "Conv" and any(attributes["pads"]) and b.chance(0.7):
        cuts = [min(pad, b.pick(1, 3)) * b.pick(0, 1, 1, 1) for pad in attributes["pads"][:2]]
        small = part[..., cuts[0] : w.shape[2] - cuts[0], cuts[1] : w.shape[3] - cuts[1]]
        part = np.pad(small, [(0, 0), (0, 0), *((cut, cut) for cut in cuts)])
        attributes = attributes | {"pads": (np.array(attributes["pads"]) - cuts * 2).tolist()}
    join, sign = b.pick(("Add", 1), ("Add", 1), ("Sub", -1))
    shifts = [b.normal(*x.shape, depth=4) for x in bias if b.chance(0.6)]
    rest = [bias[0].value - sign * shifts[0]] if shifts else bias
    branches = [t.on(x, w.value - sign * part, *rest), op(t.op, x, small, *shifts, **attributes)]
    if shifts and t.op != "MatMul" and b.chance(0.5):
        branches = [_normalised(b, y) for y in branches]
    return op(join, *branches)


def identity_branch(b, t):
    """A layer that keeps its shape gives up a scaled copy of its input."""
    if not _is_layer(t) or t.op == "ConvTranspose" or t.shapes != t.args[0].shapes:
        return None
    filters, (x, _, *bias) = _filters(t).copy(), t.args
    groups, width = filters.shape[:2]
    scale = b.positive(groups, width) if b.chance(0.7) else np.ones((groups, width))
    centre = [size // 2 for size in filters.shape[3:]]
    filters[:, range(width), range(width), *centre] -= scale
    copy = x if (scale == 1).all() else op("Mul", x, scale.reshape(-1, *[1] * len(centre)))
    return op("Add", _with_filters(t, x, filters, *bias), copy)


def low_rank_branch(b, t):
    if not _is_layer(t) or t.attributes.get("group", 1) > 1:
        return None
    filters, (x, _, *bias) = _filters(t), t.args
    rank, scale = b.pick(8, 16, 32), b.pick(1.0, 0.5, 2.0)
    down = b.normal(1, rank, *filters.shape[2:]) * filters.std()
    up = b.normal(1, filters.shape[1], rank, depth=4 * rank)
    rest = filters - scale * np.einsum("gor,gri...->goi...", up, down)
    branch = _mixing(t, _with_filters(t, x, down), up)
    branch = branch if scale == 1 else op("Mul", branch, scale)
    return op("Add", _with_filters(t, x, rest, *bias), branch)


def distribute(b, t):
    """f(x ± y) becomes f(x) ± f(y)."""
    is_linear = t.op in (*LAYERS, *REDUCTIONS, *POOLS, "Resize")
    if not is_linear or t.args[0].op not in ("Add", "Sub"):
        return None
    x, y = t.args[0].args
    if x.shapes != y.shapes:
        return None
    return op(t.args[0].op, t.on(x), _without_bias(t, y) if t.op in LAYERS else t.on(y))


def split_concat(b, t):
    """A layer on a Concat becomes a layer on each part."""
    if not _is_layer(t) or t.args[0].op != "Concat" or t.attributes.get("group", 1) > 1:
        return None
    (x, y), axis = t.args[0].args, t.args[0].attributes["axis"]
    if axis != _channel_axis(t):
        return op("Concat", t.on(x), t.on(y), axis=axis) if t.op == "MatMul" else None
    first, second = np.split(t.args[1].value, [x.shape[axis]], _weight_axes(t)[0])
    return op("Add", t.on(x, first), _without_bias(t, y, second))


def join_by_concat(b, t):
    """The sum of two layers becomes one layer on a Concat, with Resizes and repeats before it."""
    if t.op != "Add":
        return None
    layers = []
    for y in t.args:
        if y.op == "Resize" and _is_pointwise(y.args[0]):
            y = y.args[0].on(y.on(y.args[0].args[0]))
        layers.append(y)
    first, second = layers
    if not all(map(_is_layer, layers)) or first.attributes.get("group", 1) > 1:
        return None
    kinds = [(y.op, y.attributes, y.args[1].shape[2:], y.rank) for y in layers]
    if kinds[0] != kinds[1] or first.args[0] is second.args[0]:
        return None
    parts = [y.args[0] for y in layers]
    if first.op == "MatMul":
        if any(map(t.is_symbolic, range(t.rank))):
            # The target's shape must not come from the sum that is being replaced.
            parts[1] = parts[1] if second.shapes == t.shapes else expand(parts[1], parts[0])
            if first.shapes != t.shapes:
                parts[0] = op("Expand", parts[0], [1, t.shape[1], *[1] * (t.rank - 2)])
        else:
            parts = [y.args[0] if y.shapes == t.shapes else expand(y.args[0], t) for y in layers]
    w = np.concatenate([y.args[1].value for y in layers], _weight_axes(first)[0])
    biases = [y.args[2].value for y in layers if _has_bias(y)]
    both = op("Concat", *parts, axis=_channel_axis(first))
    return op(first.op, both, w, *([sum(biases)] if biases else []), **first.attributes)


# Law 5.


def factor_inside(b, t):
    """A factor or a divisor moves into the sum before it."""
    if t.op not in ("Mul", "Div"):
        return None
    total, factor = t.args
    if total.shapes != t.shapes:
        return None
    if total.op == "MatMul" and not _has_bias(total):
        left, right = total.args
        if factor.is_unit(-1) and (not factor.is_unit(-2) or b.chance(0.5)):
            return total.on(t.on(left))
        return total.on(left, t.on(right)) if factor.is_unit(-2) else None
    if _is_mean_or_sum(total) and total.rank == total.args[0].rank:
        is_even = all(factor.is_unit(axis - t.rank) for axis in _axes(total))
        return total.on(t.on(total.args[0])) if is_even else None
    return None


# Law 6.


def _repeated_heads(b, x, each, how):
    if x.op == "Transpose" and x.attributes["perm"] == [0, 1, 3, 2]:
        return x.on(_repeated_heads(b, x.args[0], each, how))
    if how == "Gather":
        return op("Gather", x, np.arange(x.shape[1]).repeat(each), axis=1)
    if x.shape[1] == 1:
        return op(how, x, [1, each, 1, 1])
    wide = op(how, op("Unsqueeze", x, [2]), [1, 1, each, 1, 1])
    return reshape(wide, x.dim(0), x.shape[1] * each, x.dim(2), x.dim(3))


def rows_to_heads(b, t):
    """The rows of a product, or of a whole attention, become heads that repeat the other side."""
    if t.op != "MatMul" or any(x.rank != 4 for x in t.args) or t.is_symbolic(2):
        return None
    counts = [each for each in (2, 4, 8) if t.shape[2] % each == 0]
    if not counts or t.shape[2] > 64 or any(x.shape[1] != t.shape[1] for x in t.args):
        return None
    each, how = b.pick(*counts, counts[-1]), b.pick("Expand", "Expand", "Tile", "Gather")

    def by_head(y):
        is_product = y.op == "MatMul" and y.args[1].rank == 4 and y.args[1].shape[1] == t.shape[1]
        if is_product:
            return y.on(by_head(y.args[0]), _repeated_heads(b, y.args[1], each, how))
        if y.op == "Softmax" or (y.op == "Mul" and y.args[1].size == 1):
            return y.on(by_head(y.args[0]))
        return reshape(y, y.dim(0), t.shape[1] * each, t.shape[2] // each, y.dim(3))

    return reshape(by_head(t), *map(t.dim, range(4)))


LAWS = {
    1: (pool_later, resize_earlier),
    2: (factor_before, factor_after, factor_window, resize_then_conv, reassociate),
    3: (
        parallel_layers,
        identity_branch,
        low_rank_branch,
        distribute,
        split_concat,
        join_by_concat,
    ),
    4: (select_later, repeat_earlier, select_channels),
    5: (factor_inside,),
    6: (rows_to_heads,),
}
# These apply to nearly every layer, and would leave the others no turn.
COMMON = (
    factor_before, factor_after, parallel_layers, identity_branch, low_rank_branch, select_channels,
)  # fmt: skip


# Spellings that change nothing.


def _behind_views(b, t):
    """The same op between Reshapes or Transposes."""
    x = t.args[0]
    if t.op == "MatMul" and _is_layer(t) and x.rank == 3:
        rows = op("Reshape", x, [-1, x.shape[2]])
        product = op(b.pick("MatMul", "Gemm"), rows, *t.args[1:])
        return reshape(product, *map(t.dim, range(3)))
    if t.op in ACTIVATIONS and x.rank > 2:
        return transpose(t.on(transpose(x)))
    if t.op in REDUCTIONS and t.rank == x.rank > 2:
        swap = {x.rank - 1: x.rank - 2, x.rank - 2: x.rank - 1}
        return transpose(t.on(transpose(x), [swap.get(axis, axis) for axis in _axes(t)]))
    if t.op in ("Add", "Sub") and t.rank > 2 and x.shapes == t.args[1].shapes:
        flat = (op("Reshape", y, [-1, t.shape[-1]]) for y in t.args)
        return t if t.is_symbolic(-1) else reshape(t.on(*flat), *map(t.dim, range(t.rank)))
    return t


def _on_tokens(_, t):
    """A dense 1×1 Conv as a MatMul on a row for each pixel, as vision transformers write it."""
    if not _is_pointwise(t) or t.attributes["group"] > 1:
        return t
    x, w, *bias = t.args
    rows = transpose(op("Reshape", x, [0, 0, x.shape[2] * x.shape[3]]))
    y = op("MatMul", rows, w.value[:, :, 0, 0].T, *bias)
    return op("Reshape", transpose(y), [0, 0, *t.shape[2:]])


@dataclass
class Disguise:
    cheap: Term
    disguised: Term
    steps: list  # each a law's number and the name of its variant

    def models(self):
        return to_onnx(self.cheap), to_onnx(self.disguised)

    def feeds(self):
        """Inputs at the nominal size, and at a second one if a size is symbolic."""
        inputs = [t for t in walk(self.disguised) if t.op == "Input"]
        numbers, sizes = np.random.default_rng(0), 1 + any(len(set(t.shapes)) > 1 for t in inputs)
        return [
            {t.attributes["name"]: numbers.standard_normal(t.shapes[k], "float32") for t in inputs}
            for k in range(sizes)
        ]


def _stepped(b, root, step, fresh):
    """The program after the step, at a random place where it adds work; or None."""
    places = [t for t in walk(root) if t.args and not t.values and t.op != "Shape"]
    b.random.shuffle(places)
    if b.chance(0.6):
        places.sort(key=lambda t: t not in fresh)
    for place in places:
        if new := step(b, place):
            after = rewritten(root, lambda old, same, p=place, n=new: n if old is p else same)
            if MIN_RISE * work(root) <= work(after) <= MAX_WORK:
                return after, set(walk(new)) - set(walk(root))
    return None


def _attempt(b, first, depth):
    cheap = root = cheap_program(b)
    steps, fresh = [], set()
    for _ in range(depth):
        options = [(law, step) for law in LAWS for step in LAWS[law]] if steps else [first]
        later = {*(step.__name__ for step in COMMON), *(name for _, name in steps)}
        options.sort(key=lambda each: b.random.expovariate(1 if each[1].__name__ in later else 4))
        tries = ((law, step, _stepped(b, root, step, fresh)) for law, step in options)
        law, step, found = next((each for each in tries if each[2]), (None, None, None))
        if not found:
            return None
        root, fresh = found
        steps.append((law, step.__name__))
    if weight_count(cheap) > 2 * weight_count(root):
        return None
    if b.chance(0.2):
        cheap, root = rewritten(cheap, _on_tokens), rewritten(root, _on_tokens)
    if b.chance(0.5):
        plain = set(walk(cheap))
        root = rewritten(
            root,
            lambda old, t: (
                _behind_views(b, t) if t.args and old not in plain and b.chance(0.3) else t
            ),
        )
    return Disguise(cheap, root, steps)


def disguise(seed):
    """Each 24 seeds start with each law at each depth, and the next 24 with its next variant."""
    law, turn = 1 + seed % len(LAWS), seed // len(LAWS)
    first, depth = (law, LAWS[law][turn // MAX_DEPTH % len(LAWS[law])]), 1 + turn % MAX_DEPTH
    attempts = (_attempt(Builder(seed, attempt), first, depth) for attempt in itertools.count())
    return next(filter(None, attempts))
