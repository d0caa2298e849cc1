"""Writes a graph's nodes in order, with their names, origins and bodies."""

from collections.abc import Callable, Iterable, Sequence

from onnx import GraphProto, NodeProto, TypeProto, ValueInfoProto, helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.frontends.onnx.foreign import If, Loop, OnnxOp, Scan
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.onnx.write.emitter import Emitter
from eqsat_fusion.targets.onnx.write.kept import write_kept
from eqsat_fusion.targets.onnx.write.pool import Names
from eqsat_fusion.targets.onnx.write.spellings import spell

ORIGINS_KEY = "eqsat_fusion.origins"
_BODY_NAMES = {If: ("then_branch", "else_branch"), Loop: ("body",), Scan: ("body",)}


class GraphWriter:
    """`dim_name` gives what a symbolic size is called in the file, if anything."""

    def __init__(
        self, out: Emitter, node_names: Names, dim_name: Callable[[Symbolic], str | None]
    ) -> None:
        self.out = out
        self._node_names = node_names
        self._dim_name = dim_name
        self._types: dict[str, TypeProto] = {}

    def write(self, graph: Graph, outputs: Sequence[str]) -> None:
        """The graph's inputs are bound, and the names in `outputs` are reserved."""
        out = self.out
        wanted: dict[Tensor, str] = {}
        for name, (_, tensor) in zip(outputs, graph.outputs, strict=True):
            if tensor not in wanted or name == tensor.name:
                wanted[tensor] = name
        nodes = graph.live_nodes()
        # OpenVINO mixes up a body's values if it reads an output, so that gets an Identity.
        for node in nodes:
            if isinstance(node.foreign, OnnxOp):
                for tensor in node.foreign.by_slot(node.inputs)[1]:
                    wanted.pop(tensor, None)
        for node in nodes:
            self._node(node, [wanted.get(t) or out.names.fresh(t.name) for t in node.outputs])
        done = set()
        for name, (_, tensor) in zip(outputs, graph.outputs, strict=True):
            if name not in done and out.name(tensor) != name:
                out.emit("Identity", tensor)
                out.nodes[-1].output[0] = name
                out.nodes[-1].name = self._node_names.fresh(f"{name}/Identity")
            done.add(name)

    def _node(self, node: Node, names: list[str]) -> None:
        out, first = self.out, len(self.out.nodes)
        out.stem = names[0]
        try:
            if node.foreign is None:
                names = [self._named(spell(out, node), names[0], first)]
            elif _measures_a_stand_in(node):
                names = [out.shape(node.inputs[0].shape)]
            else:
                self._foreign(node, names)
        except Error as error:
            raise Error(
                f"node {node.name!r} ({node.op}) cannot be written at opset {out.opset}: {error}"
            ) from None
        for tensor, name in zip(node.outputs, names, strict=True):
            out.bind(tensor, name)
            # What ONNX infers for its own ops, a runtime can too, and may settle otherwise.
            if tensor.type.is_regular and (
                not isinstance(node.foreign, OnnxOp) or node.foreign.proto.domain
            ):
                self._types[name] = protos.type_proto(tensor.type, self._dim_name)
        self._label(node, out.nodes[first:])

    def _named(self, result: str, name: str, first: int) -> str:
        nodes = self.out.nodes
        if len(nodes) == first or nodes[-1].output[0] != result:
            return result
        nodes[-1].output[0] = name
        return name

    def _label(self, node: Node, written: list[NodeProto]) -> None:
        for proto in written[::-1]:
            is_main = proto is written[-1]
            stem = node.name if is_main else f"{node.name}/{proto.op_type}"
            proto.name = self._node_names.fresh(stem)
            del proto.metadata_props[:]
            if is_main and node.source is not None and node.origins == (node.name,):
                proto.metadata_props.extend(node.source.metadata_props)
                if node.source.doc_string:
                    proto.doc_string = node.source.doc_string
            elif node.origins and node.origins != (proto.name,):
                proto.metadata_props.add(key=ORIGINS_KEY, value=", ".join(node.origins))

    def _foreign(self, node: Node, names: list[str]) -> None:
        if not isinstance(node.foreign, OnnxOp):
            raise Error("it is no ONNX op")
        captured = node.foreign.by_slot(node.inputs)[1]
        keys = _BODY_NAMES.get(type(node.foreign), ())
        bodies = [self._body(body, captured) for body in node.bodies[: len(keys)]]
        proto = write_kept(self.out, node, node.foreign, names)
        proto.attribute.extend(map(helper.make_attribute, keys, bodies))

    def _body(self, body: Graph, captured: list[Tensor]) -> GraphProto:
        out = Emitter(self.out.target, self.out.names, self.out)
        inner = GraphWriter(out, self._node_names, self._dim_name)
        own = body.inputs[: len(body.inputs) - len(captured)]
        for tensor in own:
            out.bind(tensor, out.names.fresh(tensor.name))
        for tensor, outside in zip(body.inputs[len(own) :], captured, strict=True):
            out.bind(tensor, self.out.name(outside))
        names = [out.names.fresh(name) for name, _ in body.outputs]
        inner.write(body, names)
        source = body.source if isinstance(body.source, GraphProto) else GraphProto()
        proto = GraphProto(name=body.name or "body")
        proto.input.extend(self._declared(map(out.name, own), own, source.input))
        proto.output.extend(self._declared(names, [t for _, t in body.outputs], source.output))
        inner.finish(proto)
        return proto

    def _declared(
        self, names: Iterable[str], tensors: Sequence[Tensor], given: Sequence[ValueInfoProto]
    ) -> Iterable[ValueInfoProto]:
        for position, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            value = ValueInfoProto(name=name)
            if tensor.type.known_dtype is not None:
                value.type.CopyFrom(protos.type_proto(tensor.type, self._dim_name))
            elif position < len(given) and given[position].HasField("type"):
                value.type.CopyFrom(given[position].type)
            yield value

    def needed(self, outputs: Iterable[str]) -> set[str]:
        """Drop the nodes that no output needs, and give the names that are read."""
        needed, live = set(outputs), []
        for proto in reversed(self.out.nodes):
            if not needed.isdisjoint(proto.output):
                live.append(proto)
                needed.update(filter(None, proto.input), protos.captured_names(proto))
        self.out.nodes[:] = live[::-1]
        return needed

    def finish(self, proto: GraphProto) -> None:
        outputs = {value.name for value in proto.output}
        self.needed(outputs)
        proto.node.extend(self.out.nodes)
        for name in (name for node in self.out.nodes for name in node.output):
            if name in self._types and name not in outputs:
                proto.value_info.add(name=name, type=self._types[name])

    def write_recipes(self, outputs: Iterable[str]) -> None:
        """Compute, ahead of all other nodes, the constants that would make the file grow."""
        pool, needed = self.out.pool, self.needed(outputs)
        constants = [constant for name, constant in pool.constants.items() if name in needed]
        computed = pool.too_large(constants)
        later, self.out.nodes = self.out.nodes, []
        for constant in constants:
            self._recipe(constant, computed)
        self.out.nodes += later

    def _recipe(self, constant: Constant, computed: set[Constant]) -> None:
        if constant not in computed or (recipe := constant.recipe) is None:
            return
        computed.remove(constant)
        pool, scratch = self.out.pool, Graph()
        name = pool.name(constant, "constant")
        parts = []
        for part in map(pool.first_equal, recipe.inputs):
            stem = getattr(getattr(part.source, "proto", None), "name", "") or f"{name}/part"
            parts.append(scratch.add_constant(pool.name(part, stem), part))
            self._recipe(part, computed)
        if recipe.foreign is None:
            scratch.add(recipe.op, parts, recipe.attrs, name=name)
        else:
            outputs = [(None, constant.type)]
            scratch.add_foreign(recipe.op, parts, outputs, recipe.foreign, name=name)
        first = len(self.out.nodes)
        try:
            self._node(scratch.nodes[0], [name])
        except Error:  # this opset lacks the op, so the data is stored after all
            del self.out.nodes[first:]
        if self.out.nodes[first:] and self.out.nodes[-1].output[0] == name:
            del pool.constants[name]


def _measures_a_stand_in(node: Node) -> bool:
    """Whether this is the importer's way to say "these sizes": the Shape of an Expand."""
    if node.op != "Shape" or not isinstance(node.foreign, OnnxOp) or node.foreign.proto.attribute:
        return False
    producer = node.inputs[0].producer
    return not node.foreign.proto.domain and producer is not None and producer.op == "Expand"
