"""Plans made without the optimizer, so that a test decides what shares a kernel."""

import numpy as np

from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import coarsest_float, compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan, Role
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.cpu import compile_plan


def one_kernel(graph):
    """The whole graph as one kernel, which takes its weights as inputs."""
    nodes = graph.live_nodes()
    weights = {x: None for node in nodes for x in node.inputs if x.constant and x.type.size > 1}
    kernel = Graph()
    copies = {x: kernel.add_input(x.name, x.type) for x in (*graph.inputs, *weights)}
    for node in nodes:
        operands = [
            copies[x] if x in copies else kernel.add_constant(None, x.constant) for x in node.inputs
        ]
        copies[node.output] = kernel.add(node.op, operands, node.attrs)
    kernel.outputs = [(name, copies[x]) for name, x in graph.outputs]
    read = tuple(x.name for x in kernel.inputs)
    written = tuple(f"stored {name}" for name, _ in graph.outputs)
    tensors = [*kernel.inputs, *(x for _, x in kernel.outputs)]
    step = Kernel(tuple(n.op for n in nodes), ("all",), read, written, Cost(), Role.TILED, kernel)
    return Plan(
        {name: x.type for name, x in zip(read + written, tensors, strict=True)},
        tuple(x.name for x in graph.inputs),
        {},
        {x.name: x.constant for x in weights},
        (step,),
        tuple(zip((name for name, _ in graph.outputs), written, strict=True)),
    )


def run_as_one_kernel(graph, inputs, threads=1):
    return compile_plan(one_kernel(graph), threads)(inputs)


def assert_native(plan, model, threads=2, inputs=None):
    """The compiled plan gives ONNX Runtime's values. Returns the callable."""
    inputs = sample_inputs(model) if inputs is None else inputs
    program = compile_plan(plan, threads)
    precision = coarsest_float(load_graph(read_model(model), nominal=True))
    comparison = compare(program(inputs), reference_outputs(model, inputs), precision)
    assert comparison.ok, comparison.message
    return program


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(8)
