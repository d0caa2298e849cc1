"""An output that extends an input shares its memory, and only its tail is written."""

import re
from random import Random

import numpy as np
import pytest
from onnx import helper

import eqsat_fusion as ef
from bench.classic import classic_plan
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES
from eqsat_fusion.targets.npu.target import Accelerator
from tests.accelerator.attentions import attention, inputs_of
from tests.accelerator.plans import NPU
from tests.accelerator.random_kernels import random_machine
from tests.accelerator.test_listing import assert_round_trip
from tests.checks import assert_right, parsed

CACHE_BYTES = 2 * 4 * 511 * 64 * 4  # of the example `attention_decode`


@pytest.fixture(scope="module")
def step():
    return ef.optimize(ef.examples.load("attention_decode"))


def appending(past=(2, 3, 40, 8), new=(2, 3, 2, 8)):
    graph = ef.Graph()
    past, new = graph.input("past", past), graph.input("new", new)
    return graph, past, new


def assert_sound(result, model, inputs=None):
    inputs = sample_inputs(model) if inputs is None else inputs
    given = {name: value.copy() for name, value in inputs.items()}
    assert assert_right(result, model, inputs).dram_bytes == result.cost.dram_bytes
    result.lower().verify()
    np.testing.assert_equal(inputs, given)


def test_a_step_reads_its_cache_once(step):
    assert CACHE_BYTES < step.cost.dram_bytes < 1.02 * CACHE_BYTES
    assert step.simulate().peak_dram_bytes < 1.02 * CACHE_BYTES
    assert "extends the input past_keys in place" in step.explain("keys")
    assert_sound(step, ef.examples.load("attention_decode"))


def test_the_baselines_extend_in_place_too(step):
    classic = classic_plan(step.saturated.graph, Accelerator(NPU))
    assert classic.cost.dram_bytes < 1.1 * CACHE_BYTES
    concats = [kernel for kernel in step.baseline_plan.kernels() if kernel.ops == ("Concat",)]
    assert [kernel.cost.dram_bytes for kernel in concats] == [2 * 4 * 64 * 4] * 2


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_and_its_listing(schedule, tmp_path):
    graph, past, new = appending()
    present = graph.output("present", ops.concat([past, ops.tanh(new)], 2))
    graph.output("y", ops.softmax(ops.exp(new) @ present.transpose(0, 1, 3, 2)))
    program, inputs = ef.optimize(graph).lower(schedule), sample_inputs(graph)
    program.verify()
    assert program.code.extensions == {"past": "present"}
    assert compare(program.simulate(inputs).outputs, reference_outputs(graph, inputs)).ok
    assert_round_trip(program, tmp_path)


OTHER_USES = {
    "reshaped": lambda past, _: past.reshape(-1),
    "as it is": lambda past, _: past,
    "multiplied": lambda past, new: new @ past.transpose(0, 1, 3, 2),
    "gathered": lambda past, _: ops.gather(past, past.graph.constant("at", np.array([3, 1])), 2),
    "extended again": lambda past, new: ops.concat([past, -new], 2),
    "extended by itself": lambda past, _: ops.concat([past, past], 1),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_the_input_has_another_use(use):
    graph, past, new = appending()
    graph.output("present", ops.concat([past, new], 2))
    graph.output("other", OTHER_USES[use](past, new))
    result = ef.optimize(graph)
    assert result.plan.extensions == {"past": "present"}
    assert_sound(result, graph)


def test_the_host_and_a_body_read_the_input():
    model = parsed("""g (float[2,5] past, float[2,1] new, bool c) =>
            (float[2,6] present, float[2,5] sums, float[2,6] y) <int64 axis = {1}> {
        present = Concat<axis = 1>(past, new)
        sums = CumSum(past, axis)
        y = If(c) <
            then_branch = t () => (float[2,6] p) { p = Concat<axis = 1>(past, new) },
            else_branch = f () => (float[2,6] q) { q = Neg(present) }>
    }""")
    result = ef.optimize(model)
    assert result.plan.extensions == {"past": "present"}
    for condition in (True, False):
        inputs = sample_inputs(model) | {"c": np.array(condition)}
        assert_right(result, model, inputs)
    result.lower().verify()


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("window", [None, 20])
def test_a_cache_is_extended_whole_where_attention_skips_keys(groups, window):
    model = attention("added -inf", rows=24, past=70, window=window, groups=groups)
    for node in (node for node in model.graph.node if node.op_type == "Concat"):
        model.graph.output.append(helper.make_tensor_value_info(node.output[0], 1, None))
    small = NPU.with_values({"sram.bytes": 4096, "array.rows": 8, "array.cols": 8})
    result = ef.optimize(model, small)
    assert len(result.plan.extensions) == 2 and "online-softmax" in result.rules
    assert_sound(result, model, inputs_of(model))


def test_a_cache_grows_from_empty():
    graph, past, new = appending((2, "length", 4), (2, 1, 4))
    present = graph.output("present", ops.concat([past, ops.tanh(new)], 1))
    graph.output("y", ops.reduce_sum(present, 1))
    result, cache = ef.optimize(graph), np.zeros((2, 0, 4), "f")
    for token in np.random.default_rng(0).standard_normal((3, 2, 1, 4), "f"):
        cache = assert_right(result, graph, {"past": cache, "new": token}).outputs["present"]
    assert cache.shape == (2, 3, 4)


def test_a_plan_for_the_accelerator_compiles_natively():
    pytest.importorskip("halide")
    graph, past, new = appending()
    graph.output("present", ops.concat([past, ops.tanh(new), new], 2))
    inputs = sample_inputs(graph)
    assert compare(ef.optimize(graph).compile(1)(inputs), reference_outputs(graph, inputs)).ok


def random_extension(random):
    shape = [random.choice([1, 2, 3, 5, 9]) for _ in range(random.randint(1, 3))]
    axis, graph = random.randrange(len(shape)), ef.Graph()
    parts = [graph.input("past", shape)]
    for index in range(random.randint(1, 2)):
        shape[axis] = random.choice([1, 2, 7])
        x = graph.input(f"x{index}", shape)
        weight = graph.input(f"w{index}", (shape[-1], shape[-1]))
        turned = graph.input(f"t{index}", shape[::-1]).transpose()
        parts.append(random.choice([x, ops.relu(x), x @ weight, turned, ops.softmax(x)]))
    present = graph.output("present", ops.concat(parts, axis))
    reader = random.choice([ops.tanh, ops.softmax, ops.reduce_sum, lambda x: x[..., ::2] * 2.0])
    graph.output("y", reader(random.choice([present, present, *parts])))
    return graph


@pytest.mark.parametrize("seed", range(20))
def test_random_extensions_on_random_machines(seed):
    random = Random(seed)
    graph = random_extension(random)
    machine = random_machine(random).with_values({"sram.bytes": random.choice([700, 8000])})
    result = ef.optimize(graph, machine)
    assert result.plan.extensions == {"past": "present"}
    assert_sound(result, graph)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r', "head_of": "present"', "", "'past' has no address"),
        (r'"head_of": "present"', '"head_of": "new"', "which is no head of"),
        (r'inputs \["past", ', "inputs [", "read before it is computed"),
        (r', "heads": \[\[.*\]\]\]', "", "mistakes the head of"),
        (r"\[2, \[2, 3, 40, 8\]\]", "[2, [2, 3, 43, 8]]", "the start of one of its tensors"),
        (r"8, 1\], 320\]", "8, 1], 312]", "stores over the input"),
        (
            r'(?s)"port": 1, "view": .*?0\](.*)LOAD new',
            r'"port": 0, "view": [[2,3,2,8], [1008,336,8,1], 320]\1LOAD past',
            "outside",
        ),
    ],
)
def test_a_bad_listing(pattern, replacement, message, tmp_path):
    graph, past, new = appending()
    graph.output("present", ops.concat([past, new], 2))
    path = tmp_path / "append.uops"
    ef.optimize(graph).lower().save(path)
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)
    with pytest.raises(ef.Error, match=message):
        ef.Program.load(path).simulate()
