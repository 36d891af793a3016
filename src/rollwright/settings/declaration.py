"""Declare a hyperparameter once: constructors, flags, files, checkpoints and `help` all read it."""

import copy
import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from rollwright.errors import SettingError, unknown

Check = Callable[[Any], Any]
"""Returns the value in its normal form, or raises `Expected`."""


class Expected(Exception):  # noqa: N818 - reads as a sentence where it is raised
    """A check failed. The argument completes "<name> must be ..."."""


def checked(name: str, value: Any, check: Check) -> Any:
    """Run one check, naming the argument if it fails."""
    try:
        return check(value)
    except Expected as expected:
        raise SettingError(f"{name} must be {expected}, got {value!r:.200}.") from None


def setting(default: Any, check: Check, summary: str) -> Any:
    """Declare one field of a `Settings` class."""
    return dataclasses.field(
        default_factory=lambda: default, metadata={"check": check, "summary": summary}
    )


def redeclared(base: type["Settings"], name: str, default: Any, **changes: Any) -> Any:
    """A field of `base` with another default, and perhaps another check."""
    return setting(default, **{**base.__dataclass_fields__[name].metadata, **changes})


# Settings as `help` and `inspect.signature` show them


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


class Docstring(str):
    """A `__doc__`: the class's own, and then a Markdown list of the settings in its `_groups()`.

    It is made when it is read, since finding those may import a learner. For an abstract class,
    `help` takes this object as it is, and so shows the first part.
    """

    __slots__ = ()

    def __get__(self, instance: Any, owner: Any) -> str:
        lines = []
        for name, default, summary in (e for group in owner._groups() for e in declared(group)):
            shown = name if default is dataclasses.MISSING else f"{name}={default!r}"
            lines.append(f"{'    ' * name.count('[')}- `{shown}`" + (summary and f": {summary}"))
        own = inspect.cleandoc(self)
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


# Groups of settings


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """A frozen group of checked values. Subclasses declare theirs with `setting`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    kind: ClassVar[str] = "argument"
    """What an error calls one of the fields."""
    _positional: ClassVar[tuple[str, ...]] = ()
    """The fields that may also be given in order."""
    lacks: ClassVar[Mapping[str, str]] = {}
    """Settings that it does not take, with the reasons. One of a base keeps its default."""
    _lacking: ClassVar[Mapping[str, tuple[str, Any]]] = {}
    """All such fields, with their reasons and defaults."""
    _set_fields: ClassVar[frozenset[str]] = frozenset()
    """Of an instance: the fields that its maker set, even if to their defaults."""
    __signature__ = ConstructorSignature()

    def __init_subclass__(cls) -> None:
        _refuse_hidden_methods(cls)
        cls.__doc__ = cls.__doc__ or " "  # or the dataclass writes one
        for name, kind in inspect.get_annotations(cls).items():
            default = vars(cls).get(name)
            if type(default).__hash__ is None and "ClassVar" not in str(kind):  # such as a list
                factory = functools.partial(copy.copy, default)
                setattr(cls, name, dataclasses.field(default_factory=factory))
        dataclasses.dataclass(cls, frozen=True, init=False, kw_only=True)
        cls.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]
        # A dataclass lets an inherited field hide a nearer declaration in another base.
        cls.__dataclass_fields__ |= {
            name: field
            for base in reversed(cls.__mro__)
            for name, field in vars(base).get("__dataclass_fields__", {}).items()
            if name in inspect.get_annotations(base)
        }
        _drop_lacking(cls)
        cls.__doc__ = Docstring(cls.__doc__)

    @classmethod
    def _groups(cls) -> Sequence[type["Settings"]]:
        return [cls] if dataclasses.is_dataclass(cls) else []  # `help` asks this base too

    def __init__(self, *positional: Any, **values: Any) -> None:
        defaults, in_order = self.defaults(), dict(zip(self._positional, positional, strict=False))
        if len(in_order) < len(positional) or in_order.keys() & values.keys():
            raise SettingError(
                f"Give {type(self).__name__} each argument once, by name: {', '.join(defaults)}."
            )
        values |= in_order
        for name in values:
            if name not in defaults:
                self.refuse_lacking(name)
                raise SettingError(unknown(self.kind, name, defaults))
        for field in dataclasses.fields(self):
            value = values.get(field.name, defaults[field.name])
            if value is dataclasses.MISSING:
                raise SettingError(f"{type(self).__name__} needs a value for {field.name}.")
            object.__setattr__(self, field.name, self.check_field(field.name, value))
        vars(self).update({name: default for name, (_, default) in self._lacking.items()})
        object.__setattr__(self, "_set_fields", frozenset(values))
        self.validate()

    @classmethod
    def refuse_lacking(cls, name: str) -> None:
        """Raise an error with the reason, if this is among the settings that it `lacks`."""
        if name in cls._lacking:
            who = cls.__name__.removesuffix("Settings") if cls.kind == "argument" else "This agent"
            raise SettingError(f"{who} takes no {name}: {cls._lacking[name][0]}.")

    @classmethod
    def check_field(cls, name: str, value: Any) -> Any:
        """One field's value in its normal form, whatever the other fields hold."""
        if isinstance(value, Missing):
            return value
        return checked(name, value, cls._check_of(cls.__dataclass_fields__[name]))

    @classmethod
    def _check_of(cls, field: dataclasses.Field[Any]) -> Check:
        return field.metadata.get("check", lambda value: value)

    def validate(self) -> None:
        """Refuse values that are each fine, but make no sense together."""

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every field's default, by name."""
        return {
            field.name: (
                field.default
                if field.default_factory is dataclasses.MISSING
                else field.default_factory()
            )
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def summaries(cls) -> dict[str, str]:
        """Every field's one-line description, by name."""
        return {field.name: field.metadata.get("summary", "") for field in dataclasses.fields(cls)}

    @classmethod
    def taken_from(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords that name its fields, and the rest."""
        own = {name: value for name, value in values.items() if name in cls.defaults()}
        return own, {name: value for name, value in values.items() if name not in own}

    @classmethod
    def coerce(cls, value: Any) -> Self:
        """The check for a field that holds a whole group, given as a dictionary."""
        if isinstance(value, cls):
            return value
        if value is None or isinstance(value, Mapping):
            return cls(**{str(name): item for name, item in (value or {}).items()})
        raise Expected("a dictionary")

    def values(self) -> dict[str, Any]:
        """Every field's value, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = type(self)().values()
        return {name: value for name, value in self.values().items() if value != defaults[name]}

    def describe(self) -> dict[str, Any] | None:
        """What to write to a file so that `coerce` rebuilds this; None if code is needed."""
        return self.values()

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        made = type(self)(**{**self.values(), **changes})
        object.__setattr__(made, "_set_fields", self._set_fields | changes.keys())
        return made


def _drop_lacking(cls: type[Settings]) -> None:
    """A subclass may declare such a field anew."""
    lacking: dict[str, tuple[str, Any]] = {}
    for base in reversed(cls.__mro__):
        lacking = {k: v for k, v in lacking.items() if k not in inspect.get_annotations(base)}
        for name, reason in vars(base).get("lacks", {}).items():
            owners: list[Any] = [e for e in base.__mro__ if name in inspect.get_annotations(e)]
            defaults = (each.check_field(name, each.defaults()[name]) for each in owners)
            lacking[name] = reason, next(defaults, None)
    cls._lacking = lacking
    for name in lacking:
        cls.__dataclass_fields__.pop(name, None)
        if name in vars(cls):
            cls.refuse_lacking(name)


def _refuse_assignment(self: Settings, name: str, value: Any) -> None:
    raise dataclasses.FrozenInstanceError(
        f"{type(self).__name__} is frozen, so {name} cannot be assigned. Declare a hyperparameter "
        "as an annotated class attribute, and change it with replace() or on the agent. Keep "
        "whatever training changes in the state."
    )


def _refuse_hidden_methods(cls: type) -> None:
    """A user's hyperparameter that is called `values` or `update` would break the class."""
    for name in inspect.get_annotations(cls).keys() - getattr(cls, "__dataclass_fields__", {}):
        for base in (base for base in cls.__mro__[1:] if name in vars(base)):
            if isinstance(vars(base)[name], types.FunctionType | classmethod | property):
                raise SettingError(
                    f"{cls.__name__} cannot have a setting called {name}, which "
                    f"{base.__name__} uses. Give it another name."
                )


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands in for code that a checkpoint names, but cannot hold."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise SettingError(f"{self.name} is not stored in checkpoints. Pass it to load() again.")
