"""Where a change of rounding would not stay small."""

import numpy as np

from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.schema import TENSOR
from eqsat_fusion.egraph.terms import Term, Terms, require
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOATS

STEPS = ("Floor", "Ceil", "Round", "Mod", "Sign")
MAX_VISITED = 16
MAX_OFFSET = 256  # in float32 its rounding is then under 2e-5


def _is_step(node: Term) -> bool:
    return node.op in STEPS or node.type.dtype not in FLOATS


def require_smooth_uses(terms: Terms, y: int) -> None:
    """Refuse if y soon meets a Floor, a comparison or a Cast to integers: one last bit of
    x / 3 · 6 then decides an index."""
    reached = [y] if terms[y].type.dtype in FLOATS else []
    for term in reached:
        for user in terms.users(term)[:MAX_VISITED]:
            node = terms[user]
            if node.source is None or node.source.foreign is not None:
                continue
            if OPS[node.op or ""].kind in (Kind.ELEMENTWISE, Kind.VIEW):
                require(not _is_step(node), "the result is rounded or compared")
                reached += [user] * (len(reached) < MAX_VISITED)


@function(TENSOR)
def moderate(terms: Terms, offset: int) -> int:
    """A constant term, unless it is so large that it must cancel against what it is added to.
    x − 10⁶ is exact for an x near 10⁶, and x · s − 10⁶ · s is not."""
    constant = terms[terms.find(offset)].constant
    is_small = constant is not None and np.all(np.abs(constant.value()) <= MAX_OFFSET)
    require(is_small, "the offset is so large that the sum would lose its digits")
    return offset
