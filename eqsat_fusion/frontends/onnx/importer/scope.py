"""The state of an import: one scope for each graph, and one site for the node in hand."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.importer.folding import (
    MAX_SIZES,
    Folder,
    has_symbols,
    is_unwieldy,
    on_sizes,
)
from eqsat_fusion.frontends.onnx.importer.ratios import as_ratios, on_ratios
from eqsat_fusion.frontends.onnx.protos import attributes
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Symbolic, symbol, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, INT64, Attrs, TensorType

# The usual reasons for which a node stays opaque.
NOT_IN_TABLE = "it is not in the op table"
AT_RUN_TIME = "a size or a setting is known only when it runs"
SYMBOLIC = "it depends on a symbolic size"
DISPUTED = "runtimes disagree on what these attributes mean"


class Inexpressible(Exception):
    """The table cannot say exactly what this node does. Its outputs' types may still be known."""

    def __init__(self, reason: str, *types: TensorType) -> None:
        self.reason, self.types = reason, types


@dataclass(eq=False)
class Import:
    """What all scopes of one import share."""

    model: Model
    sizes: dict[str, int]
    input_symbols: set[str]
    is_export: bool = False  # quantised and fused ops then stay opaque, to be written as they were
    is_native: bool = False  # for kernels that take sizes when they run; no export holds Iota
    folder: Folder = field(default_factory=Folder)
    folded: dict[Hashable, Constant] = field(default_factory=dict)
    symbolic_values: dict[Tensor, np.ndarray] = field(default_factory=dict)
    ratios: dict[Tensor, np.ndarray] = field(default_factory=dict)  # the same, of floats
    container_types: dict[Tensor, TypeProto] = field(default_factory=dict)
    nodes_read: int = 0
    _counter: itertools.count[int] = field(default_factory=itertools.count)

    def unknown_size(self, *_: Any) -> Symbolic:
        """A new symbol, for a size that only running the model reveals."""
        names = (f"unknown:{number}" for number in self._counter)
        return symbol(next(name for name in names if name not in self.input_symbols))

    def note_container(self, tensor: Tensor | None, proto: TypeProto | None) -> None:
        """Keep the type of a value that is no tensor, such as a sequence."""
        if tensor is not None and proto and proto.WhichOneof("value") not in (None, "tensor_type"):
            self.container_types[tensor] = proto


class Scope:
    """The names of one ONNX graph. A branch that is inlined shares its parent's `graph`."""

    def __init__(self, run: Import, graph: Graph, is_speculative: bool = False) -> None:
        self.run = run
        self.graph = graph
        # A body may never run at these sizes, so shapes that do not fit there are no error.
        self.is_speculative = is_speculative
        self.tensors: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self.reserved: set[str] = set()  # the file's names, which made-up ones must avoid
        self.outer_names: set[str] = set()  # of the scopes that share `graph`; never taken here
        self.declared: dict[str, TypeProto] = {}
        self.shared: dict[Any, Sequence[Tensor]] = {}  # results that equal nodes can reuse
        self.nonnegative: set[Dim] = set()  # or a window of this graph would not fit its input

    def fresh(self, stem: str) -> str:
        names = (f"{stem}#{number}" for number in itertools.count(1))
        return next(n for n in names if n not in self.reserved and n not in self.graph.tensors)

    def add_constant(self, name: str, constant: Constant) -> None:
        own = self.fresh(name) if name in self.outer_names else name
        self.tensors[name] = self.graph.add_constant(own, constant)

    def lookup(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise Error(f"nothing defines {name!r}: it is no input, initializer or node's output")
        return self.tensors[name]


def short_constant(tensor: Tensor) -> np.ndarray | None:
    """Its value, if it is a constant that is at hand and short enough to be a list of sizes."""
    if tensor.constant and not tensor.constant.absence and tensor.type.size <= MAX_SIZES:
        return np.asarray(tensor.constant.value())
    return None


def _only_element(x: Tensor) -> Tensor | None:
    """The constant of one element that x is, or is an Expand of."""
    if x.producer is not None and x.producer.op == "Expand" and x.producer.foreign is None:
        x = x.producer.inputs[0]
    return x if x.constant is not None and x.type.size == 1 else None


class Site:
    """One ONNX node while it is converted. Omitted inputs are None."""

    def __init__(self, scope: Scope, proto: NodeProto, name: str) -> None:
        self.scope = scope
        self.run = scope.run
        self.proto = proto
        self.name = name
        self.op = proto.op_type
        self.opset = scope.run.model.opsets.get("", 0)
        self.inputs = [scope.lookup(name) if name else None for name in proto.input]
        self.operands = [tensor for tensor in self.inputs if tensor is not None]
        self.attrs = attributes(proto)
        self.made: list[Tensor] = []
        self._stem = next(filter(None, proto.output), name)
        self._nodes = 0

    @property
    def x(self) -> Tensor:
        return self.operands[0]

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise Inexpressible(reason)

    def only_first_output_is_used(self) -> bool:
        return self.scope.used.isdisjoint(self.proto.output[1:])

    def values(self, tensor: Tensor) -> np.ndarray | None:
        """A short tensor's numbers and symbolic sizes, if they are known."""
        if (value := short_constant(tensor)) is not None:
            return value.astype(object)
        return self.run.symbolic_values.get(tensor)

    def sizes(self, index: int, attribute: str = "") -> tuple[Any, ...] | None:
        """A list that is an attribute in older opsets and an input in newer; None if omitted."""
        tensor = self.input(index)
        if tensor is None:
            return self.attrs.get(attribute)
        values = self.values(tensor) if tensor.constant is None else tensor.constant.value()
        if values is None:
            raise Inexpressible(AT_RUN_TIME)
        return tuple(values.ravel().tolist())

    def numbers(self, index: int, attribute: str = "") -> tuple[Any, ...] | None:
        values = self.sizes(index, attribute)
        self.require(Symbolic not in map(type, values or ()), SYMBOLIC)
        return values

    def number(self, index: int, attribute: str = "") -> Any:
        """One constant number, from an input or an attribute; None if omitted."""
        if self.input(index) is None:
            return self.attrs.get(attribute)
        values = self.numbers(index) or ()
        self.require(len(values) == 1, "a setting has several values")
        return values[0]

    def axes(self, axes: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        rank = self.x.ndim if rank is None else rank
        if any(not -rank <= axis < rank for axis in axes):
            raise Error(f"the axes {list(axes)} do not fit a tensor of rank {rank}")
        return tuple(axis % rank for axis in axes)

    def tensor_name(self) -> str:
        return self.scope.fresh(f"{self._stem}#{len(self.made)}" if self.made else self._stem)

    def node_name(self) -> str:
        self._nodes += 1
        return self.name if self._nodes == 1 else f"{self.name}#{self._nodes}"

    def constant(self, value: Constant | np.ndarray) -> Tensor:
        constant = value if isinstance(value, Constant) else Constant.of(value)
        self.made.append(self.scope.graph.add_constant(self.tensor_name(), constant))
        return self.made[-1]

    def add(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """An op of the table, folded if its value is known."""
        complete = OPS[op].attrs(attrs)
        result = OPS[op].result_type(complete, [tensor.type for tensor in inputs])
        if not result.is_static:
            self.require(
                not any(map(is_unwieldy, result.shape)), "its sizes are too long to follow"
            )
            # A size that data decides is known only downstream of the node that revealed it.
            reachable = self.run.input_symbols | symbols(tuple(t.shape for t in inputs))
            if not (self.run.is_native or symbols(tuple(complete.values())) <= reachable):
                raise Inexpressible(AT_RUN_TIME, result)
        constants = [tensor.constant for tensor in inputs if tensor.constant is not None]
        if len(constants) == len(inputs) and not symbols(tuple(complete.values())):
            folded = self.run.folder.table_op(op, complete, constants)
            if folded is not None:
                return self.constant(folded)
        append = functools.partial(self._append, op, inputs, complete)
        for follow in (self._uniform, self._in_floats) if self.run.is_native else ():
            if (followed := follow(op, complete, inputs, result)) is not None:
                return followed
        if any(tensor in self.run.symbolic_values for tensor in inputs):
            arrays = [array for array in map(self.values, inputs) if array is not None]
            if len(arrays) == len(inputs) and not symbols(tuple(complete.values())):
                values = on_sizes(op, complete, arrays, result, self.scope.nonnegative)
                if values is not None:
                    return self.known(values, result.dtype, append)
        return append()

    def ratios(self, tensor: Tensor) -> np.ndarray | None:
        """A short tensor's numbers and sizes as ratios, if they are known."""
        values = None if tensor in self.run.ratios else self.values(tensor)
        return self.run.ratios.get(tensor) if values is None else as_ratios(values)

    def _uniform(
        self, op: str, attrs: Attrs, inputs: Sequence[Tensor], result: TensorType
    ) -> Tensor | None:
        """The op's result as one number expanded, if its operands are that: a mask of ones."""
        spec, numbers = OPS[op], [x for x in map(_only_element, inputs) if x is not None]
        is_pointwise = spec.kind is Kind.ELEMENTWISE and not spec.is_quantised
        if len(numbers) < len(inputs) or not (is_pointwise or spec.kind is Kind.VIEW):
            return None
        if all(x.constant is not None for x in inputs):
            return None
        scalars = [self.reshaped(x, ()) for x in numbers]
        value = self.add(op, *scalars, **attrs) if is_pointwise else scalars[0]
        return self.add("Expand", value, shape=result.shape)

    def _in_floats(
        self, op: str, attrs: Attrs, inputs: Sequence[Tensor], result: TensorType
    ) -> Tensor | None:
        """The op's result, if it computes with sizes in floating point."""
        is_entering = op == "Cast" and inputs[0] in self.run.symbolic_values
        if not (is_entering and result.dtype in FLOATS) and self.run.ratios.keys().isdisjoint(
            inputs
        ):
            return None
        arrays = [array for array in map(self.ratios, inputs) if array is not None]
        values = on_ratios(op, attrs, arrays, result) if len(arrays) == len(inputs) else None
        if values is None:
            return None
        append = functools.partial(self._append, op, inputs, attrs)
        if result.dtype not in FLOATS:
            return self.known(values, result.dtype, append)
        tensor = append()
        self.run.ratios[tensor] = values
        return tensor

    def _append(self, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> Tensor:
        names = {"name": self.node_name(), "output": self.tensor_name()}
        tensor = self.scope.graph.add(op, inputs, attrs, origins=(self.name,), **names)
        tensor.producer.source = self.proto
        self.made.append(tensor)
        return tensor

    def scalar(self, value: Dim | float, dtype: np.dtype = INT64) -> Tensor:
        """A number or, in a native import, a symbolic size."""
        if not isinstance(value, Symbolic):
            return self.constant(np.array(value, dtype))
        return self.cast(self.reshaped(self.iota(1, value), ()), dtype)

    def iota(self, size: Dim, start: Dim = 0, step: int = 1, dtype: np.dtype = INT64) -> Tensor:
        """start + i · step for each i below `size`. Only for a native import."""
        return self.add("Iota", self.constant(np.array(step, dtype)), start=start, size=size)

    def _listed(self, values: np.ndarray, dtype: np.dtype) -> Tensor:
        """A tensor of sizes that reads no other tensor."""
        parts = [self.iota(1, value, dtype=dtype) for value in values.flat]
        flat = parts[0] if len(parts) == 1 else self._append("Concat", parts, {"axis": 0})
        return (
            flat if values.ndim == 1 else self._append("Reshape", [flat], {"shape": values.shape})
        )

    def known(self, values: np.ndarray, dtype: np.dtype, compute: Any) -> Tensor:
        """A tensor of sizes: a constant, an earlier tensor of the same value, or `compute()`."""
        if not has_symbols(values):
            if any(abs(value) >= 1 << (dtype.itemsize * 8 - 1) for value in values.flat):
                return compute()
            return self.constant(values.astype(dtype))
        key = (dtype, values.shape, tuple(values.flat))
        if key not in self.scope.shared:
            tensor = self._listed(values, dtype) if self.run.is_native else compute()
            self.scope.shared[key] = [tensor]
            self.run.symbolic_values[tensor] = values
        return self.scope.shared[key][0]

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if dtype == x.dtype else self.add("Cast", x, to=dtype.name)

    def reshaped(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if tuple(shape) != x.shape:
            return self.add("Reshape", x, shape=tuple(shape))
        source = x.producer
        while source is not None and source.op in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
            source = source.inputs[0].producer
        self.require(
            source is None or source.op != "DequantizeLinear" or not self.run.is_export,
            "it changes nothing, but runtimes match its quantised group by it",
        )
        return x
