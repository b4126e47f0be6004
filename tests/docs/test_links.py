"""Every link within the project leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, read_page


def links_on(page):
    for block in read_page(page):
        for part in block.children or ():
            if target := part.attrGet("href") or part.attrGet("src"):
                yield urlsplit(target)


def anchors_on(page):
    """As GitHub makes them. A repeated heading gets a number."""
    seen = Counter()
    for opening, heading in pairwise(read_page(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links_on(page):
    for link in links_on(page):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            anchor = unquote(link.fragment)
            if not target.exists() or (anchor and anchor not in anchors_on(target)):
                yield unquote(link.geturl())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links_on(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# `π0`: A\n## B\n## B\n[1](#π0-a) [2](page.md#b-1) [3](#b-2) ![4](gone.png)", "utf-8"
    )
    assert list(broken_links_on(page)) == ["#b-2", "gone.png"]


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        reached.add(page := waiting.pop())
        linked = {(page.parent / link.path).resolve() for link in links_on(page)}
        waiting += linked.intersection(PAGES) - reached
    assert set(ROOT.glob("docs/*.md")) - reached == set()
