"""Measures a model's sensitivity to rounding, by running it with its results rounded otherwise."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from eqsat_fusion.check.subject import Edit, Subject
from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.protos import STANDARD_DOMAINS, nested_graphs, onnx_dtype
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, FLOATS, HALVES

RUNS = 8
# How many low bits a result may lose. Half precision is computed in float32, as runtimes do for
# some ops, so there 13 or 16 bits are the type's own rounding.
_LOST_BITS = {
    HALVES[0]: (13, 0, 14),
    HALVES[1]: (16, 0, 17),
    FLOAT32: (2, 3, 0, 1, 4),
    FLOAT64: (2, 3, 0, 1, 4),
}
# These only move or select values. Rounding their results would disturb the inputs themselves.
_EXACT = frozenset({
    "Abs", "Clip", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand",
    "Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity", "If", "Loop",
    "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Scan",
    "ScatterElements", "ScatterND", "SequenceAt", "Slice", "SpaceToDepth", "Split", "Squeeze",
    "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
# These round to levels inside, where no result shows it. The nudge takes near ties either way.
_QUANTISING = ("QuantizeLinear", "QLinear", "QGemm")
_NUDGE = 2.0**-16
_HALF_CODES = tuple(map(onnx_dtype, HALVES))
_PREFIX = "eqsat_fusion.rounding."


class Rerounded:
    """The input model, in which each result is rounded to a width that is chosen for each run.

    Unlike added noise, rounding leaves equal values equal and whole numbers whole, so a row of
    the lowest float still gets equal weights from a Softmax, and computed sizes stay right.
    """

    def __init__(self, original: Subject, graph: Graph, *edits: Edit, nudges: bool = False) -> None:
        """With `nudges`, an op that quantises also has a float operand changed in its last bits."""
        self._nudged: list[str] | None = [] if nudges else None
        self._dtypes = dict(_float_types(graph))
        self._sites: dict[str, np.dtype] = {}  # by the input that sets each one's rounding
        self._copy = original.edited(*edits, self._edit, convert=_widen_tensor)

    def runs(self, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The outputs of runs that treat all results of a type alike, and then each at random."""
        random = np.random.default_rng(0)
        wide = {name: _widened(value) for name, value in inputs.items()}
        for run in range(RUNS):
            for name, dtype in self._sites.items():
                choices = _LOST_BITS[dtype]
                bits = choices[run if run < 2 else random.integers(len(choices))]
                wide[name] = np.array(2**bits + 1 if bits else 0, _wide_type(dtype))
            for name in self._nudged or ():
                wide[name] = np.array(1 + random.uniform(-_NUDGE, _NUDGE), FLOAT32)
            try:
                yield self._copy.run(wide)
            except Error:  # a run that fails measures nothing, and so excuses nothing
                continue

    def _edit(self, model: ModelProto) -> None:
        has_where = all(o.version >= 9 for o in model.opset_import if o.domain in STANDARD_DOMAINS)
        inner = nested_graphs(model.graph)
        for graph in (*inner[::-1], model.graph):  # the innermost first, as nodes get copied
            _widen_types(graph)
            nodes = [new for node in graph.node for new in self._rounded(node, has_where)]
            del graph.node[:]
            graph.node.extend(nodes)
        for name, dtype in (self._sites | dict.fromkeys(self._nudged or (), FLOAT32)).items():
            code = onnx_dtype(_wide_type(dtype))
            model.graph.input.append(helper.make_tensor_value_info(name, code, ()))

    def _nudge(self, node: NodeProto) -> list[NodeProto]:
        floats = [at for at, name in enumerate(node.input) if name in self._dtypes]
        if self._nudged is None or not floats or not node.op_type.startswith(_QUANTISING):
            return []
        self._nudged.append(factor := f"{_PREFIX}nudge.{len(self._nudged)}")
        given, node.input[floats[0]] = node.input[floats[0]], f"{factor}.product"
        return [helper.make_node("Mul", [given, factor], [node.input[floats[0]]])]

    def _rounded(self, old: NodeProto, has_where: bool) -> list[NodeProto]:
        node = NodeProto()
        node.CopyFrom(old)
        nodes = [*self._nudge(node), node]
        for slot, name in enumerate(() if node.op_type in _EXACT else old.output):
            dtype = self._dtypes.get(name)
            if dtype is None or (node.op_type.startswith("Cast") and dtype not in HALVES):
                continue
            factor = f"{_PREFIX}{len(self._sites)}"
            self._sites[factor] = dtype
            exact, scaled, rest, rounded, failed = (f"{factor}.{step}" for step in range(5))
            node.output[slot] = exact
            # Veltkamp's splitting: with c = 2^k + 1, c·x − (c·x − x) is x without its k low bits.
            nodes += [
                helper.make_node("Mul", [exact, factor], [scaled]),
                helper.make_node("Sub", [scaled, exact], [rest]),
                helper.make_node("Sub", [scaled, rest], [rounded if has_where else name]),
            ]
            if has_where:  # a value so large that c·x overflows stays as it is
                nodes.append(helper.make_node("IsNaN", [rounded], [failed]))
                nodes.append(helper.make_node("Where", [failed, exact, rounded], [name]))
        return nodes


def _float_types(graph: Graph) -> Iterator[tuple[str, np.dtype]]:
    for name, tensor in graph.tensors.items():
        if tensor.type.known_dtype is not None and tensor.dtype in FLOATS:
            yield name, tensor.dtype
    for node in graph.nodes:
        for body in node.bodies:
            yield from _float_types(body)


def _wide_type(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in HALVES else dtype


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return value.astype(_wide_type(value.dtype), copy=False)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _HALF_CODES:
        values = numpy_helper.to_array(tensor).astype(FLOAT32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _widen_types(graph: GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, kind).elem_type
        if declared.tensor_type.elem_type in _HALF_CODES:
            declared.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        names_a_type = attribute.name in ("to", "dtype", "output_dtype", "output_datatype")
        if names_a_type and attribute.i in _HALF_CODES:
            attribute.i = TensorProto.FLOAT
