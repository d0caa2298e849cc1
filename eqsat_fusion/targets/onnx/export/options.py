"""The ways to compute each e-class in a runtime: an e-node, or a part of a Split."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.frontends.onnx.file.weights import Sparse
from eqsat_fusion.frontends.onnx.protos import ALLOWZERO_OPSET
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, HALVES, TensorType
from eqsat_fusion.targets.onnx.export.quantised import quantised_tensors
from eqsat_fusion.targets.onnx.write.attention import may_empty_a_row
from eqsat_fusion.targets.onnx.write.opsets import Target, may_hold_zero

_SMALL_ELEMENTS = 1 << 12
_LEAST_ATTRIBUTE = 2.0**-149  # an ONNX attribute is a float32, in which less is zero
_NEVER_EMPTY = ("Gemm", "Attention", "RotaryEmbedding")
# What runtimes that have float64 at all have it for.
_IN_FLOAT64 = frozenset({"Add", "Div", "Gemm", "MatMul", "Mul", "Softmax", "Sub", "Swish"})


@dataclass(frozen=True)
class Part:
    """A Slice that one Split of its operand gives, together with its siblings."""

    node: ENode
    axis: int
    sizes: tuple[int, ...]
    index: int


class Options:
    """The input's own e-nodes, and those new ones that runtimes run as well."""

    def __init__(self, snapshot: Snapshot, target: Target, uses: Counter[Constant]) -> None:
        self._classes, self._uses = snapshot.classes, uses
        self._has_allowzero = target.opset >= ALLOWZERO_OPSET
        self._seen = {self._signature(node) for node in snapshot.nodes if node.source}
        self._quantised = {snapshot.class_of[t] for t in quantised_tensors(snapshot.graph)}

    def of(self, eclass: int) -> list[ENode]:
        return list(filter(self._is_allowed, self._classes[eclass].nodes))

    def _type(self, eclass: int) -> TensorType:
        return self._classes[eclass].type

    def _signature(self, node: ENode) -> tuple[object, ...]:
        return (node.op, *(self._type(child).known_dtype for child in node.children[:1]))

    def _is_allowed(self, node: ENode) -> bool:
        if node.source is not None or node.op == OUTPUT:
            return True
        if OPS[node.op].internal or not self._quantised.isdisjoint((node.eclass, *node.children)):
            return False
        if any(map(self._adds_weights, node.children)):
            return False
        if 0 < node.attrs.get("epsilon", 0) < _LEAST_ATTRIBUTE:
            return False
        shapes = [self._type(eclass).shape for eclass in (node.children[0], node.eclass)]
        # By name: these are limits of single ops of ONNX, or of its runtimes.
        if node.op == "Reshape" and not self._has_allowzero and may_hold_zero(*shapes):
            return False
        if node.op in _NEVER_EMPTY and any(0 in self._type(x).shape for x in node.children):
            return False
        if node.op == "Attention" and not self._can_attend(node):
            return False
        dtype = self._type(node.children[0]).dtype
        return (
            dtype in (FLOAT32, HALVES[0])
            or (dtype == FLOAT64 and node.op in _IN_FLOAT64)
            or OPS[node.op].kind is Kind.VIEW
            or self._signature(node) in self._seen
        )

    def _can_attend(self, node: ENode) -> bool:
        masks = () if node.attrs["guarded"] else node.children[3:]
        given = (self._classes[mask].tensors for mask in masks)
        is_safe = all(tensors and not may_empty_a_row(tensors[0]) for tensors in given)
        return is_safe and 1e-6 < node.attrs["scale"] < 1e6

    def _adds_weights(self, child: int) -> bool:
        """Whether a rule made this constant from a shared or sparse weight, or far larger."""
        eclass = self._classes[child]
        if eclass.constant is None or eclass.tensors:
            return False
        if any(isinstance(weight.source, Sparse) for weight in _weights_behind(eclass.constant)):
            return True
        # The laws have bounded the growth of what they merged.
        weights = _weights_behind(eclass.constant, stops_at_merged=True)
        if eclass.type.size <= _SMALL_ELEMENTS:
            return False
        is_larger = eclass.type.size > 2 * sum(weight.type.size for weight in weights)
        return is_larger or any(self._uses[weight] > 1 for weight in weights)

    def parts(self) -> Iterator[Part]:
        """The Slices that, side by side, make up their whole operand."""
        pieces: dict[tuple[int, int], dict[int, dict[int, ENode]]] = {}
        for node in (node for eclass in self._classes for node in eclass.nodes):
            # By name: ONNX's Split stands for this op alone.
            if node.op != "Slice" or node.is_foreign or set(node.attrs["steps"]) != {1}:
                continue
            whole, sizes = self._type(node.children[0]).shape, node.attrs["sizes"]
            cut = [axis for axis, dim in enumerate(whole) if sizes[axis] != dim]
            if len(cut) == 1 and isinstance(whole[cut[0]], int) and sizes[cut[0]] != 0:
                starts = pieces.setdefault((node.children[0], cut[0]), {})
                starts.setdefault(node.attrs["starts"][cut[0]], {})[sizes[cut[0]]] = node
        for (operand, axis), starts in pieces.items():
            for pick in (min, max):
                row, position = [], 0
                while position in starts and Symbolic not in map(type, starts[position]):
                    row.append(starts[position][pick(starts[position])])
                    position += pick(starts[position])
                sizes = tuple(node.attrs["sizes"][axis] for node in row)
                rest = self._type(operand).sizes[axis] - position
                if len(row) > 1:
                    sizes += (rest,) * (rest > 0)
                    yield from (Part(node, axis, sizes, index) for index, node in enumerate(row))


def weight_uses(snapshot: Snapshot) -> Counter[Constant]:
    """How many of the model's nodes, in any of its bodies, read each large stored tensor."""
    uses: Counter[Constant] = Counter()
    for node in (node for node in snapshot.nodes if node.source):
        for child in node.children:
            uses.update(_weights_behind(snapshot.classes[child].constant))
        for body in node.bodies:
            uses.update(weight_uses(body))
    return uses


def _weights_behind(constant: Constant | None, stops_at_merged: bool = False) -> set[Constant]:
    """The large or sparse stored tensors that a constant is computed from."""
    leaves = constant.leaves(stops_at_merged) if constant else ()
    return {x for x in leaves if x.type.size > _SMALL_ELEMENTS or isinstance(x.source, Sparse)}
