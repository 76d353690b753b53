import re

import pytest
from oracle import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (
        blocks := re.findall(
            r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", path.read_text(), re.S
        )
    )
}


@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs_and_prints_what_it_shows(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {}
    for code, shown in PAGES[page]:
        exec(code, names)
        printed = capsys.readouterr().out
        assert not shown or printed == shown
