"""Quantised kernels, and the widths, rates and energies that a hardware file sets apart."""

from random import Random

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.evaluate import evaluate
from tests.accelerator.plans import NPU, inputs_for, kernel_graph, one_kernel
from tests.accelerator.random_kernels import random_kernel, random_machine

SMALL = NPU.with_values({"array.rows": 4, "array.cols": 4, "sram.bytes": 1500})
W4A8 = {"weight_bytes": 0.5, "activation_bytes": 1, "accumulator_bytes": 4}


def executed(program, inputs, folder):
    """The simulation, after checks that hold of every program and of its saved listing."""
    program.verify()
    simulation = program.simulate(inputs)
    assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
    program.save(folder / "saved.uops")
    again = ef.Program.load(folder / "saved.uops").simulate(inputs)
    assert again.to_dict() == simulation.to_dict()
    for name, value in simulation.outputs.items():
        assert again.outputs[name].tobytes() == value.tobytes()
    return simulation


def levels(random, shape, dtype):
    info = ml_dtypes.iinfo(dtype)
    return random.integers(info.min, info.max + 1, shape).astype(dtype)


GEOMETRY = {"strides": (1, 1), "dilations": (1, 1), "before": (1, 1), "after": (1, 1)}


@pytest.mark.parametrize("dataflow", ["output_stationary", "weight_stationary"])
@pytest.mark.parametrize(
    ("op", "attrs", "spelled", "shapes"),
    [
        ("MatMulInteger", {}, "", [(6, 2100), (2100, 5)]),
        ("ConvInteger", GEOMETRY, "<pads=[1,1,1,1]>", [(1, 70, 4, 5), (6, 70, 3, 3)]),
    ],
)
def test_integer_products_are_exact(op, attrs, spelled, shapes, dataflow, tmp_path):
    typed = [(shapes[0], "uint8"), (shapes[1], "int8"), ((), "uint8"), ((), "int8")]
    graph = kernel_graph(lambda x, *others: x.apply(op, *others, **attrs), *typed)
    program = one_kernel(graph, SMALL.with_values({"array.dataflow": dataflow}))
    assert any(uop.uop.chunk.of > 1 for uop in program)
    random = np.random.default_rng(0)
    inputs = {f"x{n}": np.asarray(levels(random, *entry)) for n, entry in enumerate(typed)}
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (uint8[] x0, int8[] x1, uint8 x2, int8 x3) => (int32[] y)
        {{ y = {op} {spelled} (x0, x1, x2, x3) }}""")
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_array_equal(executed(program, inputs, tmp_path).outputs["y0"], expected)


@pytest.mark.parametrize("sram", [6000, 1 << 20])
def test_four_bit_weights_are_read_once_and_packed(sram, tmp_path):
    blocks, size, columns = 9, 32, 70
    typed = [(1, blocks * size), ((blocks, size, columns), ml_dtypes.uint4)]
    typed += [(blocks, 1, columns), ((blocks, 1, columns), ml_dtypes.uint4)]
    graph = kernel_graph(lambda x, *others: x.apply("MatMulNBits", *others), *typed)
    program = one_kernel(graph, NPU.with_values({"sram.bytes": sram}))
    random = np.random.default_rng(0)
    x, scale = (random.standard_normal(typed[n], "f") for n in (0, 2))
    q, zero = (levels(random, *typed[n]) for n in (1, 3))
    simulation = executed(program, {"x0": x, "x1": q, "x2": scale, "x3": zero}, tmp_path)
    expected = x @ ((q.astype("f") - zero.astype("f")) * scale).reshape(-1, columns)
    np.testing.assert_allclose(simulation.outputs["y0"], expected, atol=1e-3)
    once = (q.size + zero.size) // 2 + scale.nbytes + x.nbytes + expected.nbytes
    assert (simulation.dram_bytes - once) % x.nbytes == 0  # only x may be read again
    assert simulation.dram_bytes - once < q.size // 2


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn", "float4_e2m1fn"])
def test_narrow_results_are_stored_packed(dtype, tmp_path):
    def quantised(x, zero):
        return x.apply("QuantizeLinear", 0.5, zero, to=dtype).T

    graph = kernel_graph(quantised, (33, 17), ((), dtype))
    program = one_kernel(graph, SMALL)
    inputs = inputs_for(program) | {"x1": np.zeros((), dtype)}
    simulation = executed(program, inputs, tmp_path)
    assert simulation.outputs["y0"].tobytes() == evaluate(graph, inputs)["y0"].tobytes()
    assert simulation.total.busy["store"] and simulation.dram_bytes < 33 * 17 * 5.1


@pytest.mark.parametrize("schedule", ["best", "resident"])
def test_weights_and_activations_take_their_own_widths(schedule, tmp_path):
    random, graph = np.random.default_rng(0), ef.Graph()
    w1, w2 = (random.standard_normal(shape, "f") for shape in [(33, 65), (65, 33)])
    hidden = ops.tanh(graph.input("x", (7, 33)) @ graph.constant("w1", w1)).named("hidden")
    graph.output("y", hidden @ graph.constant("w2", w2))
    result = ef.optimize(graph, NPU.with_values(W4A8), keep=["hidden"])
    assert result.cost.dram_bytes == 2 * (7 * 33 + 7 * 65 + (33 * 65 + 1) // 2)
    x = random.standard_normal((7, 33), "f")
    simulation = executed(result.lower(schedule), {"x": x}, tmp_path)
    np.testing.assert_allclose(simulation.outputs["y"], np.tanh(x @ w1) @ w2, atol=1e-4)


def test_element_bytes_narrows_sums_unless_they_have_a_width():
    def peak(values):
        graph = kernel_graph(ops.matmul, (32, 8), (8, 32))
        return one_kernel(graph, NPU.with_values(values)).simulate().peak_sram_bytes

    assert peak({"element_bytes": 1}) == 2 * 256 + 1024
    assert peak({"element_bytes": 1, "accumulator_bytes": 2.5}) == 2 * 256 + 2560
    assert peak({"activation_bytes": 1}) == 2 * 256 + 4096


@pytest.mark.parametrize("first_seed", [0, 30])
def test_random_kernels_at_random_widths(first_seed):
    for seed in range(first_seed, first_seed + 30):
        random = Random(seed)
        graph, hardware = random_kernel(random), random_machine(random)
        widths = {key: random.choice([0, 0.125, 0.3, 0.5, 1, 2.5]) for key in W4A8}
        try:
            program = one_kernel(graph, hardware.with_values(widths))
        except Unschedulable:
            continue
        program.verify()
        simulation = program.simulate(inputs := inputs_for(program))
        assert simulation.dram_bytes == simulation.total.predicted.dram_bytes, seed
        for name, expected in evaluate(graph, inputs).items():
            np.testing.assert_allclose(simulation.outputs[name], expected, 1e-3, 1e-4, True, seed)


@pytest.mark.parametrize(
    ("dataflow", "cycles"),
    [("output_stationary", 2 * (62 + 256 // 4) - 1), ("weight_stationary", 2 * (94 + 64) - 1)],
)
def test_the_array_has_a_rate_and_an_energy_for_each_type(dataflow, cycles):
    graph = kernel_graph(
        lambda a, b: a.apply("MatMulInteger", b), ((64, 256), "uint8"), ((256, 32), "int8")
    )
    hardware = NPU.with_values(
        {"array.dataflow": dataflow, "dram.bytes_per_cycle": 1 << 20, "dram.latency_cycles": 0}
        | {"array.macs_per_cell": {"int8": 4, "float32": 0.5}, "energy.mac_pj_by_type.int8": 0.25}
        | {"energy.sram_byte_pj": 0, "energy.dram_byte_pj": 0}
    )
    report = one_kernel(graph, hardware).simulate().total
    assert report.busy["matrix"] == cycles
    assert report.energy_pj == report.predicted.energy_pj == report.macs * 0.25
    assert report.utilization == pytest.approx(report.macs / (4096 * report.cycles))
    assert report.predicted.cycles == pytest.approx(report.cycles, 0.02)
