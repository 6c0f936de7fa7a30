import re

import pytest

from scripts import tradeoff_plot
from tests.processes import ROOT, run_python

MANUAL = sorted(ROOT.glob("docs/*.md"))
GUIDES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "configs/README.md")
PAGES = [*(ROOT / name for name in GUIDES), *MANUAL]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]


def test_the_readmes_figures_are_the_manuals():
    readme, points = PAGES[0].read_text(), tradeoff_plot.points()
    columns = [points[cache][1] for cache in ("16 bits", "kvslice_int8", "vLLM's fp8")]
    for trace in columns[0]:
        assert "".join(f"| {column[trace]:.2f}x " for column in columns) in readme
    assert len(points) == 5 and all(len(speeds) >= 2 for _, speeds in points.values())


def test_the_apis_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    report = "print(list(out.shape), bool(out.isfinite().all()))\n"
    output = run_python(["-c", "".join(example + report for example in examples)], {})
    assert output.splitlines() == ["[2, 8, 64] True", "[1, 8, 64] True", "[1, 8, 100, 64] True"]
