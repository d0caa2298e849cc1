"""The verifier against mutated programs, and values under other orders of execution."""

import dataclasses
from random import Random

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.targets.npu.isa.hazards import hazards
from eqsat_fusion.targets.npu.isa.table import UopTable
from eqsat_fusion.targets.npu.isa.uops import Tile
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.target import Accelerator
from tests.accelerator.plans import NPU, inputs_for, kernel_graph, mlp_plan, one_kernel

SMALL = NPU.with_values({"array.rows": 4, "array.cols": 4, "sram.bytes": 900, "vector.lanes": 4})
KERNELS = {
    "matmul": kernel_graph(lambda a, b: ops.relu(a @ b), (13, 37), (37, 10)),
    "post-ops": kernel_graph(lambda a, b, c: ops.tanh(a @ b + c), (12, 20), (20, 12), (12,)),
    "softmax": kernel_graph(ops.softmax, (5, 300)),
    "conv": kernel_graph(lambda x, w: ops.conv(x, w, padding=1), (1, 5, 7, 7), (6, 5, 3, 3)),
}


@pytest.fixture(scope="module", params=KERNELS)
def program(request):
    return one_kernel(KERNELS[request.param], SMALL)


def uops_of(program, step=0):
    return list(program.code.steps[step].routine.uops)


def with_code(program, **changes):
    return Program(dataclasses.replace(program.code, **changes), program.hardware, "best")


def with_routine(program, step=0, **changes):
    steps = list(program.code.steps)
    routine = dataclasses.replace(steps[step].routine, **changes)
    steps[step] = dataclasses.replace(steps[step], routine=routine)
    return with_code(program, steps=tuple(steps))


def with_uops(program, uops):
    return with_routine(program, uops=UopTable.of(uops))


def values(program):
    return program.simulate(inputs_for(program)).outputs["y0"]


def is_sound(program):
    try:
        program.verify()
    except ef.Error:
        return False
    return True


def dropped(uops, index, _):
    return uops[:index] + uops[index + 1 :]


def repeated(uops, index, _):
    return uops[: index + 1] + uops[index:]


def swapped(uops, index, random):
    other = (index + random.randint(1, 8)) % len(uops)
    changed = {index: uops[other], other: uops[index]}
    return [changed.get(place, uop) for place, uop in enumerate(uops)]


def readdressed(uops, index, random):
    operands = [uops[index].target, *uops[index].sources]
    which = random.choice([n for n, tile in enumerate(operands) if isinstance(tile, Tile)])
    address = operands[which].address
    others = {uop.target.address for uop in uops if uop.target} | {address + 4}
    operands[which] = operands[which]._replace(address=random.choice(sorted(others - {address})))
    changed = uops[index]._replace(target=operands[0], sources=tuple(operands[1:]))
    return [*uops[:index], changed, *uops[index + 1 :]]


def mutants(program, mutate, count=30):
    random, uops = Random(0), uops_of(program)
    places = random.sample(range(len(uops)), min(count, len(uops)))
    return [with_uops(program, mutate(uops, index, random)) for index in places]


def test_the_unchanged_program_is_sound(program):
    assert is_sound(with_uops(program, uops_of(program)))


@pytest.mark.parametrize("mutate", [dropped, readdressed])
def test_every_mutant_is_caught(program, mutate):
    assert not any(map(is_sound, mutants(program, mutate)))


@pytest.mark.parametrize("mutate", [swapped, repeated])
def test_a_mutant_that_passes_gives_the_same_values(program, mutate):
    found, expected = mutants(program, mutate), values(program)
    harmless = list(filter(is_sound, found))
    assert 0 < len(harmless) < len(found)
    for mutant in harmless:
        np.testing.assert_array_equal(values(mutant), expected)


def test_chunks_that_repeat_or_leave_out_a_part_of_the_sum_are_caught():
    program = one_kernel(kernel_graph(ops.matmul, (4, 200), (200, 4)), SMALL)
    uops = uops_of(program)
    first, second, *_, last = (uop for uop in uops if uop.product)
    again = first._replace(chunk=second.chunk)
    twice = [
        each for uop in uops if uop is not second for each in [uop, again][: 1 + (uop is first)]
    ]
    fewer = [
        uop._replace(chunk=uop.chunk._replace(of=uop.chunk.of - 1)) if uop.product else uop
        for uop in uops
        if uop is not last
    ]
    for mutant in (twice, fewer):
        with pytest.raises(ef.Error, match="leave out or repeat"):
            with_uops(program, mutant).verify()


def test_a_wrong_address_gives_a_wrong_value():
    program = one_kernel(KERNELS["matmul"], SMALL)
    first, *others = uops_of(program)
    moved = first._replace(target=first.target._replace(address=first.target.address + 4))
    assert not np.allclose(values(with_uops(program, [moved, *others])), values(program))


@pytest.mark.parametrize("seed", range(4))
def test_any_order_that_the_hazards_allow_gives_the_same_values(program, seed):
    uops, random = uops_of(program), Random(seed)
    before, after, _ = hazards(program.code.steps[0].routine.uops)
    owed, order = np.bincount(after, minlength=len(uops)), []
    while ready := np.flatnonzero(owed == 0).tolist():
        order.append(random.choice(ready) if seed else ready[-1])
        np.subtract.at(owed, [order[-1], *after[before == order[-1]]], 1)
    assert order != sorted(order) == list(range(len(uops)))
    reordered = with_uops(program, [uops[index] for index in order])
    np.testing.assert_array_equal(values(reordered), values(program))


def test_the_timeline_keeps_the_hazards(program):
    (routine, timeline), *_ = program._timelines.items()
    before, after, _ = hazards(routine.uops)
    assert (timeline.ends[before] <= timeline.starts[after]).all()


def placed(uop, address):
    return uop._replace(target=uop.target._replace(address=address))


def reaching(uop, box):
    return uop._replace(remote=uop.remote._replace(box=box))


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda u: [placed(u[0], 0x380), *u[1:]], r"uOp 0 \(LOAD x0.*outside 0x0000 to 0x0384"),
        (lambda u: [placed(u[0], -4), *u[1:]], "outside 0x0000"),
        (lambda u: u[1:], "before its tile is written"),
        (lambda u: [u[0], placed(u[1], 0), *u[2:]], "overwritten while still live"),
        (lambda u: u[:2] + u[3:], "lacks the chunk before"),
        (lambda u: u[:-1], "2 of the 130 elements of output 0 are never stored"),
        (lambda u: [reaching(u[0], ((12, 16), (0, 4))), *u[1:]], "outside its tensor"),
        (lambda u: [reaching(u[0], ((4, 8), (0, 4))), *u[1:]], "different parts"),
    ],
)
def test_each_fault_is_named(mutate, message):
    program = one_kernel(KERNELS["matmul"], SMALL, "naive")
    with pytest.raises(ef.Error, match=message):
        with_uops(program, mutate(uops_of(program))).verify()


def test_faults_between_kernels():
    best, resident = (lower(mlp_plan(), Accelerator(NPU), name) for name in ("best", "resident"))
    steps, addresses = best.code.steps, best.code.addresses
    for message, mutant in {
        "'h1' is read before it is computed": with_code(best, steps=steps[1:]),
        "computed twice": with_code(best, steps=steps[:1] + steps),
        "'w3' is not in DRAM": with_code(best, addresses=addresses | {"h1": addresses["w3"]}),
        "'h1' is not in SRAM": with_code(
            resident, steps=(steps[0], *resident.code.steps[1:]), addresses=addresses
        ),
        "outside the SRAM that is reserved": with_routine(resident, on_chip={2: 1 << 19}),
    }.items():
        with pytest.raises(ef.Error, match=message):
            mutant.verify()
