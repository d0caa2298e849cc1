"""Follows one axis of a result back to the operands, through any op that passes it through."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from eqsat_fusion.egraph.laws.descriptions import (
    Application,
    applied_in,
    broadcasts,
    is_plain,
    parts,
    with_result_shape,
)
from eqsat_fusion.egraph.store.terms import Terms
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, exact_quotient, product
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.tensor import Tensor


class Span(NamedTuple):
    """An axis, or the middle factor of one that a Reshape has merged: outer × size × inner."""

    axis: int
    size: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def is_whole(self) -> bool:
        return self.outer == self.inner == 1

    def apart(self, shape: Shape) -> tuple[Shape, int]:
        """The shape in which this span is an axis of its own, and that axis."""
        outer, inner = ([] if dim == 1 else [dim] for dim in (self.outer, self.inner))
        split = (*shape[: self.axis], *outer, self.size, *inner, *shape[self.axis + 1 :])
        return split, self.axis + len(outer)

    def resized(self, shape: Shape, size: Dim) -> Shape:
        """Another span of the same axis may have been resized already."""
        rest = exact_quotient(shape[self.axis], self.size)
        assert rest is not None
        return (*shape[: self.axis], rest * size, *shape[self.axis + 1 :])


def reshaped_span(span: Span, old: Shape, new: Shape) -> Span | None:
    """Where the span is after a Reshape, unless that cuts it."""
    before = product(old[: span.axis]) * span.outer
    after = product(old[span.axis + 1 :]) * span.inner
    for axis, dim in enumerate(new):
        outer = exact_quotient(before, product(new[:axis]))
        inner = exact_quotient(after, product(new[axis + 1 :]))
        if outer is not None and inner is not None and outer * span.size * inner == dim:
            return Span(axis, span.size, outer, inner)
    return None


@lru_cache(maxsize=4096)
def operand_spans(applied: Application, span: Span) -> tuple[Span | None, ...] | None:
    """The span in each operand that varies along it; or None if the op mixes it.

    An operand's span has another size where two symbols broadcast, so it may be 1 when it runs.
    """
    attrs, shape = applied.attrs, applied.result.shape
    if attrs.get("heads") or (attrs.get("groups", 1) > 1 and span.axis == 1):
        return None  # the attribute counts parts of that axis
    if composite := parts(applied):
        return _through_parts(composite[1], span)
    if OPS[applied.op].keeps_order:
        found = reshaped_span(span, shape, applied.operands[0].shape)
        return (found,) if found else None
    if OPS[applied.op].description is None:
        return None
    described = applied.description
    spans: list[Span | None] = []
    for maps, operand in zip(described.maps, applied.operands, strict=True):
        spans.append(None)
        for axis, (access, dim) in enumerate(zip(maps, operand.shape, strict=True)):
            if access.axis != span.axis:
                continue
            is_loose = broadcasts(applied) and span.is_whole and isinstance(dim, Symbolic)
            if not is_plain(access, described) or not (dim == shape[span.axis] or is_loose):
                return None
            spans[-1] = span._replace(axis=axis, size=dim if span.is_whole else span.size)
    return tuple(spans) if broadcasts(applied) or any(spans) else None


def _through_parts(result: Tensor, span: Span) -> tuple[Span | None, ...] | None:
    graph = result.graph
    found: dict[Tensor, Span | None] = {result: span}
    for node in reversed(graph.nodes):
        if node.output not in found:
            continue
        own = found[node.output]
        spans = operand_spans(applied_in(node.output), own) if own else [None] * len(node.inputs)
        if spans is None:
            return None
        for tensor, each in zip(node.inputs, spans, strict=True):
            if found.setdefault(tensor, each) != each or (each and tensor.constant is not None):
                return None
    return tuple(map(found.get, graph.inputs))


def rebuilt(terms: Terms, term: int, operands: Sequence[int], shape: Shape) -> int:
    """The term's op on other operands, for a result of this shape."""
    node = terms[term]
    return terms.add(node.op or "", with_result_shape(node.attrs, shape), operands)
