"""What an e-node costs in a runtime, in nanoseconds at the nominal sizes.

Runtimes know their fusions by the names of ONNX's ops, so the tests below go by name too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.ir.dims import nominal, product
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOAT32, Attrs, TensorType
from eqsat_fusion.targets.onnx.export.options import Part
from eqsat_fusion.targets.onnx.export.work import NANOSECONDS, Work, scratch_node, total, work_of
from eqsat_fusion.targets.onnx.write.launches import Written, written
from eqsat_fusion.targets.onnx.write.opsets import Target, holds, trailing

# The estimate is rough, so a new node must win by this share of its time, and by a little more.
_DOUBT, _NEW = 0.1, NANOSECONDS.calls / 20
PART = NANOSECONDS.calls / 10  # for each result of a Split
_FUSED = 0.25  # what is left of an op's time where runtimes mostly run it inside a neighbour
# Offered only at an opset that was asked for. All layers share what prepares a mask or a table.
_ASKED_FOR = ("Attention", "RotaryEmbedding")
# With this many operands, runtimes match these again in the parts that we write.
_MATCHED_IN_PARTS = {"LayerNormalization": 3, "RMSNormalization": 2}

Signature = tuple[str, Attrs, tuple[TensorType, ...], bool]


class Prices:
    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self._classes, self._target = snapshot.classes, target
        self._sizes = snapshot.graph.nominal_sizes
        self._works: dict[Signature, Work | None] = {}
        nodes = [node for node in snapshot.nodes if not node.is_foreign and node.op != OUTPUT]
        self._readers: defaultdict[int, set[str]] = defaultdict(set)
        for node in (node for node in nodes if OPS[node.op].kind is not Kind.VIEW):
            for child in node.children:
                self._readers[child].add(node.op)
        self._products = {self._product(node) for node in nodes if node.source} - {None}
        self._matched: dict[ENode, float] = {}
        for node in filter(self._is_matched_in_parts, nodes):
            self._matched |= self._given_parts(node)

    def cost(self, node: ENode) -> float | None:
        """None if the opset cannot hold it."""
        if node.is_foreign or node.op == OUTPUT:
            return NANOSECONDS.calls * node.is_foreign
        if node in self._matched:
            return self._matched[node]
        if (work := self._work(node)) is None:
            return None
        time = work.time * (_FUSED if self._is_fused(node) else 1)
        if node.source is not None:
            return time
        # A product that the input has too, with other weights or a bias, takes the same time.
        is_certain = node.op in _ASKED_FOR or self._product(node) in self._products
        return time * (1 if is_certain else 1 + _DOUBT) + _NEW

    def split(self, part: Part) -> float:
        """Of the Split that gives this part and its siblings."""
        whole, source = self._classes[part.node.children[0]].type, part.node.source
        size = nominal(product(whole.shape), self._sizes) * whole.dtype.itemsize
        time = Work(calls=1, bytes=2 * size).time
        is_given = source is not None and getattr(source.source, "op_type", "") == "Split"
        return time if is_given else time * (1 + _DOUBT) + _NEW

    def _types(self, node: ENode) -> tuple[TensorType, ...]:
        return tuple(self._classes[child].type for child in node.children)

    def _written(self, node: ENode) -> Written | None:
        return written(node.op, node.attrs, self._types(node), self._target)

    def _work(self, node: ENode) -> Work | None:
        given = node.source and node.source.source
        is_kept = bool(
            given and given.op_type == node.op and holds(node.op, (), self._target.opset)
        )
        is_one_call = is_kept or node.op in _ASKED_FOR or self._is_matched_in_parts(node)
        work = self._looked_up((node.op, node.attrs, self._types(node), is_one_call))
        if work is None and node.source is not None:  # writing it will say why not
            return Work(calls=1)
        return work

    def _looked_up(self, signature: Signature) -> Work | None:
        if signature not in self._works:
            op, attrs, types, is_one_call = signature
            if is_one_call:
                self._works[signature] = work_of(scratch_node(op, attrs, types), self._sizes)
            elif (form := written(op, attrs, types, self._target)) is None:
                self._works[signature] = None
            else:
                steps = (work_of(step, self._sizes) for step in form.steps)
                self._works[signature] = total([Work(calls=form.helpers), *steps])
        return self._works[signature]

    def _product(self, node: ENode) -> tuple[float, ...] | None:
        """The sizes that decide the time of a product."""
        work = self._work(node) if OPS[node.op].kind is Kind.CONTRACTION else None
        result = nominal(product(self._classes[node.eclass].type.shape), self._sizes)
        return work and (work.macs, work.reread, work.scalar, result)

    def _is_fused(self, node: ENode) -> bool:
        """A Transpose of a MatMul's matrices, and a Conv's activation or residual."""
        if node.op == "Transpose":
            perm = node.attrs["perm"]
            swap = (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2)
            readers = self._readers[node.eclass] - {"Gemm", *_ASKED_FOR}
            return perm == swap and readers == {"MatMul"}
        if node.op == "Add" or OPS[node.op].on_store:
            return "Conv" in self._ops_of(node.children)
        return False

    def _ops_of(self, classes: Iterable[int]) -> set[str]:
        return {node.op for eclass in classes for node in self._classes[eclass].nodes}

    def _is_matched_in_parts(self, node: ENode) -> bool:
        if len(node.children) != _MATCHED_IN_PARTS.get(node.op):
            return False
        x, *parameters = self._types(node)
        return (
            x.dtype == FLOAT32
            and node.attrs["axes"] == trailing(x.rank, (0,))
            and all(parameter.shape == x.shape[-1:] for parameter in parameters)
        )

    def _given_parts(self, norm: ENode) -> dict[ENode, float]:
        """Shares of a norm's time for the input's nodes, if they are the parts that we write."""
        form, work = self._written(norm), self._work(norm)
        if form is None or work is None or len(form.steps) < 2:
            return {}
        parts: list[ENode] = []
        pending = [norm.eclass]
        while pending and len(parts) <= len(form.steps):
            eclass = pending.pop()
            given = next((node for node in self._classes[eclass].nodes if node.source), None)
            if given is not None and given not in parts and eclass not in norm.children:
                parts.append(given)
                pending += given.children
        if Counter(node.op for node in parts) != Counter(step.op for step in form.steps):
            return {}
        return dict.fromkeys(parts, work.time / len(parts))
