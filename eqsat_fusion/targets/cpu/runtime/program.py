"""A plan as a callable: native kernels, with the reference for the ops between them."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.ir.evaluate import bind_sizes, evaluate_node, ordered_inputs
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.cpu.runtime.linking import Compiler, Linker
from eqsat_fusion.targets.cpu.runtime.memory import OutputPool, Storage, StorageView


class NativeProgram:
    """Call it with a dict of arrays. Calls from several threads take turns.

    `fallbacks` names the op of each node that is left to the reference.
    """

    def __init__(self, plan: Plan, threads: int) -> None:
        self.threads = threads
        self.fallbacks = tuple(k.ops[-1] for k in plan.kernels() if k.role is Role.HOST)
        self._plan = plan
        self._types = {name: plan.types[name] for name in plan.inputs}
        self._routine = _Routine(plan, Compiler(threads))
        self.scratch_bytes = self._routine.scratch_bytes
        self._lock = threading.Lock()
        self._accepted: object = None

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = self._ordered(inputs)
        with self._lock:
            results = self._routine.run(given, {})
        return {name: value for (name, _), value in zip(self._plan.outputs, results, strict=True)}

    def _ordered(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The full check takes longer than a small kernel, so inputs like the last ones skip it."""
        is_plain = type(inputs) is dict and all(type(x) is np.ndarray for x in inputs.values())
        signature = is_plain and {name: (x.shape, x.dtype) for name, x in inputs.items()}
        if signature and signature == self._accepted:
            return [inputs[name] for name in self._types]
        given = ordered_inputs(self._types, self._plan.defaults, inputs)
        if len(inputs) == len(given):
            self._accepted = signature
        return given


class _Routine:
    """A plan or a body, with its inputs and outputs by position."""

    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        self._plan = plan
        self._linker = linker = Linker(compiler)
        self._stored: dict[str, StorageView] = {}
        # What the caller or the reference makes goes by name, and is attached as it comes.
        self._values: dict[str, Any] = {}
        self._attached: dict[str, Storage] = {}
        self._sizes: dict[str, int] = {}
        self._pools: list[OutputPool] = []
        for step in plan.steps:
            if step.role is Role.HOST:
                self._add_fallback(step)
                continue
            inputs = [self._locate(name) for name in step.inputs]
            if step.graph is None:
                outputs = [linker.reshape(inputs[0], plan.types[step.outputs[0]].sizes)]
            else:
                outputs = linker.launch(step.graph, inputs, step.origins)
            self._stored.update(zip(step.outputs, outputs, strict=True))
        for _, name in plan.outputs:
            if name in self._stored:  # flattening puts it in row-major order
                self._stored[name] = linker.reshape(self._stored[name], (plan.types[name].size,))
        self._results = [self._result(name) for _, name in plan.outputs]
        self.scratch_bytes = linker.allocate()

    def run(self, inputs: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        self._sizes = dict(outer_sizes)
        try:
            for name, value in zip(self._plan.inputs, inputs, strict=True):
                self._provide(name, value)
            for pool in self._pools:
                pool.attach()
            for function, arguments in self._linker.calls:
                function(*arguments)
            return [result() for result in self._results]
        finally:
            self._values.clear()
            for storage in (*self._attached.values(), *(pool.storage for pool in self._pools)):
                storage.detach()

    def _locate(self, name: str) -> StorageView:
        if name in self._stored:
            return self._stored[name]
        if name in self._plan.constants:
            return self._linker.constant(self._plan.constants[name])
        tensor_type = self._plan.types[name]
        storage = self._attached.setdefault(name, Storage(tensor_type.dtype, tensor_type.size))
        return StorageView(storage, Strided.dense(tensor_type.sizes))

    def _provide(self, name: str, value: Any) -> None:
        expected = self._plan.types[name]
        self._values[name] = value
        if name not in self._attached:
            bind_sizes(expected, value, self._sizes)
            return
        array = np.asarray(value)
        if array.shape != expected.shape or array.dtype != expected.dtype:
            actual = TensorType(array.shape, array.dtype)
            raise Error(f"{name!r} turned out as {actual}, but the model declares {expected}")
        self._attached[name].attach(array if array.flags.carray else array.copy())

    def _reader(self, name: str) -> Callable[[], Any]:
        """Gives the tensor during the next call, in memory that no kernel will overwrite."""
        if name in self._stored:
            stored, shape = self._stored[name], self._plan.types[name].sizes
            self._linker.use(stored.storage)
            return lambda: np.array(stored.read(), order="C").reshape(shape)
        if name in self._plan.constants:
            return functools.cache(self._plan.constants[name].value)
        return lambda: self._values[name]

    def _add_fallback(self, step: Kernel) -> None:
        readers = [self._reader(name) for name in step.inputs]
        bodies = [_Routine(body, self._linker.compiler) for body in step.bodies]

        def evaluate() -> None:
            assert step.node is not None
            outputs = evaluate_node(
                step.node,
                [read() for read in readers],
                self._sizes,
                lambda body, arguments: bodies[body].run(arguments, self._sizes),
            )
            for name, value in zip(step.outputs, outputs, strict=True):
                self._provide(name, value)

        self._linker.calls.append((evaluate, []))

    def _result(self, name: str) -> Callable[[], Any]:
        """An output shares memory with no input, weight or other output."""
        if name not in self._stored:
            read = self._reader(name)
            return lambda: _copied(read())
        (storage, view), scratch = self._stored[name], self._linker.scratch
        is_whole = view.shape == (storage.size,) and (storage.size == 1 or view.strides == (1,))
        if not is_whole or storage not in scratch:
            return self._reader(name)
        scratch.remove(storage)
        self._pools.append(OutputPool(storage))
        shape = self._plan.types[name].sizes
        return lambda: storage.array.reshape(shape)


def _copied(value: Any) -> Any:
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value
