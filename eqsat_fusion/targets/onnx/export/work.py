"""Estimates the time of one node in a runtime on a CPU, from the op's description."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from eqsat_fusion.ir.dims import Dim, nominal
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import add_primitives
from eqsat_fusion.ir.types import Attrs, TensorType

Sizes = Mapping[str, int]


class Work(NamedTuple):
    calls: float = 0
    views: float = 0  # calls that leave the data where it is
    macs: float = 0
    bytes: float = 0  # of operands and results: most of the time of a product with few rows
    reread: float = 0  # elements of a broadcast operand that a batched product reads again
    vector: float = 0  # element-wise work, in the op table's cycles
    scalar: float = 0  # elements that are picked or placed one at a time

    @property
    def time(self) -> float:
        """In nanoseconds."""
        return sum(amount * each for amount, each in zip(self, NANOSECONDS, strict=True))


# For one of each. bench/calibration.py fits them to ONNX Runtime and OpenVINO together.
NANOSECONDS = Work(
    calls=600, views=500, macs=0.012, bytes=0.037, reread=0.05, vector=0.065, scalar=0.55
)


def total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


def scratch_node(op: str, attrs: Attrs, types: tuple[TensorType, ...]) -> Node:
    scratch = Graph()
    return scratch.add(op, [scratch.add_input("x", each) for each in types], attrs).producer


def work_of(node: Node, sizes: Sizes) -> Work:
    """Of a node of the table that runs as one call."""
    if node.spec.keeps_order:
        return Work(views=1)
    result = _elements(node.output.shape, sizes)
    moved = result * node.output.dtype.itemsize
    for operand in node.inputs:
        count = _elements(operand.shape, sizes)
        selects = node.spec.kind in (Kind.VIEW, Kind.GATHER)
        moved += (min(count, result) if selects else count) * operand.dtype.itemsize
    # By name: a Gemm copies its addend into the result, and then adds to that.
    if node.op == "Gemm" and [x.shape for x in node.inputs[2:]] == [node.output.shape]:
        moved += 2 * result * node.output.dtype.itemsize
    parts = _primitives(node.op, node.attrs, tuple(operand.type for operand in node.inputs))
    if node.spec.kind is not Kind.VIEW:  # inside a call, a view is only a way to read
        parts = [part for part in parts if part.spec.kind is not Kind.VIEW]
    return total([Work(calls=1, bytes=moved), *(_arithmetic(part, sizes) for part in parts)])


def _elements(shape: Iterable[Dim], sizes: Sizes) -> int:
    return math.prod(max(0, nominal(dim, sizes)) for dim in shape)


@functools.lru_cache(maxsize=4096)
def _primitives(op: str, attrs: Attrs, types: tuple[TensorType, ...]) -> list[Node]:
    scratch = Graph()
    add_primitives(scratch, op, [scratch.add_input("x", each) for each in types], attrs)
    return scratch.nodes


def _arithmetic(node: Node, sizes: Sizes) -> Work:
    kind, shape = node.spec.kind, node.output.shape
    terms = _elements((*shape, node.taps), sizes)
    if kind is Kind.CONTRACTION:
        return _beside_macs(node, sizes)._replace(macs=terms)
    if kind is Kind.ELEMENTWISE or kind is Kind.REDUCTION:
        # By name: runtimes multiply for the usual powers.
        is_product = node.op == "Pow" and node.inputs[1].type.known_shape in ((), (1,))
        return Work(vector=terms * (1 if is_product else node.spec.cycles))
    if kind is Kind.WINDOW:
        return Work(vector=terms, scalar=_elements(shape, sizes))
    return Work() if _copies_rows(node) else Work(scalar=terms)


def _copies_rows(node: Node) -> bool:
    """Whether neighbours on the result's last axis are neighbours in the operand."""
    maps = node.description.maps[0]
    if not maps or not node.output.ndim:
        return True
    last = maps[-1]
    is_repeated = node.inputs[0].shape[-1] == 1
    return is_repeated or (last.axis == node.output.ndim - 1 and last.scale == last.divisor == 1)


def _beside_macs(node: Node, sizes: Sizes) -> Work:
    """By name: these are facts of the runtimes' kernels for the two ops."""
    (a, b), shape = node.inputs, node.output.shape
    if node.op == "ConvTranspose":  # each tap's product is added into the result by itself
        return Work(scalar=_elements((*shape[:2], *a.shape[2:], *b.shape[2:]), sizes))
    if node.op != "MatMul" or _elements(b.shape[:-2], sizes) <= 1:  # all rows make one matrix
        return Work()
    matrices = _elements(shape[: max(a.ndim, b.ndim) - 2], sizes)
    read = (matrices * _elements(x.shape[-2:], sizes) - _elements(x.shape, sizes) for x in (a, b))
    return Work(reread=max(0, sum(read)))
