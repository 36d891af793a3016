"""The public API as it is now.

A name is public if an `__all__` under `rw` lists it. A member of such a class is public if it has a
docstring and no underscore, or is a field of a record; but not if it comes from a private base.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import types
import typing
from inspect import Parameter
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import gymnasium

import rollwright as rw
from rollwright import registry, sb3
from rollwright.cli import main, training
from rollwright.experiments.config import groups
from rollwright.settings import agent, networks
from rollwright.settings.declaration import Settings, declared

_ONLY = {
    "CallbackList": (),
    "Logger": (
        "record",
        "record_mean",
        "dump",
        "name_to_value",
        "output_formats",
        "log",
        "set_level",
        "get_dir",
        "close",
    ),
}
_BETWEEN_LAYERS = {
    "Agent": (
        *("host_actor", "inputs", "spaces", "base_seed", "deterministic_policy", "get_settings"),
        *("has_replay", "pretraining_steps", "total_pretraining_steps", "take_turn"),
        *("use_executor", "memory_needed", "training_envs", "require_envs", "use_envs"),
        *("evaluation_env", "is_own_id", "to_checkpoint", "from_checkpoint"),
    ),
    "Regime": (
        *("regime_settings", "env_source", "open_envs", "require_learner", "update_envs"),
        *("on_training_start", "on_start_over", "on_set_env", "without_paths", "generator"),
        *("source_for", "envs", "has_open_episodes", "episode_states", "forget_episodes"),
        *("training_policy", "show", "synchronized", "restarted_at"),
    ),
    "PeriodicCallback": ("is_due", "has_passed", "on_pretraining", "on_settled", "on_interrupt"),
    "CSV": ("unshared",),
    "ActionNoise": ("refuse_unfit",),
    "ActorCritic": ("heads", "explore"),
    "Evaluation": ("of",),
    "Learner": (
        *("log_unit", "stays_finite", "rollout_length"),
        *("overridden", "adjusted"),
    ),
    "Objective": ("refuse_unfit", "divergence"),
    "Transition": ("by_leaf", "nested"),
}
"""Members that anyone may call, but that are not promised until the manual describes them."""
_HOOK = re.compile(r"_on_\w+|_init_callback")
_WITH_HOOKS = (rw.callbacks.BaseCallback, rw.callbacks.PeriodicCallback)
_OPERATORS = ("__call__", "__len__")
_MADE_BY_THE_LIBRARY = ("rw.results.", "rw.errors.", "rw.RollwrightError")


class Entry(NamedTuple):
    """What a name stands for, and its arguments as lines of text."""

    kind: str
    arguments: tuple[str, ...] = ()


def exported(module=rw, path="rw"):
    """Every public name, with its object."""
    for name in module.__all__:
        found = getattr(module, name)
        if isinstance(found, types.ModuleType):
            yield from exported(found, f"{path}.{name}")
        else:
            yield f"{path}.{name}", found


def current():
    """Entries by name: those of Python, of the command line, and the names that settings take."""
    objects, entries = dict(exported()), {}
    classes = {each: name for name, each in objects.items() if isinstance(each, type)}
    for name, each in objects.items():
        if isinstance(each, type):
            entries |= _of_class(name, each, classes)
        elif typing.get_origin(each) or isinstance(each, types.UnionType):
            entries[name] = Entry("type")
        else:
            entries[name] = (
                Entry("function", _arguments(each)) if callable(each) else Entry("value")
            )
    return dict(sorted(entries.items())) | dict(_commands()) | dict(_choices())


def _of_class(name, cls, classes):
    bases = [base for base in cls.__mro__[1:] if _is_promised(base, classes)]
    kind = f"class({', '.join(classes.get(base, base.__name__) for base in bases)})"
    arguments = () if name.startswith(_MADE_BY_THE_LIBRARY) else _arguments(cls) + _keys(cls)
    entries = {name: Entry(kind.removesuffix("()"), arguments)}
    inherited = [_members(base, classes) for base in bases]
    for member, entry in _members(cls, classes).items():
        alike = (entry, entry._replace(kind="abstract method"))
        alike = alike[:1] if name.startswith(_MADE_BY_THE_LIBRARY) else alike
        if not any(each.get(member) in alike for each in inherited):
            entries[f"{name}.{member}"] = entry
    return entries


def _is_promised(base, classes):
    """That one concrete class derives from another is no promise."""
    ours = (rw.Agent, rw.Regime, rw.RollwrightError, rw.callbacks.BaseCallback)
    ours += (rw.callbacks.PeriodicCallback,)
    others = (tuple, ValueError, ImportError, Exception, gymnasium.Env)
    return base in (*ours, *others) or (base in classes and inspect.isabstract(base))


def _members(cls, classes):
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("rollwright")]
    names, seen = [], set()
    for base in ours:
        if base in classes:
            names += [name for name in _described(base) if name not in seen]
        names += [name for name in _OPERATORS if name in vars(base)]
        seen |= {*vars(base), *inspect.get_annotations(base)}
    return {name: _member(cls, name) for name in names}


@functools.cache
def _described(cls):
    names = [
        name
        for name, value in vars(cls).items()
        if isinstance(value, _METHODS) and getattr(value, "__func__", value).__doc__
    ]
    names += [*_documented_attributes(cls), *getattr(cls, "_fields", ())]
    if dataclasses.is_dataclass(cls) and not issubclass(cls, Settings | eqx.Module):
        names += [field.name for field in dataclasses.fields(cls)]
    return [
        name
        for name in names
        if (not name.startswith("_") or (cls in _WITH_HOOKS and _HOOK.fullmatch(name)))
        and name in _ONLY.get(cls.__name__, names)
        and name not in _BETWEEN_LAYERS.get(cls.__name__, ())
    ]


_METHODS = types.FunctionType | classmethod | staticmethod | property | functools.cached_property


@functools.cache
def _classes_in(module):
    tree = ast.parse(inspect.getsource(module))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _documented_attributes(cls):
    """Those with a docstring below them, or under `Attributes:` in the class's."""
    node = _classes_in(inspect.getmodule(cls))[cls.__name__]
    bodies = [
        node.body,
        *(each.body for each in node.body if getattr(each, "name", "") == "__init__"),
    ]
    names = [
        ast.unparse(target).removeprefix("self.")
        for body in bodies
        for statement, below in itertools.pairwise(body)
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        and isinstance(below, ast.Expr)
        and isinstance(below.value, ast.Constant)
        for target in getattr(statement, "targets", None) or [statement.target]
    ]
    section = (ast.get_docstring(node) or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    return [*filter(str.isidentifier, names), *re.findall(r"^    (\w+):", section, re.MULTILINE)]


def _member(cls, name):
    value = inspect.getattr_static(cls, name, None)
    if isinstance(value, classmethod | staticmethod):
        return Entry("class method", _arguments(getattr(cls, name)))
    if isinstance(value, types.FunctionType):
        is_abstract = getattr(value, "__isabstractmethod__", False)
        return Entry("abstract method" if is_abstract else "method", _arguments(value)[1:])
    return Entry("settable attribute" if getattr(value, "fset", None) else "attribute")


def _arguments(function):
    """`name`, with `= default`; after `*` if keyword-only, as in a signature."""
    prefixes = {
        Parameter.KEYWORD_ONLY: "* ",
        Parameter.VAR_POSITIONAL: "*",
        Parameter.VAR_KEYWORD: "**",
    }
    return tuple(
        _line(prefixes.get(each.kind, "") + each.name, each.default)
        for each in inspect.signature(function).parameters.values()
    )


def _line(name, default):
    if default is Parameter.empty:
        return name
    default = default.as_posix() if isinstance(default, Path) else default
    return f"{name} = {getattr(default, '__name__', None) or repr(default)}"


def _keys(cls):
    """Those within settings such as `policy_kwargs`."""
    taken = cls._groups() if issubclass(cls, Settings | rw.Agent) else ()
    inner = (each for group in taken for each in declared(group) if "[" in each.name)
    return tuple(_line(f"* {each.name}", each.default) for each in inner)


def _commands():
    """`train` also takes the arguments of its agent, as flags."""
    for name, command in main.commands().items():
        lines = [
            each.name.upper() if each.default is each.empty else _flag(each.name, each.default)
            for each in inspect.signature(
                training.Job if name == "train" else command
            ).parameters.values()
        ]
        if name == "train":
            lines += [_flag(*item) for item in groups("ppo")[0].defaults().items()]
        yield f"rollwright {name}", Entry("command", tuple(lines))


def _flag(name, default):
    return _line(f"--{name.replace('_', '-')}", default)


def _choices():
    for setting, names in {
        "algorithm": registry.names(),
        "policy": networks.POLICIES,
        "backend": agent.BACKENDS,
        "objective": rw.objectives.NAMED,
        "replay": [each.name for _, each in exported(rw.replay) if hasattr(each, "name")],
        "activation_fn": networks.ACTIVATIONS,
        "optimizer_class": networks.OPTIMIZERS,
        "env": [name for name in gymnasium.registry if name.startswith("rollwright/")],
    }.items():
        yield f"{setting}=", Entry("names", tuple(f'"{name}"' for name in sorted(names)))
    yield "rollwright.sb3", Entry("names", tuple(sorted(sb3.__all__)))
