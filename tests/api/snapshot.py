"""Record changes to the public API in public.txt: `python -m tests.api.snapshot`."""

import re
import sys
from pathlib import Path

from tests.api import surface
from tests.api.surface import Entry

FILE = Path(__file__).with_name("public.txt")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_HEADING = """\
# The public API. A change that breaks a program needs an upgrade step in CHANGELOG.md.
# Each name has its arguments below it, with their defaults; `* name` is keyword-only.
# A class also has the members of the classes in its brackets.
# To record a change: python -m tests.api.snapshot
"""
_WIDENINGS = {("attribute", "settable attribute"), ("abstract method", "method")}


def as_text(entries):
    lines = [_HEADING]
    for name, (kind, arguments) in entries.items():
        lines += [f"{name}: {kind}", *(f"    {argument}" for argument in arguments)]
    return "\n".join([*lines, ""])


def parse(text):
    """Undo `as_text`."""
    entries = {}
    for line in text.splitlines():
        if line.startswith(" "):
            name = next(reversed(entries))
            entries[name] = Entry(entries[name].kind, (*entries[name].arguments, line.strip()))
        elif line and not line.startswith("#"):
            name, _, kind = line.partition(": ")
            entries[name] = Entry(kind)
    return entries


def recorded():
    return parse(FILE.read_text(encoding="utf-8"))


def breaks(promised, now):
    """Each way in which a program that was written against one API might fail against another."""
    for name, old in promised.items():
        new = _find(now, name)
        if new is None:
            yield f"{name} is gone"
        elif not _is_still(old.kind, new.kind):
            yield f"{name} was: {old.kind}. It is now: {new.kind}"
        else:
            yield from (f"{name}: {each}" for each in _changes(old.arguments, new.arguments))
    for name, new in now.items():
        is_added = name.rpartition(".")[0] in promised and _find(promised, name) is None
        if is_added and new.kind == "abstract method":
            yield f"{name} is new and abstract, so users' subclasses lack it"


def unannounced(problems, changelog):
    """The breaks whose name is not in code quotes in the changelog's first section."""
    quoted = " ".join(re.findall("`(.+?)`", changelog.split("\n## ")[1]))
    words = set(re.findall(r"\w+", quoted))
    names = (re.match(r"(?:rollwright )?[\w.]+", each)[0] for each in problems)
    pairs = zip(problems, names, strict=True)
    return [each for each, name in pairs if re.findall(r"\w+", name)[-1] not in words]


def _find(entries, name):
    """A member may have moved to a base class."""
    owner, _, member = name.rpartition(".")
    owners = [owner, *_bases(entries[owner].kind)] if owner in entries else []
    homes = [name, *(f"{each}.{member}" for each in owners)]
    return next((entries[home] for home in homes if home in entries), None)


def _bases(kind):
    return [*filter(None, kind.partition("(")[2].removesuffix(")").split(", "))]


def _is_still(old, new):
    if old.startswith("class(") or old == "class":
        was, now = ({base.rpartition(".")[2] for base in _bases(kind)} for kind in (old, new))
        return new.partition("(")[0] == "class" and was <= now  # a class may have two homes
    return old == new or (old, new) in _WIDENINGS


def _changes(old_lines, new_lines):
    old, new = _by_name(old_lines), _by_name(new_lines)
    for name, (place, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif place is not None and new[name][0] != place:
            yield f"{name} is no longer argument number {place + 1}"
        elif default and new[name][1] != default:
            yield f"the default of {name} was {default}, and is now {new[name][1] or 'missing'}"
    for name in new.keys() - old.keys():
        if name.isidentifier() and not new[name][1]:
            yield f"{name} is new, and has no default"


def _by_name(lines):
    """Each argument's position, if it has one, and its default."""
    parts = (line.partition(" = ") for line in lines)
    return {
        name.removeprefix("* "): (place if name.isidentifier() else None, default)
        for place, (name, _, default) in enumerate(parts)
    }


if __name__ == "__main__":
    entries = surface.current()
    if broken := unannounced([*breaks(recorded(), entries)], CHANGELOG.read_text(encoding="utf-8")):
        sys.exit(
            "\n  ".join(["Nothing was recorded. CHANGELOG.md needs an upgrade step for:", *broken])
        )
    FILE.write_text(as_text(entries), encoding="utf-8")
    print(f"Recorded {len(entries)} names in {FILE}")
