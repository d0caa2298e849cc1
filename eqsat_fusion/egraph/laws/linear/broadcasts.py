"""Laws 4, 5 and 6 for an operand that does not vary along an axis."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from eqsat_fusion.egraph.laws.linear.association import Move
from eqsat_fusion.egraph.laws.linear.axes import NO_AXES
from eqsat_fusion.egraph.laws.linear.building import spanning, unrepeated, with_children
from eqsat_fusion.egraph.laws.linear.expressions import Contraction, Expression


def moves(x: Expression) -> Iterator[Move]:
    bare = [unrepeated(child) for child in x.children]
    added = NO_AXES.union(*[old.axes - new.axes for old, new in zip(x.children, bare, strict=True)])
    if not isinstance(x, Contraction):
        if added:
            yield "repeat", lambda: with_children(x, bare)
        return
    plain = replace(x, loops=NO_AXES) if x.loops else x
    if x.loops:
        yield "rows", lambda: plain
    if added & x.summed:
        yield "factor", partial(with_children, plain, bare)
    if added - x.summed:
        pairs = zip(x.children, bare, strict=True)
        operands = [spanning(new, old.axes & x.summed) for old, new in pairs]
        is_batch = x.summed and any(added & operand.axes for operand in operands)
        yield "rows" if is_batch else "repeat", partial(with_children, plain, operands)
