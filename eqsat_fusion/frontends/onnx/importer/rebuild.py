"""Copies a builder's graph with sizes put in and constants folded."""

from collections.abc import Mapping

from eqsat_fusion.frontends.onnx.importer.folding import Folder
from eqsat_fusion.ir.dims import substitute, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.passes.copying import copy_graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType


def _bound(tensor: Tensor, sizes: Mapping[str, int]) -> TensorType:
    return TensorType(substitute(tensor.type.known_shape, sizes), tensor.type.known_dtype)


def rebuilt(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    result, folder = Graph(graph.name), Folder()
    result.source, result.defaults = graph.source, dict(graph.defaults)
    copies = {t: result.add_input(t.name, _bound(t, sizes)) for t in graph.inputs}
    for tensor in graph.tensors.values():
        if tensor.constant is not None and tensor not in copies:
            copies[tensor] = result.add_constant(tensor.name, tensor.constant)

    def visit(node: Node, *operands: Tensor) -> tuple[Tensor, ...]:
        outputs = _copy(node, list(operands), result, sizes, folder)
        if outputs[0].producer is not None:
            outputs[0].producer.source = node.source
        return outputs

    copy_graph(graph, result, visit, copies, graph.nodes)
    for tensor, copy in copies.items():
        copy.is_anonymous = tensor.is_anonymous
    result.tensors |= {name: copies[t] for name, t in graph.tensors.items() if t in copies}
    return result


def _copy(
    node: Node, inputs: list[Tensor], graph: Graph, sizes: Mapping[str, int], folder: Folder
) -> tuple[Tensor, ...]:
    if node.foreign is not None:
        return graph.add_foreign(
            node.op,
            inputs,
            [(tensor.name, _bound(tensor, sizes)) for tensor in node.outputs],
            node.foreign,
            bodies=[rebuilt(body, sizes) for body in node.bodies],
            name=node.name,
            origins=node.origins,
        )
    attrs = Attrs(**{key: substitute(value, sizes) for key, value in node.attrs.items()})
    constants = [tensor.constant for tensor in inputs if tensor.constant is not None]
    if len(constants) == len(inputs) and not symbols(tuple(attrs.values())):
        folded = folder.table_op(node.op, attrs, constants)
        if folded is not None:
            return (graph.add_constant(node.output.name, folded),)
    names = {"name": node.name, "output": node.output.name}
    return (graph.add(node.op, inputs, attrs, origins=node.origins, **names),)
