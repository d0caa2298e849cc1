"""Runs random models through each way out of the optimizer, and compares with ONNX Runtime."""

import copy
import random
import tempfile
from pathlib import Path

import onnx

import eqsat_fusion as ef
from eqsat_fusion.check.comparison import coarsest_float, compare
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.frontends.onnx.load import load_for_export, load_for_native, load_graph
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.fusion.planner import Request
from eqsat_fusion.fusion.run import Executor
from eqsat_fusion.fusion.symbolic import symbolic_plan
from eqsat_fusion.ir.dims import symbols
from eqsat_fusion.targets.cpu.prices import Processor
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.onnx.export import runtime_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from tests import runtimes
from tests.apart import apart
from tests.fuzzer import random_inputs, random_model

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

    def __init__(self, seed, may_crash=False):
        self.seed, self.model = seed, random_model(seed)
        # On some models with empty tensors, OpenVINO corrupts its heap.
        self.may_crash = may_crash or _has_empty_tensors(self.model)
        self.inputs = random_inputs(self.model, seed)
        self.expected = runtimes.onnxruntime(self.model)(self.inputs)
        self.opset = self.model.opset_import[0].version
        self.precision = coarsest_float(load_graph(self.model))

    def _compared(self, outputs):
        names = [value.name for value in self.model.graph.output]
        for name, found, expected in zip(names, outputs, self.expected, strict=True):
            yield compare({name: found}, {name: expected}, self.precision)

    def require_equal(self, outputs, where=""):
        for comparison in self._compared(outputs):
            assert comparison.ok or comparison.max_error <= NOISE, where + comparison.message

    def require_no_worse(self, runtime, model, exported):
        try:
            self.require_equal(before := runtime(model)(self.inputs))
        except Exception:  # the runtimes' errors have no common base class
            return
        after = runtime(exported)(self.inputs)
        # An input that a runtime gets only nearly right says nothing of the output.
        if self._error(after) > 10 * self._error(before):
            self.require_equal(after, f"under {runtime.__name__}, ")

    def _error(self, outputs):
        return max(comparison.max_error for comparison in self._compared(outputs))

    def require_right_export(self, model, exported, is_portable):
        onnx.checker.check_model(exported, full_check=True)
        if exported.ByteSize() > 1.02 * model.ByteSize() + 40_000:
            may_grow = "allow-larger-weights" in ef.saturate(model).rule_matches
            assert may_grow and exported.ByteSize() <= 2.02 * model.ByteSize() + 40_000, "it grew"
        self.require_equal(runtimes.onnxruntime(exported)(self.inputs))
        if not is_portable:
            return
        for runtime in (runtimes.openvino, runtimes.onnxruntime_optimizing):
            self.require_no_worse(apart(runtime) if self.may_crash else runtime, model, exported)
        if any("Quantize" in node.op_type for node in model.graph.node):
            _require_integer_products(model, exported)


def _has_empty_tensors(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = (v.type.tensor_type.shape for v in (*graph.input, *graph.value_info, *graph.output))
    return any(dim.HasField("dim_value") and not dim.dim_value for s in shapes for dim in s.dim)


def _require_integer_products(model, exported):
    with tempfile.TemporaryDirectory() as folder:
        try:
            before = runtimes.float_products(model, Path(folder))
        except Exception:  # ONNX Runtime's optimizer fails on the input itself
            return
        after = runtimes.float_products(exported, Path(folder))
    assert after <= before, "a product runs in floating point now"


def faults(case):
    """What goes wrong, by stage."""
    seed, model, inputs = case.seed, case.model, case.inputs
    result = ef.optimize(model, hardware=("npu", "tile32")[seed % 2])
    opset = (case.opset, "keep", 24)[seed // 3 % 3]
    dialect = "onnxruntime" if seed % 4 == 0 else "standard"
    symbolic = with_symbols(model, seed)
    stages = {
        "run": lambda: case.require_equal(result.run(inputs).values()),
        "simulate": lambda: case.require_equal(result.simulate(inputs).outputs.values()),
        "to_onnx": lambda: case.require_right_export(model, result.to_onnx(), True),
    }
    if seed % 3 == 0:
        stages["symbolic"] = lambda: case.require_right_export(
            symbolic, exported_alone(symbolic), True
        )
    else:
        stages[f"opset {opset}, {dialect}"] = lambda: case.require_right_export(
            model, result.to_onnx(opset, dialect), False
        )
    found = {}
    for stage, check in stages.items():
        try:
            check()
        except Exception as error:
            found[stage] = f"{type(error).__name__}: {error}"
    return found


def require_revealed(plan, outer=frozenset()):
    """Each symbol of a kernel is an axis of an input, or of an earlier host step's output."""

    def axes(names):
        shapes = (plan.types[name].known_shape or () for name in names)
        return {getattr(dim, "name", None) for shape in shapes for dim in shape}

    known = outer | axes(plan.inputs)
    for step in plan.steps:
        if step.role is Role.HOST:
            for body in step.bodies:
                require_revealed(body, known)
            known |= axes(step.outputs)
            continue
        used = symbols(tuple(plan.types[name].shape for name in (*step.inputs, *step.outputs)))
        for node in step.graph.nodes if step.graph else ():
            used |= node.symbols | symbols(node.shapes)
        assert used <= known, f"{step.ops} runs before {used - known} is known"


def native_faults(case, draws=6, runner=Executor):
    """What goes wrong with the symbolic plan, by the sizes at which ONNX Runtime runs the model."""
    symbolic, choose = with_symbols(case.model, case.seed), random.Random(case.seed)
    dims = (dim for value in symbolic.graph.input for dim in value.type.tensor_type.shape.dim)
    own = {dim.dim_param: int(dim.dim_param[1:]) for dim in dims if dim.dim_param}
    for value in (*symbolic.graph.output, *symbolic.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    # The nominal sizes of the result need not fit the model's constants, but its own do.
    graph = load_for_native(read_model(symbolic))
    graph.set_nominal_sizes(own)
    plan = symbolic_plan(saturate_graph(graph), Request(Processor(Hardware.load("cpu"), own)))
    require_revealed(plan)
    run, found = runner(plan), {}
    for draw in range(draws if own else 1):
        sizes = own | {
            name: choose.choice((0, 1, 1, size + 1))
            for name, size in own.items()
            if draw and choose.random() < 0.5
        }
        sized, other = copy.deepcopy(symbolic), copy.copy(case)
        for dim in (d for value in sized.graph.input for d in value.type.tensor_type.shape.dim):
            dim.dim_value = sizes.get(dim.dim_param, dim.dim_value)
        other.inputs = random_inputs(sized, case.seed)
        try:
            load_graph(sized)  # ONNX Runtime lets some wrong shapes pass where a tensor is empty
            other.expected = runtimes.onnxruntime(sized)(other.inputs)
        except Exception:  # the model does not take these sizes
            continue
        try:
            other.require_equal(run(other.inputs).values())
        except Exception as error:
            found[str(sizes)] = f"{type(error).__name__}: {error}"
    return found


def exported_alone(source, opset=None, dialect="standard", math="reassociate"):
    """What `to_onnx` gives, without kernels, which need nominal sizes that fit the model."""
    snapshot = saturate_graph(load_for_export(read_model(source)), math=math, fusion=False)
    return to_model(runtime_graph(snapshot, opset, dialect), opset, dialect)
