"""Random kernel graphs and small random machines, from a `random.Random`."""

import math

import eqsat_fusion as ef
from eqsat_fusion import ops
from tests.accelerator.plans import NPU


def _size(random):
    return random.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13])


def _input(x, shape, dtype=None):
    return x.graph.input(f"x{len(x.graph.inputs)}", shape, dtype or x.dtype)


def _axis(random, x):
    return random.randrange(x.ndim)


def _axes(random, x):
    return random.sample(range(x.ndim), random.randint(1, x.ndim))


def unary(random, x, _):
    return random.choice([ops.relu, ops.tanh, ops.gelu, lambda x: x * 0.5, lambda x: -x])(x)


def broadcast(random, x, _):
    shape = [random.choice([1, size, size]) for size in x.shape][random.randint(0, x.ndim) :]
    return random.choice([ops.add, ops.mul, ops.maximum])(_input(x, shape), x)


def residual(random, x, earlier):
    return x + random.choice([other for other in earlier if other.shape == x.shape])


def masked(random, x, _):
    return ops.where(_input(x, x.shape[-1:], "bool"), x, -1.0)


def narrowed(random, x, _):
    return (x > 0.123).astype(random.choice(["int8", "float16", "int64"])).astype(x.dtype) * x


def transpose(random, x, _):
    return x.transpose(random.sample(range(x.ndim), x.ndim))


def reshape(random, x, _):
    left, shape = math.prod(x.shape), []
    for _ in range(random.randint(0, 3)):
        shape.append(random.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return x.reshape(*shape, left)


def cut(random, x, _):
    index = []
    for size in x.shape:
        start = random.choice([0, random.randrange(size)])
        index.append(slice(start, random.randint(start + 1, size), random.choice([1, 1, 2, 3])))
    x = x[tuple(index)]
    return x[::-1] if random.random() < 0.2 else x


def stencil(random, x, _):
    before = (slice(None),) * _axis(random, x)
    return x[(*before, slice(1, None))] - x[(*before, slice(-1))]


def expand(random, x, _):
    return ops.expand(x, [random.randint(1, 3), *(3 if size == 1 else size for size in x.shape)])


def concat(random, x, _):
    axis, shape = _axis(random, x), list(x.shape)
    shape[axis] = _size(random)
    parts = [x, _input(x, shape), -x]
    return ops.concat(random.sample(parts, 3), axis)


def pad(random, x, _):
    mode = random.choice(["constant", "edge", "reflect"])
    limits = [min(3, size - 1) if mode == "reflect" else 4 for size in x.shape[-2:]]
    return ops.pad(x, [(random.randint(0, n), random.randint(0, n)) for n in limits], mode, 0.5)


def gather(random, x, _):
    if random.random() < 0.5:
        return x + ops.gather(_input(x, (5, x.shape[-1])), _input(x, x.shape[:-1], "int64"))
    axis = random.choice([axis for axis, size in enumerate(x.shape) if size > 1])
    return ops.gather(x, _input(x, [_size(random)] * random.randint(0, 2), "int32"), axis)


def reduce(random, x, _):
    function = random.choice([ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_min])
    return function(x, _axes(random, x), random.random() < 0.5)


def norm(random, x, _):
    axes = _axes(random, x)
    if random.random() < 0.5:
        return random.choice([ops.softmax, ops.log_softmax])(x, axes)
    return random.choice([ops.layer_norm, ops.rms_norm])(x, axis=axes, epsilon=0.1)


def statistics(random, x, _):
    return x.apply(
        random.choice(["Moments", "SoftmaxStatistics"]), axes=tuple(sorted(_axes(random, x)))
    )


def matmul(random, x, _):
    batch = [random.choice([1, size]) for size in x.shape[:-2]][random.randint(0, 2) :]
    side = random.randrange(5)
    if side == 0 and x.ndim > 1:
        return _input(x, [*batch, _size(random), x.shape[-2]]) @ x
    if side == 1:
        return x @ _input(x, x.shape[-1:])
    if side == 2 and x.ndim == 2:
        return x @ x.T
    return x @ _input(x, [*batch, x.shape[-1], _size(random) * random.randint(1, 2)])


def window(random, x, _):
    channels, spatial = x.shape[1], x.ndim - 2
    groups = random.choice([1, 1, *(n for n in (2, 3, channels) if channels % n == 0)])
    outputs, kernel = groups * random.randint(1, 4), [random.randint(1, 3) for _ in range(spatial)]
    how = {"stride": random.randint(1, 3), "padding": random.randint(0, min(kernel) - 1)}
    kind = random.randrange(6)
    if kind == 0:
        return random.choice([ops.max_pool, ops.average_pool])(x, kernel, **how)
    if kind == 1:
        return ops.resize(x, random.randint(2, 3), random.choice(["nearest", "linear"]))
    how |= {"dilation": random.choice([1, 1, 2]), "groups": groups}
    if kind == 2:
        return ops.conv_transpose(x, _input(x, [channels, outputs // groups, *kernel]), **how)
    how["padding"] = random.randint(0, 3)
    return ops.conv(x, _input(x, [outputs, channels // groups, *kernel]), **how)


STEPS = [
    unary, broadcast, residual, masked, narrowed, transpose, reshape, cut, stencil, expand, concat,
    pad, gather, reduce, norm, norm, statistics, matmul, matmul, matmul, window, window, window,
]  # fmt: skip


def random_kernel(random, most_steps=5):
    draft = ef.Graph()
    values = [draft.input("x0", [_size(random) for _ in range(random.randint(1, 4))])]
    wanted = random.randint(1, most_steps)
    while len(values) <= wanted:
        try:
            result = random.choice(STEPS)(random, values[-1], values)
        except (ef.Error, IndexError, ValueError):
            continue  # the step does not suit this shape
        if 0 < result.type.size <= 2000 and result.ndim <= 5:
            values.append(result)
    computed = [value for value in dict.fromkeys(values[:-1]) if value.producer]
    inner = [value for value in computed if value is not values[-1] and random.random() < 0.15]
    for index, value in enumerate([*inner, values[-1]]):
        draft.output(f"y{index}", value)
    draft.nodes = draft.live_nodes()
    return draft


def random_machine(random):
    return NPU.with_values(
        {
            "array.rows": random.choice([1, 2, 3, 4, 8]),
            "array.cols": random.choice([1, 2, 4, 5]),
            "array.dataflow": random.choice(["output_stationary", "weight_stationary"]),
            "vector.lanes": random.choice([1, 4, 128]),
            "sram.bytes": random.choice([128, 256, 700, 2000, 8000, 100_000]),
            "dram.latency_cycles": random.choice([0, 10, 100]),
            "dram.burst_bytes": random.choice([1, 16, 64]),
            "element_bytes": random.choice([0, 0, 0, 1, 3]),
        }
    )


STRUCTURE = {
    "array.dataflow": ["input_stationary", "weight_stationary"],
    "array.conv_rows": ["row"],
    "array.conv_depth": ["channels"],
    "array.equal_blocks": [True],
    "array.overlaps_blocks": [True],
    "array.least_block_cycles": [9],
    "array.resume_cycles": [5],
    "array.feeder_rate": [1, 3],
    "sram.bytes": [3000, 20_000],
    "sram.weight_share": [0.3],
    "sram.accumulator_share": [0.25, 0.5],
    "sram.ping_pong": [True],
    "sram.loads_sums": [True],
    "dram.bursts_in_flight": [1, 4],
    "dram.longest_burst_bytes": [64],
    "dram.command_cycles": [3],
    "dram.packed_weights": [True],
    "dram.channels_last": [True],
    "accumulator_bytes": [2.5, 4],
    "result_bytes": [0.5, 4],
}


def random_structured_machine(random):
    keys = [key for key in STRUCTURE if random.random() < 0.5]
    return random_machine(random).with_values({key: random.choice(STRUCTURE[key]) for key in keys})
