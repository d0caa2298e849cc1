"""Reads a region into index notation, by each op's description."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from eqsat_fusion.egraph.functions.norms import instantiated
from eqsat_fusion.egraph.functions.views import reshaped
from eqsat_fusion.egraph.laws.descriptions import (
    Application,
    Formula,
    application,
    broadcasts,
    formula,
    is_plain,
    parts,
    repeat_counts,
)
from eqsat_fusion.egraph.laws.linear.axes import NO_AXES, Axis, Group, Layout, Slide, flat
from eqsat_fusion.egraph.laws.linear.building import (
    concatenation,
    contraction,
    mapped,
    scaled,
    spanning,
    total,
    unrepeated,
)
from eqsat_fusion.egraph.laws.linear.expressions import Expression, Mapped, Operand, Shared
from eqsat_fusion.egraph.laws.linear.indices import Indices
from eqsat_fusion.egraph.laws.linear.layouts import Value, arranged, refined
from eqsat_fusion.egraph.laws.linear.linearity import is_free, linear_inputs
from eqsat_fusion.egraph.laws.linear.region import Region
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.reindexing.selection import selections
from eqsat_fusion.egraph.laws.reindexing.spans import Span, operand_spans
from eqsat_fusion.egraph.store.terms import Refused, require
from eqsat_fusion.ir.dims import Dim, Symbolic, symbols
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.kernel.description import MEAN, AccessMap

MAX_VISITS = 400  # a tensor with several uses is read once for each
MAX_NUMBER = 1e6  # a factor beyond this, or its reciprocal, stays where it is


class Site(NamedTuple):
    """A term with the axes that its reader gives it."""

    term: int
    layout: Layout
    sizes: Mapping[Axis, Dim]  # where the term's own symbols differ from the axes'
    path: tuple[Any, ...]
    may_broadcast: frozenset[Axis]  # free axes, along which a size may be 1 when it runs
    expanded: frozenset[Axis] = NO_AXES  # other such axes; the operands get an Expand along them

    def operand(self, place: int, term: int, layout: Sequence[Group], **changes: Any) -> Site:
        path = (*self.path, place)
        return self._replace(term=term, layout=tuple(layout), path=path, **changes)


class Lifted:
    """`form` is the region. `written` has the terms that there are already for its parts."""

    def __init__(self, region: Region) -> None:
        self._region, self._program, self._terms = region, region.program, region.program.terms
        self._indices = Indices(self._program)
        # An axis that a Reshape splits is split everywhere, so the walk repeats until none is.
        splits = None
        while splits != self._indices.splits:
            splits = self._indices.splits
            self.written: dict[Expression, list[Value]] = defaultdict(list)
            self.unread: list[int] = []  # ops of the region that became operands after all
            self._visits = 0
            shape = self._terms.shape(region.root)
            self.layout = tuple(self._indices.new((axis,), dim) for axis, dim in enumerate(shape))
            self.form = self._lift(
                Site(region.root, self.layout, {}, (), frozenset(flat(self.layout)))
            )

    def _lift(self, site: Site, views_only: bool = False) -> Expression:
        term, program = site.term, self._program
        applied = application(self._terms, term)
        is_part = term not in program.users and linear_inputs(program, term)
        self._visits += 1
        if (
            applied
            and (term in self._region.ops or is_part)
            and (is_free(applied) or not views_only)
        ):
            try:
                require(self._visits < MAX_VISITS, "the region is too large")
                require(_passes_expanded(site, applied), "it makes an axis that may be broadcast")
                found = spanning(self._read(site, applied, views_only), flat(site.layout))
            except Refused:
                self.unread += [term] if site.path else program.operands(term)
            else:
                if site.expanded.isdisjoint(found.axes):
                    self.written[found].append(Value(term, site.layout, site.sizes))
                is_view = isinstance(unrepeated(found), Operand) or found.is_constant
                is_shared = site.path and program.uses(term) > 1 and not is_view
                return Shared(found, program.uses(term)) if is_shared else found
        return self._operand(site)

    def _operand(self, site: Site) -> Operand:
        if expanded := site.expanded.intersection(flat(site.layout)):
            layout = refined(site.layout, lambda axis: axis in expanded and axis)
            narrow = arranged(self._terms, Value(site.term, site.layout, site.sizes), layout)
            sizes = {axis: size for axis, size in site.sizes.items() if axis not in expanded}
            shape = narrow._replace(sizes=sizes).shape(layout)
            wide = reshaped(
                self._terms, self._terms.apply("Expand", narrow.term, shape=shape), shape
            )
            return self._operand(
                site._replace(term=wide, layout=layout, sizes=sizes, expanded=NO_AXES)
            )
        own = tuple((axis, site.sizes[axis]) for axis in flat(site.layout) if axis in site.sizes)
        found = Operand(
            site.term, site.layout, self._terms[site.term].constant is not None, False, own
        )
        self.written[found].append(Value(site.term, site.layout, site.sizes))
        return found

    def _read(self, site: Site, applied: Application, views_only: bool) -> Expression:
        operands = self._program.operands(site.term)
        if composite := parts(applied, of_users=True):
            inner = instantiated(self._terms, composite[1], operands)
            require(inner != site.term, "it has no parts")
            return self._lift(site.operand(0, inner, site.layout))
        if OPS[applied.op].keeps_order:
            layout = self._indices.regrouped(
                flat(site.layout), applied.operands[0].shape, site.sizes
            )
            return self._lift(site.operand(0, operands[0], layout), views_only)
        if applied.kind is Kind.MOVE and (counts := repeat_counts(applied)):
            sizes = zip(site.layout, applied.operands[0].shape, counts, strict=True)
            layout = tuple(self._indices.regrouped(g, dims, site.sizes)[0] for g, *dims in sizes)
            return self._lift(site.operand(0, operands[0], layout))
        # By name: its description has no word for "one of the operands".
        if applied.op == "Concat":
            return self._concatenation(site, applied, operands)
        if applied.kind is Kind.GATHER and (one := _one_place(self._program, site.term)):
            source = self._indices.new((*site.path, "source"), one.size)
            layout = (*site.layout[: one.axis], source, *site.layout[one.axis :])
            layout = layout[: one.axis + 1] + layout[one.axis + 1 + applied.operands[1].rank :]
            slide = Slide(source, (), before=-one.start, after=one.start + 1 - one.size)
            return contraction(
                self._lift(site.operand(0, operands[0], layout)), None, NO_AXES, [slide]
            )
        if not _has_exact_maps(applied):
            return self._mapped(site, applied, operands)
        sites, summed, slides = self._operand_sites(site, applied, operands)
        if applied.kind is Kind.ELEMENTWISE:
            return self._formula(formula(applied), sites)
        left = self._lift(sites[0], views_only)
        if len(sites) == 1:
            return contraction(left, None, summed, slides) if summed or slides else left
        right = self._operand(sites[1]) if slides else self._lift(sites[1])
        # By name: a description does not tell a batch axis from the rows.
        batch = flat(site.layout[:-2]) if min(len(each.layout) for each in sites) > 2 else ()
        loops = (left.axes ^ right.axes).intersection(batch) if applied.op == "MatMul" else NO_AXES
        return contraction(left, right, summed, slides, loops)

    def _operand_sites(
        self, site: Site, applied: Application, operands: Sequence[int]
    ) -> tuple[list[Site], frozenset[Axis], list[Slide]]:
        described, shape = applied.description, applied.result.shape
        reduced = [
            self._indices.new((*site.path, "reduced", r), dim, described.reducer is MEAN)
            for r, dim in enumerate(described.extents)
        ]
        sites, slides = [], []
        for place, (maps, x) in enumerate(zip(described.maps, applied.operands, strict=True)):
            layout, sizes, expanded = [], dict(site.sizes), site.expanded
            for axis, (access, dim) in enumerate(zip(maps, x.shape, strict=True)):
                summed = () if access.reduced is None else reduced[access.reduced]
                if access.axis is None:
                    group, given = summed, described.extents[access.reduced or 0] if summed else 1
                elif is_plain(access, described) and dim == shape[access.axis]:
                    group, given = site.layout[access.axis], dim
                elif broadcasts(applied):
                    group, given = site.layout[access.axis], shape[access.axis]
                    is_loose = isinstance(dim, Symbolic) and isinstance(given, Symbolic)
                    require(is_loose, "the size may be 1 when it runs")
                    if applied.kind is Kind.VIEW or not site.may_broadcast.issuperset(group):
                        expanded = expanded.union(group)
                elif applied.kind is Kind.CONTRACTION and access.axis == 1:
                    each = access.modulo or access.group
                    outer, inner = self._indices.regrouped(
                        site.layout[1], (shape[1] // each, each), site.sizes
                    )
                    group, given = inner if access.modulo else outer + summed, dim
                else:
                    group, given = self._indices.new((*site.path, "source", axis), dim), dim
                    target = site.layout[access.axis]
                    slides.append(_slide(applied, access, group, target, summed))
                if dim != given:
                    require(len(group) == 1, "two symbols stand for one size")
                    sizes[group[0]] = dim
                layout.append(group)
            sites.append(
                site.operand(place, operands[place], layout, sizes=sizes, expanded=expanded)
            )
        return sites, frozenset(flat(reduced)), slides

    def _formula(self, tree: Any, sites: Sequence[Site]) -> Expression:
        if not isinstance(tree, Formula):
            return self._lift(sites[tree])
        first, last = tree.arguments[0], tree.arguments[-1]
        if tree.operation == "−":
            return scaled(-1, self._formula(first, sites))
        if tree.operation == "+":
            return total([self._formula(each, sites) for each in tree.arguments])
        if tree.operation == "/" and (number := self._number(sites[last])):
            return scaled(1 / number, self._formula(first, sites))
        if tree.operation == "/":
            divisor = unrepeated(self._lift(sites[last], views_only=True))
            assert isinstance(divisor, Operand)
            inverse = Operand(divisor.term, divisor.layout, divisor.is_stored, True, divisor.sizes)
            return contraction(self._formula(first, sites), inverse)
        for one, other in ((first, last), (last, first)):
            if number := self._number(sites[one]):
                return scaled(number, self._formula(other, sites))
        return contraction(self._formula(first, sites), self._formula(last, sites))

    def _number(self, site: Site) -> float | None:
        number = self._terms[site.term].value
        require(number is None or 1 / MAX_NUMBER < abs(number) < MAX_NUMBER, "it is out of scale")
        return number

    def _concatenation(
        self, site: Site, applied: Application, operands: Sequence[int]
    ) -> Expression:
        axis, shape = applied.attrs["axis"], applied.result.shape
        require(len(operands) > 1, "it joins nothing")
        lifted, sources = [], []
        for place, (operand, x) in enumerate(zip(operands, applied.operands, strict=True)):
            sources.append(self._indices.new((*site.path, "part", place), x.shape[axis]))
            layout, sizes = list(site.layout), dict(site.sizes)
            layout[axis] = sources[-1]
            for at in (at for at, dim in enumerate(x.shape) if at != axis and dim != shape[at]):
                require(len(layout[at]) == 1, "two symbols stand for one size")
                sizes[layout[at][0]] = x.shape[at]
            inner = site.operand(place, operand, layout, sizes=sizes, may_broadcast=NO_AXES)
            lifted.append(self._lift(inner))
        return concatenation(lifted, tuple(sources), site.layout[axis])

    def _mapped(self, site: Site, applied: Application, operands: Sequence[int]) -> Expression:
        described, x, shape = applied.description, applied.operands[0].shape, applied.result.shape
        kept = {
            axis: access.axis
            for axis, access in enumerate(described.maps[0])
            if access.axis is not None and is_plain(access, described)
            if x[axis] == shape[access.axis]
        }
        places = tuple(axis for axis in range(len(x)) if axis not in kept)
        layout = [
            site.layout[kept[axis]]
            if axis in kept
            else self._indices.new((*site.path, "x", axis), dim)
            for axis, dim in enumerate(x)
        ]
        operand = self._lift(site.operand(0, operands[0], layout))
        if not places:
            return operand
        sources = tuple(layout[axis] for axis in places)
        targets = tuple(
            group for axis, group in enumerate(site.layout) if axis not in kept.values()
        )
        op = (applied.op, applied.attrs, tuple(operands[1:]), len(x), places, sources, targets)
        return mapped(Mapped(operand, *op), operand)


def _passes_expanded(site: Site, applied: Application) -> bool:
    """An Expand can go down to the operands only along axes that the op passes through."""
    axes = [at for at, group in enumerate(site.layout) if not site.expanded.isdisjoint(group)]
    spans = (Span(axis, applied.result.shape[axis]) for axis in axes)
    return OPS[applied.op].keeps_order or all(operand_spans(applied, span) for span in spans)


def _one_place(program: Program, gather: int) -> Any:
    """What a Gather selects, if a Slice could do it."""
    return next((each for each in selections(program, gather) if not each.indices), None)


def _has_exact_maps(applied: Application) -> bool:
    """Whether its description says all: each term is a product of elements, with zeros outside."""
    if applied.kind in (Kind.ELEMENTWISE, Kind.CONTRACTION, Kind.REDUCTION):
        return True
    described, attrs = applied.description, applied.attrs
    maps = described.maps[0]
    is_padded = any(attrs.get("before", ())) or any(attrs.get("after", ()))
    if OPS[applied.op].move is not None or (is_padded and not described.counts_fill):
        return False
    if any(access.border != "constant" or access.scale < 0 for access in maps):
        return False
    pairs = zip(maps, applied.operands[0].shape, strict=True)
    cuts = [
        (access.start, dim, applied.result.shape[access.axis])
        for access, dim in pairs
        if access.axis is not None and applied.kind is Kind.VIEW and not is_free(applied)
        if access != AccessMap(access.axis) or dim != applied.result.shape[access.axis]
    ]
    return not symbols((*cuts, attrs.get("before", ()), attrs.get("after", ())))


def _slide(
    applied: Application, access: AccessMap, source: Group, target: Group, taps: Group
) -> Slide:
    require(source, "the window is on an axis of size 1")
    tap, axis = taps[0] if taps else None, access.axis or 0
    if "after" in applied.attrs:
        after = applied.attrs["after"][axis - applied.result.rank]
    else:
        end = access.start + applied.result.shape[axis] * access.scale
        after = min(0, end - applied.operands[0].shape[axis])
    if access.dilation < 0:
        geometry = (access.divisor, -access.dilation, access.start, after)
        return Slide(source, target, tap, *geometry, is_transposed=True)
    return Slide(source, target, tap, access.scale, access.dilation, -access.start, after)
