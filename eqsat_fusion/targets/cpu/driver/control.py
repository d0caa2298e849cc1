"""If, Loop, Scan and LSTM as branches and loops of the machine, with their bodies inlined."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from eqsat_fusion.frontends.onnx.foreign import If, Loop, Lstm, Scan
from eqsat_fusion.fusion.plan import Kernel, Plan
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, product, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.passes.copying import copy_graph
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import BOOL, INT64, TensorType
from eqsat_fusion.targets.cpu.driver.linking import Linker
from eqsat_fusion.targets.cpu.driver.storage import StorageView, describe_flat

Views: TypeAlias = Sequence[StorageView]
Inline: TypeAlias = Callable[[Plan, Views], list[StorageView]]


def output_types(body: Plan) -> list[TensorType]:
    return [body.types[name] for _, name in body.outputs]


def runs_natively(step: Kernel) -> bool:
    """Not if it takes or gives a sequence or an unknown rank, or stacks a shape that may change."""
    node = step.node
    if node is None or not step.bodies or not isinstance(node.foreign, If | Loop | Scan | Lstm):
        return False
    types = [tensor.type for tensor in (*node.inputs, *node.outputs)]
    for body in step.bodies:
        types += [*map(body.types.__getitem__, body.inputs), *output_types(body)]
    if not all(each.is_regular for each in types):
        return False
    stacked = output_types(step.bodies[0])[::-1][: len(node.foreign.stacked)]
    return symbols(tuple(each.shape for each in stacked)) <= symbols(
        tuple(x.shape for x in node.inputs)
    )


def _reversed(source: StorageView) -> StorageView:
    shape, (stride, *others), offset = source.view
    return source._replace(
        view=Strided(shape, (-stride, *others), offset + (shape[0] - 1) * stride)
    )


def _moved(source: StorageView, old: int, new: int) -> StorageView:
    order = list(range(len(source.view.shape)))
    order.insert(new % len(order), order.pop(old))
    return source._replace(view=source.view.transpose(order))


def _row(source: StorageView, index: Any) -> StorageView:
    shape, strides, offset = source.view
    return source._replace(view=Strided(shape[1:], strides[1:], offset + index * strides[0]))


class ControlFlow:
    """Each method takes the node's inputs, and gives the outputs that it has."""

    def __init__(self, linker: Linker, step: Kernel, inline: Inline) -> None:
        assert step.node is not None
        self.linker, self.assembler, self.inline = linker, linker.assembler, inline
        self.node, self.bodies = step.node, step.bodies
        self.foreign: Any = step.node.foreign

    def emit(self, inputs: Views) -> list[StorageView]:
        kinds = {If: self._if, Loop: self._loop, Scan: self._scan, Lstm: self._lstm}
        results = kinds[type(self.foreign)](inputs)
        declared = [tensor.shape for tensor in self.node.outputs]
        for result, shape in zip(results, declared, strict=True):
            for axis, register in self.assembler.revealed_by(shape):
                self.assembler.move(self.assembler.size(result.view.shape[axis]), register)
        return [*map(self.linker.retyped, results, declared)]

    def _scalar(self, source: StorageView, to: int) -> None:
        misfit = self.linker.misfit(self.node.op, source.view.shape, ())
        self.assembler.require_zero(product(source.view.shape) - 1, misfit)
        self.linker.scalar(source, to)

    def _in_register(self, register: int, tensor_type: TensorType) -> StorageView:
        storage = self.linker.storage(tensor_type.dtype, 1)
        self.assembler.point(storage.pointer, register)
        describe_flat(self.assembler, storage)
        return StorageView.whole(storage, (1,) * tensor_type.rank)

    def _variables(self, types: Sequence[TensorType]) -> tuple[list[StorageView], dict[str, int]]:
        """Storage that is assigned in several places, and the symbols that change with it."""
        names = symbols(tuple(each.shape for each in types))
        own = {
            name: self.assembler.reveal(name)
            for name in sorted(names)
            if not self.assembler.knows(name)
        }
        storages = [self.linker.new_scratch(each.dtype, product(each.shape)) for each in types]
        return [
            StorageView.whole(storage, each.shape)
            for storage, each in zip(storages, types, strict=True)
        ], own

    def _assign(self, variables: Views, values: Views, own: dict[str, int]) -> None:
        """All at once: a value may be another variable, and have its sizes."""
        linker, assembler = self.linker, self.assembler
        pairs = list(zip(variables, values, strict=True))
        sources = [linker.dense(value, variable.storage.dtype) for variable, value in pairs]
        for at, source in enumerate(sources):
            if any(source.storage is variable.storage for variable in variables):
                spare = linker.new_scratch(source.storage.dtype, product(source.view.shape))
                linker.copy(source, spare)
                sources[at] = StorageView.whole(spare, source.view.shape)
        sizes = {}
        for variable, source in zip(variables, sources, strict=True):
            wanted, given = variable.view.shape, source.view.shape
            for dim, size in zip(wanted, given, strict=True):
                if repr(dim) in own and symbols(dim):
                    sizes[own[repr(dim)]] = assembler.move(assembler.size(size))
                else:
                    assembler.require_zero(dim - size, linker.misfit(self.node.op, wanted, given))
            linker.copy(source, variable.storage)
        for register, size in sizes.items():
            assembler.move(size, register)

    def _ready(self, variables: Views) -> list[StorageView]:
        for variable in variables:
            describe_flat(self.assembler, variable.storage)
            self.linker.use(variable.storage)
        return list(variables)

    def _if(self, inputs: Views) -> list[StorageView]:
        condition = self.assembler.allocate(0)
        self._scalar(inputs[0], condition)
        results, own = self._variables([tensor.type for tensor in self.node.outputs])
        for body, holds in zip(self.bodies, (True, False), strict=True):
            with self.assembler.only_if(condition, holds):
                self._assign(results, self.foreign.present(self.inline(body, inputs[1:])), own)
        return self._ready(results)

    def _repeat(
        self,
        limit: int,
        going: int,
        initial: Views,
        types: Sequence[TensorType],
        stacked: Sequence[TensorType],
        body: Callable[[Dim, Views], Views],
    ) -> tuple[list[StorageView], list[StorageView]]:
        """While `going`, up to `limit` trips. `body` gives the next states, then what it stacks."""
        linker, assembler = self.linker, self.assembler
        states, own = self._variables(types)
        self._assign(states, initial, own)
        trip, counter = assembler.new_symbol()
        assembler.move(assembler.number(0), counter)
        stacks = [linker.new_scratch(each.dtype, trip * product(each.shape)) for each in stacked]
        for stack in stacks:
            linker.reserve(stack, 0)
        with linker.counting(counter, limit, going=going):
            results = body(trip, self._ready(states))
            for stack, each, result in zip(stacks, stacked, results[len(states) :], strict=True):
                step = linker.dense(linker.retyped(result, each.shape), each.dtype)
                linker.copy(step, stack, trip * product(each.shape))
            self._assign(states, results[: len(states)], own)
        shapes = ((trip, *each.shape) for each in stacked)
        return self._ready(states), self._ready([*map(StorageView.whole, stacks, shapes)])

    def _loop(self, inputs: Views) -> list[StorageView]:
        (limit, condition, *initial), captured = self.foreign.by_slot(inputs)
        assembler, (plan,) = self.assembler, self.bodies
        most, going = assembler.move(assembler.number(2**62)), assembler.move(assembler.number(1))
        for given, register in ((limit, most), (condition, going)):
            if given is not None:
                self._scalar(given, register)
        types = [plan.types[name] for name in plan.inputs]

        def body(trip: Dim, states: Views) -> Views:
            counter = self._in_register(assembler.size(trip), TensorType((), INT64))
            was_going = self._in_register(assembler.number(1), TensorType(types[1].shape, BOOL))
            goes_on, *results = self.inline(plan, [counter, was_going, *states, *captured])
            self._scalar(goes_on, going)
            return results

        carried, stacked = types[2 : 2 + len(initial)], output_types(plan)[1 + len(initial) :]
        states, stacks = self._repeat(most, going, initial, carried, stacked, body)
        return self.foreign.present([*states, *stacks])

    def _scan(self, inputs: Views) -> list[StorageView]:
        (own, captured), (plan,), setting = (
            self.foreign.by_slot(inputs),
            self.bodies,
            self.foreign.setting,
        )
        count = len(own) - self.foreign.attributes["num_scan_inputs"]
        scanned = [_moved(x, setting("scan_input_axes", at), 0) for at, x in enumerate(own[count:])]
        length = scanned[0].view.shape[0]
        for at, x in enumerate(scanned):
            x = self.linker.retyped(x, (length, *x.view.shape[1:]))
            scanned[at] = _reversed(x) if setting("scan_input_directions", at) else x
        states, stacks = self._repeat(
            self.assembler.size(length),
            self.assembler.number(1),
            own[:count],
            [plan.types[name] for name in plan.inputs[:count]],
            output_types(plan)[count:],
            lambda trip, states: self.inline(
                plan, [*states, *(_row(x, trip) for x in scanned), *captured]
            ),
        )
        for at, stack in enumerate(stacks):
            stack = _reversed(stack) if setting("scan_output_directions", at) else stack
            states.append(_moved(stack, 0, setting("scan_output_axes", at)))
        return self.foreign.present(states)

    def _lstm(self, inputs: Views) -> list[StorageView]:
        linker, attributes = self.linker, self.foreign.attributes
        slots: list[Any] = [*self.foreign.by_slot(inputs)[0], *[None] * 4]
        x, *_, first_h, first_c = slots[:7]
        if is_batch_first := attributes.get("layout", 0):
            x, first_h, first_c = (a and _moved(a, 1, 0) for a in (x, first_h, first_c))
        sides = []
        for side, cell in enumerate(self.node.bodies):
            state = cell.inputs[1].type
            zero = linker.constant(Constant.of(np.zeros(1, state.dtype))).storage
            zeros = StorageView(zero, Strided(state.sizes, (0, 0)))
            shape = (len(self.bodies), *state.shape)
            initial = [
                _row(linker.retyped(a, shape), side) if a else zeros for a in (first_h, first_c)
            ]
            goes_back = side == 1 or attributes.get("direction") == "reverse"
            outputs = self._lstm_side(cell, x, initial, goes_back)
            sides.append(
                [linker.reshape(y, (*y.view.shape[:-2], 1, *state.shape)) for y in outputs]
            )
        y, h, c = (
            linker.apply("Concat", *parts, axis=len(parts[0].view.shape) - 3)
            if parts[1:]
            else parts[0]
            for parts in zip(*sides, strict=True)
        )
        if is_batch_first:
            y, h, c = _moved(y, 2, 0), _moved(h, 1, 0), _moved(c, 1, 0)
        return self.foreign.present([y, h, c])

    def _lstm_side(self, cell: Graph, x: StorageView, initial: Views, goes_back: bool) -> Views:
        """The input's product is taken for all steps at once, which reads its weights only once."""
        linker, (step, h, c) = self.linker, cell.inputs
        (projection,) = (node for node in cell.nodes if step in node.inputs)
        assert projection.inputs[1].constant is not None
        gates = linker.apply(projection.op, x, linker.constant(projection.inputs[1].constant))
        gates, rest = _reversed(gates) if goes_back else gates, Graph()
        copies = {each: rest.add_input(each.name, each.type) for each in (projection.output, h, c)}
        nodes = [node for node in cell.live_nodes() if node is not projection]
        copy_graph(cell, rest, copies=copies | {step: copies[h]}, nodes=nodes)

        def body(trip: Dim, states: Views) -> Views:
            next_h, next_c = linker.launch(rest, [_row(gates, trip), *states])
            return next_h, next_c, next_h

        length: Shape = x.view.shape[:1]
        limit, always = self.assembler.size(length[0]), self.assembler.number(1)
        states, (y,) = self._repeat(limit, always, initial, [h.type, c.type], [h.type], body)
        y = linker.retyped(y, (*length, *h.shape))
        return _reversed(y) if goes_back else y, *states
