"""Checks of the arguments that users pass."""

import os
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.tensor import Tensor


def names(argument: str, given: Any) -> tuple[str, ...]:
    """One name or several, as text. A tensor stands for its name."""
    if given is None:
        return ()
    is_single = isinstance(given, str | os.PathLike | Tensor)
    items = list(given) if isinstance(given, Iterable) and not is_single else [given]
    if not all(isinstance(item, str | os.PathLike | Tensor) for item in items):
        raise Error(f"{argument} is {given!r}; give a list of names")
    return tuple(item.name if isinstance(item, Tensor) else os.fspath(item) for item in items)


def checked_count(argument: str, count: Any) -> int:
    if not isinstance(count, Integral) or int(count) < 0:
        raise Error(f"{argument} is {count!r}; give a whole number, 0 or more")
    return int(count)
