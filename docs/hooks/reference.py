"""A MkDocs hook that adds the pages of the API reference to the site."""

from importlib import resources

import command_line
import python_api
from mkdocs.structure.files import File
from tables import table

OVERVIEW = "reference.md"
SUMMARIES = python_api.SUMMARIES | {
    "Commands": "Each command's arguments and flags.",
    "Presets": "What `rollwright train` starts from, and `rw.preset` gives.",
}
PATHS = {title: f"reference/{python_api.file_of(title)}" for title in SUMMARIES}


def on_config(config):
    """Turn the navigation's entry for the overview into a section."""
    entries = (entry for part in config.nav for entry in part.get("Reference", ()))
    entry = next(entry for entry in entries if "API reference" in entry)
    entry["API reference"] = [{"Overview": OVERVIEW}, *(dict([each]) for each in PATHS.items())]


def on_files(files, config):
    for title, summary in SUMMARIES.items():
        parts = [f"# {title}", summary, *_sections(title)]
        files.append(File.generated(config, PATHS[title], content="\n\n".join(parts)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != OVERVIEW:
        return markdown
    rows = [(f"[{title}]({PATHS[title]})", summary) for title, summary in SUMMARIES.items()]
    return f"{markdown}\n## Contents\n\n{table(('Page', 'Holds'), rows)}"


def _sections(title):
    if title == "Presets":
        presets = resources.files("rollwright.experiments").joinpath("presets.yaml")
        return [f"```yaml\n{presets.read_text(encoding='utf-8')}```"]
    return command_line.sections() if title == "Commands" else python_api.sections(title)
