"""Runs a plan: in numpy as it stands, and on a target through a subclass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.ir.arguments import bind_sizes, ordered_inputs
from eqsat_fusion.ir.dims import substitute
from eqsat_fusion.ir.evaluate import evaluate_in_order, evaluate_node
from eqsat_fusion.ir.types import TensorType

Calls = list[tuple[Callable[..., Any], list[Any]]]  # functions with their arguments


class Executor:
    """Turns the steps into a list of calls once, so that a run decides nothing.

    Host ops and their bodies run the same way everywhere. A target overrides how a kernel runs,
    and where the tensors lie. A plan that `is_repeated` keeps the constants that it has read.
    """

    def __init__(self, plan: Plan, is_repeated: bool = False) -> None:
        self.plan, self.is_repeated = plan, is_repeated
        self.calls: Calls = []
        self.values: dict[str, Any] = {}  # the tensors that no target holds
        self.sizes: dict[str, int] = {}
        self._computed: set[str] = set()
        last_reader = {name: step for step in plan.steps for name in step.inputs}
        kept = {name for _, name in plan.outputs}
        for step in plan.steps:
            if step.role is Role.HOST:
                bodies = [self.body(body) for body in step.bodies]
                self.add_call(step, functools.partial(self._on_host, step, bodies))
            else:
                self.add_kernel(step)
            for name in self._computed.intersection(step.inputs) - kept:
                if last_reader[name] is step:
                    self.calls.append((self.values.pop, [name, None]))
        self._results = [self.reader(name) for _, name in plan.outputs]

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        types = {name: self.plan.types[name] for name in self.plan.inputs}
        results = self.run(ordered_inputs(types, self.plan.defaults, inputs), {})
        return {name: value for (name, _), value in zip(self.plan.outputs, results, strict=True)}

    def run(self, inputs: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        """The outputs from the inputs, both by position."""
        self.sizes = dict(outer_sizes)
        try:
            for name, value in zip(self.plan.inputs, inputs, strict=True):
                self.provide(name, value)
            for function, arguments in self.calls:
                function(*arguments)
            return [_copied(result()) for result in self._results]
        finally:
            self.values.clear()

    def add_kernel(self, step: Kernel) -> None:
        """Append the calls of a step that is not on the host."""
        if step.graph is not None:
            graph = step.graph
            self.add_call(step, lambda operands: evaluate_in_order(graph, operands, self.sizes))
        else:
            self.add_call(step, functools.partial(self._reshaped, step.outputs[0]))

    def add_call(self, step: Kernel, compute: Callable[[list[Any]], Sequence[Any]]) -> None:
        readers = [self.reader(name) for name in step.inputs]

        def call() -> None:
            for name, value in zip(step.outputs, compute([r() for r in readers]), strict=True):
                self.provide(name, value)

        self._computed.update(step.outputs)
        self.calls.append((call, []))

    def body(self, plan: Plan) -> Executor:
        return Executor(plan, is_repeated=True)

    def provide(self, name: str, value: Any) -> None:
        """Take an input, or what was computed in numpy."""
        self.values[name] = value
        bind_sizes(self.plan.types[name], value, self.sizes)

    def reader(self, name: str) -> Callable[[], Any]:
        """Gives the tensor during the next call, in memory that no kernel will overwrite."""
        if (constant := self.plan.constants.get(name)) is None:
            return lambda: self.values[name]
        return functools.cache(constant.value) if self.is_repeated else constant.value

    def checked(self, name: str, value: Any) -> np.ndarray:
        """The value as an array, for a kernel that has its type built in."""
        array, expected = np.asarray(value), self.plan.types[name]
        if array.shape != expected.shape or array.dtype != expected.dtype:
            actual = TensorType(array.shape, array.dtype)
            raise Error(f"{name!r} turned out as {actual}, but the model declares {expected}")
        return array

    def _reshaped(self, name: str, operands: list[Any]) -> list[Any]:
        x, shape = np.asarray(operands[0]), substitute(self.plan.types[name].shape, self.sizes)
        if min(shape, default=0) < 0 or math.prod(shape) != x.size:
            raise Error(f"{name!r}: the shape {list(x.shape)} cannot be reshaped to {list(shape)}")
        return [x.reshape(shape)]

    def _on_host(self, step: Kernel, bodies: list[Executor], operands: list[Any]) -> Sequence[Any]:
        assert step.node is not None
        sizes = self.sizes
        return evaluate_node(step.node, operands, sizes, lambda i, x: bodies[i].run(x, sizes))


def _copied(value: Any) -> Any:
    """An output shares memory with no input, weight or other output."""
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value
