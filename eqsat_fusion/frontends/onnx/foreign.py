"""ONNX nodes outside the op table: kept as they are, and run on the host."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import NodeProto, TypeProto, ValueInfoProto, helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.protos import attributes, captured_names, numpy_dtype, onnx_dtype
from eqsat_fusion.frontends.onnx.runtimes import RUNTIMES, Session
from eqsat_fusion.ir.graph import Foreign, RunBody

_FORMAT_VERSION = 1


@dataclass(eq=False, repr=False)
class OnnxOp(Foreign):
    """The graph node's inputs are the message's, less omitted ones, and then what it captures."""

    proto: NodeProto
    opsets: Mapping[str, int]
    is_random: bool = False
    body_trips: tuple[int, ...] = ()
    # Of the inputs that are not tensors, such as sequences, by position among the graph node's.
    container_types: Mapping[int, TypeProto] = field(default_factory=dict)
    # The element type and the sizes (None where unknown) of each output that the bodies stack.
    stacked: Sequence[tuple[int, Sequence[int | None]]] = ()
    reason: str = ""
    _session: Session | None = field(default=None, init=False)

    def trips(self) -> tuple[int, ...]:
        return self.body_trips

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return attributes(self.proto)

    def settings(self) -> Hashable:
        """All that tells it from another node of its op with the same operands."""
        given = tuple(map(bool, self.proto.input))
        return given, *(attribute.SerializeToString() for attribute in self.proto.attribute)

    def by_slot(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs with None for each omitted one, and the captured values."""
        remaining = iter(inputs)
        return [next(remaining) if name else None for name in self.proto.input], list(remaining)

    def present(self, outputs: Sequence[Any]) -> list[Any]:
        return [value for name, value in zip(self.proto.output, outputs, strict=False) if name]

    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        return self.evaluate_alone(inputs)

    def evaluate_alone(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, from a model of this one node."""
        names = [*filter(None, self.proto.input), *captured_names(self.proto)]
        values = [np.asarray(v) if isinstance(v, np.generic) else v for v in inputs]
        if self._session is None:
            declared = {
                name: ValueInfoProto(name=name, type=self._type_of(position, value))
                for position, (name, value) in enumerate(zip(names, values, strict=True))
            }
            outputs = [ValueInfoProto(name=name) for name in self.proto.output if name]
            graph = helper.make_graph([self.proto], "node", list(declared.values()), outputs)
            imports = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
            version = max(7, helper.find_min_ir_version_for(imports, ignore_unknown=True))
            model = helper.make_model(graph, opset_imports=imports, ir_version=version)
            # ONNX Runtime goes first, as the more faithful. But its sessions all draw alike.
            self._session = Session(model, tuple(RUNTIMES)[:: -1 if self.is_random else 1])
        return list(self._session.run(dict(zip(names, values, strict=True))).values())

    def _type_of(self, position: int, value: Any) -> TypeProto:
        if position in self.container_types:
            return self.container_types[position]
        if isinstance(value, list):
            element = self._type_of(-1, value[0]) if value else TypeProto()
            return helper.make_sequence_type_proto(element)
        if isinstance(value, np.ndarray):
            return helper.make_tensor_type_proto(onnx_dtype(value.dtype), None)
        return TypeProto()

    def stack(self, index: int, steps: Sequence[np.ndarray]) -> np.ndarray:
        if steps:
            return np.stack(steps)
        code, sizes = self.stacked[index]
        return np.zeros([0, *(size or 0 for size in sizes)], numpy_dtype(code))


class If(OnnxOp):
    """Bodies: the then-branch and the else-branch. Both take all that either captures."""

    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        return self.present(run_body(0 if np.asarray(inputs[0]).item() else 1, inputs[1:]))


class Loop(OnnxOp):
    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        (limit, condition, *carried), captured = self.by_slot(inputs)
        going = np.array(True) if condition is None else condition
        trips = itertools.count() if limit is None else range(np.asarray(limit).item())
        steps: list[list[Any]] = [[] for _ in self.stacked]
        for trip in trips:
            if not np.asarray(going).item():
                break
            going, *results = run_body(0, [np.array(trip, np.int64), going, *carried, *captured])
            carried = results[: len(carried)]
            for collected, value in zip(steps, results[len(carried) :], strict=True):
                collected.append(value)
        return self.present([*carried, *itertools.starmap(self.stack, enumerate(steps))])


class Scan(OnnxOp):
    def setting(self, name: str, index: int) -> int:
        """The axis or the direction of one scanned input or output."""
        values = self.attributes.get(name)
        return values[index] if values else 0

    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        own, captured = self.by_slot(inputs)
        states = own[: -self.attributes["num_scan_inputs"]]
        scanned = []
        for index, array in enumerate(own[len(states) :]):
            array = np.moveaxis(array, self.setting("scan_input_axes", index), 0)
            scanned.append(array[::-1] if self.setting("scan_input_directions", index) else array)
        steps: list[list[Any]] = [[] for _ in self.stacked]
        for trip in range(len(scanned[0])):
            results = run_body(0, [*states, *(array[trip, ...] for array in scanned), *captured])
            states = list(results[: len(states)])
            for collected, value in zip(steps, results[len(states) :], strict=True):
                collected.append(value)
        for index, collected in enumerate(steps):
            if self.setting("scan_output_directions", index):
                collected.reverse()
            axis = self.setting("scan_output_axes", index)
            states.append(np.moveaxis(self.stack(index, collected), 0, axis))
        return self.present(states)


class Lstm(OnnxOp):
    """One body for each direction: a cell from (x, h, c) to (h, c), with its weights inside."""

    def evaluate(self, inputs: Sequence[Any], run_body: RunBody) -> Sequence[Any]:
        slots: list[Any] = [*self.by_slot(inputs)[0], *[None] * 4]
        x, _, r, _, _, first_h, first_c = slots[:7]
        batch_first = self.attributes.get("layout", 0)
        if batch_first:
            x, first_h, first_c = (
                a if a is None else a.swapaxes(0, 1) for a in (x, first_h, first_c)
            )
        shape = (len(r), x.shape[1], r.shape[2])
        h, c = (np.zeros(shape, x.dtype) if a is None else a.copy() for a in (first_h, first_c))
        y = np.empty((len(x), *shape), x.dtype)
        for side in range(len(r)):
            backwards = side == 1 or self.attributes.get("direction") == "reverse"
            for step in range(len(x))[:: -1 if backwards else 1]:
                h[side], c[side] = run_body(side, [x[step], h[side], c[side]])
                y[step, side] = h[side]
        if batch_first:
            return self.present([y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])
        return self.present([y, h, c])


_KINDS = {kind.__name__: kind for kind in (OnnxOp, If, Loop, Scan, Lstm)}


def _encoded(message: Any) -> str:
    return base64.b64encode(message.SerializeToString(deterministic=True)).decode()


def dump_foreign(foreign: Foreign) -> dict[str, Any]:
    """A foreign op as JSON data. Its bodies belong to its node, and are not included."""
    if not isinstance(foreign, OnnxOp):
        raise Error(f"a {type(foreign).__name__} is no ONNX op, and cannot be saved")
    return {
        "version": _FORMAT_VERSION,
        "kind": type(foreign).__name__,
        "node": _encoded(foreign.proto),
        "opsets": dict(foreign.opsets),
        "random": foreign.is_random,
        "trips": list(foreign.body_trips),
        "containers": [[at, _encoded(proto)] for at, proto in foreign.container_types.items()],
        "stacked": [[code, list(sizes)] for code, sizes in foreign.stacked],
    }


def restore_foreign(data: Mapping[str, Any]) -> Foreign:
    try:
        if data["version"] != _FORMAT_VERSION:
            raise ValueError(f"its version is {data['version']!r}, not {_FORMAT_VERSION}")
        return _KINDS[data["kind"]](
            NodeProto.FromString(base64.b64decode(data["node"])),
            dict(data["opsets"]),
            bool(data["random"]),
            tuple(data["trips"]),
            {at: TypeProto.FromString(base64.b64decode(text)) for at, text in data["containers"]},
            [(code, tuple(sizes)) for code, sizes in data["stacked"]],
        )
    except (KeyError, TypeError, ValueError, DecodeError) as error:
        raise Error(f"a saved op cannot be read ({error!r}); save the program again") from None
