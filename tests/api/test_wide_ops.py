"""The work for an op with many operands grows with their number, and not with its square."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eqsat_fusion as ef
from eqsat_fusion.fusion import candidates
from eqsat_fusion.kernel.description import AccessMap
from eqsat_fusion.targets.addresses import Arena, first_fit
from eqsat_fusion.targets.npu.tiling import intervals as intervals
from tests.checks import parsed

PACKAGE = str(Path(ef.__file__).parent)


def gathered(op, count):
    inputs = ", ".join(f"float[16,8] x{i}" for i in range(count))
    parts = " ".join(f"t{i} = Tanh (x{i})" for i in range(count))
    names = ", ".join(f"t{i}" for i in range(count))
    return parsed(f"g ({inputs}) => (float[16,?] y) {{ {parts} y = {op} ({names}) }}")


def split(count):
    names = [f"p{i}" for i in range(count)]
    return parsed(f"""g (float[16,{8 * count}] x) => (float[?,8] y) {{
        {", ".join(names)} = Split <axis = 1, num_outputs = {count}> (x)
        y = Concat <axis = 0> ({", ".join(names[::-1])}) }}""")


def lines_run(model):
    """By function of the package, to optimize, simulate and export the model."""
    lines = Counter()

    def count(frame, event, _):
        lines[frame.f_code] += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        result = ef.optimize(model, time_limit=1e6)
        result.simulate()
        result.to_onnx()
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize(
    "make",
    [lambda n: gathered("Concat <axis = 1>", n), lambda n: gathered("Sum", n), split],
    ids=["concat", "sum", "split"],
)
def test_no_function_grows_with_the_square(make, monkeypatch):
    # So that few operands are already many:
    monkeypatch.setattr(candidates, "MAX_OPS", 6)
    monkeypatch.setattr(intervals, "SAMPLES", 20)
    few, many = lines_run(make(40)), lines_run(make(160))
    steep = [code for code, lines in many.items() if lines > max(10_000, 8 * few[code])]
    assert not steep


@given(st.integers(-1100, 50), st.integers(1, 200), st.integers(257, 1000), st.integers(1, 3))
@settings(derandomize=True, database=None, deadline=None)
def test_a_part_is_measured_over_its_own_pieces(start, size, pieces, unit):
    part = intervals.through(intervals.Interval(0, 0, 1000), AccessMap(0, start=start), size)
    split = intervals.Split(pieces, 1 + size % 2)
    for interval in (part, intervals.through(part, AccessMap(0, start=-1, width=3), size)):
        low, high = intervals.ranges(interval, split)
        lengths = -((low - high) // unit)
        assert intervals.measure(interval, split, unit) == (lengths.sum(), lengths.max(), pieces)
        assert len(intervals._ranges_of_a_part(interval, split)[0]) <= 2 * size + 8


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 1), st.integers(0, 6)), max_size=40))
@settings(derandomize=True, database=None, deadline=None)
def test_an_arena_gives_each_value_its_first_fit(values):
    arena, placed, first = Arena(), [], 0
    for size, delay, life in values:
        first += delay
        extent = arena.place(size, first, first + life)
        assert extent == first_fit(size, (taken for last, taken in placed if last >= first))
        placed.append((first + life, extent))
