"""A MkDocs hook for what lies outside docs/. Pages link to it, so that they work on GitHub too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
EXAMPLE = re.compile(r"^See \[(examples/\w+\.py)\]\(\.\./\1\)\.$", re.MULTILINE)


def on_files(files, config):
    for page in PAGES:
        text = (ROOT / page).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, **_):
    for page in PAGES:
        markdown = markdown.replace(f"](../{page}", f"]({page}")
    return EXAMPLE.sub(_script, markdown)


def _script(link):
    return f'```python title="{link[1]}"\n{(ROOT / link[1]).read_text(encoding="utf-8")}```'
