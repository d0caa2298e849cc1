"""Runs ONNX models on ONNX Runtime with its optimisations off, or on the reference evaluator."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.frontends.onnx.protos import first_line

Runner: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]
Runnable: TypeAlias = onnx.ModelProto | Path


def onnxruntime_runner(model: Runnable) -> Runner:
    ort = import_extra("onnxruntime", "check")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # several may be open
    if isinstance(model, onnx.ModelProto):
        options.intra_op_num_threads = 1  # a pool of threads costs more than a small model's run
    return runner_with_options(model, options)


def runner_with_options(model: Runnable, options: Any) -> Runner:
    """ONNX Runtime on the CPU, under these SessionOptions."""
    ort = import_extra("onnxruntime", "check")
    content = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = ort.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    names = list(dict.fromkeys(output.name for output in session.get_outputs()))
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))


def reference_runner(model: Runnable) -> Runner:
    from onnx.reference import ReferenceEvaluator  # slow to import

    evaluator = ReferenceEvaluator(onnx.load(model) if isinstance(model, Path) else model)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = evaluator.run(None, dict(inputs))
        return {
            name: np.asarray(value) if isinstance(value, np.generic) else value
            for name, value in zip(evaluator.output_names, values, strict=True)
        }

    return run


RUNTIMES = {"ONNX Runtime": onnxruntime_runner, "the reference evaluator": reference_runner}


class Session:
    """Runs a model on the first runtime that can. `runtime` names the one that last did."""

    def __init__(self, model: Runnable, runtimes: tuple[str, ...] = tuple(RUNTIMES)) -> None:
        self._model = model
        self._runtimes = runtimes
        self._runners: dict[str, Runner] = {}
        self._refusals: dict[str, str] = {}
        self.runtime = ""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        failures = dict(self._refusals)
        for name in (name for name in self._runtimes if name not in self._refusals):
            try:
                if name not in self._runners:
                    self._runners[name] = RUNTIMES[name](self._model)
                outputs = self._runners[name](inputs)
            except Exception as error:  # neither library has a base class for its errors
                failures[name] = first_line(error)
                if name not in self._runners:
                    self._refusals[name] = failures[name]
                elif name == self.runtime:
                    break  # it has run this model before, so these inputs are at fault
            else:
                self.runtime = name
                return outputs
        raise Error("; ".join(f"{name} cannot run it: {why}" for name, why in failures.items()))
