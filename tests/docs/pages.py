"""The manual's pages, as their blocks of code, links and anchors."""

import dataclasses
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Block:
    """A fenced block. Its `mark` is the text of a comment just above it."""

    language: str
    text: str
    mark: str
    line: int

    @property
    def file_name(self):
        """A block whose first line is a comment such as `# sweep.yaml` is that file."""
        found = re.match(r"# ([\w-]+\.(?:py|ya?ml))\n", self.text)
        return found and found[1]


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    @property
    def blocks(self):
        for above, token in zip(self._tokens, self._tokens[1:], strict=False):
            assert token.type != "code_block", f"{self} has a block without a fence"
            if token.type == "fence":
                mark = re.match(r"<!--(.*)-->", above.content) if above.type == "html_block" else ""
                yield Block(
                    token.info, token.content, mark[1].strip() if mark else "", token.map[0]
                )

    @property
    def code_spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        """Those of pictures too."""
        written = [token.attrGet("href") or token.attrGet("src") for token in self._inline]
        html = "".join(token.content for token in self._tokens if token.type == "html_block")
        return [*filter(None, written), *re.findall(r'(?:href|src)="(.*?)"', html)]

    @property
    def anchors(self):
        """As GitHub makes them. `make docs` checks the site's."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = [title.content for token, title in pairs if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
