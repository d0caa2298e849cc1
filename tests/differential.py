"""Runs random models through each way out of the optimizer, and compares with ONNX Runtime."""

import copy
import random

import onnx

import eqsat_fusion as ef
from eqsat_fusion import onnx_io
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.onnx_io.runtimes import onnxruntime_runner
from eqsat_fusion.onnx_io.samples import inputs_for
from eqsat_fusion.simplify import runtime_graph
from tests.fuzzer import random_model

NOISE = 1e-5  # the sum of a normalised row, for one, is all rounding error


def with_symbols(model, seed):
    """A copy in which some input sizes are names."""
    model, choose = copy.deepcopy(model), random.Random(seed)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if choose.random() < 0.5:
            dim.dim_param = f"{choose.choice('nnm')}{dim.dim_value}"
    return model


class Case:
    """The random model of a seed, its inputs, and ONNX Runtime's answer."""

    def __init__(self, seed):
        self.seed, self.model = seed, random_model(seed)
        self.opset = self.model.opset_import[0].version
        graph = onnx_io.load_graph(self.model)
        self.inputs, self.precision = inputs_for(graph, seed), onnx_io.coarsest_float(graph)
        self.expected = onnxruntime_runner(self.model)(self.inputs)

    def differences(self, outputs):
        for name, expected in self.expected.items():
            comparison = onnx_io.compare({name: outputs[name]}, {name: expected}, self.precision)
            if not comparison.ok and comparison.max_error > NOISE:
                yield comparison.message


def faults(*cases, kernels=True):
    """What goes wrong, by stage. Several cases of one opset go side by side in one model."""
    seed, model, inputs = cases[0].seed, copy.deepcopy(cases[0].model), dict(cases[0].inputs)
    for case in cases[1:]:
        model.graph.MergeFrom(case.model.graph)
        inputs |= case.inputs

    def run_exported(exported):
        onnx.checker.check_model(exported, full_check=True)
        return onnxruntime_runner(exported)(inputs)

    dialect = "onnxruntime" if seed % 4 == 0 else "standard"
    opset = cases[0].opset if seed % 5 == 0 else None
    stages = {}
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
    elif not kernels:
        stages["to_onnx"] = lambda: run_exported(exported_alone(model, opset, dialect))
    found = {}
    for stage, outputs in stages.items():
        try:
            values = outputs()
            wrong = [message for case in cases for message in case.differences(values)]
        except Exception as error:
            found[stage] = f"{type(error).__name__}: {error}"
        else:
            if wrong:
                found[stage] = wrong[0]
    return found


def exported_alone(source, opset=None, dialect="standard", math="reassociate"):
    """What `to_onnx` gives, without kernels, which need nominal sizes that fit the model."""
    snapshot = saturate_graph(
        onnx_io.load_for_export(onnx_io.read_model(source)), math=math, fusion=False
    )
    return onnx_io.to_model(runtime_graph(snapshot, opset, dialect), opset, dialect)
