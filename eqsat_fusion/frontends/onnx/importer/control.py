"""Imports If, Loop and Scan, with bodies that take what they capture as inputs."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.foreign import If, Loop, Scan
from eqsat_fusion.frontends.onnx.importer.opaque import add_foreign, foreign_for
from eqsat_fusion.frontends.onnx.importer.scope import Scope, Site
from eqsat_fusion.frontends.onnx.limits import ASSUMED_TRIPS
from eqsat_fusion.ir.dims import Dim, Symbolic, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, TensorType

Walk: TypeAlias = Callable[[Scope, GraphProto], list[Tensor]]


class ControlFlow:
    """One node with bodies. `walk` imports a graph's nodes into a scope and gives its outputs."""

    def __init__(self, site: Site, walk: Walk) -> None:
        self.site = site
        self.walk = walk
        self.outer = {name: site.scope.lookup(name) for name in protos.captured_names(site.proto)}
        self.captured = list(dict.fromkeys(t for t in self.outer.values() if t.constant is None))
        # The symbols that mean the same outside a body as inside.
        shapes = tuple(tensor.type.known_shape for tensor in (*site.operands, *self.captured))
        self.outer_symbols = site.run.input_symbols | symbols(shapes)

    def convert(self) -> Sequence[Tensor | None]:
        site = self.site
        site.require(site.op != "Scan" or site.opset >= 9, "a Scan before opset 9 has a batch axis")
        return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[site.op]()

    def _body(self, proto: GraphProto, types: Sequence[TensorType], outputs: int) -> Graph:
        if (len(proto.input), len(proto.output)) != (len(types), outputs):
            raise Error(f"its body {proto.name!r} needs {len(types)} inputs and {outputs} outputs")
        run, graph = self.site.run, Graph(proto.name)
        graph.source = proto
        scope = Scope(run, graph, is_speculative=True)
        for value, tensor_type in zip(proto.input, types, strict=True):
            scope.tensors[value.name] = graph.add_input(value.name, tensor_type)
            run.note_container(graph.inputs[-1], value.type)
        names = {tensor: name for name, tensor in reversed(self.outer.items())}
        inner = {tensor: graph.add_input(names[tensor], tensor.type) for tensor in self.captured}
        for name, tensor in self.outer.items():
            if tensor.constant is not None and tensor not in inner:
                inner[tensor] = graph.add_constant(name, tensor.constant)
            scope.tensors.setdefault(name, inner[tensor])
            if tensor in run.symbolic_values:
                run.symbolic_values[inner[tensor]] = run.symbolic_values[tensor]
            run.note_container(inner[tensor], run.container_types.get(tensor))
        for value, tensor in zip(proto.output, self.walk(scope, proto), strict=True):
            is_own = graph.tensors.get(value.name, tensor) is tensor
            graph.output(value.name if is_own else tensor.name, tensor)
        return graph

    def _joined(self, one: TensorType, other: TensorType, keep: set[str]) -> TensorType:
        """A type that covers both, naming only the symbols in `keep` and new ones."""
        dtype = other.known_dtype if one.known_dtype is None else one.known_dtype
        if one.known_shape is None or other.known_shape is None or one.rank != other.rank:
            return TensorType(None, dtype)
        shape = (
            a if a == b and symbols(a) <= keep else self.site.run.unknown_size()
            for a, b in zip(one.shape, other.shape, strict=True)
        )
        return TensorType(tuple(shape), dtype)

    def _settled(
        self, proto: GraphProto, types: list[TensorType], carried: range, outputs: int
    ) -> Graph:
        """The body, with the `carried` inputs widened until they cover its first outputs."""
        widened: set[str] = set()
        while True:
            body, is_stable = self._body(proto, types, outputs), True
            for position, (_, tensor) in zip(carried, body.outputs, strict=False):
                given, returned = types[position], tensor.type
                if given.known_shape is None:
                    continue
                if returned.known_shape is not None and returned.rank == given.rank:
                    pairs = zip(given.shape, returned.shape, strict=True)
                    shape = (a if getattr(a, "name", None) in widened else b for a, b in pairs)
                    returned = TensorType(tuple(shape), given.dtype)
                if returned != given:
                    types[position] = self._joined(given, returned, self.outer_symbols | widened)
                    widened |= symbols(types[position].known_shape) - self.outer_symbols
                    is_stable = False
            if is_stable:
                return body

    def _outside(self, inner: TensorType) -> TensorType:
        return self._joined(inner, inner, self.outer_symbols)

    def _stacked(self, step: TensorType, length: Dim, axis: int = 0) -> TensorType:
        if step.known_shape is None:
            return step
        shape = list(self._outside(step).shape)
        shape.insert(self.site.axes([axis], step.rank + 1)[0], length)
        return TensorType(tuple(shape), step.dtype)

    def _finish(
        self,
        kind: type[If | Loop | Scan],
        bodies: list[Graph],
        types: Sequence[TensorType],
        trips: Dim,
        steps: Sequence[TensorType] = (),
    ) -> Sequence[Tensor | None]:
        stacked = [
            (
                protos.onnx_dtype(np.float32 if step.known_dtype is None else step.dtype),
                [None if isinstance(dim, Symbolic) else dim for dim in step.known_shape or ()],
            )
            for step in steps
        ]
        count = ASSUMED_TRIPS if isinstance(trips, Symbolic) else trips
        foreign = foreign_for(self.site, kind, body_trips=(count,) * len(bodies), stacked=stacked)
        inputs = [*self.site.operands, *self.captured]
        results = add_foreign(self.site, foreign, inputs, types, bodies)
        for tensor, value in zip(results[::-1], bodies[0].source.output[::-1], strict=False):
            self.site.run.note_container(tensor, value.type)
        return results

    def _if(self) -> Sequence[Tensor | None]:
        site = self.site
        branches = [site.attrs["then_branch"], site.attrs["else_branch"]]
        if site.x.constant is not None and site.x.type.size == 1:
            scope = Scope(site.run, site.scope.graph, site.scope.is_speculative)
            scope.tensors |= self.outer
            scope.outer_names = site.scope.reserved | site.scope.outer_names
            return self.walk(scope, branches[0 if site.x.constant.value().item() else 1])
        bodies = [self._body(branch, [], len(site.proto.output)) for branch in branches]
        types = [
            self._joined(one.type, other.type, self.outer_symbols)
            for (_, one), (_, other) in zip(bodies[0].outputs, bodies[1].outputs, strict=True)
        ]
        return self._finish(If, bodies, types, 1)

    def _loop(self) -> Sequence[Tensor | None]:
        site, proto = self.site, self.site.attrs["body"]
        limit, condition, *initial = site.inputs
        site.require(
            all(tensor is not None for tensor in initial) and len(proto.input) >= 2,
            "a carried value is missing",
        )
        counter = TensorType((), np.dtype("int64"))
        # A counter declared with one axis is given as such by runtimes, against the standard.
        site.require(not proto.input[0].type.tensor_type.shape.dim, "its counter is not a scalar")
        types = [counter, TensorType((), BOOL) if condition is None else condition.type]
        types += [tensor.type for tensor in initial if tensor is not None]
        body = self._settled(proto, types, range(1, len(types)), len(site.proto.output) + 1)
        bound = None if limit is None else site.values(limit)
        trips: Dim = site.run.unknown_size()
        if bound is not None and bound.size == 1 and not isinstance(bound.item(), Symbolic):
            trips = max(bound.item(), 0) if bound.item() < protos.ENDLESS else trips
        going = body.outputs[0][1]
        never_stops = (condition is None or _is_true(condition)) and (
            going is body.inputs[1] or _is_true(going)
        )
        # With no trip at all, runtimes differ on the other axes of a stacked output.
        site.require(trips != 0, "it makes no trip")
        length = trips if never_stops else site.run.unknown_size()
        steps = [tensor.type for _, tensor in body.outputs[len(types) - 1 :]]
        results = [*map(self._outside, types[2:]), *(self._stacked(s, length) for s in steps)]
        return self._finish(Loop, [body], results, trips, steps)

    def _scan(self) -> Sequence[Tensor | None]:
        site = self.site
        states = len(site.operands) - site.attrs["num_scan_inputs"]
        site.require(0 <= states < len(site.operands), "it scans no input")
        site.require(
            all(t.type.known_shape for t in site.operands[states:]),
            "a scanned input's rank is unknown",
        )
        types = [tensor.type for tensor in site.operands[:states]]
        for index, tensor in enumerate(site.operands[states:]):
            given = site.attrs.get("scan_input_axes")
            (axis,) = site.axes([given[index] if given else 0], tensor.ndim)
            length = tensor.shape[axis]
            types.append(TensorType(tensor.shape[:axis] + tensor.shape[axis + 1 :], tensor.dtype))
        body = self._settled(site.attrs["body"], types, range(states), len(site.proto.output))
        steps = [tensor.type for _, tensor in body.outputs[states:]]
        axes = site.attrs.get("scan_output_axes") or [0] * len(steps)
        results = [self._outside(state) for state in types[:states]]
        results += [self._stacked(s, length, axis) for s, axis in zip(steps, axes, strict=True)]
        return self._finish(Scan, [body], results, length, steps)


def _is_true(tensor: Tensor) -> bool:
    return tensor.constant is not None and bool(tensor.constant.value().all())
