"""ONNX Runtime at its best, to be timed beside the native code or on a written model."""

from collections.abc import Mapping
from typing import Any

from eqsat_fusion.check.subject import runnable
from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.frontends.onnx.protos import first_line
from eqsat_fusion.frontends.onnx.runtimes import Runnable, Runner, runner_with_options


def optimized_onnxruntime(
    model: Model | Runnable, sizes: Mapping[str, int], threads: int
) -> Runner:
    """With all its optimisations, and told the size of each symbolic dimension."""
    ort = import_extra("onnxruntime", "check")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its threads spin between ops. After a run they would take the cores from whoever is next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    source = runnable(model)
    try:
        runner = runner_with_options(source, options)
    except Exception as error:  # it has no base class for its errors
        raise Error(f"ONNX Runtime cannot load it: {first_line(error)}") from None

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return runner(inputs)
        except Exception as error:
            raise Error(f"ONNX Runtime cannot run it: {first_line(error)}") from None

    return run
