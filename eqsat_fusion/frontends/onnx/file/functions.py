"""Inlines a model's local functions."""

import copy

import onnx
import onnx.inliner
from onnx import ModelProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.protos import first_line, nested_nodes


def inlined(model: ModelProto) -> ModelProto:
    if not model.functions:
        return model
    try:
        result = onnx.inliner.inline_local_functions(_with_defaults_applied(model))
        if result.functions:  # those written for another opset
            result = onnx.inliner.inline_local_functions(result, convert_version=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"its local functions cannot be inlined: {first_line(error)}") from None
    imported = {entry.domain for entry in result.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            result.opset_import.append(entry)
    return result


def _with_defaults_applied(model: ModelProto) -> ModelProto:
    """ONNX's inliner ignores the default values of a function's attributes, so calls get them.

    Callers are inlined first: only then is it known whether they pass an attribute on.
    """
    if not any(function.attribute_proto for function in model.functions):
        return model
    model, count = copy.deepcopy(model), 0
    while count != len(model.functions):
        count = len(model.functions)
        defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
        inner = [node for function in model.functions for node in nested_nodes(function.node)]
        for node in (*nested_nodes(model.graph.node), *inner):
            given = {attribute.name for attribute in node.attribute}
            known = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(default for default in known if default.name not in given)
        outermost = {key[:2] for key in defaults} - {(node.domain, node.op_type) for node in inner}
        model = onnx.inliner.inline_selected_functions(model, sorted(outermost))
    return model
