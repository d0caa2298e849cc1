"""What a release wrote, and the code of its manual, still work. Each folder is one release's."""

import json
import shutil
from pathlib import Path

import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from tests.test_snippets import run

RELEASED = Path(__file__).parent / "released"


def each(pattern):
    paths = sorted(RELEASED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@each("manual/*.md")
def test_the_manual_runs(path, tmp_path):
    if path.name == "cpu.md":
        pytest.importorskip("halide")
    finished = run(path, tmp_path)
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr


@each("hardware/*.toml")
def test_a_hardware_file_takes_a_model(path):
    result = ef.optimize(ef.examples.load("matmul_relu"), path)
    assert result.simulate().dram_bytes == result.cost.dram_bytes


@each("*.uops")
def test_a_listing_gives_its_cycles_and_its_models_values(path):
    model = path.with_name("model.onnxtxt")
    inputs = sample_inputs(model)
    simulation = ef.Program.load(path).simulate(inputs)
    assert simulation.cycles == json.loads(path.with_name("cycles.json").read_text())[path.stem]
    assert compare(simulation.outputs, reference_outputs(model, inputs)).ok


@each("sweep.toml")
def test_a_sweeps_results_open_and_its_file_runs_into_them(path, tmp_path):
    results = shutil.copytree(path.with_name("results"), tmp_path / "results")
    ef.SweepTable.load(results).save(tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == (results / "results.csv").read_text()
    journal = (results / "points.jsonl").read_text()
    table = ef.sweep(path, out=results, workers=1, progress=False)
    assert len(table) == 8 and not table.failed
    assert (results / "points.jsonl").read_text().startswith(journal)


@each("rule_names.txt")
def test_every_rule_and_rule_file_can_still_be_left_out(path):
    names = path.read_text().split()
    result = ef.optimize(ef.examples.load("gelu"), rules=["ac"], without=names)
    assert not result.recognised


def test_a_stored_rule_file_may_use_the_names_of_later_rules(tmp_path):
    path = tmp_path / "mine.egg"
    path.write_text("""
        (relation positive (Tensor)) (relation accumulator (Tensor))
        (rule ((= convolution (Exp x))) ((positive convolution) (accumulator x))
              :name "requantise" :ruleset exact)
        (rewrite (Abs recoverable) recoverable :when ((positive recoverable))
                 :name "compose-maps" :ruleset exact)
    """)
    graph = ef.Graph()
    graph.output("y", abs(ef.ops.exp(graph.input("x", (4, 4)))))
    result = ef.optimize(graph, rules=[path])
    assert [kernel.ops for kernel in result.kernels] == [("Exp",)]
    assert result.rules == {"compose-maps": "exact"}
