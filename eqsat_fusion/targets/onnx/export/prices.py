"""What an e-node costs in a runtime, in launches."""

import functools
import math
import statistics

from eqsat_fusion.egraph.snapshot import OUTPUT, ENode, Snapshot
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.targets.onnx.write.launches import at_nominal_sizes, launches_of
from eqsat_fusion.targets.onnx.write.opsets import Target, holds

# Small charges settle ties: for the input's own nodes, and then for fewer views.
_NEW, _NODE = 0.03, 0.01
_USUAL_TENSOR = 0.2  # writing a tensor of the graph's median size
_SMALLEST_PRODUCT = 8.0  # so that no saving in launches pays for computing a product twice
_PRODUCT_RANGE = 1e4
# What the writer adds to these, such as a mask's Expand, is shared by all the layers.
_ONE_LAUNCH = ("Conv", "ConvTranspose", "Attention", "RotaryEmbedding")


@functools.lru_cache(maxsize=4096)
def _elements(shape: Shape) -> int:
    return math.prod(at_nominal_sizes(shape))


class Prices:
    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self._classes, self._target = snapshot.classes, target
        nodes = [n for n in snapshot.nodes if n.source and not n.is_foreign]
        self._usual = statistics.median([self._size(node.eclass) for node in nodes] or [1]) or 1
        products = [work for work in map(self._multiplies, nodes) if work] or [1]
        self._product = max(min(products), max(products) / _PRODUCT_RANGE)

    def launches(self, node: ENode) -> int | None:
        """None if the opset cannot hold it."""
        if node.is_foreign or node.op == OUTPUT:
            return int(node.is_foreign and node.op != OUTPUT)
        if node.op in _ONE_LAUNCH:
            return 1
        given = node.source and node.source.source
        if given and given.op_type == node.op and holds(node.op, (), self._target.opset):
            return int(node.op != "Reshape")
        types = tuple(self._classes[child].type for child in node.children)
        launches = launches_of(node.op, node.attrs, types, self._target)
        return 1 if launches is None and node.source else launches  # writing it will say why not

    def cost(self, node: ENode) -> float | None:
        launches = self.launches(node)
        if launches is None or node.is_foreign or node.op == OUTPUT:
            return launches
        return (
            launches * (1 + self.copying(node))
            + _SMALLEST_PRODUCT * self._multiplies(node) / self._product
            + max(launches, 1) * (_NODE if node.source is not None else _NODE + _NEW)
        )

    def copying(self, node: ENode) -> float:
        return _USUAL_TENSOR * self._size(node.eclass) / self._usual

    def _size(self, eclass: int) -> int:
        return _elements(self._classes[eclass].type.shape)

    def _multiplies(self, node: ENode) -> int:
        if OPS[node.op].kind is not Kind.CONTRACTION:
            return 0
        x, w = (self._classes[child].type.shape for child in node.children[:2])
        if node.op == "ConvTranspose":
            return _elements(x + w[1:])
        if node.op == "Attention":
            length = self._classes[node.children[2]].type.shape[-2:-1]
            return _elements(x + w[-2:-1]) + self._size(node.eclass) * _elements(length)
        is_last = len(w) == 1 or node.attrs.get("transB")
        depth = w[1:] if node.op == "Conv" else w[-1:] if is_last else w[-2:-1]
        return self._size(node.eclass) * _elements(depth)
