"""The reference of the commands, from the signatures and docstrings that `--help` reads."""

import inspect

import griffe
from tables import settings, table

from rollwright.cli.main import commands
from rollwright.cli.training import Job
from rollwright.experiments.config import RunSettings


def sections():
    for name, command in commands().items():
        described = Job if name == "train" else command
        docstring = griffe.Docstring(inspect.getdoc(described))
        text, arguments = docstring.parse("google", warnings=False)
        meanings = {each.name: each.description for each in arguments.value}
        parameters = inspect.signature(described).parameters.values()
        yield f"## `rollwright {name}` {{#{name} data-toc-label={name}}}\n\n{text.value}"
        yield table(
            ("Argument", "Default", "Meaning"),
            [(*_spelt(each), meanings[each.name]) for each in parameters],
        )
        if name == "train":
            yield (
                "Every setting of the [agent](agents.md) or [regime](regimes.md) is a flag too, "
                "with dashes for underscores and a YAML value. So are these settings of the run:"
            )
            yield settings([RunSettings])


def _spelt(parameter):
    """Its name and its default, as they are typed."""
    name, default = parameter.name, parameter.default
    if default is parameter.empty:
        return f"`{name.upper()}`", ""
    is_unset = default is None or default is False or default == ()
    typed = " ".join(default) if isinstance(default, tuple) else default
    return f"`--{name.replace('_', '-')}`", "" if is_unset else f"`{typed}`"
