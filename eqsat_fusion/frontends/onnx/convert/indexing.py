"""Ops that native code computes from the positions of their elements."""

import numpy as np

from eqsat_fusion.frontends.onnx.convert.registry import converts_natively
from eqsat_fusion.frontends.onnx.importer.scope import NOT_IN_TABLE, Site
from eqsat_fusion.ir.dims import Shape, is_nonnegative, product
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import INT64

_MAX_SCATTERED = 1 << 16  # the places in the box around a ScatterND's indices


def _coordinate(site: Site, shape: Shape, axis: int) -> Tensor:
    """Each element's index along an axis, shaped to broadcast to `shape`."""
    return site.reshaped(site.iota(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


@converts_natively("Trilu")
def _trilu(site: Site) -> Tensor:
    x, offset = site.x, site.input(1)
    site.require(x.ndim >= 2 and (offset is None or product(offset.shape) == 1), NOT_IN_TABLE)
    rows, columns = (_coordinate(site, x.shape[-2:], axis) for axis in (0, 1))
    diagonal = site.scalar(0) if offset is None else site.reshaped(offset, ())
    comparison = "GreaterOrEqual" if site.attrs.get("upper", 1) else "LessOrEqual"
    is_kept = site.add(comparison, site.add("Sub", columns, rows), diagonal)
    return site.add("Where", is_kept, x, site.scalar(0, x.dtype))


@converts_natively("GatherElements")
def _gather_elements(site: Site) -> Tensor:
    x, indices = site.x, site.cast(site.operands[1], INT64)
    (axis,) = site.axes([site.attrs.get("axis", 0)])
    site.require(indices.ndim == x.ndim, NOT_IN_TABLE)
    place, is_inside = None, None
    for at, size in enumerate(x.shape):
        index = indices if at == axis else _coordinate(site, indices.shape, at)
        if at == axis or not is_nonnegative(size - indices.shape[at]):
            limit, zero = site.scalar(size), site.scalar(0)
            from_end = site.add("Add", index, limit)
            fits = site.add(
                "And", site.add("Less", index, limit), site.add("GreaterOrEqual", from_end, zero)
            )
            is_inside = fits if is_inside is None else site.add("And", is_inside, fits)
            index = site.add("Where", site.add("Less", index, zero), from_end, index)
        offset = site.add("Mul", index, site.scalar(product(x.shape[at + 1 :])))
        place = offset if place is None else site.add("Add", place, offset)
    assert place is not None and is_inside is not None
    # An index outside its own axis must be an error, and not an element of another row.
    place = site.add("Where", is_inside, place, site.scalar(product(x.shape)))
    return site.add("Gather", site.reshaped(x, (product(x.shape),)), place, axis=0)


@converts_natively("ScatterND")
def _scatter(site: Site) -> Tensor:
    """With constant indices, a choice between x and the updates laid out as x is."""
    x, given, updates = site.operands
    is_plain = site.attrs.get("reduction", "none") == "none" and given.ndim
    site.require(is_plain and given.constant and not given.constant.absence, NOT_IN_TABLE)
    assert given.constant is not None
    site.require(0 < given.type.size <= _MAX_SCATTERED, NOT_IN_TABLE)
    indices = given.constant.value().reshape(-1, given.type.sizes[-1])
    box = tuple(int(last) + 1 for last in indices.max(0))
    spare = [size - extent for size, extent in zip(x.shape, box, strict=False)]
    is_inside = indices.min() >= 0 and len(spare) == len(box) and all(map(is_nonnegative, spare))
    site.require(is_inside and is_nonnegative(_MAX_SCATTERED - product(box)), NOT_IN_TABLE)
    source = np.full(box, -1)
    source[tuple(indices.T)] = np.arange(len(indices))
    rest = x.shape[len(box) :]
    rows = site.reshaped(updates, (len(indices), *rest))
    laid_out = site.add("Gather", rows, site.constant(source.clip(0)), axis=0)
    is_updated = site.constant((source >= 0).reshape(*box, *[1] * len(rest)))
    pads = {"before": (0,) * x.ndim, "after": (*spare, *[0] * len(rest))}
    if any(spare):
        is_updated, laid_out = (site.add("Pad", each, **pads) for each in (is_updated, laid_out))
    return site.add("Where", is_updated, laid_out, x)
