"""The runtimes that an exported model must suit. Each gives a function of a model's feed."""

import os
import sys

import onnx

from eqsat_fusion.frontends.onnx.protos import nested_nodes

# Neither runtime may report its use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

PRODUCTS = {"Attention": 2, "MultiHeadAttention": 2}
PRODUCTS |= {fused + op: 1 for op in ("Conv", "Gemm", "MatMul") for fused in ("", "Fused")}


def session(model, level, **settings):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for name, value in settings.items():
        setattr(options, name, value)
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


def onnxruntime(model, level="ORT_DISABLE_ALL"):
    opened = session(model, level)
    return lambda feed: opened.run(None, feed)


def onnxruntime_optimizing(model):
    """As people deploy it."""
    return onnxruntime(model, "ORT_ENABLE_ALL")


def compiled(model, threads=1, shapes=None):
    import openvino as ov

    core = ov.Core()
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    read = core.read_model(content)
    if shapes:
        read.reshape(shapes)
    return core.compile_model(read, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})


def openvino(model):
    run = compiled(model)
    return lambda feed: run(feed).to_tuple()


def reference(model):
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda feed: evaluator.run(None, feed)


def float_products(model, folder):
    """How many products ONNX Runtime leaves in floating point, with its optimisations on."""
    path = folder / "as_run.onnx"
    session(model, "ORT_ENABLE_EXTENDED", optimized_model_filepath=str(path))
    return sum(PRODUCTS.get(node.op_type, 0) for node in nested_nodes(onnx.load(path).graph.node))
