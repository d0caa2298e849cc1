"""The tables that rules see: one constructor for each op of the op table, and facts."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.types import FLOATS, Attrs, TensorType

TENSOR = "Tensor"
VARIADIC_SLOTS = 3  # a Concat of more parts is a leaf to the rules
FIRST_SYMBOL = -(1 << 60)  # symbolic sizes count down from here

PRELUDE = f"""
(sort {TENSOR}) (sort Ints (Vec i64))
(constructor term (i64) {TENSOR}) (constructor Absent () {TENSOR})
(function term-id ({TENSOR}) i64 :merge (min old new))
(function ints-at (i64) Ints :no-merge)
(function bool-at (i64) bool :no-merge) (set (bool-at 0) false) (set (bool-at 1) true)
(union (term 0) (Absent)) (set (term-id (Absent)) 0)
"""


class Table(NamedTuple):
    kind: str  # "constructor", "function" or "relation"
    columns: tuple[str, ...]  # a function's value comes last

    def declaration(self, name: str) -> str:
        if self.kind == "function":
            return f"(function {name} ({' '.join(self.columns[:-1])}) {self.columns[-1]} :no-merge)"
        result = TENSOR if self.kind == "constructor" else ""
        return f"({self.kind} {name} ({' '.join(self.columns)}) {result})"


def _relation(*columns: str) -> Table:
    return Table("relation", columns)


TENSOR_FACTS = {
    "shape": Table("function", (TENSOR, "Ints")),
    "rank": Table("function", (TENSOR, "i64")),
    "dtype": Table("function", (TENSOR, "String")),
    "size": Table("function", (TENSOR, "i64")),
    "tolerance": Table("function", (TENSOR, "f64")),
    "real": _relation(TENSOR),
    "constant": _relation(TENSOR),
    "variable": _relation(TENSOR),
    "scalar": _relation(TENSOR, "f64"),
    "elementwise": _relation(TENSOR, TENSOR),
    "extent": _relation(TENSOR, "Ints", "f64"),
    # These three hold of the ops as written, and of those that a law has made.
    "linear-op": _relation(TENSOR),
    "selecting-op": _relation(TENSOR),
    "repeating-op": _relation(TENSOR),
    # These two hold only once the other rules have nothing more to add.
    "settled": _relation(TENSOR),
    "unexplained": _relation(TENSOR),
}

# After saturation each e-node and each e-class has a number, and these facts hold of them.
NODE_FACTS = {
    "op": _relation("i64", "String"),
    "kind": _relation("i64", "String"),
    "reduces-axes": _relation("i64"),
    "produces": _relation("i64", "i64"),
    "reads": _relation("i64", "i64", "i64"),
    "feeds": _relation("i64", "i64", "i64"),
    "window": _relation("i64", "i64"),
    "channels": _relation("i64", "i64", "i64", "i64"),
    "positions": _relation("i64", "i64"),
}
LAWS = ("commute", "compose", "distribute", "select", "repeat", "factor", "rows", "grow")
ALGORITHMS = ("winograd", "strassen", "online-softmax", "masked-blocks")
FUSION_RESULTS = ("fusible", "paired", "by-algorithm")

_SORTS = {bool: "bool", int: "i64", float: "f64", str: "String"}
# Where the default does not tell the sort. Any other such attribute is a tuple of integers.
_ATTRIBUTE_SORTS = {
    "axis": "i64",
    "groups": "i64",
    "size": "i64",
    "to": "String",
    "direction": "String",
    "min": "f64",
    "max": "f64",
    "value": "f64",
}
AXIS_ATTRIBUTES = ("axis", "axes", "perm")
_UNBOUNDED = {"min": -math.inf, "max": math.inf}
_OF_THE_DTYPE = ("min", "max", "value")


def slots(op: str) -> int:
    return OPS[op].arity[1] or VARIADIC_SLOTS


@cache
def attribute_sorts(op: str) -> dict[str, str]:
    return {
        key: _ATTRIBUTE_SORTS.get(key) or _SORTS.get(type(default), "Ints")
        for key, default in OPS[op].defaults.items()
    }


def table(name: str) -> Table | None:
    if name in OPS:
        return Table("constructor", (*[TENSOR] * slots(name), *attribute_sorts(name).values()))
    return TENSOR_FACTS.get(name) or NODE_FACTS.get(name)


class Codec:
    """Attributes as egglog's values, and back."""

    def __init__(self) -> None:
        self._codes: dict[Symbolic, int] = {}
        self._symbols: list[Symbolic] = []

    def code(self, dim: Any) -> int:
        if not isinstance(dim, Symbolic):
            return dim
        if dim not in self._codes:
            self._codes[dim] = FIRST_SYMBOL - len(self._symbols)
            self._symbols.append(dim)
        return self._codes[dim]

    def dim(self, code: int) -> Any:
        place = FIRST_SYMBOL - code
        return self._symbols[place] if 0 <= place < len(self._symbols) else code

    def encode(self, op: str, attrs: Attrs) -> list[Any] | None:
        """None where egglog would take two different attributes for the same."""
        values: list[Any] = []
        for key, sort in attribute_sorts(op).items():
            value = attrs[key]
            if sort == "Ints":
                value = tuple(map(self.code, value))
                if not all(isinstance(item, int | np.integer) for item in value):
                    return None
            elif sort == "f64":
                given = _UNBOUNDED[key] if value is None else value
                value = float(given)
                if value != given or is_negative_zero(value):
                    return None
            elif sort == "String" and not value.isidentifier():
                return None
            values.append(self.code(value))
        return values


def is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def attributes(op: str, values: Sequence[Any], x: TensorType) -> Attrs:
    """The attributes that a rule gave by position, for an op whose first operand is x."""
    attrs = dict(zip(attribute_sorts(op), values, strict=True))
    for key in _OF_THE_DTYPE:
        if key in attrs:
            if attrs[key] == _UNBOUNDED.get(key):
                attrs[key] = None
            elif x.dtype not in FLOATS:
                attrs[key] = int(attrs[key])
    return Attrs(**from_the_front(attrs, x.rank))


def from_the_front(attrs: dict[str, Any], rank: int) -> dict[str, Any]:
    """The attributes with negative axes counted as the op table has them."""

    def counted(axis: int) -> int:
        return axis + rank if -rank <= axis < 0 else axis

    forms = {
        "axis": counted,
        "axes": lambda axes: tuple(sorted(map(counted, axes))),
        "perm": lambda axes: tuple(map(counted, axes)),
    }
    return attrs | {key: forms[key](attrs[key]) for key in AXIS_ATTRIBUTES if key in attrs}
