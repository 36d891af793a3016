import collections
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, Page


def targets(page):
    """The file and the anchor of each link within the repository."""
    for link in map(urlsplit, page.links):
        if not link.scheme:
            path = page.path.parent / unquote(link.path) if link.path else page.path
            yield path.resolve(), unquote(link.fragment)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_and_anchors_resolve(page):
    for path, anchor in targets(page):
        assert path.exists()
        assert not anchor or anchor in Page(path).anchors, path


def test_the_index_and_the_navigation_list_every_page_in_one_order():
    indexed = [path.name for path, _ in targets(Page(ROOT / "docs/index.md"))]
    navigation = re.findall(r"[-:] ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert navigation == ["index.md", *indexed]
    assert sorted(navigation) == sorted({page.path.name for page in PAGES} - {"README.md"})


def test_each_example_is_linked_and_each_picture_is_used():
    uses = collections.Counter(path for page in PAGES for path, _ in targets(page))
    assert [path for path in ROOT.glob("examples/*.py") if not uses[path.resolve()]] == []
    assert [path for path in ROOT.glob("docs/images/*") if not uses[path.resolve()]] == []
