"""A tensor program: its inputs, constants, nodes in order, and named outputs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from eqsat_fusion.display import Drawable, view_of
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.constants import Constant, absence_of
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, symbol, symbols
from eqsat_fusion.ir.ops import OPS, OpSpec
from eqsat_fusion.ir.tensor import Tensor, as_dtype, copied, whole_numbers
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.kernel.description import Description, Maps

RunBody = Callable[[int, Sequence[Any]], Sequence[Any]]


class Foreign(abc.ABC):
    """An op outside the table. It is kept as it is, and runs on the host."""

    # Two draws of a random op are different values, and neither is a constant.
    is_random: bool = False
    reason: str = ""  # why it is opaque; empty if its bodies are optimized

    @abc.abstractmethod
    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        """The outputs. `run_body(i, inputs)` runs the node's body number i."""

    def trips(self) -> tuple[int, ...]:
        """How often each body is taken to run, for costs."""
        return ()


@dataclass(eq=False, repr=False)
class Node:
    """An op of the table with one output, or a foreign op with any number.

    A body reads nothing from outside: what it captures comes last among its own inputs, and
    among the node's.
    """

    name: str
    op: str
    inputs: tuple[Tensor, ...]
    attrs: Attrs
    outputs: tuple[Tensor, ...] = ()
    origins: tuple[str, ...] = ()  # the nodes of the user's model that this one stands for
    foreign: Foreign | None = None
    bodies: tuple[Graph, ...] = ()
    source: NodeProto | None = None  # the model file's own node
    given_shape: Shape | None = None  # a Reshape's constant there, with its 0s and -1

    @property
    def spec(self) -> OpSpec:
        assert self.foreign is None
        return OPS[self.op]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def shapes(self) -> tuple[Any, ...]:
        """The output's, then the inputs'."""
        return tuple([tensor.type.known_shape for tensor in (self.outputs[0], *self.inputs)])

    @property
    def symbols(self) -> set[str]:
        """Those in its attributes. It needs their sizes, even if no operand has them."""
        return symbols(tuple(self.attrs.values()))

    @property
    def description(self) -> Description:
        return self.spec.describe(self.attrs, *self.shapes)

    @property
    def regions(self) -> Maps:
        return self.spec.regions(self.attrs, *self.shapes)

    @property
    def taps(self) -> Any:
        return self.spec.taps(self.attrs, *self.shapes)

    def __repr__(self) -> str:
        arguments = [tensor.name for tensor in self.inputs]
        if self.attrs:
            arguments.append(repr(self.attrs))
        return f"{', '.join(t.name for t in self.outputs)} = {self.op}({', '.join(arguments)})"


class Graph(Drawable):
    """Build one with `input`, `constant`, numpy's operators, `ef.ops` and `output`."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.nodes: list[Node] = []
        self.outputs: list[tuple[str, Tensor]] = []
        self.defaults: dict[str, Constant] = {}  # of the inputs that a caller may leave out
        # Every name in use. One tensor may have several, as after an Identity.
        self.tensors: dict[str, Tensor] = {}
        self.source: Any = None  # what an exporter should keep of the model file
        self.nominal_sizes: dict[str, int] = {}  # at which forms are compared, by symbol
        self._node_names: set[str] = set()
        self._suffixes: dict[str, int] = {}

    def input(self, name: str, shape: Sequence[Dim | str], dtype: Any = "float32") -> Tensor:
        """A new input. A string in its shape is a symbolic dimension."""
        sizes: list[Any] = (
            [shape] if isinstance(shape, str) or not np.iterable(shape) else list(shape)
        )
        for axis, dim in enumerate(sizes):
            if isinstance(dim, str):
                sizes[axis] = symbol(dim)
            elif isinstance(dim, int | np.integer) and dim >= 0:
                sizes[axis] = int(dim)
            elif not isinstance(dim, Symbolic):
                raise Error(f"input {name!r}: {dim!r} is no size; use a whole number or a name")
        self._require_free(name)
        return self.add_input(name, TensorType(tuple(sizes), as_dtype(dtype)))

    def constant(self, name: str, value: Any) -> Tensor:
        """A new constant, holding a copy of `value`."""
        self._require_free(name)
        return self.add_constant(name, copied(value))

    def weight(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Tensor:
        """A new constant without values. The graph can then be planned and timed, but not run."""
        sizes = whole_numbers(f"the shape of {name!r}", shape)
        if not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise Error(f"the shape of {name!r} is {shape!r}; a weight has fixed sizes, 0 or more")
        self._require_free(name)
        why = f"the weight {name!r} has no values; to compute with it, make it with graph.constant"
        return self.add_constant(name, Constant.absent(TensorType(sizes, as_dtype(dtype)), why))

    def output(self, name: str, tensor: Tensor) -> Tensor:
        self._require_own([tensor])
        self.alias(name, tensor)
        self.outputs.append((name, tensor))
        return tensor

    def alias(self, name: str, tensor: Tensor) -> None:
        """Give a tensor one more name. It replaces a name that was made up."""
        if self.tensors.get(name) is not tensor:
            self._require_free(name)
            self.tensors[name] = tensor
        if tensor.is_anonymous:
            tensor.name, tensor.is_anonymous = name, False

    def add_input(self, name: str, tensor_type: TensorType) -> Tensor:
        self.inputs.append(self._tensor(name, "input", tensor_type))
        return self.inputs[-1]

    def add_constant(self, name: str | None, constant: Constant) -> Tensor:
        tensor = self._tensor(name, "constant", constant.type)
        tensor.constant = constant
        return tensor

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        output: str | None = None,
        origins: tuple[str, ...] | None = None,
    ) -> Tensor:
        """Append an op of the table. `name` is the node's and `output` its tensor's."""
        if op not in OPS:
            raise unknown("op", op, OPS)
        self._require_own(inputs)
        spec = OPS[op]
        try:
            complete = attrs if isinstance(attrs, Attrs) and attrs else spec.attrs(attrs or {})
            result = spec.result_type(complete, [tensor.type for tensor in inputs])
        except Error as error:
            operands = ", ".join(tensor.name for tensor in inputs)
            where = f"node {name!r}, " if name else ""
            raise Error(f"{where}{op}({operands}): {error}") from None
        node = Node(name or "", op, tuple(inputs), complete)
        return self._append(node, [(output, result)], origins)[0]

    def add_foreign(
        self,
        op: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[str | None, TensorType]],
        foreign: Foreign,
        *,
        bodies: Sequence[Graph] = (),
        name: str | None = None,
        origins: tuple[str, ...] | None = None,
    ) -> tuple[Tensor, ...]:
        node = Node(name or "", op, tuple(inputs), Attrs(), foreign=foreign, bodies=tuple(bodies))
        return self._append(node, outputs, origins)

    def show(self, around: str | Tensor | None = None, size: int | None = None) -> Any:
        """A view of the `size` ops nearest to the tensor `around`, or else to the output."""
        return view_of(self, around, size)

    def set_nominal_sizes(self, sizes: dict[str, int]) -> None:
        """For this graph and every body in it."""
        self.nominal_sizes = sizes
        for body in (body for node in self.nodes for body in node.bodies):
            body.set_nominal_sizes(sizes)

    def absence(self) -> str:
        """Why some weight that it reads has no values; empty if all have."""
        nodes = self.live_nodes()
        read = [*(x for node in nodes for x in node.inputs), *(x for _, x in self.outputs)]
        inner = (body.absence() for node in nodes for body in node.bodies)
        return absence_of(x.constant for x in read) or next(filter(None, inner), "")

    def live_nodes(self) -> list[Node]:
        """The nodes that an output depends on, in order."""
        needed = {tensor for _, tensor in self.outputs}
        live, revealers = [], self.revealers()
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                live.append(node)
                needed.update(node.inputs)
                if revealers:
                    needed.update(revealers[name] for name in node.symbols & revealers.keys())
        return live[::-1]

    def revealers(self) -> dict[str, Tensor]:
        """For each size that data decides, the output of a foreign node that first has it."""
        found: dict[str, Tensor] = {}
        outputs = [x for node in self.nodes if node.foreign is not None for x in node.outputs]
        known = symbols(tuple(x.type.known_shape for x in self.inputs)) if outputs else set()
        for tensor in outputs:
            for dim in tensor.type.known_shape or ():
                if isinstance(dim, Symbolic) and dim.name and dim.name not in known:
                    found.setdefault(dim.name, tensor)
        return found

    def _append(
        self,
        node: Node,
        outputs: Sequence[tuple[str | None, TensorType]],
        origins: tuple[str, ...] | None,
    ) -> tuple[Tensor, ...]:
        node.name = self._unique(node.name or f"{node.op}_{len(self.nodes)}", self._node_names)
        self._node_names.add(node.name)
        node.origins = (node.name,) if origins is None else origins
        stem = f"{node.op.lower()}_{len(self.nodes)}"
        node.outputs = tuple(self._tensor(name, stem, result) for name, result in outputs)
        for tensor in node.outputs:
            tensor.producer = node
        self.nodes.append(node)
        return node.outputs

    def _tensor(self, name: str | None, stem: str, tensor_type: TensorType) -> Tensor:
        tensor = Tensor(self, self._unique(name or stem, self.tensors), tensor_type, not name)
        self.tensors[tensor.name] = tensor
        return tensor

    def _unique(self, stem: str, taken: Any) -> str:
        name = stem
        while name in taken:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        return name

    def _require_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise Error(f"{name!r} is no name for a tensor; use a string that is not empty")
        if name in self.tensors:
            raise Error(f"the graph already has a tensor named {name!r}; choose another name")

    def _require_own(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor) or tensor.graph is not self:
                raise Error(f"{tensor!r} is no tensor of this graph; make it with this graph")

    def __str__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {tensor.type}" for tensor in self.inputs)
        body = [f"  {node!r}" for node in self.nodes]
        results = ", ".join(name for name, _ in self.outputs)
        return "\n".join([f"{self.name}({inputs})", *body, f"  return {results}"])
