"""Appends new nodes to a graph, named after the input node that they replace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx import helper

from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.frontends.onnx.limits import OLDEST_OPSET
from eqsat_fusion.ir.dims import Dim
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType


@dataclass
class NodeBuilder:
    graph: Graph
    stem: str
    origins: tuple[str, ...]

    def add(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        name = f"{self.stem}/{op}"
        result = self.graph.add(op, inputs, attrs, name=name, origins=self.origins)
        result.name = f"{result.producer.name}_output"
        return result

    def foreign(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        results: Sequence[TensorType],
        opset: int,
        domain: str = "",
        **attrs: Any,
    ) -> tuple[Tensor, ...]:
        """An op outside the table, as the `opset` of its domain defines it."""
        names = ["" if tensor is None else f"x{at}" for at, tensor in enumerate(inputs)]
        outputs = [f"y{at}" for at in range(len(results))]
        proto = helper.make_node(op, names, outputs, domain=domain or None, **attrs)
        name = f"{self.stem}/{op}"
        return self.graph.add_foreign(
            op,
            [tensor for tensor in inputs if tensor is not None],
            [(f"{name}_output", result) for result in results],
            OnnxOp(proto, {domain: opset}),
            name=name,
            origins=self.origins,
        )

    def reshaped(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if x.shape == tuple(shape) else self.add("Reshape", x, shape=tuple(shape))

    def split(self, x: Tensor, axis: int, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        types = [TensorType((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in sizes]
        return self.foreign("Split", [x], types, OLDEST_OPSET, axis=axis, split=sizes)
