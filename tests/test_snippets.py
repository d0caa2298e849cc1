"""Runs the `python` and `sh` blocks of each page of the manual, in order, in an empty folder."""

import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
RUN = ("python", "sh")
NEVER_RUN = ("", "text", "toml", "lisp", "json")
# The README's commands that install or test the project: CI has run them to get here.
SETUP = re.compile(r"^pip install .*? && |python -m pytest.*", re.M)


def script(page):
    """One program for the page, so that a block sees the names and files of those before it."""
    text = page.read_text("utf-8")
    lines = ["import subprocess", "names = {'__name__': '__main__'}"]
    for match in FENCE.finditer(text):
        language, code = match[2], textwrap.dedent(match[3])
        assert language in (*RUN, *NEVER_RUN), f"{page.name}: mark ```{language} as sh or text"
        if language == "python":
            placed = "\n" * text.count("\n", 0, match.start(3)) + code
            lines.append(f"exec(compile({placed!r}, {str(page)!r}, 'exec'), names)")
        elif language == "sh":
            code = SETUP.sub("", code) if page.name == "README.md" else code
            lines.append(f"subprocess.run(['bash', '-euc', {code!r}], check=True)")
    return "\n".join(lines)


def run(page, folder):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(folder / ".cache")}
    command = [sys.executable, "-c", script(page)]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    if page.name in ("README.md", "cpu.md"):
        pytest.importorskip("halide")
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    finished = run(page, tmp_path)
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.parametrize("broken", ["```python\nassert n == 2\n```", "```sh\nfalse\ntrue\n```"])
def test_a_broken_block_fails_its_page(broken, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nn = 1\n```\n```sh\necho 1 > n\n```\n```python\nopen('n'), n\n```\n")
    assert run(page, tmp_path).returncode == 0
    page.write_text(page.read_text() + broken)
    assert run(page, tmp_path).returncode != 0
