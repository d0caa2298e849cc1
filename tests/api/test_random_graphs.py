"""On random graphs, `run`, the simulator and the unoptimized graph under ONNX Runtime agree."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.fusion.objective import OBJECTIVES
from tests.checks import stored

STEPS = {
    "matmul": lambda g, x, y, n: x @ g.random_weight(f"w{len(g.nodes)}", x.shape[1], n),
    "bias": lambda g, x, y, n: x + g.bias(f"b{len(g.nodes)}", x.shape[1]),
    "scale": lambda g, x, y, n: x * (n / 32),
    "add": lambda g, x, y, n: x + (y if y.shape == x.shape else ops.tanh(x)),
    "gate": lambda g, x, y, n: x * ops.sigmoid(y if y.shape == x.shape else x),
    "relu": lambda g, x, y, n: ops.relu(x),
    "softmax": lambda g, x, y, n: ops.softmax(x, n % 2),
    "norm": lambda g, x, y, n: ops.layer_norm(x, epsilon=0.1),
    "centre": lambda g, x, y, n: x - ops.reduce_mean(x, n % 2, keepdims=True),
    "transpose": lambda g, x, y, n: x.T,
    "reshape": lambda g, x, y, n: x.reshape(x.shape[::-1]),
    "slice": lambda g, x, y, n: x[:, n % x.shape[1] :],
    "concat": lambda g, x, y, n: ops.concat([x, y if y.shape[0] == x.shape[0] else -x], 1),
    "conv": lambda g, x, y, n: ops.conv(
        x[None], g.random_weight(f"w{len(g.nodes)}", n, x.shape[0], 1 + n % 2 * 2), padding=n % 2
    )[0],
    "pool": lambda g, x, y, n: ops.max_pool(x[None], 3, 1 + n % 2, 1)[0],
    "pad": lambda g, x, y, n: ops.pad(x, [(n % 3, 1)]),
}
machines = st.sampled_from(["npu", "tile32", "gemmini", "cpu"])
sizes, back = st.integers(1, 70), st.integers(1, 3)
steps = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), back, back, sizes), min_size=1, max_size=9
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(sizes, sizes, steps, back, machines, st.sampled_from(list(OBJECTIVES)))
def test_all_ways_to_run_agree(rows, columns, steps, kept, hardware, objective):
    graph = Builder("random")
    values = [graph.input("x", (rows, columns))]
    for name, first, second, size in steps:
        x, y = values[-min(first, len(values))], values[-min(second, len(values))]
        values.append(STEPS[name](graph, x, y, size))
    graph.output("y", values[-1])
    graph.output("z", values[-min(kept + 1, len(values))])
    keep = [values[1]] if rows % 3 == 0 and values[1].producer in graph.live_nodes() else []
    result = ef.optimize(graph, hardware, keep=keep, objective=objective)
    inputs = {"x": np.random.default_rng(0).standard_normal((rows, columns), "f")}
    simulation = result.simulate(inputs)
    for name, expected in reference_outputs(graph, inputs).items():
        np.testing.assert_allclose(result.run(inputs)[name], expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(simulation.outputs[name], expected, rtol=1e-4, atol=1e-4)
    predicted = simulation.total.predicted
    assert simulation.dram_bytes == predicted.dram_bytes
    assert hardware == "cpu" or predicted == result.cost
    field, _ = OBJECTIVES[objective]
    assert getattr(result.cost, field) <= getattr(result.baseline, field)
    assert len(stored(result)) == sum(len(kernel.outputs) for kernel in result.kernels)
