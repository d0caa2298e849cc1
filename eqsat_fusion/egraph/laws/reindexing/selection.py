"""select(f(x)) = f(select(x)): moves a Slice or a Gather as far towards the inputs as it can go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eqsat_fusion.egraph.functions.views import reshaped
from eqsat_fusion.egraph.laws.descriptions import application
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.reindexing.spans import Span, operand_spans, rebuilt
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Terms, require
from eqsat_fusion.ir.dims import Dim, product, symbols
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.views import end_count, end_range

MOST_SELECTED = 0.9  # of an axis; to select more saves less than the copies cost
MOST_SELECTED_TOGETHER = 0.5  # by several selections, each of which then gets its own ops


@dataclass(frozen=True)
class Selection:
    """`count` places along an axis of `size`: from `start` by `step`, or else at `indices`."""

    axis: int
    size: Dim
    count: Dim
    start: Dim = 0
    step: int = 1
    indices: int = ABSENT
    end: int | None = None  # if it takes the first so many places or, if negative, the last

    def for_size(self, size: Dim) -> Selection:
        """The same for an operand that is broadcast if its size is 1. Only the ends are alike."""
        if size == self.size:
            return self
        assert self.end is not None
        start, count = (0, 1) if self.indices else end_range(size, self.end)
        return replace(self, size=size, count=count, start=start)

    def of(self, terms: Terms, x: int, span: Span) -> int:
        own, shape = self.for_size(span.size), terms.shape(x)
        split, axis = span.apart(shape)
        x = terms.apply("Reshape", x, shape=split)
        if own.indices:
            x = terms.apply("Gather", x, reshaped(terms, own.indices, (own.count,)), axis=axis)
        else:
            x = sliced(terms, x, axis, own.start, own.count, own.step)
        return terms.apply("Reshape", x, shape=span.resized(shape, own.count))


def sliced(terms: Terms, x: int, axis: int, start: Dim, count: Dim, step: int = 1) -> int:
    def along(value: Dim, others: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    shape = terms.shape(x)
    starts, steps = along(start, (0,) * len(shape)), along(step, (1,) * len(shape))
    return terms.apply("Slice", x, starts=starts, sizes=along(count, shape), steps=steps)


def selections(program: Program, y: int) -> Iterator[Selection]:
    """What y takes of its first operand, along each axis that it makes shorter."""
    terms, applied = program.terms, application(program.terms, y)
    # By name: these two ops are what the law is about.
    if applied is None or applied.op not in ("Slice", "Gather"):
        return
    x, attrs = applied.operands[0].shape, applied.attrs
    if applied.op == "Gather":
        found = [_gathered(terms, x[attrs["axis"]], attrs["axis"], program.operands(y)[1])]
    else:
        by_axis = enumerate(zip(x, attrs["sizes"], attrs["starts"], attrs["steps"], strict=True))
        found = [
            Selection(
                axis,
                size,
                count,
                start,
                step,
                end=end_count(size, start, count) if step == 1 else None,
            )
            for axis, (size, count, start, step) in by_axis
        ]
    yield from (each for each in found if _share(program, each) <= MOST_SELECTED)


def _gathered(terms: Terms, size: Dim, axis: int, indices: int) -> Selection:
    count, constant = product(terms.shape(indices)), terms[indices].constant
    if constant is None or constant.absence or count != 1:
        return Selection(axis, size, count, indices=terms.find(indices))
    index = int(constant.value().reshape(()))
    if isinstance(size, int) and -size <= index < size:
        return Selection(axis, size, 1, index % size)
    return Selection(axis, size, 1, indices=indices, end={0: 1, -1: -1}.get(index))


def _share(program: Program, selection: Selection) -> float:
    return program.extent([selection.count]) / max(1, program.extent([selection.size]))


def selected_early(program: Program, y: int) -> int:
    """y, with the ops before it computing only what it selects."""
    require(any(selections(program, y)), "it selects nothing")
    terms, (x, *_) = program.terms, program.operands(y)
    taken = {frozenset(selections(program, user)) for user in program.few_users(x)}
    shares = (min((_share(program, each) for each in cuts), default=1) for cuts in taken)
    is_sparse = (
        taken == {frozenset(selections(program, y))} or sum(shares) <= MOST_SELECTED_TOGETHER
    )
    require(is_sparse, "most of the tensor is needed anyway")
    for selection in sorted(selections(program, y), key=lambda each: _share(program, each)):
        if (found := _pushed(program, x, selection)) is not None:
            return _with_the_rest(terms, y, found, selection.axis)
    raise Refused("no op before it passes the selected axis through")


def _with_the_rest(terms: Terms, y: int, found: int, axis: int) -> int:
    """A Slice may cut other axes too, and a Gather gives the shape of its indices."""
    node, shape = terms[y], terms.shape(y)
    if node.op == "Slice":
        attrs, whole = node.attrs, terms.shape(node.children[0])
        for other, cut in enumerate(zip(attrs["starts"], shape, attrs["steps"], strict=True)):
            if other != axis and cut != (0, whole[other], 1):
                found = sliced(terms, found, other, *cut)
    return reshaped(terms, found, shape)


def _pushed(program: Program, top: int, selection: Selection) -> int | None:
    """An op is crossed once all its readers are, and want the same of it."""
    terms, first = program.terms, Span(selection.axis, selection.size)
    wanted: dict[int, list[Span | None]] = defaultdict(list)
    crossed: list[tuple[int, Span, tuple[Span | None, ...]]] = []
    ready = [(top, first)]
    for term, span in ready:
        applied = application(terms, term)
        spans = applied and operand_spans(applied, span)
        if not spans or (selection.end is None and any(s and s.size != span.size for s in spans)):
            continue
        crossed.append((term, span, spans))
        for operand, each in zip(program.operands(term), spans, strict=True):
            wanted[operand].append(each)
            if each and wanted[operand] == [each] * program.uses(operand):
                ready.append((operand, each))
    made: dict[tuple[int, Span], int] = {}
    for term, span in ready:
        if (part := _one_part(program, term, span, selection)) is not None:
            made[term, span] = part
    if not made and all(terms[term].kind is Kind.VIEW for term, *_ in crossed):
        return None

    def selected(x: int, span: Span | None) -> int:
        if span is None:
            return x
        return made[x, span] if (x, span) in made else selection.of(terms, x, span)

    for term, span, spans in reversed(crossed):
        shape = span.resized(terms.shape(term), selection.for_size(span.size).count)
        operands = list(map(selected, program.operands(term), spans))
        made[term, span] = rebuilt(terms, term, operands, shape)
    return made[top, first]


def _one_part(program: Program, term: int, span: Span, selection: Selection) -> int | None:
    """The selection from the one part of a Concat that holds it."""
    terms, node = program.terms, program.terms[term]
    is_joined = node.kind is not None and node.op == "Concat" and node.attrs["axis"] == span.axis
    places = (selection.start, selection.start + (selection.count - 1) * selection.step)
    if not (is_joined and span.is_whole) or selection.indices or symbols((*places, span.size)):
        return None
    offset = 0
    for part in program.operands(term):
        size = terms.shape(part)[span.axis]
        if all(place in range(offset, offset + size) for place in places):
            cut = (selection.start - offset, selection.count, selection.step)
            return part if cut == (0, size, 1) else sliced(terms, part, span.axis, *cut)
        offset += size
    return None
