"""Names an exported model's inputs, outputs, sizes and nodes as the module's author knows them."""

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

import onnx_ir
import torch
from onnx import GraphProto, ModelProto, helper
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from eqsat_fusion.frontends.onnx.protos import nested_nodes, subgraphs

_SCOPES = "pkg.torch.onnx.name_scopes"  # the paths of a node's modules, and then its op's name


def make_way(graph: onnx_ir.Graph, program: ExportedProgram) -> None:
    """Renames the weights that are called as an input or an output, such as `self.mask`.

    The exporter's own values may be called as an input too, so those get interim names.
    """
    wanted = {*dict(_inputs(program)), *_outputs(program)}
    made = (value.name or "" for node in graph for value in node.outputs)
    taken = {*wanted, *graph.initializers, *made}
    for value in graph.inputs:
        value.name = _free(f"input:{value.name}", taken)
    for name in sorted(wanted.intersection(graph.initializers)):
        value = graph.initializers.pop(name)
        value.name = _free(f"self.{name}", taken)
        graph.register_initializer(value)


def rename(proto: ModelProto, program: ExportedProgram) -> dict[str, int]:
    """Returns the size that each symbolic dimension has in the example inputs."""
    graph, examples = proto.graph, dict(_inputs(program))
    new = {value.name: name for value, name in zip(graph.input, examples, strict=True)}
    taken = {*examples, *(tensor.name for tensor in graph.initializer)}
    outputs = [_free(name, taken) for name in _outputs(program)]
    modules = _name_nodes(graph, new, taken)
    for node in nested_nodes(graph.node):
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
        for value in (value for body in subgraphs(node) for value in body.output):
            value.name = new.get(value.name, value.name)
    aliases = {path: new[value] for path, value in modules.items() if path not in taken}
    for value, name in zip(graph.output, outputs, strict=True):
        aliases[name], value.name = new.get(value.name, value.name), name
    graph.node.extend(helper.make_node("Identity", [x], [name]) for name, x in aliases.items())
    for value in graph.input:
        value.name = new[value.name]
    del graph.value_info[:]
    return _name_sizes(graph, examples)


def _free(stem: str, taken: set[str]) -> str:
    name, count = stem, 0
    while name in taken:
        name = f"{stem}_{(count := count + 1)}"
    taken.add(name)
    return name


def _leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """The arguments in a nest of tuples and dicts that are not constants, each with its path."""
    for path, spec in pytree.tree_leaves_with_path(tree):
        if not isinstance(spec.arg, ConstantArgument):
            steps = (dataclasses.astuple(step)[0] for step in path)
            yield ".".join(map(str, steps)), spec.arg


def _inputs(program: ExportedProgram) -> Iterator[tuple[str, Any]]:
    """Each with its example."""
    specs = [s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(specs, program.call_spec.in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for path, argument in _leaves(dict(zip(parameters, args, strict=False)) | kwargs):
        yield path, values[argument.name]


def _outputs(program: ExportedProgram) -> Iterator[str]:
    specs = [s for s in program.graph_signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
    for path, _ in _leaves(pytree.tree_unflatten(specs, program.call_spec.out_spec)):
        yield path if path[:1].isidentifier() else f"output.{path}".rstrip(".")


def _name_nodes(graph: GraphProto, new: dict[str, str], taken: set[str]) -> dict[str, str]:
    """An op's last node and its result become MODULE/OP. Returns each module's last result."""
    last: dict[str, str] = {}
    for node in reversed(graph.node):
        scopes = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "")
        *paths, op = ast.literal_eval(scopes) if scopes else [node.op_type]
        paths = list(filter(None, paths))
        stem = "/".join([*paths[-1:], op])
        node.name = _free(f"{stem}/{node.op_type}" if stem in taken else stem, taken)
        del node.metadata_props[:]  # stack traces, with the paths of files
        for at, name in enumerate(node.output):
            if name:
                new[name] = _free(f"{node.name}.{at}", taken) if at else node.name
        for path in paths:
            last.setdefault(path, node.output[0])
    return last


def _name_sizes(graph: GraphProto, examples: dict[str, Any]) -> dict[str, int]:
    """A symbol is called after the first axis that has it, as INPUT:AXIS."""
    new, sizes = dict[str, str](), {}
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param:
                dim.dim_param = new.setdefault(dim.dim_param, f"{value.name}:{axis}")
                size = examples[value.name].shape[axis]
                if isinstance(size, torch.SymInt) and size.node.hint is not None:
                    sizes[dim.dim_param] = int(size.node.hint)
    for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param in new:
            dim.dim_param = new[dim.dim_param]
        else:
            dim.ClearField("dim_param")
    return sizes
