import itertools
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from IPython.core.formatters import DisplayFormatter

import eqsat_fusion as ef
from eqsat_fusion.explore.pages import paginate
from tests.explore.models import HOSTILE, chain, spelled_gelu

SVG = "{http://www.w3.org/2000/svg}"
TRAPS = Path(__file__).parent.parent / "traps"


def picture(view):
    return ElementTree.fromstring(view._repr_mimebundle_()["image/svg+xml"])


def texts(view):
    return [element.text for element in picture(view).iter(f"{SVG}text")]


@pytest.fixture(scope="module")
def result():
    return ef.optimize(spelled_gelu())


def test_each_object_draws_itself_with_a_picture_for_git_hosts(result):
    drawn = spelled_gelu(), result.saturated, result, result.lower(), result.simulate()
    for value, kind in zip(drawn, ["image/svg+xml"] * 3 + ["image/png"] * 2, strict=True):
        formats, _ = DisplayFormatter().format(value)
        assert {"text/html", "text/plain", kind} <= set(formats)


def test_a_kernel_shows_its_ops_and_cost_and_is_found_by_a_value_inside_it(result):
    (kernel,) = result.kernels
    shown = texts(result.show(around="h"))
    assert "MatMul + Gelu" in shown
    assert any(text.startswith(f"{kernel.cost.cycles:,} cycles") for text in shown)


@pytest.mark.parametrize("name", [HOSTILE, "a]]>&amp;", 'x" -> y [label=<', "{0} $\\frac{$"])
def test_names_stay_text(name, tmp_path):
    result = ef.optimize(spelled_gelu(name), keep=[name])
    for view in (spelled_gelu(name).show(), result.show(), result.show_egraph()):
        assert name in texts(view)
        view.save(tmp_path / "view.html")
        assert (tmp_path / "view.html").read_text("utf-8").count("</script>") == 2


def test_control_characters_are_written_out():
    assert "a\\x00\\nb\\ud800" in texts(spelled_gelu("a\0\nb\ud800").show())


def test_boxes_do_not_overlap_and_edges_end_on_their_operands():
    root = picture(ef.examples.load("lstm_cell").show())
    boxes, dots = [], set()
    for box in root.findall(f"{SVG}g"):
        x, y = map(int, box.get("transform")[10:-1].split())
        frame = box.find(f"{SVG}rect")
        boxes.append((x, y, x + int(frame.get("width")), y + int(frame.get("height"))))
        for text in box.findall(f"{SVG}g/{SVG}text"):
            columns = [column for column, c in enumerate(text.text) if c == "•"]
            dots |= {(x + int(text.get("x")) + (c + 0.5) * 7.25, y) for c in columns}
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    ends = [path.get("d").partition("m")[0].split()[-2:] for path in root.findall(f"{SVG}path")]
    assert len(ends) == len(dots) > 10
    for x, y in dots:
        assert any(abs(x - int(a)) < 3 and abs(y - int(b)) < 3 for a, b in ends)


def test_pages_cover_a_graph_up_to_their_limit():
    diagram = chain(300).show()._diagram
    pages = paginate(diagram, diagram.find("t100"), 10, 1000)
    assert {key for page in pages for key in page.members} == set(diagram.boxes)
    assert {len(page.members) for page in pages} == {10}
    assert len(paginate(diagram, diagram.start, 10, 3)) == 3


def test_a_notebook_output_does_not_grow_with_the_graph():
    assert len(chain(4000)._repr_html_()) < 1.2 * len(chain(400)._repr_html_())


def test_odd_graphs_are_drawn():
    assert "nothing to draw" in ef.Graph()._repr_html_()
    graph = ef.Graph()
    x = graph.input("x", ("batch", 2))
    graph.output("x", x)
    graph.output("k", graph.constant("k", [1.0, 2.0]))
    graph.output("wide", ef.ops.concat([x] * 500))
    result = ef.optimize(graph)
    for view in (graph.show(), result.show_egraph()):
        assert {"x", "k", "wide"} <= set(texts(view))
    assert "x" in texts(result.show())


@pytest.mark.parametrize("trap", ["unknown_op_in_the_middle", "if_gelu_outer_constants"])
def test_a_model_with_host_ops_has_a_report(trap, tmp_path):
    ef.optimize(TRAPS / f"{trap}.onnxtxt").save_report(tmp_path / "out.html")
    assert 'class="item host"' in (tmp_path / "out.html").read_text("utf-8").split("<template>")[1]


def test_a_name_inside_a_body_opens_that_bodys_e_graph():
    saturated = ef.saturate(TRAPS / "if_gelu_outer_constants.onnxtxt")
    bodies = (body for node in saturated.graph.nodes for body in node.bodies)
    (erf,) = (node.output.name for body in bodies for node in body.nodes if node.op == "Erf")
    assert "Gelu(•)" in texts(saturated.show(around=erf))
    assert "Gelu(•)" not in texts(saturated.show())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda graph: graph.show(around="hh"), "unknown tensor 'hh'"),
        (lambda graph: graph.show(size=0), "size is 0"),
        (lambda graph: graph.show().save("view.pdf"), ".html or .svg"),
        (lambda graph: graph.show().save("no/such/folder/view.svg"), "cannot write it"),
    ],
)
def test_bad_arguments(action, message):
    with pytest.raises(ef.Error, match=message):
        action(spelled_gelu())


def test_nothing_for_drawing_or_sweeping_loads_on_import():
    heavy = "{'matplotlib', 'pygraphviz', 'loky', 'distributed', 'pandas'}"
    code = f"import sys, eqsat_fusion; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
