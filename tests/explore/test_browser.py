"""The report and a notebook's view, in headless Chromium with no network."""

import shutil

import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from tests.explore.models import HOSTILE, chain, spelled_gelu

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test on any console message, script error or request beyond the file."""
    context = browser.new_context(offline=True, viewport={"width": 1100, "height": 900})
    page, complaints = context.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or complaints.append(r.url))
    yield page
    context.close()
    assert complaints == []


@pytest.fixture(scope="module")
def result():
    return ef.optimize(spelled_gelu(HOSTILE))


def open_viewer(page, tmp_path, result, place):
    path = tmp_path / "page.html"
    if place == "report":
        result.save_report(path)
        page.goto(path.as_uri())
        return page.locator(".viewer", has=page.locator(".slider"))
    output = result.saturated._repr_mimebundle_()["text/html"]
    path.write_text(f'<!DOCTYPE html><meta charset="utf-8">{output}', encoding="utf-8")
    page.goto(path.as_uri())
    return page.frame_locator("iframe").locator(".viewer")


def visible_ops(viewer):
    texts = viewer.locator(".stage .item:not(.later):not(.leaf) text").all_text_contents()
    return sorted(text.partition("(")[0] for text in texts)


@pytest.mark.parametrize("place", ["report", "notebook"])
def test_stepping_searching_zooming_and_panning(page, tmp_path, result, place):
    viewer = open_viewer(page, tmp_path, result, place)
    viewer.locator(".stage > svg").wait_for()
    chosen = viewer.locator(".stage .item.chosen text").all_text_contents()
    assert sorted(text.partition("(")[0] for text in chosen) == ["Gelu", "MatMul"]

    viewer.locator(".slider").fill("0")
    assert visible_ops(viewer) == ["Add", "Div", "Erf", "MatMul", "Mul", "Mul"]
    fresh = []
    for number, iteration in enumerate(result.saturated.snapshot.iterations, 1):
        viewer.locator(".forward").click()
        assert viewer.locator(".summary").inner_text().startswith(f"Iteration {number} of")
        chips = set(viewer.locator(".rules span").all_text_contents())
        assert chips == {f"{rule} × {count}" for rule, count in iteration.matches.items()}
        fresh += viewer.locator(".stage .item.fresh text").all_text_contents()
    assert fresh.count("Gelu(•)") == 1
    assert "Gelu" in visible_ops(viewer)

    viewer.locator(".search").fill(HOSTILE)
    assert viewer.locator(".box.current > text").first.text_content() == HOSTILE
    assert HOSTILE in viewer.locator(".details").inner_text()
    assert page.locator("b").count() == viewer.locator("b").count() == 0
    viewer.locator(".search").fill("no such tensor")
    assert viewer.locator(".count").inner_text() == "no match"

    picture = viewer.locator(".stage > svg")
    width = picture.bounding_box()["width"]
    viewer.locator(".zoom-in").click()
    assert picture.bounding_box()["width"] == pytest.approx(1.3 * width, rel=0.01)
    viewer.locator(".stage").hover()
    page.mouse.wheel(0, 300)
    viewer.locator(".stage").hover()
    assert picture.bounding_box()["width"] < width

    before, stage = picture.bounding_box(), viewer.locator(".stage").bounding_box()
    page.mouse.down()
    page.mouse.move(stage["x"] + stage["width"] / 2 + 80, stage["y"] + stage["height"] / 2)
    page.mouse.up()
    assert picture.bounding_box()["x"] - before["x"] == pytest.approx(80, abs=2)


def test_a_large_graph_opens_at_one_tensor_and_search_leads_on(page, tmp_path):
    chain(500).show(around="t250", size=20).save(tmp_path / "view.html")
    page.goto((tmp_path / "view.html").as_uri())
    drawn, stage = page.locator(".stage .box:not(.beyond)"), page.locator(".stage").bounding_box()

    def current():
        box = page.locator(".box.current")
        assert stage["y"] <= box.bounding_box()["y"] < stage["y"] + stage["height"]
        return box.locator("> text").first.text_content()

    assert (drawn.count(), current()) == (20, "t250")
    page.locator(".search").fill("t7")
    assert (drawn.count(), current()) == (20, "t7")
    page.locator(".search").press("Enter")
    assert (page.locator(".count").inner_text(), current()) == ("2 of 11", "t70")
    page.locator(".fit").click()
    stub = page.locator(".stage .box.beyond").first
    name = stub.locator("> text").text_content()
    stub.click()
    assert current() == name


def test_the_command_writes_a_report_with_its_table_views_and_plots(page, tmp_path):
    assert main(["optimize", "mlp", "--report", str(tmp_path / "out.html")]) == 0
    page.goto((tmp_path / "out.html").as_uri())
    assert "DRAM bytes" in page.locator("main > pre").first.inner_text()
    assert page.locator(".stage > svg").count() == 2
    widths = page.locator("img").evaluate_all("images => images.map(i => i.naturalWidth)")
    assert len(widths) == 2 and min(widths) > 500
