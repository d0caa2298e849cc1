"""S-expressions that remember their lines."""

import re
from typing import Any, TypeAlias

from eqsat_fusion.errors import Error

MAX_DEPTH = 100
_TOKEN = re.compile(r'\n|;[^\n]*|"(?:[^"\\\n]|\\.)*"|[()"]|[^\s()";]+')
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[-+]?\d+)?")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212]?\.?\d")

Expr: TypeAlias = Any  # an atom, as a string, or a list of expressions


class SExpr(list[Expr]):
    """A list as it was read."""

    line = 0


def parse(text: str, path: str) -> list[SExpr]:
    stack, line = [SExpr()], 1
    for token in _TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token == "(":
            stack.append(SExpr())
            stack[-1].line = line
            if len(stack) > MAX_DEPTH:
                raise Error(f"{path}:{line}: forms nest over {MAX_DEPTH} deep; split the rule")
        elif token == ")":
            if len(stack) == 1:
                raise Error(f"{path}:{line}: this ')' closes nothing; remove it")
            closed = stack.pop()
            stack[-1].append(closed)
        elif token == '"':
            raise Error(f"{path}:{line}: a string is not closed; end it on the same line")
        elif not token.startswith(";"):
            if len(stack) == 1:
                raise Error(f"{path}:{line}: {token!r} stands outside any form; comment with ';'")
            stack[-1].append(_atom(token, path, line))
    if len(stack) > 1:
        raise Error(f"{path}:{stack[1].line}: this '(' is never closed; add a ')'")
    return stack[0]


def _atom(token: str, path: str, line: int) -> str:
    """Numbers in egglog's spelling. It would take .5 or 1/2 for a variable, which matches all."""
    if not _LIKE_A_NUMBER.match(token) or is_number(token):
        return token
    try:
        return repr(float(token))
    except ValueError:
        raise Error(f"{path}:{line}: {token!r} is not a number, like -0.5 or 1e-3") from None


def render(expr: Expr) -> str:
    return expr if isinstance(expr, str) else f"({' '.join(map(render, expr))})"


def head(expr: Expr) -> str | None:
    """The name that a call applies."""
    return expr[0] if isinstance(expr, list) and expr and isinstance(expr[0], str) else None


def calls(expr: Expr) -> list[Any]:
    """Every call in the expression, outermost first."""
    lists = [expr] if isinstance(expr, list) else []
    for outer in lists:
        lists += [item for item in outer if isinstance(item, list)]
    return [each for each in lists if each and isinstance(each[0], str)]


def substitute(expr: Expr, bound: dict[str, Expr]) -> Expr:
    if isinstance(expr, str):
        return bound.get(expr, expr)
    return [*expr[:1], *(substitute(item, bound) for item in expr[1:])]


def is_number(expr: Expr) -> bool:
    return isinstance(expr, str) and bool(_NUMBER.fullmatch(expr))


def is_literal(atom: str) -> bool:
    return (
        atom.startswith('"') or atom in ("true", "false", "inf", "-inf", "NaN") or is_number(atom)
    )
