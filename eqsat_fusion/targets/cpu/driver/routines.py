"""Walks a plan's steps: kernels and control flow go to the machine, and other ops to Python."""

import itertools
import json
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.ir.dims import product, symbols
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.cpu.driver.attention import attention_in_blocks, emit_attention
from eqsat_fusion.targets.cpu.driver.compiler import Compiler
from eqsat_fusion.targets.cpu.driver.control import ControlFlow, output_types, runs_natively
from eqsat_fusion.targets.cpu.driver.extensions import Growth, find_extending
from eqsat_fusion.targets.cpu.driver.linking import Linker
from eqsat_fusion.targets.cpu.driver.pieces import Pieces
from eqsat_fusion.targets.cpu.driver.storage import StorageView, assign_slots, describe_flat
from eqsat_fusion.targets.cpu.rewrite.basics import SizesNeeded
from eqsat_fusion.targets.cpu.runtime.image import HostStep, Image, Launch, Place, Routine
from eqsat_fusion.targets.saved_nodes import dump_node

Value: TypeAlias = StorageView | Place  # the latter if only Python has it


def compile_image(plan: Plan, threads: int, is_exact: bool) -> Image:
    compiler = Compiler(threads, is_exact, plan.nominal_sizes)
    routine, scratch_bytes = _Builder(compiler).routine(plan, ())
    weights = compiler.weights
    defaults = {name: weights.for_python(constant) for name, constant in plan.defaults.items()}
    return Image(
        routine,
        tuple(name for name, _ in plan.outputs),
        defaults,
        tuple(weights.stored),
        compiler.objects,
        weights.block(),
        tuple(compiler.fallbacks),
        scratch_bytes,
    )


def _is_in_python(step: Kernel) -> bool:
    return step.role is Role.HOST and not runs_natively(step)


def _read_natively(plan: Plan) -> set[str]:
    return {name for step in plan.steps if not _is_in_python(step) for name in step.inputs}


def _handed_over(plan: Plan) -> set[str]:
    """The tensors that anything but a kernel reads, under any shape."""
    names = {name for _, name in plan.outputs}
    for step in reversed(plan.steps):
        if step.role is Role.HOST or (step.role is Role.ALIAS and step.outputs[0] in names):
            names.update(step.inputs)
    return names


class _Builder:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.linker = compiler, Linker(compiler)
        self.assembler = self.linker.assembler
        self._numbers = itertools.count()
        self._growths: dict[tuple[Plan, str], Growth] = {}  # by the tensor that each makes

    def routine(self, plan: Plan, outer_symbols: Sequence[str]) -> tuple[Routine, int]:
        """With the bytes of its scratch."""
        assembler, linker, native = self.assembler, self.linker, _read_natively(plan)
        for name in outer_symbols:
            assembler.reveal(name)
        given = [self._from_python(name, plan.types[name], name in native) for name in plan.inputs]
        inputs = {name: value for name, (_, value) in zip(plan.inputs, given, strict=True)}
        for extending in find_extending(plan):
            growth = self._growths[plan, extending.whole] = Growth(linker, extending)
            inputs[extending.head] = growth.head(self._native(inputs[extending.head]))
        for value in inputs.values():
            if isinstance(value, StorageView):
                describe_flat(assembler, value.storage)
        results = self._steps(plan, list(inputs.values()), ())
        extensions = [each.record(plan) for each in self._growths.values() if each.whole]
        grown = {each.output for each in extensions}  # which are dense wherever they are read
        for at, each in enumerate(output_types(plan)):
            if at in grown:
                results[at] = StorageView.whole(self._native(results[at]).storage, each.shape)
            else:
                results[at] = self._dense(results[at], each)
        places = [*map(self._to_python, results, output_types(plan))]
        assembler.stop_if(assembler.number(1))
        views = [result for result in results if isinstance(result, StorageView)]
        wholes = {self._native(results[at]).storage for at in grown}
        for storage, view in views:
            # A kernel has written it straight into memory that can go to the caller.
            is_whole = storage in wholes or (view.offset, product(view.shape)) == (0, storage.size)
            storage.is_alone = is_whole and sum(other.storage is storage for other in views) == 1
        slots, scratch_bytes = assign_slots(assembler, linker.scratch, self.compiler.nominal_sizes)
        for at, result in enumerate(results):
            if isinstance(result, StorageView) and result.storage.is_alone:
                places[at] = places[at]._replace(slot=slots.get(result.storage))
        return Routine(
            np.array(assembler.code, np.int32),
            np.array(assembler.registers, np.int64),
            np.array(assembler.in_frame, np.int32),
            np.array(sorted(linker.in_weights), np.int32),
            assembler.functions,
            tuple(dict.fromkeys(slots.values())),
            assembler.symbols,
            tuple(place for place, _ in given),
            tuple(places),
            assembler.stops,
            tuple(linker.launches),
            tuple(extensions),
        ), scratch_bytes

    def _inline(self, plan: Plan, inputs: Sequence[StorageView]) -> list[StorageView]:
        types = map(plan.types.__getitem__, plan.inputs)
        inputs = [self.linker.retyped(x, each.shape) for x, each in zip(inputs, types, strict=True)]
        origins = self.linker.origins
        results = self._steps(plan, inputs, [name for _, name in plan.outputs])
        self.linker.origins = origins
        return [*map(self._native, results)]

    def _steps(self, plan: Plan, inputs: Sequence[Value], wanted: Collection[str]) -> list[Value]:
        """The machine must have the tensors that are `wanted`, even if no kernel reads them."""
        linker, values = self.linker, dict(zip(plan.inputs, inputs, strict=True))
        native, handed_over = {*_read_natively(plan), *wanted}, _handed_over(plan)
        last_reader = {name: step for step in plan.steps for name in step.inputs}
        kept = {*plan.inputs, *(name for _, name in plan.outputs)}

        def value(name: str, is_for_python: bool) -> Value:
            if name in values:
                return values[name]
            constant = plan.constants[name]
            if not is_for_python:
                return linker.constant(constant)
            return Place("", constant.type, constant=self.compiler.weights.for_python(constant))

        for step in plan.steps:
            linker.origins = step.origins
            operands = [value(name, _is_in_python(step)) for name in step.inputs]
            results: Sequence[Value]
            if _is_in_python(step):
                assert step.node is not None
                ends = [
                    values.get(n) for n in step.inputs if last_reader[n] is step and n not in kept
                ]
                dropped = tuple({each.name: None for each in ends if isinstance(each, Place)})
                is_read = [name in native for name in step.outputs]
                results = self._in_python(step.node, operands, is_read, step.bodies, dropped)
            elif step.role is Role.HOST:
                results = ControlFlow(linker, step, self._inline).emit(
                    [*map(self._native, operands)]
                )
            elif step.graph is None:
                results = [
                    linker.reshape(self._native(operands[0]), plan.types[step.outputs[0]].shape)
                ]
            else:
                inner = [at for at, name in enumerate(step.outputs) if name not in handed_over]
                results = self._kernel(plan, step, [*map(self._native, operands)], inner)
            values.update(zip(step.outputs, results, strict=True))
        return [value(name, name not in wanted) for _, name in plan.outputs]

    def _kernel(
        self, plan: Plan, step: Kernel, operands: Sequence[StorageView], inner: Sequence[int]
    ) -> Sequence[Value]:
        graph = step.graph
        assert graph is not None
        growths = [self._growths[plan, n] for n in step.outputs if (plan, n) in self._growths]
        pieces = Pieces(self.linker, graph, operands, step.shortcuts)
        attention = attention_in_blocks(pieces)
        try:
            if not growths and not attention:
                return self.linker.launch(graph, operands, inner, step.shortcuts)
            self.linker.require(graph)
            for growth in growths:
                concat = growth.extending.concat
                pieces.known[concat.output] = growth.append(pieces.store(concat.inputs[1:]))
            if attention:
                pieces.known[attention.result] = emit_attention(attention, pieces)
            return pieces.store([tensor for _, tensor in graph.outputs], inner)
        except SizesNeeded:
            for growth in growths:
                growth.whole = None
            values: dict[object, Value] = dict(zip(graph.inputs, operands, strict=True))
            for node in graph.live_nodes():
                given = [
                    self.linker.constant(x.constant) if x.constant else values[x]
                    for x in node.inputs
                ]
                (values[node.output],) = self._in_python(node, given, [True], (), ())
            return [values[tensor] for _, tensor in graph.outputs]

    def _in_python(
        self,
        node: Node,
        operands: Sequence[Value],
        is_read: Sequence[bool],
        bodies: Sequence[Plan],
        dropped: tuple[str, ...],
    ) -> list[Value]:
        assembler, linker = self.assembler, self.linker
        self.compiler.fallbacks.append(node.op)
        types = [tensor.type for tensor in node.inputs]
        is_typed = node.foreign is None and all(each.is_regular for each in types)
        if is_typed and (names := symbols(node.shapes)) and all(map(assembler.knows, names)):
            linker.require(self.compiler.one_op(node.op, *types, **node.attrs))
        operands = [*map(self._dense, operands, types)]
        inputs = tuple(map(self._to_python, operands, types))
        known = assembler.known_symbols()
        routines = tuple(_Builder(self.compiler).routine(body, known)[0] for body in bodies)
        made = [
            self._from_python(f"{tensor.name}\0{next(self._numbers)}", tensor.type, is_native)
            for tensor, is_native in zip(node.outputs, is_read, strict=True)
        ]
        outputs = tuple(place for place, _ in made)
        first = assembler.position
        step = HostStep(json.dumps(dump_node(node)), inputs, outputs, routines, dropped)
        assembler.stop_if(assembler.number(1), step)
        linker.launches.append(Launch(first, (first,), (node.op,), tuple(linker.origins), 0))
        results = []
        for _, value in made:
            if isinstance(value, StorageView):  # Python holds the array only until it runs again
                storage = linker.new_scratch(value.storage.dtype, value.storage.size)
                linker.copy(value, storage)
                describe_flat(assembler, storage)
                value = StorageView(storage, value.view)
            results.append(value)
        return results

    def _from_python(
        self, name: str, tensor_type: TensorType, is_native: bool
    ) -> tuple[Place, Value]:
        reveals = tuple(self.assembler.revealed_by(tensor_type.known_shape or ()))
        place = Place(name, tensor_type, reveals=reveals)
        if not is_native:
            return place, place
        storage = self.linker.storage(tensor_type.dtype, product(tensor_type.shape))
        return place._replace(pointer=storage.pointer), StorageView.whole(
            storage, tensor_type.shape
        )

    def _dense(self, value: Value, tensor_type: TensorType) -> Value:
        return value if isinstance(value, Place) else self.linker.dense(value, tensor_type.dtype)

    def _to_python(self, dense: Value, tensor_type: TensorType) -> Place:
        if isinstance(dense, Place):
            return dense
        return Place(
            "", TensorType(dense.view.shape, tensor_type.dtype), self.linker.address(dense)
        )

    @staticmethod
    def _native(value: Value) -> StorageView:
        assert isinstance(value, StorageView)
        return value
