"""Functions for the right-hand sides of rules. Each may refuse the match."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eqsat_fusion.egraph.schema import TENSOR
from eqsat_fusion.egraph.terms import Refused, Terms
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS


class Function(NamedTuple):
    sorts: tuple[str, ...]
    call: Callable[..., Any]


FUNCTIONS: dict[str, Function] = {}


def function(*sorts: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(call: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS[call.__name__.replace("_", "-")] = Function(sorts, call)
        return call

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@function(TENSOR)
def expansion(terms: Terms, term: int) -> int:
    """The op written in simpler ops, as the op table defines it."""
    node, scratch = terms[term], Graph()
    require(node.op in OPS, "only an op of the table has an expansion")
    made = {scratch.add_input("x", terms[child].type): child for child in node.children}
    result = OPS[node.op or ""].expand(node.attrs, *scratch.inputs)
    require(result is not None, f"this {node.op} is simple already")
    for step in scratch.nodes:
        operands: Sequence[int] = [
            made[tensor] if tensor.constant is None else terms.constant(tensor.constant)
            for tensor in step.inputs
        ]
        made[step.output] = terms.add(step.op, step.attrs, operands)
    return made[result]
