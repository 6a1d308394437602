"""The example on the API page runs, and prints what the page says."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_example_prints_what_the_page_shows(capsys):
    code, shown = re.search(
        r"```python\n(.*?)```\s*```text\n(.*?)```", PAGE.read_text("utf-8"), re.S
    ).groups()
    exec(compile(code, str(PAGE), "exec"), {})
    assert capsys.readouterr().out == shown
