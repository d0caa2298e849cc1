"""Functions for the right-hand sides of rules. Each may refuse the match."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Call = TypeVar("Call", bound=Callable[..., Any])


class Function(NamedTuple):
    sorts: tuple[str, ...]
    call: Callable[..., Any]  # takes the terms, then the arguments


FUNCTIONS: dict[str, Function] = {}


def function(*sorts: str) -> Callable[[Call], Call]:
    """Offer a function to rules, under its name with hyphens."""

    def register(call: Call) -> Call:
        FUNCTIONS[call.__name__.replace("_", "-")] = Function(sorts, call)
        return call

    return register
