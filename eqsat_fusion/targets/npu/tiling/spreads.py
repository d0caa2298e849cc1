"""Arithmetic on spreads: a plain number or truth value that all tilings share, or else an array.

Most terms of a prediction are a plain 0 or False, and skipping those spares the work on arrays.
"""

import functools
from typing import Any

import numpy as np
from numpy import ndarray


def is_zero(value: Any) -> bool:
    return type(value) is not ndarray and not value


def either(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition) is ndarray:
        return np.where(condition, yes, no)
    return yes if condition else no


def when(condition: Any, value: Any) -> Any:
    if type(condition) is not ndarray:
        return value if condition else 0
    return 0 if is_zero(value) else condition * value


def total(*terms: Any) -> Any:
    result = None
    for term in terms:
        if type(term) is ndarray or term:
            result = term if result is None else result + term
    return 0 if result is None else result


def most(*terms: Any) -> Any:
    present = [term for term in terms if type(term) is ndarray or term]
    return functools.reduce(np.maximum, present) if present else 0


def both(first: Any, second: Any) -> Any:
    if type(first) is not ndarray:
        return second if first else False
    return first & second if type(second) is ndarray else first if second else False


def any_of(*conditions: Any) -> Any:
    result: Any = False
    for condition in conditions:
        if type(condition) is ndarray:
            result = condition if result is False else result | condition
        elif condition:
            return True
    return result


def negated(condition: Any) -> Any:
    return ~condition if type(condition) is ndarray else not condition


def settled(condition: Any) -> Any:
    """A plain truth value, if all tilings agree on it."""
    if type(condition) is not ndarray:
        return bool(condition)
    count = np.count_nonzero(condition)
    return condition if 0 < count < len(condition) else bool(count)
