import re

import pytest
from oracle import ROOT

pytestmark = pytest.mark.optimised
FILES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {
    path.name: blocks
    for path in FILES
    if (
        blocks := re.findall(
            r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", path.read_text(), re.S
        )
    )
}


@pytest.mark.slow
@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs_and_prints_what_it_shows(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {}
    for code, shown in PAGES[page]:
        exec(code, names)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for path in FILES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_links_every_page():
    readme, *pages = FILES
    assert [page.name for page in pages if f"(docs/{page.name}" not in readme.read_text()] == []
