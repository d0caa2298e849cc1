"""The ops that a saved program leaves to the host, as JSON data, and back."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx.foreign import dump_foreign, restore_foreign
from eqsat_fusion.ir.evaluate import evaluate_node
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.types import Attrs
from eqsat_fusion.targets.saved_types import dump_type, frozen, plain, read_type


def dump_op(op: str, attrs: Attrs) -> dict[str, Any]:
    data = {"op": op, "attrs": {key: plain(value) for key, value in attrs.items()}}
    return data | {"definition": OPS[op].digest} if OPS[op].digest else data


def read_attrs(data: Any) -> Attrs:
    op, digest = data["op"], data.get("definition", "")
    if op not in OPS and not digest:
        raise unknown("op", op, OPS)
    if op not in OPS or OPS[op].digest != digest:
        state = "has another definition here" if op in OPS else "is not defined here"
        raise Error(f"the op {op} {state}; call ef.define_op as the program that saved it did")
    return OPS[op].attrs({key: frozen(value) for key, value in data["attrs"].items()})


def dump_node(node: Node) -> dict[str, Any]:
    tensors = [[dump_type(t.type) for t in side] for side in (node.inputs, node.outputs)]
    data = {"name": node.name, "op": node.op, "types": tensors}
    if node.foreign is None:
        return data | dump_op(node.op, node.attrs)
    return data | {"foreign": dump_foreign(node.foreign)}


def read_node(data: Any) -> Node:
    scratch = Graph()
    inputs, outputs = (
        tuple(scratch.add_input("tensor", read_type(entry)) for entry in side)
        for side in data["types"]
    )
    name, op = str(data["name"]), str(data["op"])
    if "foreign" not in data:
        return Node(name, op, inputs, read_attrs(data), outputs)
    return Node(name, op, inputs, Attrs(), outputs, foreign=restore_foreign(data["foreign"]))


def evaluator(text: str) -> Callable[..., Sequence[Any]]:
    """`evaluate_node`, for a node as JSON text."""
    return functools.partial(evaluate_node, read_node(json.loads(text)))
