"""ONNX's quantised ops."""

from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.registry import converts_quantised
from eqsat_fusion.frontends.onnx.convert.windows import geometry
from eqsat_fusion.frontends.onnx.importer.scope import DISPUTED, SYMBOLIC, Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN, numpy_dtype
from eqsat_fusion.ir.dims import Symbolic, conflict
from eqsat_fusion.ir.ops.quantised import BYTES, LEVELS
from eqsat_fusion.ir.quantisation import along_axis, check_scale, in_blocks
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT8S, FLOAT32, INT32


def zero_point(site: Site, index: int, dtype: np.dtype) -> Tensor:
    given = site.input(index)
    return site.constant(np.zeros((), dtype)) if given is None else given


def _by_tensor_axis_or_block(site: Site, op: str, parameters: list[Tensor], **attrs: Any) -> Tensor:
    axis, size = site.attrs.get("axis", 1), site.attrs.get("block_size", 0)
    if size < 0:
        raise Error(f"its block_size is {size}; expected 0, or a size above that")
    if size and parameters[0].ndim:
        site.require(Symbolic not in map(type, site.x.shape[axis:][:1]), SYMBOLIC)
        return in_blocks(site.add, op, site.x, parameters, axis, size, **attrs)
    axis = 0 if site.x.ndim == 1 and "axis" not in site.attrs else axis
    return site.add(
        op, site.x, *(along_axis(site.add, p, site.x, axis) for p in parameters), **attrs
    )


@converts_quantised("QuantizeLinear", f"{ORT_DOMAIN}.QuantizeLinear")
def _quantise(site: Site) -> Tensor:
    scale, asked = site.operands[1], site.attrs.get("output_dtype")
    zero = zero_point(site, 2, numpy_dtype(asked) if asked else BYTES[1])
    if asked and numpy_dtype(asked) != zero.dtype:
        raise Error(f"its output_dtype is {numpy_dtype(asked)}, but its zero point {zero.dtype}")
    site.require(site.attrs.get("saturate", 1) or zero.dtype not in FLOAT8S, "it does not saturate")
    site.require(site.attrs.get("precision", 0) in (0, 1), "it divides in half precision")
    site.require(scale.dtype.kind != "i" and zero.dtype in LEVELS, "the op table lacks its types")
    check_scale(scale, is_divisor=True)
    return _by_tensor_axis_or_block(site, "QuantizeLinear", [scale, zero], to=zero.dtype.name)


@converts_quantised("DequantizeLinear", f"{ORT_DOMAIN}.DequantizeLinear")
def _dequantise(site: Site) -> Tensor:
    scale, *zero = site.operands[1:]
    check_scale(scale)
    if zero and zero[0].dtype != site.x.dtype:
        raise Error(f"its zero point is {zero[0].dtype}, and must be {site.x.dtype} like its input")
    if site.x.constant is None and site.x.dtype != INT32:  # so that rules can compare it
        zero = [zero_point(site, 2, site.x.dtype)]
    asked = site.attrs.get("output_dtype")
    dtype = numpy_dtype(asked) if asked else scale.dtype
    scale = scale if dtype == scale.dtype else site.cast(scale, FLOAT32)
    return site.cast(_by_tensor_axis_or_block(site, "DequantizeLinear", [scale, *zero]), dtype)


def dynamically_quantised(site: Site, x: Tensor) -> list[Tensor]:
    """x as uint8, its scale and its zero point."""
    site.require(x.ndim and 0 not in x.shape, "its input is a single number, or empty")
    pair = site.add("DynamicRange", x, axes=tuple(range(x.ndim)))
    ones = (1,) * pair.ndim
    halves = (
        site.add("Slice", pair, starts=(at, *[0] * x.ndim), sizes=ones, steps=ones) for at in (0, 1)
    )
    scale, zero = (site.add("Reshape", half, shape=()) for half in halves)
    zero = site.cast(zero, BYTES[1])
    return [site.add("QuantizeLinear", x, scale, zero, to=zero.dtype.name), scale, zero]


@converts_quantised("DynamicQuantizeLinear")
def _quantise_dynamically(site: Site) -> list[Tensor]:
    return dynamically_quantised(site, site.x)


def by_row_or_column(site: Site, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A product's scale or zero point. Beyond a vector, it has the shape to broadcast already."""
    if parameter.ndim < 2:
        return along_axis(site.add, parameter, x, axis)
    if conflict(parameter.shape[-3 - axis], 1):
        raise Error(f"{parameter.name!r} is {parameter.type}, which varies along the summed axis")
    return parameter


def integer_product(site: Site, a: Tensor, b: Tensor, *zeros: Tensor) -> Tensor:
    laid_out = (by_row_or_column(site, *each) for each in zip(zeros, (a, b), (-2, -1), strict=True))
    return site.add("MatMulInteger", a, b, *laid_out)


@converts_quantised("MatMulInteger")
def _matmul_integer(site: Site) -> Tensor:
    a, b = site.operands[:2]
    if len(site.operands) == 2:
        return site.add("MatMulInteger", a, b)
    return integer_product(site, a, b, zero_point(site, 2, a.dtype), zero_point(site, 3, b.dtype))


def single(site: Site, parameter: Tensor) -> Tensor:
    if any(conflict(size, 1) for size in parameter.shape):
        raise Error(f"{parameter.name!r} is {parameter.type}; expected one value")
    return site.reshaped(parameter, ())


def _window(site: Site, w: Tensor) -> dict[str, Any]:
    return {"groups": site.attrs.get("group", 1), **geometry(site, w.shape[2:])}


@converts_quantised("ConvInteger")
def _conv_integer(site: Site) -> Tensor:
    x, w = site.operands[:2]
    if len(site.operands) == 2:
        return site.add("ConvInteger", x, w, **_window(site, w))
    x_zero = single(site, zero_point(site, 2, x.dtype))
    w_zero = along_axis(site.add, zero_point(site, 3, w.dtype), w, 0)
    return site.add("ConvInteger", x, w, x_zero, w_zero, **_window(site, w))


@converts_quantised("QLinearMatMul", "QLinearConv")
def _requantised_product(site: Site) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = site.operands
    site.require(all(x.dtype in BYTES for x in (a, b, zero)), "its operands are float8")
    for each in (a_scale, b_scale, scale):
        check_scale(each, is_divisor=each is scale)
    if site.op == "QLinearConv":
        left = [single(site, each) for each in (a_scale, a_zero)]
        right = [along_axis(site.add, each, b, 0) for each in (b_scale, b_zero)]
        attrs = _window(site, b)
    else:
        site.require(min(a.ndim, b.ndim) > 1 and set(scale.shape) <= {1}, DISPUTED)
        left = [by_row_or_column(site, each, a, -2) for each in (a_scale, a_zero)]
        right = [by_row_or_column(site, each, b, -1) for each in (b_scale, b_zero)]
        attrs = {}
    result = [single(site, each) for each in (scale, zero)]
    return site.add(site.op, a, *left, b, *right, *result, *bias, **attrs)
