"""Banked products under tilings made by hand, as the search picks them only for large ones."""

from random import Random

import numpy as np
import pytest

from eqsat_fusion import ops
from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.npu.isa.verifier import verify_routine
from eqsat_fusion.targets.npu.schedule.lowering import lower_kernel
from eqsat_fusion.targets.npu.sim.execution import Memory, execute
from eqsat_fusion.targets.npu.sim.timing import time_routine
from eqsat_fusion.targets.npu.tiling.banking import banked, banking_axis
from eqsat_fusion.targets.npu.tiling.buffers import Buffering, assign_buffers
from eqsat_fusion.targets.npu.tiling.choices import Knob
from eqsat_fusion.targets.npu.tiling.intervals import Split, measure
from eqsat_fusion.targets.npu.tiling.nest import build_nest
from eqsat_fusion.targets.npu.tiling.pipeline import Predictor
from eqsat_fusion.targets.npu.tiling.search import Tiling
from eqsat_fusion.targets.npu.tiling.workload import Workload
from tests.accelerator.plans import NPU, kernel_graph

KERNELS = {
    "matmul": kernel_graph(ops.matmul, (7, 23), (23, 19)),
    "post-ops": kernel_graph(lambda a, b, c: ops.tanh(a.T @ b + c), (23, 7), (2, 23, 19), (19,)),
    "pre-op": kernel_graph(lambda a, b: ops.tanh(a) @ b, (7, 23), (23, 19)),
    "conv": kernel_graph(lambda x, w: ops.conv(x, w, padding=1), (1, 11, 4, 5), (13, 11, 3, 3)),
}


def banked_routine(graph, pieces, width):
    """With `pieces(loop, banking)` pieces of each loop. Also gives the predicted bytes."""
    nest = banked(build_nest(graph, NPU, strip_axis=banking_axis(build_nest(graph, NPU))))
    banking = nest.banking
    splits = [
        Split(min(pieces(n, banking), loop.interval.high)) for n, loop in enumerate(nest.loops)
    ]
    longest = measure(nest.loops[banking.columns].interval, splits[banking.columns])[1]
    micro_panels = Split(-(-longest // width), width, splits[banking.columns])
    splits[banking.micro_panels] = splits[banking.strips] = micro_panels
    order = (*(n for n in nest.grid if n not in (banking.columns, banking.strips)),)
    order += (banking.columns, banking.strips)
    workload = Workload(nest, [Knob(0, (split,)) for split in splits], NPU, frozenset())
    prediction = Predictor(workload, assign_buffers(nest)).predict(order, False)
    tiling = Tiling(nest, tuple(splits), order, ~Buffering.SINGLE, Cost())
    return lower_kernel(graph, tiling, NPU), round(prediction.dram_bytes)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("graph", KERNELS.values(), ids=KERNELS)
def test_values_and_bytes(graph, seed):
    random, numbers = Random(seed), np.random.default_rng(seed)
    routine, predicted = banked_routine(
        graph, lambda *_: random.randint(1, 4), random.randint(2, 3)
    )
    verify_routine(routine, NPU)
    assert time_routine(routine, NPU).totals.dram_bytes == predicted
    ports = [numbers.standard_normal(port.sizes, "f") for port in routine.ports]
    expected = evaluate(graph, {x.name: ports[n] for n, x in enumerate(graph.inputs)})["y0"]
    execute(routine.uops, Memory(1 << 16), ports)
    np.testing.assert_allclose(ports[-1], expected, atol=1e-4)


def test_each_turn_spares_two_chunks():
    def pieces(loop, banking):
        return {banking.columns: 4, banking.depth: 3}.get(loop, 1)

    routine, _ = banked_routine(KERNELS["matmul"], pieces, 2)
    chunks = [uop.position[1] for uop in routine.uops if uop.remote and uop.remote.port == 0]
    assert chunks == [0, 1, 2, 0, 2, 0]
