"""Runs one model through each way out of the optimizer, and compares with ONNX Runtime."""

import random

import onnx

import eqsat_fusion as ef
from eqsat_fusion import onnx_io
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.onnx_io.runtimes import onnxruntime_runner
from eqsat_fusion.simplify import runtime_graph
from tests.fuzzer import random_model


def with_symbols(model, seed):
    """A copy in which some input sizes are names."""
    copy, choose = onnx.ModelProto(), random.Random(seed)
    copy.CopyFrom(model)
    for dim in (dim for value in copy.graph.input for dim in value.type.tensor_type.shape.dim):
        if choose.random() < 0.5:
            dim.dim_param = f"{choose.choice('nnm')}{dim.dim_value}"
    return copy


def faults(seed, kernels=True):
    """What goes wrong with the random model of this seed, by stage."""
    model = random_model(seed)
    inputs = onnx_io.sample_inputs(model, seed=seed)
    expected = onnxruntime_runner(model)(inputs)
    precision = onnx_io.coarsest_float(onnx_io.load_graph(model))

    def run_exported(exported):
        onnx.checker.check_model(exported, full_check=True)
        return onnxruntime_runner(exported)(inputs)

    dialect = "onnxruntime" if seed % 4 == 0 else "standard"
    opset = model.opset_import[0].version if seed % 5 == 0 else None
    stages = {"to_onnx": lambda: run_exported(exported_alone(model, opset, dialect))}
    if kernels:
        result = ef.optimize(model, hardware=("npu", "tile32")[seed % 2])
        stages = {
            "to_onnx": lambda: run_exported(result.to_onnx(opset, dialect)),
            "run": lambda: result.run(inputs),
            "simulate": lambda: result.simulate(inputs).outputs,
        }
    if seed % 3 == 0:
        symbolic = with_symbols(model, seed)
        stages["symbolic"] = lambda: run_exported(exported_alone(symbolic, opset, dialect))
    found = {}
    for stage, outputs in stages.items():
        try:
            comparison = onnx_io.compare(outputs(), expected, precision)
        except Exception as error:
            found[stage] = f"{type(error).__name__}: {error}"
        else:
            if not comparison.ok:
                found[stage] = comparison.message
    return found


def exported_alone(source, opset=None, dialect="standard", math="reassociate"):
    """What `to_onnx` gives, without kernels, which need nominal sizes that fit the model."""
    snapshot = saturate_graph(onnx_io.load_graph(source), math=math, fusion=False)
    return onnx_io.to_model(runtime_graph(snapshot, opset, dialect), opset, dialect)
