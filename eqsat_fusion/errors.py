"""The one exception that users can cause."""

import difflib
import importlib
import os
from collections.abc import Iterable
from numbers import Real
from types import ModuleType


class Error(Exception):
    """Bad input. The message names the cause and the way out."""


def unknown(what: str, name: object, choices: Iterable[str]) -> Error:
    """An error for a name outside `choices`, listing all of them or the closest few."""
    legal = list(choices)
    if not legal:
        return Error(f"unknown {what} {name!r}; there are none to choose from")
    if len(legal) <= 40:
        return Error(f"unknown {what} {name!r}; expected one of: {', '.join(legal)}")
    closest = difflib.get_close_matches(str(name), legal, n=5, cutoff=0)
    return Error(f"unknown {what} {name!r}; the closest of {len(legal)} are: {', '.join(closest)}")


def checked_seconds(limit: object) -> float:
    if not isinstance(limit, Real) or not float(limit) >= 0:
        raise Error(f"the time limit is {limit!r}; give a number of seconds, 0 or more")
    return float(limit)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    if module == "onnxruntime":  # which would otherwise report its use over the network
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs the package {module}, from the extra '{extra}' (eqsat-fusion[{extra}]); "
            f'in a checkout, run: pip install ".[{extra}]"'
        ) from error
