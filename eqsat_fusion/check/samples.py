"""Seeded inputs that are valid for a model.

Ops go by ONNX's names here: a sample must suit opaque ops too, and these have no description.
"""

import enum
import re
from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto, TypeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.convert.fused import is_fused
from eqsat_fusion.frontends.onnx.file.model import Dims, Shapes, Source, read_model
from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import BOOL, FLOATS, INTEGERS, TensorType

_INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_SETTINGS = 3  # so few floats beside a large input are likely a speed, a scale or a temperature
_SHORT = 8  # an integer input of up to so many elements may hold sizes, counts or axes


class Style(enum.Enum):
    """The kinds of sample, each with the words that name it in a message."""

    ORDINARY = ""
    POSITIVE = "with positive inputs"
    ZEROS = "with inputs of zero"
    BOUNDS = "with inputs at their bounds"
    SIGNED = "with inputs from -1 to 1"
    MASKED = "with a fully masked row"


def sample_inputs(
    model: Source, dims: Dims = None, shapes: Shapes = None, seed: int = 0
) -> dict[str, Any]:
    """Random inputs: indices stay inside what they index, and masks hold ones and then zeros."""
    return inputs_for(load_graph(read_model(model), dims, shapes, nominal=True), seed)


def inputs_for(graph: Graph, seed: int, style: Style = Style.ORDINARY) -> dict[str, Any]:
    """As `sample_inputs`, for a graph whose inputs have static shapes."""
    readers, inputs = _readers(graph), {}
    random, edges = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    static = [tensor for tensor in graph.inputs if tensor.type.is_static]
    largest = max((tensor.type.size for tensor in static), default=0)
    total = max((t.type.sizes[-1] for t in static if _is_mask(t.name, t.type)), default=0)
    delicate = set() if style is Style.ORDINARY else _delicate(graph)
    for tensor in graph.inputs:
        uses = _Uses(total)
        uses.follow(tensor, readers)
        if tensor.name in graph.defaults:
            value = graph.defaults[tensor.name].value()
            if value.dtype in FLOATS and not uses.is_opaque and value.shape == tensor.shape:
                value = (value * random.uniform(0.5, 1.5, value.shape)).astype(value.dtype)
            if value.shape == tensor.type.known_shape:
                inputs[tensor.name] = np.asarray(value)
                continue
        if tensor.type.known_dtype is None:
            inputs[tensor.name] = _container(tensor.name, _declared(graph, tensor.name), random)
        elif tensor.type.known_shape is None:
            raise Error(f"the input {tensor.name!r} has no shape; give one with --shape")
        elif (
            tensor.dtype in FLOATS
            and tensor.type.size <= _SETTINGS < largest / _SHORT
            and not _is_mask(tensor.name, tensor.type)
        ):
            inputs[tensor.name] = np.array(
                random.uniform(0.8, 1.2, tensor.type.sizes), tensor.dtype
            )
        else:
            value = _sample(tensor.name, tensor.type, uses, random, seed)
            if style is not Style.ORDINARY and tensor not in delicate and value.size:
                value = _restyled(tensor.name, value, uses, edges, style)
            inputs[tensor.name] = value
    return inputs


def _delicate(graph: Graph) -> set[Tensor]:
    """What reaches an integer divisor or a Loop: a zero there may crash a runtime, or hang it."""
    found: set[Tensor] = set()
    for node in graph.nodes[::-1]:
        if (
            node.op == "Loop"
            or any(map(_delicate, node.bodies))
            or not found.isdisjoint(node.outputs)
        ):
            found.update(tensor for tensor in node.inputs if tensor.constant is None)
        elif node.op in ("Div", "Mod") and node.inputs[1].type.known_dtype in INTEGERS:
            found.update(tensor for tensor in node.inputs[1:] if tensor.constant is None)
    return found


def _readers(graph: Graph) -> dict[Tensor, list[Node]]:
    readers: dict[Tensor, list[Node]] = {}
    for node in graph.live_nodes():
        for tensor in dict.fromkeys(node.inputs):
            readers.setdefault(tensor, []).append(node)
    return readers


class _Uses:
    """What an input's values meet before arithmetic in floating point hides them."""

    def __init__(self, total: int = 0) -> None:
        self.total = total  # the length of the model's longest mask: a cache and the new tokens
        self.is_added = False  # to something else, as a mask of 0 and the lowest float is
        self.limit: int | None = None  # indices must stay below it
        self.is_opaque = False  # an opaque or a fused op reads them, and may want anything

    def follow(self, start: Tensor, readers: dict[Tensor, list[Node]]) -> None:
        pending, seen = [(start, 0)], {start}
        while pending:
            tensor, offset = pending.pop()
            for node in readers.get(tensor, ()):
                self.is_added |= _adds(node, tensor)
                self.is_opaque |= is_fused(node.source) and tensor.type.known_dtype in INTEGERS
                if node.op in _INDEXED and node.inputs[1] is tensor:
                    self._index(node, offset)
                elif node.foreign is not None:
                    self._enter(node, tensor)
                elif _passes_on(node) and node.output not in seen:
                    seen.add(node.output)
                    pending.append((node.output, offset + _shift(node)))

    def _index(self, node: Node, offset: int) -> None:
        data, indices = node.inputs[:2]
        attrs = node.foreign.attributes if isinstance(node.foreign, OnnxOp) else node.attrs
        shape = data.type.known_shape or (1,)
        sizes = [shape[attrs.get("axis", 0) % len(shape)]]
        if node.op.endswith("ND") and indices.type.is_static:
            sizes = list(shape[attrs.get("batch_dims", 0) :][: indices.type.sizes[-1]])
        limit = max(1, min(size if isinstance(size, int) else 1 for size in sizes) - offset)
        self.limit = min(limit, self.limit or limit)

    def _enter(self, node: Node, tensor: Tensor) -> None:
        assert isinstance(node.foreign, OnnxOp)
        own, captured = node.foreign.by_slot(node.inputs)
        self.is_opaque |= any(operand is tensor for operand in own) or not node.bodies
        for body in node.bodies:
            for outer, inner in zip(captured[::-1], body.inputs[::-1], strict=False):
                if outer is tensor:
                    self.follow(inner, _readers(body))


def _adds(node: Node, tensor: Tensor) -> bool:
    if node.op == "Attention":
        return tensor in node.inputs[3:4]
    return node.op == "Add" and all(operand.constant is None for operand in node.inputs)


def _passes_on(node: Node) -> bool:
    is_move = node.spec.kind in (Kind.VIEW, Kind.MOVE, Kind.GATHER)
    return is_move or node.op == "Cast" or node.output.dtype in INTEGERS


def _shift(node: Node) -> int:
    added = [t.constant for t in node.inputs if t.constant is not None and node.op == "Add"]
    return int(added[0].value().max(initial=0)) if added else 0


def _is_mask(name: str, of: TensorType) -> bool:
    return "mask" in name.lower() and bool(of.sizes) and of.dtype.kind != "O"


def _is_positions(name: str, of: TensorType) -> bool:
    is_named = re.search(r"position|(\b|_)pos(\b|_)", name.lower()) is not None
    return is_named and bool(of.sizes) and of.dtype in INTEGERS


def _limit(dtype: np.dtype, uses: _Uses) -> int:
    most = np.iinfo(dtype).max if dtype in INTEGERS else 1 << 24
    return most if uses.limit is None else min(uses.limit, most)


def _mask(is_kept: Any, dtype: np.dtype, uses: _Uses, hidden: float | None = None) -> np.ndarray:
    if dtype in FLOATS and uses.is_added:
        return np.where(is_kept, 0, hidden or float(ml_dtypes.finfo(dtype).min)).astype(dtype)
    return np.asarray(is_kept).astype(dtype)


def _restyled(name: str, value: np.ndarray, uses: _Uses, random: Any, style: Style) -> np.ndarray:
    """An ordinary sample, moved to an edge. What may hold sizes or axes is left alone."""
    of, dtype = TensorType(value.shape, value.dtype), value.dtype
    if _is_mask(name, of) or (dtype == BOOL and value.size > 1):
        # With zeros nothing is masked. At the bounds, an added mask hides its row with -inf.
        is_kept = np.ones(value.shape, bool)
        if style is Style.MASKED or (style is Style.BOUNDS and uses.is_added and dtype in FLOATS):
            is_kept[(-1,) * (value.ndim - 1)] = False
        elif style is Style.BOUNDS:
            is_kept[..., 1:] = False
        return _mask(is_kept, dtype, uses, -np.inf if style is Style.BOUNDS else None)
    if style is Style.MASKED or (dtype not in FLOATS and style in (Style.POSITIVE, Style.SIGNED)):
        return value
    choices: Any
    if uses.limit is not None:
        choices = [0, _limit(dtype, uses) - 1]
    elif dtype in FLOATS:
        inside = random.uniform(0.05, 0.95, value.shape)
        if style is Style.POSITIVE:
            return np.asarray(inside, dtype)
        # As probabilities and pixels have them, or audio and cosines.
        choices = [-1, 1, 2 * inside - 1] if style is Style.SIGNED else [0, 1, inside]
    elif dtype not in INTEGERS or _is_positions(name, of) or uses.is_opaque:
        return value
    else:
        choices = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.itemsize == 1 else [0, value]
    if style is Style.ZEROS:
        return np.zeros_like(value)
    picks = random.permutation(value.size).reshape(value.shape) % len(choices)  # each is there
    return np.asarray(np.choose(picks, choices), dtype)


def _sample(name: str, of: TensorType, uses: _Uses, random: Any, seed: int) -> np.ndarray:
    shape, dtype = of.sizes, of.dtype
    values: Any
    if _is_mask(name, of):
        longest = max(shape[-1] - 1, 1)
        lengths = random.integers(longest // 2, longest, (*shape[:-1], 1))
        values = _mask(np.arange(shape[-1]) <= lengths, dtype, uses)
    elif _is_positions(name, of):
        first = max(0, uses.total - shape[-1])
        values = np.broadcast_to(np.arange(first, first + shape[-1]) % _limit(dtype, uses), shape)
    elif dtype == BOOL:
        values = random.random(shape) < 0.5 if of.size > 1 else np.full(shape, seed % 2 == 0)
    elif uses.limit is not None:
        values = random.integers(0, _limit(dtype, uses), shape)
    elif dtype.kind == "O":
        values = random.choice(["a", "few", "short", "words"], shape)
    elif dtype not in INTEGERS:
        values = random.standard_normal(shape, np.float32 if dtype.itemsize <= 4 else np.float64)
    elif dtype.itemsize == 1 and of.size > _SHORT and not uses.is_opaque:
        values = random.integers(1, np.iinfo(dtype).max, shape)
    elif uses.is_opaque:
        values = np.ones(shape) if of.size <= _SHORT else random.integers(0, 2, shape)
    else:  # never zero, which may be a divisor
        signs = random.choice([-1, 1], shape) if dtype.kind == "i" else 1
        values = random.integers(1, 10, shape) * signs
    return np.asarray(values).astype(dtype)


def _declared(graph: Graph, name: str) -> TypeProto:
    content = graph.source.content
    assert isinstance(content, ModelProto)
    return next(value.type for value in content.graph.input if value.name == name)


def _container(name: str, declared: TypeProto, random: Any) -> Any:
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return _container(name, declared.optional_type.elem_type, random)
    if kind == "sequence_type":
        return [_container(name, declared.sequence_type.elem_type, random) for _ in range(3)]
    element = protos.tensor_type(declared, lambda axis, dim: 2)
    if element.known_dtype is None:
        raise Error(f"no sample can be made for the input {name!r}, whose type is {kind}")
    shape = (2,) if element.known_shape is None else element.shape
    return _sample(name, TensorType(shape, element.dtype), _Uses(), random, 0)
