"""Makes two models' quantisers read the same values.

The slightest rounding moves a quantised value by a whole step, and a few layers later the models
differ by as much as a real fault would make them. So each quantiser is pinned: it reads what the
input model's read, and what it would have read becomes an output, which is compared as a float.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from eqsat_fusion.check.comparison import QUANTISERS
from eqsat_fusion.check.subject import Subject
from eqsat_fusion.frontends.onnx.protos import describe, onnx_dtype
from eqsat_fusion.ir.graph import Graph

_OWN, _FED = "eqsat_fusion.own.", "eqsat_fusion.fed."


class Pins:
    """The quantisers of activations that both main graphs have, by their outputs' names."""

    def __init__(self, original: Subject, exported: Subject, graph: Graph) -> None:
        self._original, self._exported = original, exported
        kept = _quantisers(exported.proto)
        self._codes: dict[str, int] = {}
        self.titles: dict[str, str] = {}  # of the outputs that pinning adds
        for name, node in _quantisers(original.proto).items():
            read = graph.tensors.get(node.input[0])
            if name in kept and read is not None and read.type.known_dtype is not None:
                self._codes[name] = onnx_dtype(read.dtype)
                self.titles[_OWN + name] = f"the input {node.input[0]!r} of {describe(node)}"

    def __len__(self) -> int:
        return len(self._codes)

    def answer(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs of a pinned model, and the outputs that it should give."""
        expected = self._exposed.run(inputs)
        return {**inputs, **{_FED + name: expected[_OWN + name] for name in self._codes}}, expected

    @cached_property
    def pinned_export(self) -> Subject:
        return self._exported.edited(self.pin)

    @cached_property
    def _exposed(self) -> Subject:
        return self._original.edited(self._expose)

    def _expose(self, model: ModelProto) -> None:
        quantisers = _quantisers(model)
        for name in self._codes:
            read = quantisers[name].input[0]
            model.graph.node.append(helper.make_node("Identity", [read], [_OWN + name]))
            model.graph.output.append(ValueInfoProto(name=_OWN + name))

    def pin(self, model: ModelProto) -> None:
        self._expose(model)
        quantisers = _quantisers(model)
        for name, code in self._codes.items():
            quantisers[name].input[0] = _FED + name
            model.graph.input.append(helper.make_tensor_value_info(_FED + name, code, None))


def _quantisers(model: ModelProto) -> dict[str, NodeProto]:
    computed = {name for node in model.graph.node for name in node.output}
    nodes = (node for node in model.graph.node if node.op_type in QUANTISERS)
    return {node.output[0]: node for node in nodes if node.input[0] in computed}
