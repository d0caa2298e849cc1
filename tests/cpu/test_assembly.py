"""Faults that halve a product's speed and leave its values right show in its inner loop."""

import re

import halide as hl
import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.targets.cpu.driver.routines import compile_image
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


@pytest.fixture
def inner_loop(monkeypatch, tmp_path):
    """Of a graph, cross-compiled: the block that has the instruction most often."""

    def compiled(graph, instruction, features="avx-avx2-fma-f16c", threads=1):
        path, target = tmp_path / "product.s", hl.Target(f"x86-64-linux-no_runtime-{features}")
        blocks = []

        def write_assembly(func, arguments, *_):
            func.compile_to_assembly(str(path), arguments, "product", target)
            blocks.extend(re.split(r"^\.LBB|^\tj\w+", path.read_text(), flags=re.M))
            return b""

        monkeypatch.setenv("EQSAT_FUSION_CACHE", "")
        monkeypatch.setattr("eqsat_fusion.targets.cpu.codegen.kernels.object_code", write_assembly)
        compile_image(one_kernel(graph), threads, is_exact=False)
        return max(blocks, key=lambda block: block.count(instruction))

    return compiled


def vector_instructions(loop):
    return {*re.findall(r"^\t(v[a-z]+)", loop, re.M)}


@pytest.mark.parametrize("threads", [1, 2])
def test_the_inner_loop_only_loads_and_multiplies(threads, inner_loop):
    loop = inner_loop(product(weights(64, 256), weights(256, 96)), "vfmadd", threads=threads)
    assert "prefetch" in loop
    assert vector_instructions(loop) <= {"vfmadd", "vbroadcastss", "vmovups"}
    assert loop.count("vfmadd") == 4 * loop.count("vmovups") == 48


@pytest.mark.parametrize(
    ("core", "features", "dot", "others"),
    [
        (Core(32, 16, 4096, True), "avx-avx2-fma", "vpmaddwd", {"vpmovsxbw", "vpaddd"}),
        (Core(64, 32, 4096, True, True), "avx512_zen5", "vpdpbusd", {"vmovdqu"}),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_integer_products_take_dot_products(
    core, features, dot, others, stride, inner_loop, monkeypatch
):
    monkeypatch.setattr("eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: core)
    graph, geometry = ef.Graph(), {"dilations": (1, 1), "before": (1, 1), "after": (1, 1)}
    x = graph.input("x", (1, 64, 5 * stride, 5 * stride), "uint8")
    w = graph.constant("w", np.ones((64, 64, 3, 3), "int8"))
    graph.output("y", x.apply("ConvInteger", w, strides=(stride, stride), **geometry))
    loop = inner_loop(graph, dot, features)
    assert vector_instructions(loop) == {dot, "vpbroadcastd", *others}
    assert "Spill" not in loop and loop.count(dot) >= 2 * loop.count("vpbroadcastd")


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64"])
def test_a_prefetch_leaves_the_weights_as_they_are(dtype):
    x, w = ((8 * weights(*shape)).round().astype(dtype) for shape in ((30, 40), (40, 50)))
    np.testing.assert_array_equal(run_as_one_kernel(product(x, w), {"x": x}, 2)["y"], x @ w)
