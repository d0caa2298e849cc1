"""Every way to run a model, so that a test can hold each to the same expected values."""

import importlib.util

import numpy as np
import onnx

import eqsat_fusion as ef
from eqsat_fusion.errors import import_extra

# Rows of a few thousand elements do not fit it, so their reductions go in chunks.
SMALL = ef.Hardware.load("tile32").with_values(
    {"sram.bytes": 4096, "array.rows": 4, "array.cols": 4}
)


def onnx_runtime(model, inputs):
    runtime = import_extra("onnxruntime", "check")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def every_way(model, inputs, hardware=SMALL):
    """The output "y", by the way in which it was computed."""
    result = ef.optimize(model, hardware=hardware)
    program, exported = result.lower(), result.to_onnx()
    program.verify()
    onnx.checker.check_model(exported, full_check=True)
    found = {
        "numpy": result.run(inputs)["y"],
        "simulator": program.simulate(inputs).outputs["y"],
        "export": onnx_runtime(exported, inputs),
    }
    if importlib.util.find_spec("halide"):
        native = result.compile(threads=1)
        assert native.fallbacks == ()
        found["native"] = native(inputs)["y"]
    return found


def assert_every_way(model, inputs, expected, rtol=1e-4, **options):
    for way, found in every_way(model, inputs, **options).items():
        tolerance = rtol * (expected.dtype.kind == "f")
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=way, strict=True)


def is_chunked(model, hardware=SMALL):
    return any(each.uop.chunk.of > 1 for each in ef.optimize(model, hardware=hardware).lower())


def kernel_ops(model):
    return [kernel.ops for kernel in ef.optimize(model).kernels]
