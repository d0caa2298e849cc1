"""Joins compiled kernels to their buffers, one step of a plan after another."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.run import Calls
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops.moves import in_range
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import HALVES, TensorType, bits
from eqsat_fusion.targets.cpu.codegen.elements import Argument, indexed_axes
from eqsat_fusion.targets.cpu.codegen.kernels import CompiledKernel, compile_kernel
from eqsat_fusion.targets.cpu.rewrite.halves import Unrounded
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.runtime.memory import (
    Storage,
    StorageView,
    allocate_apart,
    allocate_shared,
)
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD
from eqsat_fusion.targets.cpu.schedule.layouts import Port
from eqsat_fusion.targets.cpu.schedule.packing import Packing, in_words


class Compiler:
    """Compiles equal kernels on equal layouts once."""

    def __init__(self, threads: int, is_exact: bool) -> None:
        self.threads = threads
        self.kernel: Callable[[Graph, tuple[Port, ...], Unrounded], CompiledKernel] = (
            functools.cache(functools.partial(compile_kernel, threads=threads, is_exact=is_exact))
        )
        self.reshape = functools.cache(_reshape)


def _reshape(source: TensorType, shape: tuple[int, ...]) -> Graph:
    graph = Graph()
    graph.output("y", graph.add_input("x", source).apply("Reshape", shape=shape))
    return graph


class Linker:
    """`calls` are functions with their arguments, which are complete once memory is attached."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.calls: Calls = []
        self.scratch: list[Storage] = []  # written by the calls
        self._constants: dict[Constant, Storage] = {}
        self._packed: dict[tuple[Storage, Packing | None], Storage] = {}
        self._checked: set[tuple[StorageView, tuple[int, ...]]] = set()

    def constant(self, constant: Constant) -> StorageView:
        storage = Storage(constant.type.dtype, constant.type.size, constant.value)
        storage = self._constants.setdefault(constant, storage)
        return StorageView(storage, Strided.dense(constant.type.sizes))

    def use(self, storage: Storage) -> None:
        """Keep the storage for the next call."""
        storage.use_in(len(self.calls))

    def reshape(self, source: StorageView, shape: tuple[int, ...]) -> StorageView:
        if view := source.view.reshape(shape):
            return StorageView(source.storage, view)
        graph = self.compiler.reshape(TensorType(source.view.shape, source.storage.dtype), shape)
        return self.launch(graph, [source], ())[0]

    def launch(
        self,
        graph: Graph,
        inputs: Sequence[StorageView],
        origins: Sequence[str],
        inner: Sequence[int] = (),
    ) -> list[StorageView]:
        """Only other kernels read the outputs that are `inner`, so these need not be rounded."""
        pairs = enumerate(zip(graph.inputs, inputs, strict=True))
        wide = Unrounded(
            tuple(at for at, (x, given) in pairs if x.dtype != given.storage.dtype),
            tuple(at for at in inner if graph.outputs[at][1].dtype in HALVES),
        )
        ports = tuple(Port(view, storage.load is not None) for storage, view in inputs)
        layouts, pipelines = self.compiler.kernel(graph, ports, wide)
        storages = {x: given.storage for x, given in zip(layouts.graph.inputs, inputs, strict=True)}

        def stored(tensor: Tensor) -> StorageView:
            base = base_of(tensor)
            storage = self.constant(base.constant).storage if base.constant else storages[base]
            return StorageView(storage, layouts.view(tensor))

        for function, arguments, result, view, gathers in pipelines:
            for gather in gathers:
                self._check(gather, stored(gather.inputs[1]), origins)
            storages[result] = Storage(result.dtype, view.bounds()[1] + 1)
            self.scratch.append(storages[result])
            read = [self._argument(stored(each.base).storage, each) for each in arguments]
            buffers = [*((each, None) for each in read), (storages[result], view)]
            values: list[Any] = [0, *[None] * len(buffers)]
            for position, (storage, seen) in enumerate(buffers, 1):
                self.use(storage)
                storage.uses.append((values, position, seen))
            self.calls.append((function, values))
        return [stored(tensor) for _, tensor in layouts.graph.outputs]

    def _check(self, gather: Node, indices: StorageView, origins: Sequence[str]) -> None:
        """Each set of indices is checked once a call, or only now if it is constant and right."""
        sizes = tuple(gather.inputs[0].type.sizes[axis] for axis in indexed_axes(gather))
        if (indices, sizes) in self._checked:
            return
        self._checked.add((indices, sizes))
        if indices.storage.load is not None:
            with contextlib.suppress(Error):  # a branch that is never taken may be wrong
                values = indices.view.of(_loaded(indices.storage))
                return _check_indices(gather.op, values, sizes, origins)
        self.use(indices.storage)
        self.calls.append((lambda: _check_indices(gather.op, indices.read(), sizes, origins), []))

    def _argument(self, storage: Storage, argument: Argument) -> Storage:
        if argument.packing is None and not argument.is_in_words:
            return storage
        size = (argument.packing or storage).size
        packed = Storage(
            argument.dtype, ceil_div(size, NIBBLES_IN_A_WORD) if argument.is_in_words else size
        )
        return self._packed.setdefault((storage, argument.packing), packed)

    def allocate(self) -> int:
        """Give memory to the scratch and the constants. Returns the bytes of scratch."""
        plain = [storage for storage in self._constants.values() if storage.first >= 0]
        allocate_apart([*plain, *self._packed.values()])
        for storage in plain:
            storage.array[:] = _loaded(storage).reshape(-1)
        for (source, packing), storage in self._packed.items():
            values = packing.packed(_loaded(source)) if packing else _loaded(source)
            storage.array[:] = in_words(values) if bits(values.dtype) == 4 else values.reshape(-1)
        return allocate_shared(self.scratch)


def _loaded(constant: Storage) -> np.ndarray:
    assert constant.load is not None
    return np.ascontiguousarray(constant.load())


def _check_indices(
    op: str, values: np.ndarray, sizes: Sequence[int], origins: Sequence[str]
) -> None:
    for axis, size in enumerate(sizes):
        try:
            in_range(values[..., axis] if len(sizes) > 1 else values, size)
        except Error as error:
            nodes = ", ".join(map(repr, origins))
            raise Error(f"the {op} among the nodes {nodes}: {error}") from None
