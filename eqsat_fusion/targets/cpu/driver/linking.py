"""Emits the calls of compiled kernels, with their memory and the checks that come before them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import macs_in
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, ceil_div, product, substitute, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops.moves import in_range
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import HALVES, INT64, TensorType, bits
from eqsat_fusion.targets.cpu.codegen.elements import Argument, indexed_axes
from eqsat_fusion.targets.cpu.codegen.kernels import Pipeline, Version
from eqsat_fusion.targets.cpu.driver.assembler import Assembler
from eqsat_fusion.targets.cpu.driver.compiler import Compiler
from eqsat_fusion.targets.cpu.driver.conditions import at_least, equal, kernel_conditions
from eqsat_fusion.targets.cpu.driver.storage import (
    HOST,
    Storage,
    StorageView,
    describe,
    describe_flat,
    new_buffer,
)
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.bilinear import Bilinear
from eqsat_fusion.targets.cpu.rewrite.halves import Unrounded
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.runtime.image import (
    DISCARD,
    MOST_ELEMENTS,
    STATUS,
    TEAM,
    THREADS,
    Failure,
    Launch,
)
from eqsat_fusion.targets.cpu.schedule.factors import NIBBLES_IN_A_WORD
from eqsat_fusion.targets.cpu.schedule.layouts import Port
from eqsat_fusion.targets.cpu.schedule.packing import in_words

MOST_NAMED = 8  # nodes in a message


class Linker:
    """For one routine. `origins` are the model's nodes behind what it emits next, for messages."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.assembler = compiler, Assembler()
        self.origins: Sequence[str] = ()
        self.scratch: list[Storage] = []
        self.in_weights: set[int] = set()
        self.launches: list[Launch] = []
        self._constants: dict[Hashable, Storage] = {}

    def misfit(self, op: str, *shapes: Shape) -> Failure:
        listed = [part for shape in shapes for part in (shape, ", ")][:-1]
        return Failure((f"{self._where(op)}: the shapes ", *listed, " do not fit"))

    def _where(self, op: str) -> str:
        names = [*map(repr, self.origins[:MOST_NAMED]), *["…"][: len(self.origins) > MOST_NAMED]]
        return f"the {op} among the nodes {', '.join(names)}"

    def storage(self, dtype: np.dtype, size: Dim) -> Storage:
        """Whose pointer the caller sets."""
        return Storage(dtype, size, new_buffer(self.assembler, dtype, 1))

    def new_scratch(self, dtype: np.dtype, size: Dim) -> Storage:
        storage = self.storage(dtype, size)
        storage.slot, storage.first = self.assembler.allocate(0), self.assembler.position
        self.scratch.append(storage)
        return storage

    def new_reserved(self, dtype: np.dtype, size: Dim) -> Storage:
        """Scratch that has its memory, and that kernels can read."""
        storage = self.new_scratch(dtype, size)
        self.reserve(storage, size)
        describe_flat(self.assembler, storage)
        return storage

    def reserve(self, storage: Storage, size: Dim, kept: Dim = 0) -> None:
        """Give it memory for `size` elements, of which the first `kept` keep their values."""
        assembler, width = self.assembler, storage.dtype.itemsize
        assert storage.slot is not None
        self.limit((size,))
        sizes = assembler.size(size * width), assembler.size(kept * width)
        pointer = assembler.emit("reserve", storage.slot, *sizes, to=storage.pointer)
        assembler.emit("select", pointer, assembler.number(0), assembler.number(1), to=STATUS)
        self.use(storage)

    def limit(self, shape: Shape) -> None:
        advice = f" has over {MOST_ELEMENTS:,} elements; use a smaller batch"
        too_large = Failure(("a tensor of the shape ", shape, advice))
        self.assembler.require_zero(at_least(MOST_ELEMENTS, product(shape)), too_large)

    def use(self, storage: Storage) -> int:
        """Keep the storage for the next instruction. Gives its buffer."""
        storage.last = self.assembler.position
        if storage.constant is not None and storage.pointer not in self.in_weights:
            self._place(storage, self.compiler.weights.plain(storage.constant))
        return storage.buffer

    def _place(self, storage: Storage, offset: int) -> None:
        self.assembler.registers[storage.pointer] = offset
        self.in_weights.add(storage.pointer)
        describe_flat(self.assembler, storage)

    def constant(self, constant: Constant) -> StorageView:
        if constant not in self._constants:
            self._constants[constant] = self.storage(constant.type.dtype, constant.type.size)
            self._constants[constant].constant = constant
        return StorageView.whole(self._constants[constant], constant.type.shape)

    def apply(self, op: str, *operands: StorageView, **attrs: Any) -> StorageView:
        types = (TensorType(view.shape, storage.dtype) for storage, view in operands)
        return self.launch(self.compiler.one_op(op, *types, **attrs), operands)[0]

    def reshape(self, source: StorageView, shape: Any) -> StorageView:
        misfit = self.misfit("Reshape", source.view.shape, shape)
        for condition in (
            product(shape) - product(source.view.shape),
            *(at_least(n, 0) for n in shape),
        ):
            self.assembler.require_zero(condition, misfit)
        if 0 in shape or 0 in source.view.shape:
            return StorageView.whole(source.storage, shape)
        if view := source.view.reshape(shape):
            return StorageView(source.storage, view)
        return self.apply("Reshape", source, shape=shape)

    def dense(self, source: StorageView, dtype: np.dtype) -> StorageView:
        """In row-major order, from some offset on."""
        shape, size = source.view.shape, product(source.view.shape)
        if size == 0:
            return StorageView.whole(source.storage, shape)
        if source.storage.dtype != dtype:
            source = self.apply("Cast", source, to=dtype.name)
        flat = self.reshape(source, (size,))
        if size != 1 and flat.view.strides != (1,):
            (flat,) = self.launch(self._copying(flat, dtype), [flat])
        return StorageView(flat.storage, Strided.dense(shape)._replace(offset=flat.view.offset))

    def _copying(self, source: StorageView, dtype: np.dtype) -> Graph:
        return self.compiler.copying(TensorType(source.view.shape, source.storage.dtype), dtype)

    def write(self, source: StorageView, target: StorageView) -> None:
        """Into memory that is reserved, in the target's layout and dtype."""
        source = self.retyped(source, target.view.shape)
        if 0 not in target.view.shape:
            self.launch(self._copying(source, target.storage.dtype), [source], into=target)

    def scalar(self, source: StorageView, to: int | None = None) -> int:
        """In a register. Machines are little-endian, so a bool is its low byte."""
        assembler, to = self.assembler, self.assembler.allocate(0) if to is None else to
        width = assembler.number(source.storage.dtype.itemsize)
        assembler.emit("copy", assembler.address(to), self.address(source), width, to=DISCARD)
        return to

    @contextlib.contextmanager
    def counting(
        self, counter: int, limit: int, step: int = 1, going: int | None = None
    ) -> Iterator[None]:
        """The block repeats while the counter is below the limit, and `going` is not zero."""
        assembler, start = self.assembler, self.assembler.position
        left = assembler.emit("max", assembler.scale(counter, -1, limit), assembler.number(0))
        with assembler.only_if(left if going is None else assembler.emit("min", left, going)):
            yield
            assembler.scale(counter, 1, assembler.number(step), to=counter)
            assembler.jump(start)
        for storage in self.scratch:  # the next trip reads it again
            if storage.first < start <= storage.last:
                self.use(storage)

    def address(self, source: StorageView) -> int:
        """Of its first element. It holds until more memory is reserved."""
        storage, offset = source.storage, source.view.offset
        self.use(storage)
        if offset == 0:
            return storage.pointer
        return self.assembler.scale(
            self.assembler.size(offset), storage.dtype.itemsize, storage.pointer
        )

    def copy(self, source: StorageView, target: Storage, start: Dim = 0) -> None:
        """A dense source goes after the first `start` elements of the target."""
        assembler, size = self.assembler, product(source.view.shape)
        self.reserve(target, start + size, start)
        count = assembler.size(size * target.dtype.itemsize)
        to = self.address(StorageView(target, Strided((), (), start)))  # type: ignore[arg-type]
        assembler.emit("copy", to, self.address(source), count, to=DISCARD)

    def launch(
        self,
        graph: Graph,
        inputs: Sequence[StorageView],
        inner: Sequence[int] = (),
        shortcuts: Sequence[tuple[int, Bilinear]] = (),
        into: StorageView | None = None,
    ) -> list[StorageView]:
        """Only other kernels read the outputs that are `inner`, so these need not be rounded.

        `into` is for the output of a copy.
        """
        fast, inputs = self._with_shortcuts(graph, inputs, shortcuts)
        pairs = list(zip(fast.inputs, inputs, strict=True))
        wide = Unrounded(
            tuple(at for at, (x, given) in enumerate(pairs) if x.dtype != given.storage.dtype),
            tuple(at for at in inner if graph.outputs[at][1].dtype in HALVES),
        )
        ports = [
            Port(self.retyped(given, x.shape).view, given.storage.constant is not None)
            for x, given in pairs
        ]
        if into is not None:
            ports.append(Port(into.view._replace(offset=0), False))
        (layouts, pipelines), meanings = self.compiler.kernel(fast, ports, wide)
        meant = functools.cache(lambda value: substitute(value, meanings))
        self.require(graph)
        for node in layouts.graph.live_nodes():
            self.limit(meant(node.output.shape))
        storages = {x: given.storage for x, given in zip(layouts.graph.inputs, inputs, strict=True)}

        def stored(tensor: Tensor) -> StorageView:
            base = base_of(tensor)
            storage = self.constant(base.constant).storage if base.constant else storages[base]
            return StorageView(storage, Strided(*meant(layouts.view(tensor))))

        assembler, first = self.assembler, self.assembler.position
        for pipeline in pipelines:
            for gather in pipeline.gathers:
                self._check(gather, stored(gather.inputs[1]), meant(gather.inputs[0].shape))
            result = into or self._new_result(pipeline, meant)
            self._call(pipeline, result, lambda x: stored(x).storage, meant)
            storages[pipeline.result] = result.storage
        if pipelines:
            launching = assembler.function("launch")
            calls = (
                at for at in range(first, assembler.position) if assembler.code[at][0] == launching
            )
            ops = tuple(node.op for node in graph.live_nodes())
            self.launches.append(
                Launch(first, tuple(calls), ops, tuple(self.origins), macs_in(graph))
            )
        results = zip(layouts.graph.outputs, graph.outputs, strict=True)
        return [
            self.retyped(stored(tensor), declared.shape) for (_, tensor), (_, declared) in results
        ]

    def _with_shortcuts(
        self, graph: Graph, inputs: Sequence[StorageView], shortcuts: Sequence[tuple[int, Bilinear]]
    ) -> tuple[Graph, list[StorageView]]:
        given, extended, taken = dict(zip(graph.inputs, inputs, strict=True)), list(inputs), []
        for place, method in shortcuts:
            weights = given.get(graph.nodes[place].inputs[1])
            if weights and (constant := weights.storage.constant):
                extended += map(
                    self.constant, self.compiler.prepared(method, constant, weights.view)
                )
                taken.append((place, method))
        return self.compiler.by_algorithms(graph, tuple(taken)) if taken else graph, extended

    def require(self, graph: Graph) -> None:
        """Stop unless the sizes suit its ops."""
        for condition, node in kernel_conditions(graph):
            self.assembler.require_zero(
                condition, self.misfit(node.op, *node.shapes[1:], node.shapes[0])
            )

    def retyped(self, source: StorageView, shape: Any) -> StorageView:
        """Under another spelling of its shape."""
        for condition in equal(source.view.shape, shape):
            self.assembler.require_zero(condition, self.misfit("op", source.view.shape, shape))
        return source._replace(view=source.view._replace(shape=shape))

    def _new_result(self, pipeline: Pipeline, meant: Callable[..., Any]) -> StorageView:
        view = Strided(*meant(pipeline.view))
        return StorageView(self.new_reserved(pipeline.result.dtype, view.span), view)

    def _call(
        self,
        pipeline: Pipeline,
        result: StorageView,
        storage_of: Callable[[Tensor], Storage],
        meant: Callable[..., Any],
    ) -> None:
        assembler, view = self.assembler, Strided(*meant(pipeline.view))
        output = new_buffer(assembler, result.storage.dtype, len(view.shape))
        describe(assembler, output, view.shape, view.strides)
        assembler.move(self.address(result), output + HOST)
        # Before any branch, so that later calls find them computed.
        sizes = [[assembler.size(meant(dim)) for dim in each.sizes] for each in pipeline.versions]
        doubts = [
            assembler.size(sum(at_least(meant(dim), 0) for dim in version.assumed))
            for version in pipeline.versions[:-1]
        ]

        def emit(version: Version, sizes: Sequence[int]) -> None:
            self.compiler.objects[version.name] = version.code
            buffers = [self._buffer(storage_of(each.base), each) for each in version.arguments]
            arguments = [TEAM, assembler.number(0), THREADS, *sizes, *buffers, output]
            addresses = assembler.allocate(*[0] * len(arguments))
            for pointer, register in enumerate(arguments, addresses):
                assembler.point(pointer, register)
            self.use(result.storage)
            assembler.emit(
                "launch", assembler.function(version.name), assembler.address(addresses), to=STATUS
            )

        with self._only_if(product(view.shape)), contextlib.ExitStack() as otherwise:
            for version, given, doubt in zip(pipeline.versions, sizes, doubts, strict=False):
                with assembler.only_if(doubt, holds=False):
                    emit(version, given)
                otherwise.enter_context(assembler.only_if(doubt))
            emit(pipeline.versions[-1], sizes[-1])

    def _only_if(self, dim: Dim) -> contextlib.AbstractContextManager[None]:
        is_certain = is_fixed(dim) and dim != 0
        return (
            contextlib.nullcontext()
            if is_certain
            else self.assembler.only_if(self.assembler.size(dim))
        )

    def _buffer(self, storage: Storage, argument: Argument) -> int:
        packing, constant = argument.packing, storage.constant
        if packing is None and not argument.is_in_words:
            return self.use(storage)
        assert constant is not None

        def load() -> np.ndarray:
            values = np.ascontiguousarray(constant.value())
            values = packing.packed(values) if packing else values
            return in_words(values) if bits(values.dtype) == 4 else values

        if (key := (constant, packing)) not in self._constants:
            size = (packing or constant.type).size
            size = ceil_div(size, NIBBLES_IN_A_WORD) if argument.is_in_words else size
            packed = self._constants[key] = self.storage(argument.dtype, size)
            self._place(
                packed, self.compiler.weights.offset(key, size * packed.dtype.itemsize, load)
            )
        return self._constants[key].buffer

    def _check(self, gather: Node, indices: StorageView, data: Shape) -> None:
        """Each set of indices is checked once a call, or only now if it is constant and right."""
        assembler, sizes = self.assembler, [data[axis] for axis in indexed_axes(gather)]
        for axis, size in enumerate(sizes):
            storage, view = indices
            if len(sizes) > 1:
                view = Strided(
                    view.shape[:-1], view.strides[:-1], view.offset + axis * view.strides[-1]
                )
            if not assembler.is_new((storage, view, size)):
                continue
            if storage.constant is not None and not symbols((view, size)):
                with contextlib.suppress(Error):  # a branch that is never taken may be wrong
                    in_range(view.of(np.ascontiguousarray(storage.constant.value())), size)  # type: ignore[arg-type]
                    continue
            dense = self.dense(StorageView(storage, view), INT64)
            limits = assembler.size(product(view.shape)), assembler.size(size)
            found = assembler.emit("outside", self.address(dense), *limits)
            parts = (
                f"{self._where(gather.op)}: the index ",
                None,
                " is outside an axis of size ",
                size,
            )
            assembler.stop_if(found, Failure(parts))
