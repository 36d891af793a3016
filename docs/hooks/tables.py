"""The reference's tables, as Markdown."""

import dataclasses
import re

from rollwright.settings.declaration import declared


def table(header, rows):
    """Nothing, if there are no rows."""
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text):
    """On one line. A brace at its end would be read as closing a list of HTML attributes."""
    return re.sub(r"}$", "&#125;", " ".join(text.split()))


def settings(groups):
    """All that these `Settings` classes declare."""
    rows = [
        (f"`{name}`", "" if default is dataclasses.MISSING else f"`{default!r}`", summary)
        for group in groups
        for name, default, summary in declared(group)
    ]
    return table(("Setting", "Default", "Meaning"), rows)
