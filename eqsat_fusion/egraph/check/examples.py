"""The small graphs that rule files give as tests."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eqsat_fusion.egraph.dialect.schema import from_the_front
from eqsat_fusion.egraph.language.sexpr import Expr, SExpr, calls, head, is_number
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.ops.spec import REQUIRED
from eqsat_fusion.ir.tensor import Tensor, as_dtype
from eqsat_fusion.ir.types import FLOATS

DEFAULT_SHAPE = (2, 4, 8)  # of an input that is not declared
MAX_ELEMENTS = 1 << 20
LEAVES = ("input", "weights", "filled")
# What the `weights` of an example are multiplied by, at random, in each of its variants.
FACTORS: tuple[tuple[float, ...], ...] = ((1,), (-1, -1, 1), (0, 1, -1), (1e6, -1e6), (1e-8,))


class Example(NamedTuple):
    rule: str
    must_fire: bool | None  # None for a generated example, which may do either
    graph: Graph
    where: str


def read_examples(form: SExpr, path: str) -> list[Example]:
    """The example as it is written, then with other values in its weights."""
    where = f"{path}:{form.line}"
    if len(form) < 3 or not isinstance(form[1], str) or not form[1].startswith('"'):
        raise Error(f'{where}: expected ({form[0]} "a-rule" expression…)')
    try:
        graph, *others = variants(form[2:])
    except Error as error:
        raise Error(f"{where}: {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise Error(f"{where}: a size or an attribute is of the wrong kind ({error})") from None
    first = Example(form[1][1:-1], form[0] == "example", graph, where)
    others = others if first.must_fire else []
    return [first, *(first._replace(must_fire=None, graph=other) for other in others)]


def variants(forms: list[Expr]) -> list[Graph]:
    """The graph with positive weights and, if it has any, negative, zero, huge and tiny ones."""
    has_weights = any(call[0] == "weights" for call in calls(list(forms)))
    return [graph_of(forms, factors) for factors in (FACTORS if has_weights else FACTORS[:1])]


def graph_of(forms: list[Expr], factors: tuple[float, ...] = FACTORS[0]) -> Graph:
    """Each form is `(let name expression)`, or an expression that is an output."""
    builder = _Builder(factors)
    for form in forms:
        if head(form) == "let" and len(form) == 3:
            builder.names[form[1]] = builder.tensor(form[2], form[1])
        else:
            builder.graph.output(f"output{len(builder.graph.outputs)}", builder.tensor(form))
    return builder.graph


class _Builder:
    def __init__(self, factors: tuple[float, ...]) -> None:
        self.graph, self._factors = Graph(), factors
        self.names: dict[str, Tensor] = {}
        self._random = np.random.default_rng(0)

    def tensor(self, expr: Expr, name: str | None = None) -> Tensor:
        if isinstance(expr, str):
            if expr not in self.names:
                self.names[expr] = self.graph.input(expr, DEFAULT_SHAPE)
            return self.names[expr]
        op = head(expr)
        if op in LEAVES:
            return self._leaf(op, expr[1:], name)
        if op not in OPS:
            raise unknown("op", op, (*OPS, *LEAVES))
        count = next((i for i, item in enumerate(expr) if item[:1] == ":"), len(expr))
        built = [None if _is_scalar(item) else self.tensor(item) for item in expr[1:count]]
        # By name: the table does not say that Where's first operand has a dtype of its own.
        like = next((tensor for tensor in built[op == "Where" :] if tensor is not None), None)
        if like is None:
            raise Error(f"{op} needs an operand that is not a number")
        operands = [
            like.lift(_value(item)) if tensor is None else tensor
            for tensor, item in zip(built, expr[1:count], strict=True)
        ]
        pairs = zip(expr[count::2], expr[count + 1 :: 2], strict=True)
        given = {key[1:]: _value(value) for key, value in pairs}
        given = from_the_front(given, operands[0].ndim)
        return self.graph.add(op, operands, _usual_attributes(op, operands[0]) | given)

    def _leaf(self, kind: str, words: list[Expr], name: str | None) -> Tensor:
        fill = _value(words[0]) if kind == "filled" else None
        words = words[kind == "filled" :]
        has_dtype = bool(words) and not is_number(words[0])
        dtype = as_dtype(words[0] if has_dtype else "float32")
        shape = tuple(map(int, words[has_dtype:]))
        if np.prod(shape, dtype=float) > MAX_ELEMENTS:
            raise Error(f"a tensor of an example holds at most {MAX_ELEMENTS} elements")
        if kind == "input":
            return self.graph.input(name or f"input{len(self.graph.inputs)}", shape, dtype)
        if fill is None:
            low, high = (1, 9) if dtype.kind in "iu" else (0.5, 1.5)
            fill = self._random.uniform(low, high, shape) * self._factor(shape, dtype)
        return self.graph.add_constant(name, Constant.of(np.full(shape, fill).astype(dtype)))

    def _factor(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The first element gets the first factor, so that a scalar is varied too."""
        factors = np.random.default_rng(len(self.graph.tensors)).choice(self._factors, shape)
        factors = np.array(factors, np.float64)
        factors.flat[:1] = self._factors[0]
        if dtype in FLOATS:
            largest = float(ml_dtypes.finfo(dtype).max) / 2
            return factors.clip(-largest, largest)
        # An integer may be a divisor or an index, so only its sign varies.
        return np.where((factors < 0) & (dtype.kind == "i"), -1, 1)


def _is_scalar(expr: Expr) -> bool:
    return is_number(expr) or expr in ("inf", "-inf")


def _value(expr: Expr) -> Any:
    if isinstance(expr, list):
        return tuple(map(_value, expr[head(expr) == "vec-of" :]))
    if _is_scalar(expr):
        return int(expr) if expr.lstrip("-").isdigit() else float(expr)
    return {"true": True, "false": False}.get(expr, expr.strip('"'))


def _usual_attributes(op: str, x: Tensor) -> dict[str, Any]:
    """For what an example leaves out: the last axis, and windows that move by one with no pads."""
    spatial = x.ndim - 2
    usual = {
        "axes": (x.ndim - 1,),
        "axis": x.ndim - 1,
        "perm": (*range(spatial), x.ndim - 1, x.ndim - 2),
        "shape": (x.type.size,),
        "to": "float16",
        "groups": 2,
        "kernel": (2,) * spatial,
        **dict.fromkeys(("strides", "dilations"), (1,) * spatial),
        **dict.fromkeys(("before", "after"), (1,) * x.ndim if op == "Pad" else (0,) * spatial),
    }
    return {key: usual[key] for key in usual if OPS[op].defaults.get(key) is REQUIRED}
