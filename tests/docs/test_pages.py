import re

import pytest

from docs import make_reference
from tests.support.paths import REPOSITORY_ROOT


def test_reference_page_matches_generator_output():
    page = make_reference.render()
    assert make_reference.PAGE.read_text() == page, "run: python -m docs.make_reference"
    assert "| None |" not in page


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))],
    ids=lambda p: p.name,
)
def test_every_relative_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"
