"""Reference evaluation in numpy, one op at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.arguments import bind_sizes, ordered_inputs
from eqsat_fusion.ir.constants import Constant, Recipe, absence_of
from eqsat_fusion.ir.dims import substitute, symbols
from eqsat_fusion.ir.graph import Graph, Node, RunBody
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.passes.primitives import add_primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT8S, Attrs, TensorType, bits
from eqsat_fusion.kernel.interpreter import Frame


def evaluate_op(op: str, attrs: Attrs, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One op of the table on whole arrays. Its attributes hold no symbols."""
    scratch = Graph()
    values = {scratch.add_input("x", TensorType(a.shape, a.dtype)): a for a in arrays}
    result = add_primitives(scratch, op, scratch.inputs, attrs)
    for node in scratch.nodes:
        operands = [value_of(tensor, values) for tensor in node.inputs]
        frame = Frame.whole(*node.shapes)
        values[node.output] = node.spec.run(node.attrs, frame, operands, node.output.dtype)
    return values[result]


def fold(op: str, attrs: Attrs, inputs: Sequence[Constant]) -> Constant:
    """The constant that an op gives on constants. It is computed when it is first read."""
    result = OPS[op].result_type(attrs, [constant.type for constant in inputs])
    return Constant(
        result,
        lambda: evaluate_op(op, attrs, [constant.value() for constant in inputs]),
        Recipe(op, tuple(inputs), attrs),
        absence=absence_of(inputs),
    )


def keeps_packed(op: str, inputs: Sequence[Constant]) -> bool:
    """Whether to fold the op would store quantised weights in a wider type."""
    return OPS[op].unpacks and bits(inputs[0].type.dtype) < 32


def value_of(tensor: Tensor, values: Mapping[Tensor, Any]) -> Any:
    return values[tensor] if tensor.constant is None else tensor.constant.value()


def _typed(tensor: Tensor, value: Any) -> Any:
    """ONNX Runtime hands float8 over as bytes."""
    is_float8 = tensor.type.known_dtype is not None and tensor.dtype in FLOAT8S
    return value.view(tensor.dtype) if is_float8 else value


def _as_declared(tensor: Tensor, value: Any, sizes: Mapping[str, int]) -> Any:
    """A loop that makes no trip has no row to show the other sizes of what it stacks."""
    if not isinstance(value, np.ndarray) or value.size or not tensor.type.known_shape:
        return value
    shape = substitute(tensor.shape, sizes)
    return value.reshape(shape) if 0 in shape and not symbols(shape) else value


def evaluate_node(
    node: Node, inputs: Sequence[Any], sizes: dict[str, int], run_body: RunBody
) -> Sequence[Any]:
    """The node's outputs. `sizes` holds the symbols known so far, and gains those it reveals."""
    for tensor, value in zip(node.inputs, inputs, strict=True):
        bind_sizes(tensor.type, value, sizes)
    try:
        if node.foreign is not None:
            outputs = list(map(_typed, node.outputs, node.foreign.evaluate(inputs, run_body)))
            if node.bodies:
                outputs = [
                    _as_declared(*pair, sizes) for pair in zip(node.outputs, outputs, strict=True)
                ]
        else:
            attrs = Attrs(**{key: substitute(value, sizes) for key, value in node.attrs.items()})
            outputs = [evaluate_op(node.op, attrs, [np.asarray(value) for value in inputs])]
    except Error as error:
        raise Error(f"node {node.name!r} ({node.op}): {error}") from None
    for tensor, value in zip(node.outputs, outputs, strict=True):
        bind_sizes(tensor.type, value, sizes)
    return outputs


def evaluate_in_order(
    graph: Graph, inputs: Sequence[Any], outer_sizes: Mapping[str, int] | None = None
) -> list[Any]:
    """The graph's outputs from its inputs, both by position."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    sizes = dict(outer_sizes or {})
    for tensor, value in values.items():
        bind_sizes(tensor.type, value, sizes)
    nodes = graph.live_nodes()
    last_reader = {tensor: node for node in nodes for tensor in node.inputs}
    kept = {tensor for _, tensor in graph.outputs}
    for node in nodes:
        outputs = evaluate_node(
            node,
            [value_of(tensor, values) for tensor in node.inputs],
            sizes,
            lambda index, arguments, bodies=node.bodies: evaluate_in_order(  # type: ignore[misc]
                bodies[index], arguments, sizes
            ),
        )
        values.update(zip(node.outputs, outputs, strict=True))
        for tensor in node.inputs:
            if last_reader[tensor] is node and tensor not in kept:
                values.pop(tensor, None)
    return [value_of(tensor, values) for _, tensor in graph.outputs]


def evaluate(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    types = {tensor.name: tensor.type for tensor in graph.inputs}
    outputs = evaluate_in_order(graph, ordered_inputs(types, graph.defaults, inputs))
    return {name: value for (name, _), value in zip(graph.outputs, outputs, strict=True)}
