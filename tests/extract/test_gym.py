"""The JSON format of extraction-gym, and the command that reads it."""

import json
import math

import pytest

from eqsat_fusion.cli import main
from eqsat_fusion.errors import Error
from eqsat_fusion.extract import Choice, Problem, extract, read_gym, write_gym
from tests.extract.egraphs import optimum, random_problem


def document(**changes):
    """x * 2 or x << 1, where the shift names its child by a node that is not the one chosen."""
    nodes = {
        "x": {"op": "x", "cost": 1, "eclass": "X", "children": []},
        "dear x": {"op": "y", "cost": 9, "eclass": "X", "children": []},
        "times": {"op": "*2", "cost": 4, "eclass": "R", "children": ["x"]},
        "shift": {"op": "<<1", "cost": 1.5, "eclass": "R", "children": ["dear x"], **changes},
    }
    return {"nodes": nodes, "root_eclasses": ["R"], "class_data": {}}


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        path = tmp_path / "egraph.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return str(path)

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_prints_one_object(saved, capsys, encoding):
    assert main(["extract", saved(document(), encoding), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["cost"], report["gap"]) == (2.5, 0)
    assert report["choices"] == {"X": "x", "R": "shift"}
    assert report["seconds"] >= 0


def test_the_command_says_when_nothing_is_proven(saved, capsys):
    assert main(["extract", saved(document()), "--extractor", "tree"]) == 0
    assert "gap      unknown" in capsys.readouterr().out


def test_optional_fields(saved):
    bare = {"nodes": {"0": {"eclass": 7}, "1": {"eclass": 8, "children": [0]}}}
    assert extract(read_gym(saved({**bare, "root_eclasses": [8]}))).cost == 2
    assert extract(read_gym(saved(document(subsumed=True)))).cost == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "egraph.json:1:1: this is not valid JSON"),
        ('{"nodes": {},\n}', "this is not valid JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"nodes": {"a": {}, "a": {}}}', "'a' appears twice"),
        ([], 'whose "nodes" is an object'),
        ({"nodes": {"a": 3}}, "node 'a' is 3"),
        (document(eclass=None), "\"eclass\" of node 'shift' is missing"),
        (document(cost="1"), '"cost" of node \'shift\' is "1"'),
        (document(cost=-1e300), "\"cost\" of node 'shift' is -1e+300"),
        (document(cost=math.nan), "\"cost\" of node 'shift' is NaN"),
        (document(Cost=1), "spell it 'cost'"),
        (document(children="x"), "\"children\" of node 'shift'"),
        (document(children=[["x"]]), "a child of node 'shift'"),
        (document(children=["X"]), "node 'shift' has the child 'X'"),
        (document(subsumed="no"), "\"subsumed\" of node 'shift'"),
        ({**document(), "root_eclasses": []}, "list the classes to extract"),
        ({**document(), "root_eclasses": ["x"]}, "root class 'x'"),
        (
            {**document(eclass="L", children=["shift"]), "root_eclasses": ["L"]},
            "root class L has no acyclic choice",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(saved, capsys, content, message):
    assert main(["extract", saved(content)]) == 2
    error = capsys.readouterr().err
    assert "egraph.json" in error
    assert message in error


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(Error, match="cannot read it"):
        read_gym(tmp_path / "none.json")


def test_writing_keeps_the_optimum_and_is_stable(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    for seed in range(200):
        problem = random_problem(seed)
        write_gym(problem, first)
        assert optimum(read_gym(first)) == pytest.approx(optimum(problem), rel=1e-12, abs=0)
        write_gym(read_gym(first), second)
        assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"class_names": ["a", "a"]}, "class_names has 'a' twice"),
        ({"node_names": ["n"]}, "node_names has 1 names"),
    ],
)
def test_names_that_would_change_the_graph_are_refused(tmp_path, names, message):
    problem = Problem([Choice(0, 1, ()), Choice(1, 1, (0,))], (1,), **names)
    with pytest.raises(Error, match=message):
        write_gym(problem, tmp_path / "out.json")
