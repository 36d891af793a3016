"""Declared settings, as `help` and `inspect.signature` show them."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple


class Declared(NamedTuple):
    """One setting. A key within another is named like `policy_kwargs["net_arch"]`."""

    name: str
    default: Any
    summary: str


def declared(group: Any, within: str = "") -> Iterator[Declared]:
    """Every field of a `Settings` class, each followed by its keys if it holds a whole group."""
    defaults, summaries = group.defaults(), group.summaries()
    for field in dataclasses.fields(group):
        name = f'{within}["{field.name}"]' if within else field.name
        yield Declared(name, defaults[field.name], summaries[field.name])
        for kind in typing.get_args(field.type) or [field.type]:
            if hasattr(kind, "summaries") and _is_given_as_dictionary(kind):
                yield from declared(kind, name)


def _is_given_as_dictionary(group: Any) -> bool:
    return not inspect.isabstract(group) and any(group.summaries().values())


def documented(cls: type, groups: Sequence[Any]) -> str:
    """The docstring of a class, and then a Markdown list of the settings that it takes."""
    lines = []
    for name, default, summary in (each for group in groups for each in declared(group)):
        shown = name if default is dataclasses.MISSING else f"{name}={default!r}"
        lines.append(f"{'    ' * name.count('[')}- `{shown}`" + (summary and f": {summary}"))
    own = inspect.cleandoc(cls.__doc__ or "")
    return "\n".join([own, "", "**Settings**", "", *lines]).strip() if lines else own


class ConstructorSignature:
    """A `__signature__` in which the declared settings stand in place of `**settings`.

    The class has `_groups()`, the `Settings` classes whose fields it takes. It may have
    `_positional`, the fields that it also takes in order; and `_takes_more`, to keep the `**`.
    """

    def __get__(self, instance: Any, owner: Any) -> Signature | None:
        if instance is not None:
            return None  # a callable instance has a signature of its own
        written = list(inspect.signature(owner.__init__).parameters.values())[1:]
        rest = [each for each in written if each.kind is Parameter.VAR_KEYWORD]
        if not rest:
            return Signature(written)
        named = {
            each.name: each.replace(annotation=Parameter.empty)
            for each in written
            if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }
        positional = getattr(owner, "_positional", ())
        for name, default in (
            item for group in owner._groups() for item in group.defaults().items()
        ):
            kind = Parameter.POSITIONAL_OR_KEYWORD if name in positional else Parameter.KEYWORD_ONLY
            shown = Parameter.empty if default is dataclasses.MISSING else default
            named.setdefault(name, Parameter(name, kind, default=shown))
        ordered = sorted(named.values(), key=lambda each: each.kind)
        more = [rest[0].replace(annotation=Parameter.empty)] * getattr(owner, "_takes_more", False)
        return Signature(ordered + more)
