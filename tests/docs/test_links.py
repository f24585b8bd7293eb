"""Every relative link in the Markdown leads to a file, and every #anchor to a heading."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import MARKDOWN, PAGES, ROOT, name


def anchors(page):
    """As GitHub makes them."""
    tokens, seen = MARKDOWN.parse(page.read_text(encoding="utf-8")), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    for token in MARKDOWN.parse(page.read_text(encoding="utf-8")):
        for child in token.children or ():
            if link := child.attrs.get("href") or child.attrs.get("src"):
                yield unquote(link)


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / url.path if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


def broken(page):
    return [link for link in links(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    assert broken(page) == []


def test_every_page_is_listed_in_the_readme():
    listed = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - listed == set()


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "b.md").write_text("# The `x` flag, twice\n# Same\n# Same\n```sh\n# comment\n```")
    good = ["b.md", "b.md#the-x-flag-twice", "b.md#same-1", "#top", "https://example.com/c.md"]
    bad = ["c.md", "b.md#same-2", "b.md#comment", "#same"]
    page = tmp_path / "a.md"
    page.write_text("# Top\n" + " ".join(f"[a]({link})" for link in good + bad) + " ![a](c.png)")
    assert broken(page) == [*bad, "c.png"]
