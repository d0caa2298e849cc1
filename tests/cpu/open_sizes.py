"""Random graphs with symbolic sizes, and a check of one compiled program at many sizes."""

import ctypes
import math
import mmap
import random
from contextlib import suppress

import numpy as np

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.ir.dims import nominal, substitute, symbol, symbols
from eqsat_fusion.ir.evaluate import evaluate
from tests.cpu.random_kernels import MOST_ELEMENTS, SIZES, Maker

# One off the heights of tiles, the widths of vectors, and the widths of panels.
NEAR_TILES = (2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 49, 95, 97)
STEPS = "unary binary binary transpose reshape slice concat pad gather reduce norm matmul matmul"


class _OpenMaker(Maker):
    def operand(self, shape, scale=1.0):
        if not symbols(tuple(shape)):
            return super().operand(shape, scale)
        return self.graph.input(f"t{len(self.graph.tensors)}", shape) * scale

    def binary(self, x):
        if symbols(x.shape[-1]) and self.random.random() < 0.3:  # which may be 1, or the same
            return x + self.operand([symbol("other")])
        return super().binary(x)

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if not symbols(shape[axis]) and self.random.random() < 0.5:
            factor = self.pick([n for n in range(1, 9) if shape[axis] % n == 0])
            return x.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :])
        return x.reshape(*shape[:axis], -1, *shape[axis + 2 :])

    def slice(self, x):
        axis, size = (axis := self.axis(x)), x.shape[axis]
        if not symbols(size):
            return x[(slice(None),) * axis + (slice(None, None, 2),)]
        entries = [(0, size, 1) for size in x.shape]
        entries[axis] = self.pick(
            [(size - 1, size, -1), (0, (size + 1) // 2, 2), (size // 2, size // 2, 1)]
        )
        starts, sizes, steps = zip(*entries, strict=True)
        return x.apply("Slice", starts=starts, sizes=sizes, steps=steps)

    def concat(self, x):
        axis = self.axis(x)
        cache = self.operand([*x.shape[:axis], symbol("past"), *x.shape[axis + 1 :]])
        return ops.concat([self.pick([cache, self.unary(cache), self.unary(x)]), x], axis)

    def pad(self, x):
        mode = self.pick(["constant", "constant", "edge", "reflect"])
        return ops.pad(x, [[self.pick([0, 0, 1]) for _ in "ab"] for _ in x.shape], mode)

    def gather(self, x):
        indices = self.graph.constant(
            f"i{len(self.graph.tensors)}", self.numbers.integers(-3, 3, 5)
        )
        return ops.gather(x, indices, self.axis(x))

    def matmul(self, x):
        if x.ndim > 1 and self.random.random() < 0.4:
            return x @ x.transpose(*range(x.ndim - 2), -1, -2) / 16
        batch = self.pick([(), x.shape[:-2]])
        return x @ self.operand((*batch, x.shape[-1], self.pick([*SIZES, 70])), 0.25)

    def conv(self, x):
        return x if symbols(x.shape[1]) else super().conv(x)

    def pool(self, x):
        pool = self.pick([ops.max_pool, ops.average_pool])
        return pool(x, self.pick([2, 3]), self.pick([1, 2]), self.pick([0, 1]))


def random_open_kernel(seed):
    maker = _OpenMaker(seed)
    rank = maker.pick([1, 2, 3, 3, 4, 4])
    shape = [maker.pick([maker.pick(SIZES), maker.pick("mn")]) for _ in range(rank)]
    shape[0] = "batch" if rank > 2 else "n"
    shape[1:2] = [maker.pick(SIZES)] if rank == 4 else shape[1:2]
    maker.values.append(maker.graph.input("x", shape))
    while len(maker.values) < 3 + seed % 4:
        x = maker.values[-1]
        windows = ["conv"] * 5 + ["pool"] if 3 <= x.ndim <= 5 else []
        try:
            y = getattr(maker, maker.pick(STEPS.split() + windows))(x)
        except ef.Error:  # the op does not fit this shape
            continue
        if (
            0 < y.ndim < 6
            and nominal(y.type.size, dict.fromkeys(symbols(y.shape), 12)) <= MOST_ELEMENTS
        ):
            maker.values.append(y)
    maker.graph.output("y", maker.values[-1] * 2)
    return maker.graph


def fenced(array, at_end):
    """A copy that borders on a page which cannot be read, so that a stray read is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = memory.size - mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def size_trials(names, seed, count):
    """All 1, each alone at 0 and at 1, and then `count` more."""
    pick, names = random.Random(seed).choice, sorted(names)

    def drawn():
        sizes = {name: pick((1, 2, 3) if name == "batch" else NEAR_TILES) for name in names}
        if "other" in sizes:
            sizes["other"] = pick([1, *sizes.values()])
        return sizes

    yield dict.fromkeys(names, 1)
    yield from (drawn() | {name: size} for name in names for size in (0, 1))
    yield from (drawn() for _ in range(count))


def assert_right_at_many_sizes(program, graph, seed, count=8):
    """It gives the graph's values, or an error if there are none. Returns how often it compared."""
    numbers, compared = np.random.default_rng(seed), 0
    names = symbols(tuple(x.shape for x in graph.inputs))
    for trial, sizes in enumerate(size_trials(names, seed, count)):
        shapes = {x.name: substitute(x.shape, sizes) for x in graph.inputs}
        every = [substitute(node.output.shape, sizes) for node in graph.nodes] + [*shapes.values()]
        if (
            any(n < 0 for shape in shapes.values() for n in shape)
            or max(map(math.prod, every)) > 10 * MOST_ELEMENTS
        ):
            continue
        inputs = {name: numbers.standard_normal(shape, "f") for name, shape in shapes.items()}
        try:
            expected = evaluate(graph, inputs)
        except (ef.Error, ValueError, IndexError):
            expected = None
        try:
            actual = program({name: fenced(x, trial % 2) for name, x in inputs.items()})
        except ef.Error as error:
            assert expected is None, f"at {sizes}: {error}"
            continue
        if expected is None:
            # Only a window that does not fit leaves something to compute: nothing.
            assert not all(map(math.prod, every)), f"at {sizes}: no error"
            continue
        if all(map(math.prod, every)):  # runtimes differ on empty tensors
            with suppress(ef.Error):  # and refuse to reflect a single element
                expected = reference_outputs(graph, inputs)
        comparison = compare(actual, expected)
        assert comparison.ok, f"at {sizes}: {comparison.message}"
        compared += 1
    return compared
