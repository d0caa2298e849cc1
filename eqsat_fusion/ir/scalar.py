"""A user's function of single elements, traced into element-wise ops that any target can run."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.kernel.description import State, as_state


class ScalarFunction:
    """`group` turns a flat tuple of values into the function's arguments.

    Its parameters that have defaults are attributes of the op.
    """

    def __init__(self, role: str, function: Any, group: Callable[[State], State] = tuple) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise Error(f"{role} is {function!r}; give a Python function") from None
        self.role, self._function, self._group = role, function, group
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.arity = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        self._traces: dict[Any, Graph] = {}

    def on_tensors(self, attrs: Attrs, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        settings = {key: attrs[key] for key in self.defaults}
        try:
            results = self._function(*self._group(tuple(values)), **settings)
            return tuple(map(values[0].lift, as_state(results)))
        except Exception as error:
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise Error(f"{self.role} fails on {values[0].dtype} values: {cause}") from error

    def trace(self, attrs: Attrs, dtypes: Sequence[np.dtype]) -> Graph:
        key = attrs, tuple(dtypes)
        if key not in self._traces:
            graph = Graph(self.role)
            inputs = [graph.add_input("x", TensorType((), dtype)) for dtype in dtypes]
            results = self.on_tensors(attrs, inputs)
            graph.outputs = [(result.name, result) for result in results]
            if any(result.graph is not graph for result in results):
                raise Error(f"{self.role} gives a tensor of another graph; make it an operand")
            # What it computes must be a function of its operands' elements alone.
            wrong = [n.op for n in graph.live_nodes() if n.spec.kind is not Kind.ELEMENTWISE]
            wrong += ["an array" for tensor in graph.tensors.values() if tensor.ndim]
            if wrong:
                raise Error(f"{self.role} uses {wrong[0]}; use numbers and element-wise ops only")
            self._traces[key] = graph
        return self._traces[key]

    def dtypes(self, attrs: Attrs, *operands: np.dtype) -> tuple[np.dtype, ...]:
        return tuple(result.dtype for _, result in self.trace(attrs, operands).outputs)

    def __call__(self, attrs: Attrs, m: Any, *operands: Any) -> State:
        """On arrays or a code generator's values, with the primitives `m`."""
        graph = self.trace(attrs, [operand.dtype for operand in operands])
        values = dict(zip(graph.inputs, operands, strict=True))

        def value(x: Tensor) -> Any:
            return values[x] if x.constant is None else m.constant(x.constant.value(), x.dtype)

        for node in graph.live_nodes():
            result = node.description.body(m, *map(value, node.inputs))
            values[node.output] = m.rounded(result, node.output.dtype)
        return tuple(value(result) for _, result in graph.outputs)


def text_of(graph: Graph) -> str:
    """All that a trace computes, to tell two definitions apart."""
    constants = [(x.name, x.constant.value().item()) for x in graph.tensors.values() if x.constant]
    return f"{graph}{constants}{[node.spec.digest for node in graph.nodes]}"
