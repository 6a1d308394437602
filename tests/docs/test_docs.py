"""The Python in the manual runs and prints what the page shows, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)
# The first has a test of its own. The second quotes the example backend, as test_backend_guide checks.
TESTED_ELSEWHERE = ("README.md", "writing-a-backend.md")
WITH_CODE = [
    page for page in PAGES if page.name not in TESTED_ELSEWHERE and BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.model] * (page.name == "serving.md"))
        for page in WITH_CODE
    ],
)
def test_the_code_on_a_page_prints_what_is_shown(page, capsys):
    names = {}
    for code, shown in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(code, str(page), "exec"), names)
        assert capsys.readouterr().out == shown


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"
