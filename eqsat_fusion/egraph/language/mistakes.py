"""Mistakes in a rule that egglog would accept, or would explain in terms of generated text."""

from collections.abc import Collection, Iterator

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.functions import FUNCTIONS
from eqsat_fusion.egraph.language.clauses import EQUATING, signature
from eqsat_fusion.egraph.language.sexpr import Expr, calls, head, is_literal
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import DTYPES

ARITIES = {"near": 3, "let": 2, **dict.fromkeys((*EQUATING, *schema.FUSION_RESULTS), 2)}

_DTYPE_NAMES = sorted(dtype.name for dtype in DTYPES)


def check_form(written: tuple[Expr, Expr], tables: set[str], path: str, line: int) -> None:
    """`tables` are the names that rule files declare."""
    for group in written:
        if not isinstance(group, list) or not all(map(head, group)):
            raise Error(f"{path}:{line}: premises and actions are lists of forms: ((…) (…))")
    for call, fault in _faults(*written, tables):
        raise Error(f"{path}:{getattr(call, 'line', line)}: {fault}")


def _faults(premises: list[Expr], actions: list[Expr], tables: set[str]) -> Iterator[tuple]:
    for call in calls([premises, actions]):
        name, sorts = call[0], signature(call[0])
        wanted = ARITIES.get(name) if sorts is None else len(sorts)
        if wanted is None and name[0].isupper() and name not in tables:
            yield call, unknown("op", name, OPS)
        if wanted is not None and len(call) - 1 != wanted:
            yield call, f"{name} takes {wanted} arguments, not {len(call) - 1}{_spelled(name)}"
        for word, what, legal in _names_in(call):
            if isinstance(word, str) and word[:1] == '"' and word[1:-1] not in legal:
                yield call, unknown(what, word[1:-1], legal)
    for call in calls(premises):
        if call[0] in FUNCTIONS:
            yield call, f"{call[0]} builds a term, and belongs on the right-hand side"
    read = {call[0] for call in calls(premises)}
    if not read.isdisjoint(schema.NODE_FACTS) and not read.isdisjoint({*OPS, *schema.TENSOR_FACTS}):
        yield (
            premises,
            'a rule is about tensors or about e-nodes; match an e-node with (op n "Sin")',
        )
    bound = {word for call in calls(premises) for word in call[1:] if isinstance(word, str)}
    for action in actions:
        bound.update(word for word in action[1:2] if action[0] == "let" and isinstance(word, str))
        for call in calls(action):
            for word in call[1:]:
                if isinstance(word, str) and not is_literal(word) and word not in bound:
                    yield call, f"the variable {word} is in no premise"


def _names_in(call: Expr) -> Iterator[tuple[Expr, str, Collection[str]]]:
    """Its arguments that must be one of a few strings. Any other would just never match."""
    name, last = call[0], call[-1]
    if name == "Cast":
        yield last, "dtype", _DTYPE_NAMES
    elif name in ("=", "!=") and "dtype" in map(head, call[1:]):
        yield from ((word, "dtype", _DTYPE_NAMES) for word in call[1:])
    elif name == "op":
        yield last, "op", OPS
    elif name == "kind":
        yield last, "kind", [kind.value for kind in Kind]
    elif name == "operands" and len(call) > 2:
        yield call[2], "op", ("Add", "Mul")
    elif name == "by-law":
        yield call[1], "law", schema.LAWS
    elif name == "by-algorithm":
        yield call[1], "algorithm", schema.ALGORITHMS


def _spelled(name: str) -> str:
    if name not in OPS:
        return ""
    words = [*["tensor"] * schema.slots(name), *schema.attribute_sorts(name)]
    return f": ({name} {' '.join(words)}), with (Absent) for an omitted operand"
