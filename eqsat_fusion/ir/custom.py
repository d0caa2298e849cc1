"""`define_op`: enters a user's element-wise op or reduction in the op table."""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx.defs

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape, product, symbols
from eqsat_fusion.ir.ops import OPS, Kind, OpSpec
from eqsat_fusion.ir.ops.reductions import OVER_AXES, over_axes, reduced_type
from eqsat_fusion.ir.ops.spec import aligned
from eqsat_fusion.ir.scalar import ScalarFunction, text_of
from eqsat_fusion.ir.tensor import Tensor, copied, promoted
from eqsat_fusion.ir.types import (
    FLOAT64,
    FLOATS,
    INT64,
    Attrs,
    TensorType,
    broadcast_shapes,
    widened,
)
from eqsat_fusion.kernel import numpy_math
from eqsat_fusion.kernel.description import WHOLE, Description, Reducer, State, as_state, typed
from eqsat_fusion.kernel.interpreter import folded

# The rule language's own names, and the attributes that mean the same thing on every op.
_TAKEN_NAMES = ("Absent", "Ints", "Map", "Output", "Set", "String", "Tensor", "Unit", "Vec")
_TAKEN_ATTRIBUTES = (
    "axes", "axis", "direction", "groups", "keepdims", "kernel", "max", "min", "perm", "shape",
    "steps", "strides", "to", "value",
)  # fmt: skip
_ACCEPTED = {bool: (bool, np.bool_), int: Integral, float: Real, str: str}
# A `combine` that is one of these ops is exported as that reduction.
_REDUCTION_OF = {"Add": "ReduceSum", "Max": "ReduceMax", "Min": "ReduceMin"}

_definitions: list[Callable[[], Any]] = []


def definitions() -> tuple[Callable[[], Any], ...]:
    """Calls that define this process's own ops again, in another."""
    return tuple(_definitions)


def define_op(
    name: str,
    body: Callable[..., Any],
    *,
    start: Any = None,
    combine: Callable[..., Any] | None = None,
    finish: Callable[..., Any] | None = None,
    cycles: float | None = None,
) -> Callable[..., Tensor]:
    """Add an op, and return the function that applies it to tensors.

    `body` takes one element of each operand, and uses numbers, operators and the element-wise
    functions of `ef.ops`. With `start` and `combine(a, b)` the op is a reduction of the body's
    values, which may be tuples; `finish(state, count)` then gives the result. Parameters with
    defaults are attributes. `cycles` are one vector lane's, by default the sum over the ops used.
    """
    try:
        spec = _Definition(body, start, combine, finish).spec(name, cycles)
    except Error as error:
        raise Error(f"define_op({name!r}): {error}") from error.__cause__
    if name not in OPS:
        OPS[name] = spec
        parts = {"start": start, "combine": combine, "finish": finish, "cycles": cycles}
        _definitions.append(functools.partial(define_op, name, body, **parts))
    return functools.partial(_apply, name)


def _apply(name: str, /, *operands: Any, **attrs: Any) -> Tensor:
    spec, beside = OPS[name], promoted(*[x for x in operands if isinstance(x, Tensor)][:1])[0]
    first, *rest = (x if isinstance(x, Tensor) else promoted(beside, x)[1] for x in operands)
    for key in attrs.keys() & spec.defaults.keys() - {"axes"}:
        kind = type(spec.defaults[key])
        if not isinstance(attrs[key], _ACCEPTED[kind]):  # type: ignore[arg-type]
            raise Error(
                f"{name}: {key} is {attrs[key]!r}; give a value of the type {kind.__name__}"
            )
        attrs[key] = kind(attrs[key])
    if spec.kind is Kind.REDUCTION:
        widest = max((first, *rest), key=lambda x: x.ndim)
        attrs = {"axes": widest.axes(attrs.pop("axis", None)), "keepdims": False, **attrs}
    return first.apply(name, *rest, **attrs)


class _Definition:
    """Element-wise if `start` is empty."""

    def __init__(self, body: Any, start: Any, combine: Any, finish: Any) -> None:
        if (start is None) != (combine is None) or (finish and start is None):
            raise Error("a reduction needs both start and combine; an element-wise op, only a body")
        self.start = () if start is None else as_state(start)
        if start == () or not all(isinstance(number, Real) for number in self.start):
            raise Error(f"start is {start!r}; give a number, or a tuple of numbers")
        size = len(self.start)

        def state(values: State) -> Any:
            return values if isinstance(start, tuple) else values[0]

        self.body = ScalarFunction("body", body)
        self.functions = [self.body]
        if self.start:
            if finish is None and size > 1:
                raise Error(f"the state has {size} values; give finish(state, count) to make one")
            self.combine = ScalarFunction(
                "combine", combine, lambda v: (state(v[:size]), state(v[size:]))
            )
            self.finish = ScalarFunction(
                "finish", finish or (lambda s, _: s), lambda v: (state(v[:size]), v[size])
            )
            self.functions += [self.combine, self.finish]

    def spec(self, name: Any, cycles: Any) -> OpSpec:
        if not isinstance(name, str) or not re.fullmatch("[A-Z][A-Za-z0-9_]*", name):
            raise Error("a name is a capital letter and then letters, digits or _, as in 'Snake'")
        if name in _TAKEN_NAMES or onnx.defs.has(name) or (name in OPS and not OPS[name].digest):
            raise Error("ONNX, the op table or the rule language has that name; choose another")
        if cycles is not None and not (isinstance(cycles, Real) and 0 < float(cycles) < math.inf):
            raise Error(f"cycles is {cycles!r}; give a positive number")
        if not self.body.arity:
            raise Error("body takes no operand; give it one parameter without a default for each")
        defaults = self._defaults()
        attrs = Attrs(**defaults)
        try:
            traces = self._checked(attrs, FLOAT64)
        except Error as error:
            try:
                traces = self._checked(attrs, INT64)
            except Error:
                raise error from error.__cause__
        work = sum(node.spec.cycles for graph in traces[:2] for node in graph.live_nodes())
        cycles = float(cycles or max(work, 1))
        text = repr((defaults, self.start, cycles, *map(text_of, traces)))
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        if name in OPS and OPS[name].digest != digest:
            # Graphs, results and caches know an op by its name alone.
            raise Error("that name already has another definition; choose a new one, or restart")
        return OpSpec(
            name,
            Kind.REDUCTION if self.start else Kind.ELEMENTWISE,
            (self.body.arity, self.body.arity),
            self._infer,
            (OVER_AXES if self.start else {}) | defaults,
            self._describe,
            decompose=self._decompose,
            cycles=cycles,
            digest=digest,
        )

    def _defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        for key, value in (item for each in self.functions for item in each.defaults.items()):
            if key in _TAKEN_ATTRIBUTES:
                raise Error(f"the attribute name {key} has a fixed meaning; choose another")
            if type(value) not in _ACCEPTED:
                raise Error(f"the default of {key} is {value!r}; give a bool, int, float or str")
            if defaults.setdefault(key, value) != value:
                raise Error(f"the attribute {key} has two defaults; give it the same in each place")
        return defaults

    def _traces(self, attrs: Attrs, operands: Sequence[np.dtype]) -> list[Any]:
        """Of each function. The last gives the result."""
        traces, state = [self.body.trace(attrs, operands)], self.body.dtypes(attrs, *operands)
        if len(state) != (len(self.start) or 1):
            raise Error(f"body gives {len(state)} values, and must give {len(self.start) or 1}")
        if self.start:
            if (combined := self.combine.dtypes(attrs, *state, *state)) != state:
                listed = (", ".join(map(str, each)) for each in (combined, state))
                raise Error("combine gives ({}), and must give body's ({})".format(*listed))
            traces.append(self.combine.trace(attrs, (*state, *state)))
            traces.append(self.finish.trace(attrs, (*state, _count_dtype(state[0]))))
            if len(traces[-1].outputs) != 1:
                raise Error("finish must give one value")
        return traces

    def _checked(self, attrs: Attrs, dtype: np.dtype) -> list[Any]:
        """Tries the reducer's laws, without which each tiling would give its own value."""
        traces = self._traces(attrs, [dtype] * self.body.arity)
        if not self.start:
            return traces
        shape = (3, self.body.arity, 64)
        samples = np.random.default_rng(0).uniform(-3, 3, shape).astype(dtype)

        def combine(first: State, second: State) -> State:
            return self.combine(attrs, numpy_math, *first, *second)

        with np.errstate(all="ignore"):
            a, b, c = (self.body(attrs, numpy_math, *operands) for operands in samples)
            start = tuple(
                np.array(typed(n, x.dtype)).astype(x.dtype)
                for n, x in zip(self.start, a, strict=True)
            )
            laws = {
                "combine(start, a) must be a": (combine(start, a), a),
                "combine must be commutative": (combine(a, b), combine(b, a)),
                "combine must be associative": (
                    combine(combine(a, b), c),
                    combine(a, combine(b, c)),
                ),
            }
        is_finite = np.isfinite(np.broadcast_arrays(samples[0, 0], *a, *b, *c)).all(axis=0)
        for law, sides in laws.items():
            for left, right in zip(*sides, strict=True):
                if np.any(is_finite & ~np.isclose(left, right, 1e-4, 1e-6, equal_nan=True)):
                    raise Error(f"{law}, since targets combine in any order; on samples it is not")
        return traces

    def _infer(self, attrs: Attrs, *types: TensorType) -> TensorType:
        ((_, result),) = self._traces(attrs, [each.dtype for each in types])[-1].outputs
        whole = TensorType(broadcast_shapes(*(each.shape for each in types)), result.dtype)
        return reduced_type(attrs, whole) if self.start else whole

    def _describe(self, attrs: Attrs, output: Shape, *inputs: Shape) -> Description:
        body = functools.partial(self.body, attrs)
        if not self.start:
            return Description([aligned(output, x) for x in inputs], lambda *x: body(*x)[0])

        def finish(m: Any, state: State, count: int) -> Any:
            return self.finish(attrs, m, *state, m.constant(count, _count_dtype(state[0].dtype)))[0]

        reducer = Reducer(
            self.start,
            lambda m, a, b: self.combine(attrs, m, *a, *b),
            finish,
            functools.partial(self.body.dtypes, attrs),
        )
        shape = broadcast_shapes(*inputs)
        whole = over_axes(attrs, shape, body=body, reducer=reducer)
        maps = [
            [WHOLE if a.axis is None else whole.maps[0][a.axis] for a in aligned(shape, x)]
            for x in inputs
        ]
        return whole._replace(maps=maps)

    def _decompose(self, attrs: Attrs, *operands: Tensor) -> Tensor:
        result = self._infer(attrs, *(x.type for x in operands))
        shape = broadcast_shapes(*(x.shape for x in operands))
        terms = self.body.on_tensors(attrs, [x.astype(widened(x.dtype)) for x in operands])
        terms = tuple(x if x.shape == shape else x.apply("Expand", shape=shape) for x in terms)
        if self.start:
            extents = tuple(shape[axis] for axis in attrs["axes"])
            one = terms[0].graph.add_constant(
                None, copied(np.ones((), _count_dtype(terms[0].dtype)))
            )
            if symbols(extents):
                count = one.apply("Expand", shape=extents)
                count = count.apply("ReduceSum", axes=count.axes(None), keepdims=False)
            else:
                count = one.lift(product(extents))
            terms = self.finish.on_tensors(attrs, [*self._reduced(attrs, terms, extents), count])
        y = terms[0].astype(result.dtype)
        return y if y.shape == result.shape else y.apply("Expand", shape=result.shape)

    def _reduced(self, attrs: Attrs, terms: State, extents: Shape) -> State:
        """By ONNX's own reductions where `combine` is made of their ops, else by halves."""
        axes, trace = attrs["axes"], self.combine.trace(attrs, [x.dtype for x in terms * 2])
        ops = [
            _REDUCTION_OF.get(y.producer.op)
            for place, (_, y) in enumerate(trace.outputs)
            if y.producer and set(y.producer.inputs) == set(trace.inputs[place :: len(terms)])
        ]
        if len(ops) == len(terms) and all(ops):
            pairs = zip(terms, ops, strict=True)
            return tuple(x.apply(op, axes=axes, keepdims=attrs["keepdims"]) for x, op in pairs)
        if symbols(extents) or 0 in extents:
            raise Error(f"its combine needs axes of fixed sizes, 1 or more, not {list(extents)}")
        order = (*axes, *(axis for axis in range(terms[0].ndim) if axis not in axes))
        kept = reduced_type(attrs, terms[0].type).shape
        rows = tuple(x.transpose(order).reshape([product(extents), *kept]) for x in terms)
        return folded(lambda a, b: self.combine.on_tensors(attrs, [*a, *b]), rows)


def _count_dtype(first: np.dtype) -> np.dtype:
    return first if first in FLOATS else INT64
