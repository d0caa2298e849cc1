"""Finds the quantised groups of a graph, which runtimes match as they stand to run on integers.

Runtimes match them by the names of ONNX's ops, and so does this.
"""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# Runtimes move a dequantisation across these.
_CARRIERS = frozenset({
    "Cast", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Pad", "Reshape",
    "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip


def quantised_tensors(graph: Graph) -> set[Tensor]:
    """The tensors whose producers and consumers must stay as they are."""
    nodes, found = graph.live_nodes(), set[Tensor]()
    dequantised: set[Tensor] = set()
    unscaled: set[Tensor] = set()  # an integer product, on its way to a Cast and a Mul
    for node in nodes:
        if node.op in ("DequantizeLinear", "QuantizeLinear"):
            found.update((node.inputs[0], *node.outputs))
        if node.op == "DequantizeLinear" or _carries(node, dequantised):
            dequantised.update(node.outputs)
        is_rescaling = node.op in ("Cast", "Mul") and not unscaled.isdisjoint(node.inputs)
        if node.op in _INTEGER_PRODUCTS or is_rescaling:
            found.update((*node.outputs, *(node.inputs if is_rescaling else ())))
            unscaled.update(node.outputs if node.op != "Mul" else ())
    matched: set[Tensor] = set()
    for node in reversed(nodes):
        if node.op in (*_PRODUCTS, "QuantizeLinear") or (
            _carries(node, dequantised) and not matched.isdisjoint(node.outputs)
        ):
            matched.update(dequantised.intersection(node.inputs))
    return found | matched


def _carries(node: Node, dequantised: set[Tensor]) -> bool:
    if node.op in ("Mul", "Div") and any(tensor.constant for tensor in node.inputs):
        return not dequantised.isdisjoint(node.inputs)
    return node.op in _CARRIERS and not dequantised.isdisjoint(node.inputs)
