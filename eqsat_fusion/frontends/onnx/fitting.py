"""Finds sizes for a model's symbols at which its shapes agree: 3 channels, total = past + new."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eqsat_fusion.ir.dims import Dim, Shape, product, substitute, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.types import TensorType

_LARGEST = 4096
_LONGEST = 1 << 20
_MAX_REPAIRS = 16
_WINDOWS = ("Conv", "MaxPool", "AveragePool")


class _Equation(NamedTuple):
    left: Dim
    right: Dim
    broadcasts: bool = False

    def holds(self, sizes: Mapping[str, int], strictly: bool = False) -> bool:
        left, right = substitute((self.left, self.right), sizes)
        return left == right or (self.broadcasts and not strictly and 1 in (left, right))


def _aligned(a: Shape, b: Shape) -> Iterator[_Equation]:
    return (_Equation(*pair, broadcasts=True) for pair in zip(a[::-1], b[::-1], strict=False))


def _equations(node: Node) -> Iterator[_Equation]:
    shapes, attrs = [tensor.shape for tensor in node.inputs], node.attrs
    x, w, *_ = *shapes, ()
    match node.op:
        case "MatMul":
            yield _Equation(x[-1], w[-min(2, len(w))])
            yield from _aligned(x[:-2], w[:-2])
        case "Gemm":
            yield _Equation(x[not attrs["transA"]], w[attrs["transB"]])
        case "Conv":
            yield _Equation(x[1], w[1] * attrs["groups"])
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            yield _Equation(x[1], w[0])
        case "Reshape":
            yield _Equation(product(x), product(attrs["shape"]))
        case "Expand":
            yield from _aligned(x, attrs["shape"])
        case "Concat":
            pairs = (pair for other in shapes for pair in enumerate(zip(x, other, strict=True)))
            yield from (_Equation(*dims) for axis, dims in pairs if axis != attrs["axis"])
        case _ if node.spec.kind is Kind.ELEMENTWISE or node.op == "LayerNormalization":
            for a, b in itertools.combinations(shapes, 2):
                yield from _aligned(a, b)


def mask_lengths(inputs: Mapping[str, TensorType]) -> Iterator[tuple[str, Dim]]:
    """A decoder's mask spans its cache and its new tokens, even if no shape rule says so."""
    shapes = {name.lower(): declared.known_shape or () for name, declared in inputs.items()}
    masks = [shape for name, shape in shapes.items() if name == "attention_mask" and shape]
    others = {name: shape for name, shape in shapes.items() if name != "attention_mask"}
    past = [s[2] for name, s in others.items() if len(s) == 4 and re.search("past|cache", name)]
    new = [shape[1] for shape in others.values() if len(shape) in (2, 3)]
    if masks and past and new:
        for name in symbols(masks[0][-1]) - symbols(tuple(others.values())):
            yield name, past[0] + new[0]


def fitted(graph: Graph, wanted: Mapping[str, int]) -> dict[str, int]:
    """Sizes near `wanted` for the symbols of `graph`. It may still refuse them."""
    found = (each for node in graph.nodes if node.foreign is None for each in _equations(node))
    equations = [
        each for each in dict.fromkeys(found) if set() < symbols(each[:2]) <= wanted.keys()
    ]
    sizes, free = _long_enough(graph, wanted), list(wanted)
    for _ in range(_MAX_REPAIRS):
        broken = next((each for each in equations if not each.holds(sizes)), None)
        if broken is None:
            break
        repair = next(_repairs(broken, sizes, free), {})
        if not repair:
            equations.remove(broken)
        sizes |= repair
        free = [name for name in free if name not in repair]
    return sizes


def _long_enough(graph: Graph, wanted: Mapping[str, int]) -> dict[str, int]:
    """Doubles sizes until every window fits its input: audio models need hundreds of samples."""
    sizes = dict(wanted)
    windows = (node for node in graph.nodes if node.foreign is None and node.op in _WINDOWS)
    for dim in dict.fromkeys(dim for node in windows for dim in node.output.shape[2:]):
        names = symbols(dim)
        while names and names <= sizes.keys() and substitute(dim, sizes) < 1:
            if not all(0 < sizes[name] < _LONGEST for name in names):
                break
            sizes |= {name: 2 * sizes[name] for name in names}
    return sizes


def _repairs(broken: _Equation, sizes: dict[str, int], free: list[str]) -> Iterator[dict[str, int]]:
    """New sizes for all its inner symbols together, as for a square image, or else for one."""
    names = [name for name in free if name in symbols(broken[:2])]
    alone = sorted(names, key=lambda name: name not in (repr(broken.left), repr(broken.right)))
    together = [name for name in names if sizes[name] > 3]
    for group in [together] * (len(together) > 1) + [[name] for name in alone]:
        for size in sorted(range(1, _LARGEST + 1), key=lambda size: abs(size - sizes[group[0]])):
            if broken.holds(sizes | dict.fromkeys(group, size), strictly=True):
                yield dict.fromkeys(group, size)
