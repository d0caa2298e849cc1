"""A plan as a callable: native kernels, with the reference for the ops between them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.fusion.run import Executor
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.targets.cpu.runtime.linking import Compiler, Linker
from eqsat_fusion.targets.cpu.runtime.memory import OutputPool, Storage, StorageView


def _handed_over(plan: Plan) -> set[str]:
    """The tensors that the caller or the reference reads, under any shape."""
    names = {name for _, name in plan.outputs}
    for step in reversed(plan.steps):
        if step.role is Role.HOST or (step.role is Role.ALIAS and step.outputs[0] in names):
            names.update(step.inputs)
    return names


class _Routine(Executor):
    """A plan or a body, as calls of native kernels."""

    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        self._linker = Linker(compiler)
        self._stored: dict[str, StorageView] = {}
        # What the caller or the reference makes is attached as it comes.
        self._attached: dict[str, Storage] = {}
        self._pools: list[OutputPool] = []
        self._handed_over = _handed_over(plan)
        super().__init__(plan, is_repeated=True, calls=self._linker.calls)
        self.scratch_bytes = self._linker.allocate()
        self.calls[:0] = [(pool.attach, []) for pool in self._pools]
        self._borrowed = [*self._attached.values(), *(pool.storage for pool in self._pools)]

    def run(self, inputs: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        try:
            return super().run(inputs, outer_sizes)
        finally:
            for storage in self._borrowed:
                storage.detach()

    def body(self, plan: Plan) -> Executor:
        return _Routine(plan, self._linker.compiler)

    def add_kernel(self, step: Kernel) -> None:
        inputs = [self._locate(name) for name in step.inputs]
        if step.graph is None:
            outputs = [self._linker.reshape(inputs[0], self.plan.types[step.outputs[0]].sizes)]
        else:
            inner = [at for at, name in enumerate(step.outputs) if name not in self._handed_over]
            outputs = self._linker.launch(step.graph, inputs, step.origins, inner)
        self._stored.update(zip(step.outputs, outputs, strict=True))

    def provide(self, name: str, value: Any) -> None:
        if name not in self._attached:
            return super().provide(name, value)
        array = self.values[name] = self.checked(name, value)
        self._attached[name].attach(array if array.flags.carray else array.copy())

    def reader(self, name: str) -> Callable[[], Any]:
        if name not in self._stored:
            return super().reader(name)
        stored, shape = self._stored[name], self.plan.types[name].sizes
        self._linker.use(stored.storage)
        return lambda: np.array(stored.read(), order="C").reshape(shape)

    def results(self, names: Sequence[str]) -> list[Callable[[], Any]]:
        for name in names:
            if name in self._stored:  # flattening puts it in row-major order
                flat = (self.plan.types[name].size,)
                self._stored[name] = self._linker.reshape(self._stored[name], flat)
        return [self._result(name) for name in names]

    def _result(self, name: str) -> Callable[[], Any]:
        """A kernel writes an output straight into the caller's memory, if it fills that."""
        if name not in self._stored:
            return super().results([name])[0]
        (storage, view), scratch = self._stored[name], self._linker.scratch
        is_whole = view.shape == (storage.size,) and (storage.size == 1 or view.strides == (1,))
        if not is_whole or storage not in scratch:
            return self.reader(name)
        scratch.remove(storage)
        self._pools.append(OutputPool(storage))
        shape = self.plan.types[name].sizes
        return lambda: storage.array.reshape(shape)

    def _locate(self, name: str) -> StorageView:
        if name in self._stored:
            return self._stored[name]
        if name in self.plan.constants:
            return self._linker.constant(self.plan.constants[name])
        tensor_type = self.plan.types[name]
        storage = self._attached.setdefault(name, Storage(tensor_type.dtype, tensor_type.size))
        return StorageView(storage, Strided.dense(tensor_type.sizes))


class NativeProgram(_Routine):
    """Call it with a dict of arrays. Calls from several threads take turns.

    `fallbacks` names the op of each node that is left to the reference.
    """

    def __init__(self, plan: Plan, threads: int, is_exact: bool) -> None:
        super().__init__(plan, Compiler(threads, is_exact))
        self.threads = threads
        self.fallbacks = tuple(k.ops[-1] for k in plan.kernels() if k.role is Role.HOST)
        self._lock = threading.Lock()
        self._accepted: object = None

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            return super().__call__(inputs)

    def ordered(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The full check takes longer than a small kernel, so inputs like the last ones skip it."""
        is_plain = type(inputs) is dict and all(type(x) is np.ndarray for x in inputs.values())
        signature = is_plain and {name: (x.shape, x.dtype) for name, x in inputs.items()}
        if signature and signature == self._accepted:
            return [inputs[name] for name in self.plan.inputs]
        given = super().ordered(inputs)
        if len(inputs) == len(given):
            self._accepted = signature
        return given
