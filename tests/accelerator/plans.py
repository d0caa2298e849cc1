"""Plans made by hand, so that these tests do not depend on what the optimizer chooses."""

import numpy as np

import eqsat_fusion as ef
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan, Role
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.target import Accelerator

NPU, TILE32 = Hardware.load("npu"), Hardware.load("tile32")


def kernel_graph(build, *shapes):
    """The graph of `build` on inputs of these shapes; an entry may be (shape, dtype)."""
    graph = ef.Graph()
    typed = [shape if shape and isinstance(shape[0], tuple) else (shape,) for shape in shapes]
    results = build(*(graph.input(f"x{index}", *entry) for index, entry in enumerate(typed)))
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{index}", result)
    return graph


def plan_of(*launches):
    """Each launch is (graph, input names, output names). What none computes is an input."""
    types, inputs, steps = {}, [], []
    for graph, reads, writes in launches:
        inputs += [name for name in reads if name not in types]
        tensors = [*graph.inputs, *(tensor for _, tensor in graph.outputs)]
        types |= {name: t.type for name, t in zip((*reads, *writes), tensors, strict=True)}
        ops = tuple(node.op for node in graph.nodes)
        steps.append(Kernel(ops, (), tuple(reads), tuple(writes), Cost(), Role.TILED, graph))
    outputs = tuple((name, name) for name in steps[-1].outputs)
    return Plan(types, tuple(inputs), {}, {}, tuple(steps), outputs)


def one_kernel(graph, hardware, schedule="best", tiles=None):
    names = [tensor.name for tensor in graph.inputs], [name for name, _ in graph.outputs]
    tilings = None if tiles is None else {names[1][-1]: tiles}
    return lower(plan_of((graph, *names)), Accelerator(hardware), schedule, tilings=tilings)


def mlp_plan(size=128):
    square = (size, size)
    layer = kernel_graph(lambda x, w: ef.ops.relu(x @ w), square, square)
    last = kernel_graph(lambda x, w: x @ w, square, square)
    return plan_of(
        (layer, ["x", "w1"], ["h1"]),
        (layer, ["h1", "w2"], ["h2"]),
        (last, ["h2", "w3"], ["y"]),
    )


def mlp_values(x, w1, w2, w3):
    return np.maximum(np.maximum(x @ w1, 0) @ w2, 0) @ w3


def inputs_for(program, seed=0):
    """Integers are 0 or 1, so that they can index any axis of two or more."""
    random, inputs = np.random.default_rng(seed), {}
    for name in program.code.inputs:
        shape, dtype = program.code.types[name].sizes, program.code.types[name].dtype
        is_whole = dtype.kind in "iub"
        values = random.integers(0, 2, shape) if is_whole else random.standard_normal(shape)
        inputs[name] = np.asarray(values).astype(dtype)
    return inputs
