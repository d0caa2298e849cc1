"""A value in a graph, with numpy's operators, broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, exact_quotient, product
from eqsat_fusion.ir.types import BOOL, DTYPES, FLOAT64, FLOATS, NARROW, TensorType

_VALUES = int | float | list | tuple | np.ndarray | np.generic


def as_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype) in (*DTYPES, *NARROW):
            return np.dtype(dtype)
    except TypeError:
        pass
    raise unknown("dtype", dtype, map(str, (*DTYPES, *NARROW)))


def copied(value: Any) -> Constant:
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise Error(f"a constant must be a regular array: {error}") from None
    as_dtype(array.dtype)
    return Constant.of(array)


def whole_numbers(what: str, given: Any) -> tuple[Any, ...]:
    """One whole number or a sequence of them, as Python's own. Symbolic sizes pass."""
    items = list(given) if isinstance(given, tuple | list | range) else np.ravel(given).tolist()
    if not all(isinstance(item, Integral | Symbolic) for item in items):
        raise Error(f"{what} is {given!r}; give whole numbers")
    return tuple(item if isinstance(item, Symbolic) else int(item) for item in items)


def _operator(op: str, reflected: bool = False, on_bool: str | None = None) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Tensor:
        left, right = promoted(*((other, self) if reflected else (self, other)))
        return left.apply(on_bool if on_bool and left.dtype == BOOL else op, right)

    return method


class Tensor:
    __slots__ = ("constant", "graph", "is_anonymous", "name", "producer", "type")
    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, graph: Any, name: str, tensor_type: TensorType, is_anonymous: bool) -> None:
        self.graph = graph
        self.name = name
        self.type = tensor_type
        self.is_anonymous = is_anonymous
        self.producer: Any = None  # the Node, unless this is an input or a constant
        self.constant: Constant | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.rank

    def __repr__(self) -> str:
        return f"<{self.name}: {self.type}>"

    def __bool__(self) -> bool:
        raise Error(f"{self.name!r} has no truth value while a graph is built; use ef.ops.where")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise Error(f"{self.name!r} has no values while a graph is built; use ef.ops, not numpy")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise Error(f"{self!r} has no first axis of a known size")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def named(self, name: str) -> Tensor:
        """Name this tensor, for `keep`, `inline` and `explain`."""
        self.graph.alias(name, self)
        return self

    def apply(self, op: str, *operands: Any, **attrs: Any) -> Tensor:
        """An op of the table on this tensor. Plain numbers and arrays take its dtype."""
        return self.graph.add(op, [self, *(self.lift(operand) for operand in operands)], attrs)

    def lift(self, value: Any) -> Tensor:
        """`value` as a tensor of the same graph; a constant of this dtype if it is not one yet."""
        if isinstance(value, Tensor):
            return value
        if value is None:
            raise Error(f"None cannot be an operand beside {self!r}; give a tensor or a number")
        try:
            array = np.array(value, self.dtype, order="C")
        except (TypeError, ValueError, OverflowError) as error:
            raise Error(f"{value!r} cannot be an operand beside {self!r}: {error}") from None
        return self.graph.add_constant(None, Constant.of(array))

    def astype(self, dtype: Any) -> Tensor:
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else self.apply("Cast", to=dtype.name)

    def reshape(self, *shape: Any) -> Tensor:
        dims = list(whole_numbers("the shape", shape[0] if len(shape) == 1 else shape))
        if dims.count(-1) == 1:
            rest = exact_quotient(product(self.shape), -product(dims))
            dims[dims.index(-1)] = -1 if rest is None else rest
        return self if tuple(dims) == self.shape else self.apply("Reshape", shape=tuple(dims))

    def transpose(self, *axes: Any) -> Tensor:
        perm = whole_numbers("the order of axes", axes[0] if len(axes) == 1 else axes)
        return self.apply("Transpose", perm=tuple(map(self.axis, perm or range(self.ndim)[::-1])))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not isinstance(axis, Integral) or not -self.ndim <= axis < self.ndim:
            raise Error(f"{self!r} has no axis {axis!r}")
        return int(axis) % self.ndim

    def axes(self, axes: Any) -> tuple[int, ...]:
        """One axis or several, in order and counted from the front; all for None."""
        listed = range(self.ndim) if axes is None else whole_numbers("the axis", axes)
        return tuple(sorted(map(self.axis, listed)))

    def __getitem__(self, index: Any) -> Tensor:
        """Integers, slices, None and an ellipsis, as in numpy."""
        items = list(index) if isinstance(index, tuple) else [index]
        missing = self.ndim - sum(item is not None and item is not ... for item in items)
        if missing < 0 or sum(item is ... for item in items) > 1:
            raise Error(f"{index!r} indexes more axes than {self!r} has")
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * missing
        ranges: list[tuple[int, Dim, int]] = []
        shape: list[Dim] = []
        for item in items:
            if item is not None:
                ranges.append(_index_range(item, self.shape[len(ranges)]))
            if item is None or isinstance(item, slice):
                shape.append(1 if item is None else ranges[-1][1])
        starts, sizes, steps = (tuple(entry[i] for entry in ranges) for i in range(3))
        untouched = sizes == self.shape and all(step == 1 for step in steps)
        part = self if untouched else self.apply("Slice", starts=starts, sizes=sizes, steps=steps)
        return part.reshape(shape)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = __rand__ = _operator("BitwiseAnd", on_bool="And")
    __or__ = __ror__ = _operator("BitwiseOr", on_bool="Or")
    __xor__ = __rxor__ = _operator("BitwiseXor", on_bool="Xor")

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Tensor):
            return _Comparison(self, other, is_negated=False)
        return _equal(self, other) if isinstance(other, _VALUES) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        if isinstance(other, Tensor):
            return _Comparison(self, other, is_negated=True)
        return ~_equal(self, other) if isinstance(other, _VALUES) else NotImplemented

    __hash__ = object.__hash__

    def __truediv__(self, other: Any) -> Tensor:
        return _true_divide(*promoted(self, other))

    def __rtruediv__(self, other: Any) -> Tensor:
        return _true_divide(*promoted(other, self))

    def __floordiv__(self, other: Any) -> Tensor:
        left, right = promoted(self, other)
        if left.dtype in FLOATS:
            # As numpy does it: the floor of a rounded quotient can be one too high.
            whole = ((left - left % right) / right).apply("Round")
            return (right == 0).apply("Where", left / right, whole)
        # Div truncates, which is the floor only for what is not negative.
        return (left if left.dtype.kind == "u" else left - left % right).apply("Div", right)

    def __mod__(self, other: Any) -> Tensor:
        left, right = promoted(self, other)
        if left.dtype not in FLOATS:
            return left.apply("Mod", right)
        rest = left.apply("Mod", right, fmod=1)  # has the dividend's sign; numpy's, the divisor's
        is_opposite = rest.apply("Sign") * right.apply("Sign") < 0
        return is_opposite.apply("Where", rest + right, rest)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return promoted(other, self)[0] // self

    def __rmod__(self, other: Any) -> Tensor:
        return promoted(other, self)[0] % self

    def __lshift__(self, other: Any) -> Tensor:
        return self.apply("BitShift", other, direction="LEFT")

    def __rshift__(self, other: Any) -> Tensor:
        return self.apply("BitShift", other, direction="RIGHT")

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __invert__(self) -> Tensor:
        return self.apply("Not" if self.dtype == BOOL else "BitwiseNot")


_equal = _operator("Equal")


class _Comparison(Tensor):
    """`a == b` or `a != b` on two tensors. It enters the graph when it is first used as a tensor.

    Its truth value tests identity, so that tensors can be looked for in lists.
    """

    __slots__ = ("_is_negated", "_left", "_right")

    def __init__(self, left: Tensor, right: Tensor, is_negated: bool) -> None:
        self._left, self._right, self._is_negated = left, right, is_negated

    def __bool__(self) -> bool:
        return (self._left is self._right) != self._is_negated

    def __getattr__(self, slot: str) -> Any:
        if slot not in Tensor.__slots__:
            raise AttributeError(slot)
        built = _equal(self._left, self._right)
        built = ~built if self._is_negated else built
        for each in Tensor.__slots__:
            setattr(self, each, getattr(built, each))
        self.producer.outputs, self.graph.tensors[self.name] = (self,), self
        return getattr(self, slot)


def _index_range(item: Any, size: Dim) -> tuple[int, Dim, int]:
    if isinstance(item, slice) and item == slice(None):
        return 0, size, 1
    if isinstance(size, Symbolic):
        raise Error(f"an axis of symbolic size {size} can only be indexed with ':'")
    if isinstance(item, bool | np.bool_):
        raise Error(f"{item!r} cannot index an axis; use a whole number or a slice")
    try:
        chosen = range(size)[item]
    except (IndexError, TypeError, ValueError) as error:
        raise Error(f"{item!r} cannot index an axis of size {size}: {error}") from None
    if isinstance(chosen, int):
        return chosen, 1, 1
    return (chosen.start, len(chosen), chosen.step) if chosen else (0, 0, 1)


def promoted(*operands: Any) -> list[Tensor]:
    """The operands as tensors of one dtype. Numbers and arrays never widen a float tensor."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        raise Error("an op needs a tensor among its operands; make one with graph.constant")
    deciding: list[Any] = [tensor.dtype for tensor in tensors]
    try:
        if not any(dtype in FLOATS for dtype in deciding):
            values = [operand for operand in operands if isinstance(operand, _VALUES)]
            deciding += [np.asarray(v) if isinstance(v, list | tuple) else v for v in values]
        dtype = np.result_type(*deciding)
    except (TypeError, ValueError):
        raise Error(f"{operands} have no common dtype; convert one with astype") from None
    cast = {tensor: tensor.astype(dtype) for tensor in tensors}
    return [cast[o] if isinstance(o, Tensor) else cast[tensors[0]].lift(o) for o in operands]


def _true_divide(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype not in FLOATS:
        left, right = left.astype(FLOAT64), right.astype(FLOAT64)
    return left.apply("Div", right)
