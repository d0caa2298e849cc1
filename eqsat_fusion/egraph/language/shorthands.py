"""Two ways to write several rules as one form."""

import itertools
from collections.abc import Iterator

from eqsat_fusion.egraph.language.sexpr import Expr, SExpr, calls, head
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.ops import OPS

RULES = ("rule", "rewrite", "birewrite")
MAX_CHOICES = 256


def written_out(form: SExpr, path: str) -> Iterator[SExpr]:
    """The rules of a `group`, each with its options; and a rule once for each op of an `A|B`."""
    if head(form) == "group":
        if len(form) < 6 or any(head(rule) not in RULES for rule in form[5:]):
            raise Error(
                f'{path}:{form.line}: expected (group :name "a-name" :ruleset a-label rule…)'
            )
        for rule in form[5:]:
            rule.extend(form[1:5])
            yield from written_out(rule, path)
        return
    heads = dict.fromkeys(call[0] for call in calls(form) if head(form) in RULES)
    sets = [word for word in heads if "|" in word and word.split("|")[0] in OPS]
    for count, ops in enumerate(itertools.product(*(word.split("|") for word in sets))):
        if count == MAX_CHOICES:
            raise Error(f"{path}:{form.line}: this stands for over {count} rules; split it")
        chosen = dict(zip(sets, ops, strict=True))
        yield renamed(form, chosen | {f'"{word}"': f'"{op}"' for word, op in chosen.items()})


def renamed(expr: Expr, words: dict[str, str]) -> Expr:
    if isinstance(expr, str):
        return words.get(expr, expr)
    if not words:
        return expr
    copy = SExpr(renamed(item, words) for item in expr)
    copy.line = expr.line
    return copy
