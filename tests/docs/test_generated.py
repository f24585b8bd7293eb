import pytest

from docgen.pages import MARKED, SECTIONS, pages, refresh

TEXTS = {page.name + "@" + page.parent.name: page.read_text(encoding="utf-8") for page in pages()}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if MARKED.search(text)])
def test_a_generated_page_is_current(name):
    assert refresh(TEXTS[name]) == TEXTS[name], "run `.venv/bin/python -m docgen`"


def test_every_section_stands_on_one_page():
    placed = [match["name"] for text in TEXTS.values() for match in MARKED.finditer(text)]
    assert sorted(placed) == sorted(SECTIONS)
