"""f(repeat(x)) = repeat(f(x)): moves an Expand, a nearest Resize or a long Gather past one op."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from eqsat_fusion.egraph.functions.views import at_rank, reshaped
from eqsat_fusion.egraph.laws.descriptions import Application, application, repeat_counts
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.reindexing.spans import Span, operand_spans, rebuilt, reshaped_span
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Terms, require
from eqsat_fusion.ir.dims import Dim, Shape, exact_quotient, nominal, product
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOATS

MAX_VIEWS = 6  # between a repetition and the op that it passes

# For each span that repeats: how many values it has, and the indices that gather them, if any.
Repeats = Mapping[Span, tuple[Dim, int]]
Pieces = Sequence[Sequence[tuple[Dim, bool]]]  # each axis's factors, and whether they repeat


def own_repeats(program: Program, y: int) -> Repeats:
    """What y's own op repeats."""
    applied = application(program.terms, y)
    if applied is None:
        return {}
    shape, x = applied.result.shape, applied.operands[0].shape
    # By name: a Gather repeats rows if it takes more than there are.
    if applied.op == "Gather" and len(shape) == len(x) and applied.result.dtype in FLOATS:
        axis = applied.attrs["axis"]
        is_longer = program.extent([shape[axis]]) > program.extent([x[axis]])
        return {Span(axis, shape[axis]): (x[axis], program.operands(y)[1])} if is_longer else {}
    counts = enumerate(repeat_counts(applied) or ())
    if applied.kind is Kind.VIEW:
        return {Span(axis, count): (1, ABSENT) for axis, count in counts if count != 1}
    return {Span(axis, count, x[axis]): (1, ABSENT) for axis, count in counts if count != 1}


def readers(program: Program, y: int, depth: int = MAX_VIEWS) -> Iterator[int]:
    """The ops that read y, itself or through views."""
    for user in dict.fromkeys(program.users.get(y, ())):
        if program.terms[user].kind is Kind.VIEW:
            yield from readers(program, user, depth - 1) if depth else ()
        elif user != ABSENT:
            yield user


def _repeats(program: Program, y: int, depth: int) -> Repeats:
    """Repetitions in a row add up, but a Gather hides those before it."""
    kind, own = program.terms[y].kind, own_repeats(program, y)
    return {**_inherited(program, y, depth), **own} if kind is Kind.VIEW else own


def _inherited(program: Program, y: int, depth: int) -> Repeats:
    """The spans that y passes through, and along which all its operands repeat alike."""
    applied = application(program.terms, y)
    if applied is None or not depth:
        return {}
    found = [_repeats(program, operand, depth - 1) for operand in program.operands(y)]
    result: dict[Span, tuple[Dim, int]] = {}
    for place, repeats in enumerate(found):
        for given, how in repeats.items():
            for span in _result_spans(applied, place, given):
                spans = operand_spans(applied, span)
                pairs = zip(spans or (), found, strict=False)
                is_alike = all(not s or (s.size == span.size and r.get(s) == how) for s, r in pairs)
                if spans and spans[place] == given and is_alike:
                    result[span] = how
    return result


def _result_spans(applied: Application, place: int, given: Span) -> list[Span]:
    """Where an operand's span might be in the result."""
    x, shape = applied.operands[place].shape, applied.result.shape
    if OPS[applied.op].keeps_order:
        return list(filter(None, [reshaped_span(given, x, shape)]))
    return [given._replace(axis=axis) for axis, dim in enumerate(shape) if dim == x[given.axis]]


def _compact(program: Program, y: int, repeats: Repeats) -> int:
    """y with each value once along these spans."""
    terms, applied = program.terms, application(program.terms, y)
    if not repeats or applied is None:
        return y
    shape, operands = applied.result.shape, program.operands(y)
    own = own_repeats(program, y)
    wanted: list[dict[Span, tuple[Dim, int]]] = [{} for _ in operands]
    for span, how in ((span, how) for span, how in repeats.items() if span not in own):
        shape = span.resized(shape, how[0])
        for each, spans in zip(operand_spans(applied, span) or (), wanted, strict=True):
            spans.update({each: how} if each else {})
    operands = [_compact(program, x, spans) for x, spans in zip(operands, wanted, strict=True)]
    if applied.kind is Kind.VIEW:  # what is left of an Expand may still broadcast two symbols
        shape = tuple(1 if Span(at, n) in own.keys() & repeats else n for at, n in enumerate(shape))
        if own and terms.shape(x := at_rank(terms, operands[0], len(shape))) == shape:
            return x
    if not own or applied.kind is Kind.VIEW:
        return rebuilt(terms, y, operands, shape)
    x = at_rank(terms, operands[0], len(shape))
    kept = {span.axis: span.size for span in own if span not in repeats}
    pieces = [[(dim, False), (kept.get(at, 1), True)] for at, dim in enumerate(terms.shape(x))]
    return repeated(terms, x, pieces)


def repeated_late(program: Program, y: int) -> int:
    """y's op on the values before they are repeated, and then the repetition."""
    terms, repeats = program.terms, _inherited(program, y, MAX_VIEWS + 2)
    if own_repeats(program, y):
        return as_repetition(program, y)
    if not repeats:
        raise Refused("the op mixes the repeated axes, or another operand varies along them")
    gathered = [(span, how) for span, how in repeats.items() if how[1]]
    shape: Shape = terms.shape(y)
    if gathered:
        span, (count, indices) = gathered[0]
        # Rows that no index names are computed too, and must not fail.
        require(terms[y].type.dtype in FLOATS and terms[y].kind is not Kind.GATHER, "it may fail")
        x = _compact(program, y, {span: (count, indices)})
        split, axis = span._replace(size=count).apart(terms.shape(x))
        x = terms.apply("Gather", reshaped(terms, x, split), indices, axis=axis)
        return reshaped(terms, x, shape)
    pieces = [_pieces(dim, [s for s in repeats if s.axis == at]) for at, dim in enumerate(shape)]
    return repeated(terms, _compact(program, y, repeats), pieces)


def _pieces(dim: Dim, spans: Sequence[Span]) -> list[tuple[Dim, bool]]:
    pieces: list[tuple[Dim, bool]] = []
    for span in sorted(spans, key=lambda span: nominal(span.outer, {})):
        gap = exact_quotient(span.outer, product(size for size, _ in pieces))
        if gap is None:
            raise Refused("two repetitions overlap")
        pieces += [(gap, False), (span.size, True)]
    return [*pieces, (exact_quotient(dim, product(size for size, _ in pieces)) or 1, False)]


def as_repetition(program: Program, y: int) -> int:
    """A Gather at indices such as 0 0 1 1 or 0 1 0 1, as the repetition that it is."""
    terms, (x, *others) = program.terms, program.operands(y)
    constant = terms[others[0]].constant if terms[y].kind is Kind.GATHER else None
    if constant is None or constant.absence:
        raise Refused("the indices are not constant")
    axis, indices, shape = terms[y].attrs["axis"], constant.value(), terms.shape(x)
    size, inner = shape[axis], int(np.argmax(np.append(indices, 1) != 0))
    require(isinstance(size, int) and inner and not len(indices) % (size * inner), "it is uneven")
    outer = len(indices) // (size * inner)
    require(np.array_equal(indices, np.tile(np.arange(size).repeat(inner), outer)), "it is uneven")
    pieces = [[(dim, False)] for dim in shape]
    pieces[axis] = [(outer, True), (size, False), (inner, True)]
    return repeated(terms, x, pieces)


def repeated(terms: Terms, x: int, pieces: Pieces) -> int:
    """x, which lacks the factors that repeat, with them."""
    shape = tuple(product(size for size, _ in axis) for axis in pieces)
    pieces = [[piece for piece in axis if piece[0] != 1] or [(1, False)] for axis in pieces]
    counts = [product(size for size, repeats in axis if repeats) for axis in pieces]
    compact = tuple(product(size for size, repeats in axis if not repeats) for axis in pieces)
    if all(count == 1 for count in counts):
        return reshaped(terms, x, shape)
    if all(1 in pair for pair in zip(counts, compact, strict=True)):
        return terms.apply("Expand", reshaped(terms, x, compact), shape=shape)
    flags = [[repeats for _, repeats in axis] for axis in pieces]
    is_upsampling = all(each == sorted(each) for each in flags) and counts[:2] == [1, 1]
    if is_upsampling and terms[x].type.dtype in FLOATS and all(isinstance(n, int) for n in counts):
        settings = {"coordinates": "asymmetric", "rounding": "floor"}
        scales = tuple(map(float, counts))  # type: ignore[arg-type]
        x = reshaped(terms, x, compact)
        return terms.apply("Resize", x, sizes=shape, scales=scales, **settings)
    factors = [piece for axis in pieces for piece in axis]
    x = reshaped(terms, x, tuple(1 if repeats else size for size, repeats in factors))
    return reshaped(terms, terms.apply("Expand", x, shape=tuple(s for s, _ in factors)), shape)
