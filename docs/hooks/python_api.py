"""The reference of the Python API.

Its names are those of the snapshot that the tests pin. Signatures and settings come from the
running package, and mkdocstrings renders the docstrings.
"""

import functools
import inspect
import operator
import re
from pathlib import Path

import griffe
from tables import settings, table

import rollwright as rw
from rollwright.agents.regime import Regime
from rollwright.settings.agent import AgentSettings

ROOT = Path(__file__).parents[2]
SNAPSHOT = (ROOT / "tests/api/public.txt").read_text(encoding="utf-8")
KINDS = dict(re.findall(r"^(rw\.[\w.]+): (.*)", SNAPSHOT, re.MULTILINE))


def _modules_in(module, path):
    for name in module.__all__:
        if inspect.ismodule(each := getattr(module, name)):
            yield f"{path}.{name}", each
            yield from _modules_in(each, f"{path}.{name}")


MODULES = dict(_modules_in(rw, "rw"))
NAMES = [name for name in KINDS if name.rpartition(".")[0] in ("rw", *MODULES)]
SUMMARIES = {
    "Agents": "The classes that train. All have the methods and settings of `rw.Agent`.",
    "Regimes": "Agents that train against another player, or over many tasks.",
    "Functions": "Training in run folders, loading, evaluating, collecting and exporting.",
    "Records": "What passes between an environment, a policy and a learner.",
} | {name: module.__doc__.splitlines()[0] for name, module in MODULES.items()}


def file_of(title):
    return f"{_last(title).lower()}.md"


def sections(title):
    """Those of one page, with base classes first."""
    names = [name for name in NAMES if _page_of(name) == title]
    bases = {base for name in names for base in _bases(name)}
    for name in sorted(names, key=lambda name: (name not in bases, name.lower())):
        yield f"## `{name}` {{#{name} data-toc-label={_last(name)}}}"
        if _home(name) != name:
            yield f"Another name for {_link(_home(name))}."
        else:
            yield from _class(name) if KINDS[name].startswith("class") else _described(name)
    if title == "Agents":
        choices = re.findall(r"^(\w+)=: names\n((?: .*\n)+)", SNAPSHOT, re.MULTILINE)
        rows = [(f"`{key}`", ", ".join(text.replace('"', "`").split())) for key, text in choices]
        yield f"## Built-in names\n\n{table(('For', 'Names'), rows)}"


def _last(name):
    return name.rpartition(".")[2]


def _find(name):
    return operator.attrgetter(name.removeprefix("rw."))(rw)


def _home(name):
    """The name in a module, of something that has two."""
    return max((each for each in NAMES if _find(each) is _find(name)), key=lambda n: n.count("."))


def _page_of(name):
    if (module := _home(name).rpartition(".")[0]) in MODULES:
        return module
    if not inspect.isclass(cls := _find(name)):
        return "Functions"
    if issubclass(cls, rw.Agent):
        return "Regimes" if issubclass(cls, Regime) else "Agents"
    return "Records"


def _link(name):
    return f"[`{name}`]({file_of(_page_of(name))}#{name})" if name in KINDS else f"`{name}`"


def _bases(name):
    return re.findall(r"[\w.]+", KINDS[name].partition("(")[2])


def _described(name, *, has_signature=True):
    if has_signature and callable(_find(name)) and KINDS[name] != "type":
        yield f"```{{.python .signature}}\n{_signature(name)}\n```"
    yield f"::: rollwright{name.removeprefix('rw')}"


def _class(name):
    cls = _find(name)
    yield from _described(name, has_signature=_page_of(name) not in ("rw.errors", "rw.results"))
    if bases := [base for base in _bases(name) if base != "tuple"]:
        yield f"Derives from {', '.join(map(_link, bases))}.".replace("`Env`", "`gymnasium.Env`")
    groups = _groups(cls)
    yield settings(group for group in groups if group is not AgentSettings or cls is rw.Agent)

    members = [each for each in KINDS if each.rpartition(".")[0] == name]
    attributes = [each for each in members if KINDS[each].endswith("attribute")]
    rows = [(f"`{_last(each)}`", _docstring(each)) for each in attributes if _is_left_to_us(each)]
    yield table(("Attribute", "Holds"), rows)
    for method in (each for each in members if each not in attributes):
        yield f"### `{_last(method)}` {{#{method.replace('__', '')}}}"
        yield from _described(method)
        yield "A subclass must write this." if KINDS[method] == "abstract method" else ""


def _is_left_to_us(attribute):
    """Whether its class's docstring has no line for it under `Attributes:`."""
    section = inspect.getdoc(_find(attribute.rpartition(".")[0])).partition("Attributes:\n")[2]
    return f"    {_last(attribute)}:" not in section


def _groups(thing):
    """The `Settings` classes whose fields it takes."""
    return thing._groups() if hasattr(thing, "_groups") else ()


@functools.cache
def _source():
    return griffe.load("rollwright", search_paths=[ROOT / "src"])


def _docstring(attribute):
    docstring = _source()[attribute.removeprefix("rw.")].docstring
    return docstring.value if docstring else ""


def _signature(name):
    """Without annotations, and with `**settings` for those that a table lists."""
    thing = _find(name)
    listed = {key for group in _groups(thing) for key in group.defaults()}
    written = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    kept = [
        each.replace(annotation=each.empty)
        for each in written
        if not (each.kind is each.KEYWORD_ONLY and each.name in listed)
    ]
    if len(kept) < len(written) and not any(each.kind is each.VAR_KEYWORD for each in kept):
        kept.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
    return f"{name if name in NAMES else _last(name)}{inspect.Signature(kept)}"
