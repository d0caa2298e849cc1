"""Faults that halve a product's speed and leave its values right show in its inner loop."""

import re

import halide as hl
import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.host import Core
from tests.cpu.plans import one_kernel, run_as_one_kernel, weights


@pytest.fixture(autouse=True)
def prefetching_core(monkeypatch):
    monkeypatch.setattr(
        "eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: Core(32, 16, 4096, True)
    )


def product(x, w):
    graph = ef.Graph()
    graph.output("y", graph.input("x", x.shape, x.dtype) @ w)
    return graph


@pytest.mark.parametrize("threads", [1, 2])
def test_the_inner_loop_only_loads_and_multiplies(threads, monkeypatch, tmp_path):
    path, target = tmp_path / "product.s", hl.Target("x86-64-linux-avx-avx2-fma-no_runtime")

    def write_assembly(func, arguments, _):
        func.compile_to_assembly(str(path), arguments, "product", target)

    monkeypatch.setattr(hl.Func, "compile_to_callable", write_assembly)
    compile_plan(one_kernel(product(weights(64, 256), weights(256, 96))), threads)
    blocks = re.split(r"^\.LBB|^\tj\w+", path.read_text(), flags=re.M)
    loop = max(blocks, key=lambda block: block.count("vfmadd"))
    assert "prefetch" in loop
    assert {*re.findall(r"^\t(v[a-z]+)", loop, re.M)} <= {"vfmadd", "vbroadcastss", "vmovups"}
    assert loop.count("vfmadd") == 4 * loop.count("vmovups") == 48


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64"])
def test_a_prefetch_leaves_the_weights_as_they_are(dtype):
    x, w = ((8 * weights(*shape)).round().astype(dtype) for shape in ((30, 40), (40, 50)))
    np.testing.assert_array_equal(run_as_one_kernel(product(x, w), {"x": x}, 2)["y"], x @ w)
