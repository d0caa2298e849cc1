import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.explore.plots import busy_shares, peaks


@pytest.fixture(scope="module")
def result():
    return ef.optimize(ef.examples.load("matmul_chain"), "tile32")


@pytest.fixture(scope="module")
def simulation(result):
    return result.simulate()


def test_growth_has_the_model_and_each_iteration():
    saturated = ef.saturate(ef.examples.load("gelu"))
    nodes, _ = ef.plots.growth(saturated).axes[0].lines
    assert list(nodes.get_ydata()) == [5, *(i.nodes for i in saturated.snapshot.iterations)]


def test_before_and_after_are_labelled_with_their_figures(result):
    axes = ef.plots.before_after(result).axes[0]
    costs = [
        value
        for cost in (result.baseline, result.cost)
        for value in (cost.launches, cost.dram_bytes, cost.cycles)
    ]
    assert [text.get_text() for text in axes.texts] == [f"{value:,}" for value in costs]
    share = result.cost.cycles / result.baseline.cycles
    assert axes.patches[-1].get_width() == pytest.approx(100 * share)


def test_kernels_lie_under_the_roof(simulation):
    axes = ef.plots.roofline(simulation).axes[0]
    points = axes.collections[0].get_offsets()
    assert len(points) == sum(kernel.macs > 0 for kernel in simulation.kernels) > 0
    assert (points[:, 1] <= np.interp(points[:, 0], *axes.lines[0].get_data())).all()


def test_the_timeline_holds_each_engines_busy_cycles(simulation):
    strips = ef.plots.timeline(simulation).axes[0].images
    for engine, strip in zip(("load", "matrix", "vector", "store"), strips, strict=True):
        busy = strip.get_array()[..., 3].mean() * simulation.cycles
        assert busy == pytest.approx(simulation.total.busy.get(engine, 0))


def test_occupancy_keeps_its_peak(simulation):
    (area,) = ef.plots.sram(simulation).axes[0].patches
    assert 1024 * area.get_data().values.max() == simulation.sram_occupancy()[1].max()


def test_columns():
    edges = np.array([0.0, 10, 20, 30])
    assert list(busy_shares(np.array([[2, 4], [8, 15]]), edges)) == [0.4, 0.5, 0]
    assert list(peaks(np.array([0, 12, 13, 30]), np.array([5, 9, 1, 7]), edges)) == [5, 9, 1]


def test_bad_arguments(result, simulation):
    with pytest.raises(ef.Error, match=r"cannot draw a Result; give it result.simulate\(\)"):
        ef.plots.timeline(result)
    with pytest.raises(ef.Error, match="give a range"):
        ef.plots.sram(simulation, cycles=(5, 5))
