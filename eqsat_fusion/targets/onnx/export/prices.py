"""What an e-node costs in a runtime, in launches."""

import functools
import math
import statistics

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.passes.primitives import add_primitives
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.targets.onnx.write.launches import at_nominal_sizes, launches_of
from eqsat_fusion.targets.onnx.write.opsets import Target, holds

# Small charges settle ties: for the input's own nodes, and then for fewer views.
_NEW, _NODE = 0.03, 0.01
_USUAL_TENSOR = 0.2  # writing a tensor of the graph's median size
_SMALLEST_PRODUCT = 8.0  # so that no saving in launches pays for computing a product twice
_PRODUCT_RANGE = 1e4
# By name, as it is a fact of ONNX: each is one node, and all layers share a mask's Expand.
_ONE_LAUNCH = ("Conv", "ConvTranspose", "Attention", "RotaryEmbedding")


@functools.lru_cache(maxsize=4096)
def _elements(shape: Shape) -> int:
    return math.prod(at_nominal_sizes(shape))


@functools.lru_cache(maxsize=4096)
def _multiplications(op: str, attrs: Attrs, types: tuple[TensorType, ...]) -> int:
    scratch = Graph()
    add_primitives(scratch, op, [scratch.add_input("x", each) for each in types], attrs)
    products = (node for node in scratch.nodes if node.spec.kind is Kind.CONTRACTION)
    shapes = ((node, [x.shape for x in (node.output, *node.inputs)]) for node in products)
    return sum(_elements((*s[0], node.spec.taps(node.attrs, *s))) for node, s in shapes)


class Prices:
    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self._classes, self._target = snapshot.classes, target
        nodes = [n for n in snapshot.nodes if n.source and not n.is_foreign]
        self._usual = statistics.median([self._size(node.eclass) for node in nodes] or [1]) or 1
        products = [work for work in map(self._multiplies, nodes) if work] or [1]
        self._product = max(min(products), max(products) / _PRODUCT_RANGE)

    def _launches(self, node: ENode) -> int | None:
        """None if the opset cannot hold it."""
        if node.op in _ONE_LAUNCH:
            return 1
        given = node.source and node.source.source
        if given and given.op_type == node.op and holds(node.op, (), self._target.opset):
            return int(not OPS[node.op].keeps_order)
        launches = launches_of(node.op, node.attrs, self._types(node), self._target)
        return 1 if launches is None and node.source else launches  # writing it will say why not

    def cost(self, node: ENode) -> float | None:
        if node.is_foreign or node.op == OUTPUT:
            return int(node.is_foreign)
        if (launches := self._launches(node)) is None:
            return None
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
        is_product = OPS[node.op].kind is Kind.CONTRACTION
        return _multiplications(node.op, node.attrs, self._types(node)) if is_product else 0

    def _types(self, node: ENode) -> tuple[TensorType, ...]:
        return tuple(self._classes[child].type for child in node.children)
