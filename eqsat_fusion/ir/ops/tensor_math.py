"""Some primitives of kernel/numpy_math.py as ops on tensors, to write a body out as a graph."""

import operator
from typing import Any

erf, exp, log, rint, sqrt, tanh = (
    operator.methodcaller("apply", op) for op in ("Erf", "Exp", "Log", "Round", "Sqrt", "Tanh")
)


def maximum(x: Any, y: Any) -> Any:
    return x.apply("Max", y)


def minimum(x: Any, y: Any) -> Any:
    return x.apply("Min", y)


def where(condition: Any, x: Any, y: Any) -> Any:
    return condition.apply("Where", x, x.lift(y))
