"""A grouped convolution as a batch of dense ones, for groups that are too large for SRAM.

A grouped Conv's tile takes whole groups. With the groups on an axis of their own, a tile may take
a part of one, and its input channels may stream.
"""

from typing import Any

import numpy as np

from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.spec import Frame, OpSpec, Product, Reach, Regions, Sizes, define
from eqsat_fusion.ir.types import Attrs, TensorType

BATCHED = {"Conv": "BatchedConv", "ConvTranspose": "BatchedConvTranspose"}


def with_groups_as_batches(graph: Graph) -> Graph | None:
    """A graph of primitives with its grouped convolutions batched; None if it has none."""
    grouped = [node for node in graph.nodes if node.op in BATCHED and node.attrs["groups"] > 1]
    if not grouped:
        return None
    result = Graph(graph.name)
    copies = {tensor: result.add_input(tensor.name, tensor.type) for tensor in graph.inputs}
    for node in graph.nodes:
        operands = [
            result.add_constant(None, x.constant) if x.constant else copies[x] for x in node.inputs
        ]
        if node in grouped:
            (x, w), groups = operands, node.attrs["groups"]
            x = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
            w = w.reshape(groups, -1, *w.shape[1:])
            y = result.add(BATCHED[node.op], [x, w], node.attrs.replace(groups=1))
            copies[node.output] = y.reshape(node.output.shape)
        else:
            copies[node.output] = result.add(node.op, operands, node.attrs)
    result.outputs = [(name, copies[tensor]) for name, tensor in graph.outputs]
    return result


def _one_group(output: Any, x: Any, w: Any) -> tuple[Any, Any, Any]:
    """Shapes or boxes without the groups: axis 1 of the images, and axis 0 of the weights."""
    return (*output[:1], *output[2:]), (*x[:1], *x[2:]), w[1:]


def _define_batched(name: str, dense: OpSpec) -> None:
    def infer(attrs: Attrs, x: TensorType, w: TensorType) -> TensorType:
        _, images, weights = _one_group((), x.shape, w.shape)
        one = dense.infer(attrs, TensorType(images, x.dtype), TensorType(weights, w.dtype)).shape
        return TensorType((one[0], x.shape[1], *one[1:]), x.dtype)

    def regions(attrs: Attrs, *shapes: Sizes) -> Regions:
        assert dense.regions is not None
        x, w = (
            [reach._replace(axis=reach.axis + 1) if reach.axis else reach for reach in reaches]
            for reaches in dense.regions(attrs, *_one_group(*shapes))
        )
        return [[x[0], Reach(1), *x[1:]], [Reach(1), *w]]

    def product(attrs: Attrs, output: Sizes, x: Sizes, w: Sizes) -> Product:
        return Product((0, *range(3, len(output))), 2, dense.taps(attrs, *_one_group(output, x, w)))

    def evaluate(attrs: Attrs, frame: Frame, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        output, *inputs = _one_group(frame.output, *frame.inputs)
        one = Frame(output, tuple(inputs), _one_group((), *frame.shapes)[1:])
        groups = [dense.run(attrs, one, [x[:, g], w[g]], x.dtype) for g in range(len(w))]
        return np.stack(groups, 1)

    fields = {"infer": infer, "regions": regions, "product": product, "evaluate": evaluate}
    define(
        name,
        Kind.CONTRACTION,
        2,
        defaults=dense.defaults,
        merge=dense.merge,
        internal=True,
        **fields,
    )


for _dense, _batched in BATCHED.items():
    _define_batched(_batched, OPS[_dense])
