"""Element-wise ops, products, reductions and norms."""

import functools
from collections.abc import Iterable

import numpy as np

from eqsat_fusion.errors import unknown
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.importer.scope import SYMBOLIC, Site
from eqsat_fusion.frontends.onnx.protos import attribute_kinds, numpy_dtype
from eqsat_fusion.ir.dims import Symbolic, product
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, DTYPES, FLOATS, INT64, widened
from eqsat_fusion.kernel.description import identity

_CHOICES = {"approximate": ("none", "tanh"), "direction": ("LEFT", "RIGHT")}


# An element-wise op with ONNX's name and attributes needs no converter of its own.
@converts(
    *(
        n
        for n, s in OPS.items()
        if s.kind is Kind.ELEMENTWISE and not (s.internal or s.is_quantised)
    )
)
@converts("MatMul", "GlobalAveragePool", "GlobalMaxPool")
def _same_op(site: Site) -> Tensor:
    site.require(
        site.attrs.keys() <= OPS[site.op].defaults.keys(),
        "it has attributes that the op table lacks",
    )
    site.require(site.op != "Erf" or site.x.dtype in FLOATS, "it takes integers")
    for key, value in site.attrs.items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise unknown(key, value, _CHOICES[key])
    return site.add(site.op, *site.operands, **site.attrs)


@converts("Sum", "Min", "Max")
def _variadic(site: Site) -> Tensor:
    if site.op == "Sum" and len(site.operands) > 2:
        return _sum(site, _widened(site))
    op = "Add" if site.op == "Sum" else site.op
    return functools.reduce(functools.partial(site.add, op), site.operands)


def _widened(site: Site) -> list[Tensor]:
    """The operands of an op that becomes several, and must still round once."""
    return [site.cast(operand, widened(operand.dtype)) for operand in site.operands]


def _sum(site: Site, terms: Iterable[Tensor]) -> Tensor:
    return site.cast(functools.reduce(functools.partial(site.add, "Add"), terms), site.x.dtype)


@converts("Identity", any_type=True)
def _identity(site: Site) -> Tensor:
    return site.x


@converts("Cast", "CastLike")
def _cast(site: Site) -> Tensor:
    dtype = numpy_dtype(site.attrs["to"]) if site.op == "Cast" else site.operands[1].dtype
    site.require(dtype in DTYPES, f"it casts to {dtype}")
    return site.cast(site.x, dtype)


@converts("Clip")
def _clip(site: Site) -> Tensor:
    x, bounds = site.x, site.operands[1:]
    site.require(
        all(bound.dtype == x.dtype and bound.ndim <= x.ndim for bound in bounds),
        "a bound's type or rank is not its input's",
    )
    if all(bound.constant is not None for bound in bounds):
        low, high = site.number(1, "min"), site.number(2, "max")
        site.require(low == low and high == high, "runtimes disagree on a NaN bound")
        return x if low is None and high is None else site.add("Clip", x, min=low, max=high)
    for op, bound in (("Max", site.input(1)), ("Min", site.input(2))):
        x = x if bound is None else site.add(op, x, bound)
    return x


@converts("Dropout")
def _dropout(site: Site) -> list[Tensor]:
    site.require(not site.number(2) or site.number(1) == 0, "it draws a random mask")
    if site.only_first_output_is_used():
        return [site.x]
    site.require(site.opset >= 12, "its mask is undefined before opset 12")
    return [site.x, site.add("Expand", site.constant(np.ones((), BOOL)), shape=site.x.shape)]


@converts("Gemm")
def _gemm(site: Site) -> Tensor:
    scales = {key: site.attrs.get(key, 1.0) for key in ("alpha", "beta")}
    site.require(site.x.dtype in FLOATS or set(scales.values()) == {1.0}, "it scales integers")
    flags = {key: bool(site.attrs.get(key)) for key in ("transA", "transB")}
    if site.x.ndim == 2 or site.opset < 29:
        return site.add("Gemm", *site.operands, **scales, **flags)
    # From opset 29, the first operand may have any rank.
    operands = _widened(site)
    x, w = (
        site.add("Transpose", t, perm=(*range(t.ndim - 2), t.ndim - 1, t.ndim - 2))
        if flag and t.ndim > 1
        else t
        for t, flag in zip(operands, flags.values(), strict=False)
    )
    terms = [site.add("MatMul", x, w), *(operands[2:] if scales["beta"] else ())]
    scaled = (
        term if scale == 1 else site.add("Mul", term, site.constant(np.array(scale, x.dtype)))
        for term, scale in zip(terms, scales.values(), strict=False)
    )
    return _sum(site, scaled)


# One converter serves every reduction that has `keepdims`.
@converts(*(name for name, spec in OPS.items() if "keepdims" in spec.defaults))
def _reduce(site: Site) -> Tensor:
    x, spec = site.x, OPS[site.op]
    has_one_axis = "axis" in attribute_kinds(site.op, site.opset)[0]
    given = (site.attrs.get("axis", 0),) if has_one_axis else site.numbers(1, "axes")
    is_noop = not given and site.attrs.get("noop_with_empty_axes")
    axes = () if is_noop or not x.ndim else tuple(sorted(set(site.axes(given or range(x.ndim)))))
    # ONNX gives flags as integers.
    settings = {k: type(v)(site.attrs.get(k, v)) for k, v in spec.defaults.items() if k != "axes"}
    attrs = spec.attrs({**settings, "axes": axes})
    if spec.description is None:  # with no axis to sum over, its function would still apply
        site.require(x.dtype in FLOATS and axes, "it takes integers, or sums over no axis")
        return site.add(site.op, x, **attrs)
    description = spec.describe(attrs, spec.result_type(attrs, [x.type]).shape, x.shape)
    if not axes and description.body is identity:
        return x
    if description.reducer and description.reducer.finish:
        site.require(0 not in description.extents, "it is undefined over an empty axis")
        # On integers, a finish that uses the count expands with it as a constant.
        is_counted = x.dtype not in FLOATS and not description.reducer.selects
        if is_counted and site.run.is_native and site.op == "ReduceMean":
            total = site.add("ReduceSum", site.cast(x, INT64), **attrs)
            count = site.scalar(product(description.extents))
            return site.cast(site.add("Div", total, count), x.dtype)
        site.require(not is_counted or x.type.is_static, SYMBOLIC)
    return site.add(site.op, x, **attrs)


@converts("Softmax", "LogSoftmax")
def _softmax(site: Site) -> Tensor:
    (axis,) = site.axes([site.attrs.get("axis", -1 if site.opset >= 13 else 1)])
    axes = (axis,) if site.opset >= 13 else tuple(range(axis, site.x.ndim))
    return site.add(site.op, site.x, axes=axes)


def _norm(site: Site, operands: list[Tensor], **attrs: object) -> Tensor:
    site.require(
        site.only_first_output_is_used() and site.attrs.get("stash_type", 1) in (1, 11),
        "its statistics are read, or kept in half precision",
    )
    site.require(
        all(operand.dtype == site.x.dtype for operand in operands), "its operands' types differ"
    )
    return site.add(site.op, *operands, epsilon=site.attrs.get("epsilon", 1e-5), **attrs)


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(site: Site) -> Tensor:
    (axis,) = site.axes([site.attrs.get("axis", -1)])
    # Runtimes also take parameters that are flattened over several axes.
    for parameter in site.operands[1:]:
        pairs = zip(parameter.shape[::-1], site.x.shape[::-1], strict=False)
        site.require(
            axis == site.x.ndim - 1 or all(dim in (1, full) for dim, full in pairs),
            "its parameters are flattened",
        )
    return _norm(site, site.operands, axes=tuple(range(axis, site.x.ndim)))


@converts("InstanceNormalization")
def _instance_norm(site: Site) -> Tensor:
    site.require(site.x.ndim > 2, "its input has no spatial axis")
    return _norm(site, site.operands)


@converts("GroupNormalization")
def _group_norm(site: Site) -> Tensor:
    site.require(
        site.opset >= 21 and site.x.ndim > 1, "before opset 21, a scale belongs to a group"
    )
    site.require(
        not isinstance(site.x.shape[1], Symbolic) and site.attrs["num_groups"] > 0, SYMBOLIC
    )
    return _norm(site, site.operands, groups=site.attrs["num_groups"])


@converts("BatchNormalization")
def _batch_norm(site: Site) -> Tensor:
    site.require(
        site.attrs.get("spatial", 1) and site.x.ndim > 1, "its statistics are not by channel"
    )
    site.require(
        site.opset >= 14 or len(site.proto.output) == 1, "it updates its running statistics"
    )
    return _norm(site, site.operands[: 3 if site.attrs.get("training_mode") else 5])
