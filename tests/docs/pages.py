"""The manual's pages, and the code samples on them."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.deployment.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("client/*/*.md")])
ADDRESS = re.compile(r"\b[\w.-]+:\d{4,5}\b")


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str  # empty for a block that names none
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def read_page(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def read_samples(page):
    return [
        Sample(page, block.map[0] + 1, block.info.strip(), block.content)
        for block in read_page(page)
        if block.type in ("fence", "code_block")
    ]


SAMPLES = [sample for page in PAGES for sample in read_samples(page)]


def samples_in(*languages):
    return [sample for sample in SAMPLES if sample.language in languages]
