"""The ways to compute each e-class in a runtime: one e-node, or one ONNX node that covers two."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eqsat_fusion.egraph.snapshot import OUTPUT, ENode, Snapshot
from eqsat_fusion.frontends.onnx.file.weights import Sparse
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, HALVES, Attrs, TensorType
from eqsat_fusion.targets.onnx.export.quantised import quantised_tensors
from eqsat_fusion.targets.onnx.write.opsets import ALLOWZERO_OPSET, Target, may_hold_zero

_SMALL_ELEMENTS = 1 << 12
_LEAST_ATTRIBUTE = 2.0**-149  # an ONNX attribute is a float32, in which less is zero
_GEMM_DTYPES = (FLOAT32, FLOAT64, HALVES[0])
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
    """A cover is an e-node that the e-graph lacks. Its operands may need a free Reshape."""

    def __init__(
        self, snapshot: Snapshot, target: Target, uses: Counter[Constant], is_exact: bool
    ) -> None:
        self._classes = snapshot.classes
        self._uses = uses
        self._is_exact = is_exact
        self._has_allowzero = target.opset >= ALLOWZERO_OPSET
        originals = [node for c in self._classes for node in c.nodes if node.source is not None]
        self._seen = {self._signature(node) for node in originals}
        self._quantised = {snapshot.class_of[t] for t in quantised_tensors(snapshot.graph)}

    def of(self, eclass: int) -> Iterator[ENode]:
        for node in self._classes[eclass].nodes:
            if node.source is not None or node.op == OUTPUT or self._is_allowed(node):
                yield node
            if not node.is_foreign:
                yield from filter(self._is_allowed, self._covers(node))

    def _type(self, eclass: int) -> TensorType:
        return self._classes[eclass].type

    def _signature(self, node: ENode) -> tuple[object, ...]:
        return (node.op, *(self._type(child).known_dtype for child in node.children[:1]))

    def _is_allowed(self, node: ENode) -> bool:
        if OPS[node.op].internal or not self._quantised.isdisjoint((node.eclass, *node.children)):
            return False
        if any(map(self._adds_weights, node.children)):
            return False
        if 0 < node.attrs.get("epsilon", 0) < _LEAST_ATTRIBUTE:
            return False
        if not self._has_allowzero and self._needs_allowzero(node):
            return False
        dtype = self._type(node.children[0]).dtype
        return (
            dtype in (FLOAT32, HALVES[0])
            or (dtype == FLOAT64 and node.op in _IN_FLOAT64)
            or OPS[node.op].kind is Kind.VIEW
            or self._signature(node) in self._seen
        )

    def _needs_allowzero(self, node: ENode) -> bool:
        shape = self._type(node.eclass).shape
        if node.op == "Gemm" and len(shape) > 2:
            return may_hold_zero((), shape)
        return node.op == "Reshape" and may_hold_zero(self._type(node.children[0]).shape, shape)

    def _adds_weights(self, child: int) -> bool:
        """Whether a rule made this constant from a shared or sparse weight, or far larger."""
        eclass = self._classes[child]
        if eclass.constant is None or eclass.tensors:
            return False
        weights = _weights_behind(eclass.constant)
        if any(isinstance(weight.source, Sparse) for weight in weights):
            return True
        if eclass.type.size <= _SMALL_ELEMENTS:
            return False
        is_larger = eclass.type.size > 2 * sum(weight.type.size for weight in weights)
        return is_larger or any(self._uses[weight] > 1 for weight in weights)

    def _covers(self, node: ENode) -> Iterator[ENode]:
        if node.op == "Transpose" and self._moves_nothing(node):
            yield _cover(node, "Reshape", Attrs(shape=self._type(node.eclass).shape), node.children)
        if self._is_exact:
            return
        if node.op == "MatMul":
            yield from self._gemms(node, node, ())
        if node.op != "Add":
            return
        for first, addend in (node.children, node.children[::-1]):
            if self._type(first) != self._type(node.eclass):
                continue
            for inner in self._classes[first].nodes:
                if inner.is_foreign or len(inner.children) != 2:
                    continue
                if inner.op == "MatMul":
                    yield from self._gemms(node, inner, (addend,))
                elif inner.op in ("Conv", "ConvTranspose") and self._is_bias(addend, first):
                    yield _cover(node, inner.op, inner.attrs, (*inner.children, addend))

    def _moves_nothing(self, node: ENode) -> bool:
        shape = self._type(node.children[0]).shape
        order = [axis for axis in node.attrs["perm"] if shape[axis] != 1]
        return order == sorted(order) and sum(isinstance(dim, Symbolic) for dim in shape) < 2

    def _is_bias(self, addend: int, result: int) -> bool:
        shape, full = self._type(addend).shape, self._type(result).shape
        shape = (1,) * (len(full) - len(shape)) + shape
        is_constant = self._classes[addend].constant is not None
        is_per_channel = all(dim == 1 for axis, dim in enumerate(shape) if axis != 1)
        return is_per_channel and isinstance(full[1], int) and (is_constant or shape[1] == full[1])

    def _gemms(self, root: ENode, product: ENode, addends: tuple[int, ...]) -> Iterator[ENode]:
        a, b = map(self._type, product.children)
        result = self._type(root.eclass)
        if a.rank < 2 or b.rank != 2 or a.dtype not in _GEMM_DTYPES or 0 in a.shape + b.shape:
            return
        for addend in map(self._type, addends):
            is_row = all(dim == 1 for dim in addend.shape[:-1])
            if not (a.rank == 2 or is_row or addend.shape == result.shape):
                return
        for left, turns_left in self._as_given_or_turned(product.children[0]):
            for right, turns_right in self._as_given_or_turned(product.children[1]):
                if addends or turns_left or turns_right:
                    attrs = OPS["Gemm"].attrs({"transA": turns_left, "transB": turns_right})
                    yield _cover(root, "Gemm", attrs, (left, right, *addends))

    def _as_given_or_turned(self, eclass: int) -> Iterator[tuple[int, bool]]:
        yield eclass, False
        for node in self._classes[eclass].nodes:
            if node.op == "Transpose" and not node.is_foreign and node.attrs["perm"] == (1, 0):
                yield node.children[0], True

    def parts(self) -> Iterator[Part]:
        """The Slices that, side by side, make up their whole operand."""
        pieces: dict[tuple[int, int], dict[int, dict[int, ENode]]] = {}
        for node in (node for eclass in self._classes for node in eclass.nodes):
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


def _cover(root: ENode, op: str, attrs: Attrs, children: tuple[int, ...]) -> ENode:
    return replace(root, op=op, attrs=attrs, children=children, source=None)


def weight_uses(snapshot: Snapshot) -> Counter[Constant]:
    """How many of the model's nodes, in any of its bodies, read each large stored tensor."""
    uses: Counter[Constant] = Counter()
    for node in (node for eclass in snapshot.classes for node in eclass.nodes if node.source):
        for child in node.children:
            uses.update(_weights_behind(snapshot.classes[child].constant))
        for body in node.bodies:
            uses.update(weight_uses(body))
    return uses


def _weights_behind(constant: Constant | None) -> set[Constant]:
    """The large or sparse stored tensors that a constant is computed from."""
    pending, seen = [constant] if constant else [], set()
    while pending:
        if (current := pending.pop()) not in seen:
            seen.add(current)
            pending += current.recipe.inputs if current.recipe else ()
    return {
        each
        for each in seen
        if each.recipe is None
        and (each.type.size > _SMALL_ELEMENTS or isinstance(each.source, Sparse))
    }
