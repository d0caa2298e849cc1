"""The onnx package's node conformance cases, through `optimize`, `to_onnx` and `run`."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import eqsat_fusion as ef
from eqsat_fusion.check.comparison import coarsest_float, compare
from eqsat_fusion.frontends.onnx.limits import OLDEST_OPSET
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.frontends.onnx.runtimes import RUNTIMES, Session


@dataclass
class Verdict:
    is_refused: bool = False  # its opset is older than any that is supported
    has_oracle: bool = False  # some runtime gives the expected outputs from the input model
    is_in_table: bool = False  # every op of it is in the op table
    export_fault: str = ""
    run_fault: str = ""


def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic) else value


def _with_constants(model, inputs):
    """A copy in which all inputs but the first are constants, as axes and shapes are in use."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)
    for value in list(copy.graph.input)[1:]:
        if isinstance(inputs[value.name], np.ndarray) and value.type.HasField("tensor_type"):
            copy.graph.initializer.append(numpy_helper.from_array(inputs[value.name], value.name))
            copy.graph.input.remove(value)
    return copy


def _fault(outputs, expected, precision):
    try:
        comparison = compare(outputs(), expected, precision)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "" if comparison.ok else comparison.message


def judge(case, constants=False):
    given, wanted = ([_plain(value) for value in values] for values in case.data_sets[0])
    model, graph = case.model, case.model.graph
    inputs = dict(zip((value.name for value in graph.input), given, strict=False))
    expected = dict(zip((value.name for value in graph.output), wanted, strict=False))
    if constants:
        model = _with_constants(model, inputs)
        inputs = {value.name: inputs[value.name] for value in model.graph.input}
    if any(not entry.domain and entry.version < OLDEST_OPSET for entry in model.opset_import):
        return Verdict(is_refused=True)
    shapes = {
        value.name: inputs[value.name].shape
        for value in model.graph.input
        if value.type.HasField("tensor_type")
    }
    try:
        result = ef.optimize(model, shapes=shapes)
        exported = result.to_onnx()
        onnx.checker.check_model(exported)
    except Exception as error:
        return Verdict(export_fault=f"{type(error).__name__}: {error}")
    imported = load_graph(model, shapes=shapes)
    precision = coarsest_float(imported)
    verdict = Verdict(is_in_table=not any(node.foreign for node in imported.live_nodes()))

    def fault_under(runtime, subject):
        return _fault(lambda: Session(subject, (runtime,)).run(inputs), expected, precision)

    oracle = next((runtime for runtime in RUNTIMES if not fault_under(runtime, model)), None)
    is_random = any(node.foreign and node.foreign.is_random for node in imported.live_nodes())
    if oracle is not None and not is_random:  # a draw matches the expected one only by chance
        verdict.has_oracle, verdict.export_fault = True, fault_under(oracle, exported)
    if verdict.is_in_table:
        verdict.run_fault = _fault(lambda: result.run(inputs), expected, precision)
    return verdict
