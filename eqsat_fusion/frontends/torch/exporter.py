"""Runs PyTorch's exporters in memory. The weights stay outside the message, so any size fits."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
import onnx_ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.file.model import Model, checked_model
from eqsat_fusion.frontends.onnx.file.weights import Weights
from eqsat_fusion.frontends.onnx.protos import first_line
from eqsat_fusion.frontends.torch import names

_OPSET = 18  # the exporter's own, so that it converts nothing
_ON_META = "it is on the meta device; to compute with it, load the module's weights"


class Translation(NamedTuple):
    model: Model
    program: ExportedProgram  # in the ops that were translated
    writes_inputs: bool


@contextmanager
def _exporting(failure: str) -> Iterator[None]:
    """The exporters' remarks are about files and packages that play no part here."""
    logs = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # it runs the user's code, so anything may come
        cause: Any = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise Error(f"{failure}: {first_line(cause)}") from error
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


def captured(module: torch.nn.Module, inputs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list | Mapping):
        raise Error(
            "a module needs example inputs; pass inputs=(x, ...), or a dict by the names of "
            "forward's parameters"
        )
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    if any(x.is_meta for x in (*module.parameters(), *module.buffers())):
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    # One tensor in two places would be traced as one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
    with _exporting("torch.export cannot trace the module on these inputs"):
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


def translated(program: ExportedProgram) -> Translation:
    with _exporting("PyTorch cannot translate the module to ONNX"):
        result = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
        names.make_way(result.model.graph, result.exported_program)
        weights = _taken_out(result.model.graph)
        proto = onnx_ir.to_proto(result.model)
    outputs = result.exported_program.graph_signature.output_specs
    for spec in outputs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise Error(
                f"the module changes its own {spec.target!r} when it runs; call its eval(), or "
                "pass that state in and out"
            )
    data = {}
    for name, tensor in weights.items():
        proto.graph.initializer.append(
            onnx.TensorProto(name=name, dims=tensor.shape.numpy(), data_type=tensor.dtype.value)
        )
        if not tensor.raw.is_meta:
            data[name] = tensor.tobytes()
    sizes = names.rename(proto, result.exported_program)
    model = checked_model(proto, None, Weights(None, data, _ON_META), None)
    model.example_sizes = sizes
    writes_inputs = any(spec.kind is OutputKind.USER_INPUT_MUTATION for spec in outputs)
    return Translation(model, result.exported_program, writes_inputs)


def _taken_out(graph: onnx_ir.Graph) -> dict[str, Any]:
    """Removes the module's own tensors from the graph, and gives those that it reads."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        if isinstance(getattr(value.const_value, "raw", None), torch.Tensor):
            if value.uses() or value.is_graph_output():
                weights[name] = value.const_value
            del graph.initializers[name]
    return weights
