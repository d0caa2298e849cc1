"""Integer products of quantised operands, and the constants around their accumulators.

These are the right-hand sides of identities about named ops, so they know ops by name.
"""

import math
from typing import NamedTuple

import numpy as np

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.norms import along
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Term, Terms, require
from eqsat_fusion.ir.constants import Constant, absence_of
from eqsat_fusion.ir.dims import product
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.ops.integer_products import MULTIPLIED
from eqsat_fusion.ir.ops.quantised import BYTES, WHOLE_LEVELS, level_range
from eqsat_fusion.ir.types import FLOAT32, INT32, NIBBLES, Attrs, TensorType

PRODUCTS = ("MatMulInteger", "ConvInteger")
LARGEST_TERM = 1 << 29  # of a bias; the sum of products gets the rest of an int32


class _Levels(NamedTuple):
    """The operands of a dequantisation."""

    q: int
    scale: int
    zero: int


def _values(terms: Terms, x: int) -> np.ndarray:
    if (constant := terms[terms.find(x)].constant) is None:
        raise Refused("a scale, a zero point or the weights are known only when it runs")
    if constant.absence:  # as in a symmetric quantisation: scales of 1, levels in the middle
        dtype = constant.type.dtype
        middle = math.ceil(sum(level_range(dtype)) / 2) if dtype in WHOLE_LEVELS else 1
        return np.broadcast_to(np.array(middle, dtype), constant.type.sizes)
    return constant.value()


def _absence(terms: Terms, *parts: int) -> str:
    return absence_of(terms[terms.find(part)].constant for part in parts)


def _constant(terms: Terms, array: np.ndarray) -> int:
    return terms.constant(Constant.of(np.asarray(array)))


def _levels(terms: Terms, x: int, summed: tuple[int, ...]) -> _Levels:
    """x's dequantisation, if it leaves the sum over these axes."""
    rank = len(terms.shape(x))
    for node in terms.nodes(x, "DequantizeLinear"):
        q, scale, *given = node.children
        dtype = terms[q].type.dtype
        zero = given[0] if given else _constant(terms, np.zeros((), dtype))
        shapes = ((1,) * rank + terms.shape(each) for each in (scale, zero))
        is_uniform = all(shape[axis - rank] == 1 for shape in shapes for axis in summed)
        is_whole = dtype in MULTIPLIED and terms[zero].type.dtype == dtype
        if is_uniform and is_whole and terms.shape(q) == terms.shape(x):
            return _Levels(q, scale, zero)
    raise Refused("an operand has more than 8 bits, or a scale that varies along the sum")


def _require_room(terms: Terms, depth: object, *operands: _Levels) -> None:
    def reach(levels: _Levels) -> float:
        low, high = level_range(terms[levels.q].type.dtype)
        zero = _values(terms, levels.zero) if terms.is_constant(levels.zero) else np.array([low])
        zero = zero.astype(np.float64)
        return max(high - zero.min(initial=high), zero.max(initial=low) - low)

    most = math.prod(map(reach, operands))
    fits = isinstance(depth, int) and depth * most < (1 << 31) - LARGEST_TERM
    require(fits, "the sum could overflow an int32")


def _in_float32(terms: Terms, x: int) -> int:
    return x if terms[x].type.dtype == FLOAT32 else terms.apply("Cast", x, to="float32")


def _rescaled(terms: Terms, y: int, total: int, scales: tuple[int, int], bias: int) -> int:
    scale = terms.apply("Mul", *(_in_float32(terms, each) for each in scales))
    if bias != ABSENT and (steps := _steps(terms, bias, scale)) is not None:
        total, bias = accumulated(terms, total, steps), ABSENT
    result = terms.apply("DequantizeLinear", total, scale)
    result = result if bias == ABSENT else terms.apply("Add", result, _in_float32(terms, bias))
    dtype = terms[y].type.dtype
    return result if dtype == FLOAT32 else terms.apply("Cast", result, to=dtype.name)


@function(TENSOR, TENSOR, TENSOR)
def integer_matmul(terms: Terms, y: int, a: int, b: int) -> int:
    """y = a @ b, for dequantised a and b."""
    left, right = terms.shape(a), terms.shape(b)
    require(min(len(left), len(right)) > 1, "an operand is a vector")
    x, w = _levels(terms, a, (len(left) - 1,)), _levels(terms, b, (len(right) - 2,))
    _require_room(terms, left[-1], x, w)
    total = _product(terms, "MatMulInteger", Attrs(), x.q, w.q, x.zero, w.zero)
    return _rescaled(terms, y, total, (x.scale, w.scale), ABSENT)


@function(TENSOR, TENSOR, TENSOR, TENSOR, "Ints", "Ints", "Ints", "Ints", "i64")
def integer_conv(terms: Terms, y: int, image: int, filters: int, bias: int, *window: object) -> int:
    """The same for a Conv with these attributes."""
    axes = tuple(range(len(terms.shape(filters))))
    x, w = _levels(terms, image, axes), _levels(terms, filters, axes[1:])
    _require_room(terms, product(terms.shape(filters)[1:]), x, w)
    attrs = OPS["ConvInteger"].attrs(dict(zip(OPS["Conv"].defaults, window, strict=True)))
    total = _product(terms, "ConvInteger", attrs, x.q, w.q, x.zero, w.zero)

    def by_channel(vector: int) -> int:
        count = product(terms.shape(vector))
        return terms.apply("Reshape", vector, shape=(count, *[1] * (len(axes) - 2)))

    scales = (terms.apply("Reshape", x.scale, shape=()), by_channel(w.scale))
    return _rescaled(terms, y, total, scales, bias and by_channel(bias))


def _product(terms: Terms, op: str, attrs: Attrs, *operands: int) -> int:
    try:
        with terms.attempt():
            return _of_raw_levels(terms, op, attrs, *operands)
    except Refused:
        return terms.add(op, attrs, operands)


@function(TENSOR)
def without_zero_points(terms: Terms, y: int) -> int:
    """An integer product as one of the levels themselves, and a correction."""
    node: Term = next(n for n in terms.nodes(y, *PRODUCTS) if len(n.children) > 2)
    return _of_raw_levels(terms, node.op or "", node.attrs, *node.children)


def _of_raw_levels(
    terms: Terms, op: str, attrs: Attrs, x: int, w: int, x_zero: int, w_zero: int = ABSENT
) -> int:
    """Σ (x − z) · w = Σ x · w − z · Σ w. It holds modulo 2³², whatever the sums between."""
    w = _centred(terms, w, w_zero)
    is_known = terms.is_constant(x_zero) and not _absence(terms, x_zero)
    if is_known and not _values(terms, x_zero).astype(INT32).any():
        return terms.add(op, attrs, (x, w))
    require(terms.is_constant(w), "the sums of the second operand are known only when it runs")
    rank = len(terms.shape(w))
    require(min(rank, len(terms.shape(x))) > 1, "an operand is a vector")
    axes: tuple[int, ...] = (rank - 2,)
    if op == "ConvInteger":
        axes = tuple(range(1, rank))
        require(product(terms.shape(x_zero)) == 1, "the image has several zero points")
        if any(attrs["before"] + attrs["after"]):  # the border is the level that stands for zero
            require(not attrs["fill"], "the border is not zero")
            attrs = attrs.replace(fill=int(_values(terms, x_zero).reshape(())))
        x_zero = terms.apply("Reshape", x_zero, shape=())
    else:
        along(terms, x_zero, x, tuple(range(len(terms.shape(x)) - 1)))
    sums = _negated_sums(terms, w, axes)
    correction = terms.apply("Mul", terms.apply("Cast", x_zero, to="int32"), sums)
    return terms.apply("Add", terms.add(op, attrs, (x, w)), correction)


def _negated_sums(terms: Terms, w: int, axes: tuple[int, ...]) -> int:
    """−Σ w, shaped to broadcast to the product. It is computed when it is first read."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(terms.shape(w)))
    shape = shape[:-1] if len(axes) > 1 else shape
    weights = terms[terms.find(w)].constant
    assert weights is not None

    def load() -> np.ndarray:
        levels = weights.value()
        levels = levels.astype("int8") if levels.dtype in NIBBLES else levels
        return -levels.sum(axes, INT32).reshape(shape)

    sums = Constant(TensorType(shape, INT32), load, absence=weights.absence)
    return terms.constant(sums, key=("sums", weights, axes))


def _centred(terms: Terms, w: int, zero: int) -> int:
    """w less its zero point, in no more bits: uint8 around 128 is int8."""
    if zero == ABSENT:
        return w
    is_symmetric = not _values(terms, zero).astype(INT32).any()
    if (absence := _absence(terms, w, zero)) and terms.is_constant(w):
        # The result is absent too, so that a guess at the zero point never gives a value.
        dtype = terms[w].type.dtype
        signed = TensorType(terms.shape(w), NIBBLES[0] if dtype in NIBBLES else BYTES[0])
        return terms.constant(Constant.absent(signed, absence), ("centred", w, zero))
    require(not absence, "the zero point has no values")
    if is_symmetric:
        return w
    require(terms[w].type.dtype in BYTES, "the weights would need more bits")
    weights, shift = terms[terms.find(w)].constant, _values(terms, zero).astype("int16")
    differences = _values(terms, w) - shift
    fits = np.array_equal(differences, differences.astype("int8"))
    require(fits and differences.shape == terms.shape(w), "the weights would need more bits")
    assert weights is not None
    centred = Constant(
        TensorType(terms.shape(w), BYTES[0]), lambda: (weights.value() - shift).astype("int8")
    )
    return terms.constant(centred, key=("centred", weights, terms.find(zero)))


def _steps(terms: Terms, bias: int, scale: int) -> int | None:
    """The bias in steps of the accumulator, if it is a whole number of them."""
    if not (terms.is_constant(bias) and terms.is_constant(scale)):
        return None
    wanted, step = (_values(terms, each).astype(np.float64) for each in (bias, scale))
    if math.prod(np.broadcast_shapes(wanted.shape, step.shape)) > max(wanted.size, step.size):
        return None
    if absence := _absence(terms, bias, scale):
        shape = np.broadcast_shapes(wanted.shape, step.shape)
        return terms.constant(Constant.absent(TensorType(shape, INT32), absence), (bias, scale))
    with np.errstate(all="ignore"):
        steps = np.rint(np.where(wanted == 0, 0, wanted / step))
        is_whole = np.abs(steps * step - wanted) <= 4 * np.finfo(FLOAT32).eps * np.abs(wanted)
    fits = is_whole.all() and np.abs(steps).max(initial=0) < LARGEST_TERM
    return _constant(terms, steps.astype(INT32)) if fits else None


@function(TENSOR, TENSOR, TENSOR)
def with_bias_in_steps(terms: Terms, total: int, bias: int, scale: int) -> int:
    """total + bias / scale"""
    if (steps := _steps(terms, bias, scale)) is None:
        raise Refused("the bias is no whole number of the accumulator's steps")
    require(_most(terms, total) + _most(terms, steps) < 1 << 31, "the sum could overflow an int32")
    return accumulated(terms, total, steps)


def _most(terms: Terms, total: int) -> float:
    """A bound on the size of an integer product, a constant, or a sum of these."""
    if terms.is_constant(total):
        return float(np.abs(_values(terms, total).astype(np.float64)).max(initial=0))
    for node in terms.nodes(total, *PRODUCTS):
        operands = [terms[child].type for child in node.children[:2]]
        depth = OPS[node.op or ""].taps(node.attrs, node.type.shape, *(x.shape for x in operands))
        spans = (high - low for low, high in (level_range(x.dtype) for x in operands))
        return depth * math.prod(spans) if isinstance(depth, int) else math.inf
    added = terms.oldest(total, "Add")
    return sum(_most(terms, child) for child in added.children) if added else math.inf


@function(TENSOR, TENSOR)
def accumulated(terms: Terms, total: int, term: int) -> int:
    """total + term, for a constant term, which joins any that total ends in."""
    for node in terms.nodes(total, "Add"):
        inner, own = node.children
        if terms.is_constant(own):
            return terms.apply("Add", inner, terms.apply("Add", own, term))
    return terms.apply("Add", total, term)


@function(TENSOR)
def positive(terms: Terms, scale: int) -> int:
    """A scale, if it is one number, and far from the ends of its dtype."""
    values = _values(terms, scale).astype(np.float64)
    is_usual = values.size == 1 and terms[scale].type.dtype == FLOAT32
    require(is_usual and 1e-30 < values.item() < 1e30, "the scale is not one ordinary number")
    return scale


@function(TENSOR, TENSOR)
def recoverable(terms: Terms, q: int, scale: int) -> int:
    """q, if float32 tells all its levels apart at this scale."""
    require(terms[q].type.dtype in WHOLE_LEVELS, "the levels are not small whole numbers")
    positive(terms, scale)
    return q


@function(TENSOR)
def never_empty(terms: Terms, pool: int) -> int:
    """A pool, if each window holds an element: no level stands for the −∞ of the border."""
    require(not terms.is_constant(pool), "the pool is of weights")
    attrs = terms[pool].attrs
    axes = zip(*(attrs[key] for key in ("kernel", "dilations", "before", "after")), strict=True)
    is_filled = all(max(pads) < (width if step == 1 else 1) for width, step, *pads in axes)
    require(is_filled, "a window may lie wholly in the padding")
    return pool
