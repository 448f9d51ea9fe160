"""The documentation's examples run, and its links lead somewhere."""

import re

import pytest

import thinops
from tools import chart
from tools.extension import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    variables = {"__name__": "example"}
    try:
        for example in EXAMPLE.finditer(text):
            padding = "\n" * text.count("\n", 0, example.start(1))  # for the page's line numbers
            exec(compile(padding + example[1], page, "exec"), variables)
    finally:
        thinops.compat.uninstall()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_chart_shows_the_readmes_table():
    rows = chart.read_rows((ROOT / "README.md").read_text())
    assert rows and chart.CHART.read_text() == chart.draw(rows), "run python -m tools.chart"
