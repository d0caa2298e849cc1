"""Terms with named axes, and the Reshapes and Transposes from one layout to another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from eqsat_fusion.egraph.functions.views import reshaped, transposed
from eqsat_fusion.egraph.laws.linear.axes import Axis, Group, Layout, extent, flat, only, size_of
from eqsat_fusion.egraph.store.terms import Terms, require
from eqsat_fusion.ir.dims import Dim, Shape, conflict, product


class Value(NamedTuple):
    term: int
    layout: Layout
    sizes: Mapping[Axis, Dim]  # where its own symbols differ from the axes'

    @property
    def order(self) -> Group:
        return flat(self.layout)

    def size(self, axis: Axis) -> Dim:
        return self.sizes.get(axis, axis.size)

    def shape(self, layout: Iterable[Group]) -> Shape:
        return tuple(product(map(self.size, group)) for group in layout)


def value_of(terms: Terms, term: int, layout: Sequence[Group], *operands: Value) -> Value:
    sizes = {axis: size for operand in operands for axis, size in operand.sizes.items()}
    pairs = zip(layout, terms.shape(term), strict=True)
    sizes |= {group[0]: dim for group, dim in pairs if len(group) == 1}
    is_wrong = any(map(conflict, terms.shape(term), map(size_of, layout)))
    require(not is_wrong, "the op's result does not have the sizes of its axes")
    return Value(term, tuple(layout), sizes)


def refined(layout: Iterable[Group], kind: Callable[[Axis], Hashable]) -> Layout:
    """With each group split where the kind of its axes changes."""
    runs = ([tuple(run) for _, run in itertools.groupby(group, kind)] or [()] for group in layout)
    return tuple(itertools.chain.from_iterable(runs))


def separated(layout: Layout, group: Group) -> Layout:
    """With these axes as one group of their own, where the first of them was."""
    if not group or group in layout:
        return layout
    parts = list(refined(layout, lambda axis: axis in group))
    place = next(at for at, part in enumerate(parts) if group[0] in part)
    parts[place] = group
    return tuple(p for at, p in enumerate(parts) if at == place or not p or p[0] not in group)


def replaced(layout: Layout, old: Sequence[Group], new: Sequence[Group]) -> Layout:
    """Each new group stands where the first axis of the old one did."""
    by: dict[Axis, Group] = dict.fromkeys(flat(old), ())
    by |= {before[0]: after for before, after in zip(old, new, strict=False) if before}
    return tuple(flat(by.get(axis, (axis,)) for axis in group) for group in layout)


def restricted(layout: Layout, axes: frozenset[Axis]) -> Layout:
    return tuple(only(group, axes) for group in layout)


def moved(order: Group, wanted: Iterable[Group]) -> int:
    """The elements that a Transpose moves to bring about this order, of some of the axes or all."""
    theirs = only(flat(wanted), order)
    return extent(order) if only(order, theirs) != theirs else 0


def arranged(terms: Terms, value: Value, layout: Sequence[Group]) -> Value:
    term, wanted = value.term, flat(layout)
    if value.order != wanted:
        pieces = _pieces(value, tuple(layout))
        places = [at for at, piece in enumerate(pieces) if piece]
        perm = dict(
            zip(places, sorted(places, key=lambda at: wanted.index(pieces[at][0])), strict=True)
        )
        term = reshaped(terms, term, value.shape(pieces))
        term = transposed(terms, term, tuple(perm.get(at, at) for at in range(len(pieces))))
    return Value(reshaped(terms, term, value.shape(layout)), tuple(layout), value.sizes)


def _pieces(value: Value, layout: Layout) -> Layout:
    """Groups that a Transpose can move whole. With the wanted ones, no Reshape follows it."""
    there, here = (
        {axis: at for at, axis in enumerate(flat(each))} for each in (layout, value.layout)
    )
    own = refined(value.layout, lambda axis: there[axis] - here[axis])
    if own == value.layout or refined(layout, lambda axis: there[axis] - here[axis]) != layout:
        return own
    ordered = iter(sorted(filter(None, layout), key=lambda group: here[group[0]]))
    return tuple(next(ordered) if group else () for group in layout)
