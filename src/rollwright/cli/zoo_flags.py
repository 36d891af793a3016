"""The flags of RL Zoo's scripts: `train` takes them, and the other commands say what to type."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rollwright.errors import SettingError, unknown

_SPELLINGS = {
    "-n": "--n-timesteps",
    "-f": "--log-folder",
    "-i": "--trained-agent",
    "-tb": "--tensorboard-log",
    "-P": "--progress",
    "-params": "--hyperparams",
    "-optimize": "--optimize",
    "-uuid": "--uuid",
    "-tags": "--wandb-tags",
    **dict.fromkeys(("-c", "-conf", "--conf", "--conf-file", "--yaml-file"), "--config"),
}
_POSITIONAL = {"--algo": 0, "--algorithm": 0, "--env": 1, "--env-id": 1}
_ALWAYS_ON = ("progress", "progress_bar", "save_replay_buffer")
_BACKENDS = {"dummy": "auto", "subproc": "subprocess"}

_BY_FOLDER = "Name the run's folder, as in: rollwright {command} runs/ppo-CartPole-v1-1"
_ADVICE = {
    **dict.fromkeys(("--algo", "-f", "--folder", "--log-folder", "--exp-id"), _BY_FOLDER),
    **dict.fromkeys(
        ("--load-checkpoint", "--load-last-checkpoint"),
        "Name a file in the run's checkpoints folder.",
    ),
    **dict.fromkeys(("--render", "--no-render"), "No window opens. `rollwright record` films."),
    "--deterministic": "Actions are deterministic unless you pass --stochastic.",
    "--gym-packages": "A run records its environment's module. For another, name module:Id-v0.",
}
_COUNTERPARTS = {
    "--load-best": ["best"],
    **dict.fromkeys(("--n-episodes", "--n-eval-episodes", "--eval-episodes"), ("episodes",)),
    **dict.fromkeys(("-o", "--output", "--output-folder"), ("out",)),
    **dict.fromkeys(
        ("-n", "--n-timesteps", "--total-timesteps"), ("steps", "max_steps", "episodes")
    ),
}
"""The first of these that a command has."""


def unknown_command(name: str, known: Collection[str]) -> str:
    """The message for a first word that is no command."""
    if name == "enjoy":
        return "Unknown command 'enjoy'. Use evaluate for scores, or record for a video."
    if name.partition("=")[0] in _POSITIONAL:
        return f"The command comes first, as in: rollwright train {name} ..."
    return unknown("command", name, known)


def refuse_for(name: str, command: Callable[..., Any], arguments: Sequence[str]) -> None:
    """Refuse Zoo's flags for a command that opens a run, with what to type in their place."""
    own = inspect.signature(command).parameters
    for flag in (word.partition("=")[0] for word in arguments if "run" in own):
        if ours := next((each for each in _COUNTERPARTS.get(flag, ()) if each in own), None):
            raise SettingError(f"{name} has no {flag}. Use --{ours.replace('_', '-')}.")
        if flag in _ADVICE:
            raise SettingError(f"{name} has no {flag}. {_ADVICE[flag].format(command=name)}")


def respelt(arguments: Sequence[str]) -> list[str]:
    """Those of `train`, with long flags for short, and `--algo` and `--env` in their places."""
    named: dict[int, str] = {}
    rest, words = [], iter(arguments)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag not in _POSITIONAL:
            rest.append(_SPELLINGS.get(flag, flag) + has_value + value)
            continue
        if _POSITIONAL[flag] in named:
            raise SettingError(f"{flag} is given twice.")
        named[_POSITIONAL[flag]] = value = value if has_value else next(words, "")
        if not value or value.startswith("-"):
            raise SettingError(f"{flag} needs a value.")
    if 1 in named and 0 not in named and (not rest or rest[0].startswith("-")):
        raise SettingError(f"Name the algorithm, as in: rollwright train ppo {named[1]}")
    for place in sorted(named):
        rest.insert(place, named[place])
    return rest


def is_pair(name: str, word: str) -> bool:
    """Whether this is a value of `--env-kwargs` in Zoo's form, `key:value`."""
    return name in ("env_kwargs", "eval_env_kwargs") and re.match(r"\w+:\S", word) is not None


def pairs(flag: str, words: Sequence[Any]) -> dict[str, Any]:
    """The dictionary that words of the form `key:value` make."""
    values = {}
    for word in words:
        if not (found := re.fullmatch(r"(\w+):(.+)", str(word), re.DOTALL)):
            raise SettingError(f"{flag} takes pairs such as gamma:0.9, got {word}.")
        if found[1] in values:
            raise SettingError(f"{flag} gives {found[1]} twice.")
        values[found[1]] = python_value(flag, found[2])
    return values


def python_value(flag: str, text: str) -> Any:
    """Python's literals and `dict(...)`, read as data. A single word needs no quotes."""
    from rollwright.interop import zoo
    from rollwright.storage import yaml_files

    if re.fullmatch(r"[-+\w.:/]+", text):
        return yaml_files.parse(text, flag)
    try:
        return zoo.parse(text)
    except SettingError as error:
        raise SettingError(f"{flag}: {error}") from None


def translated(
    algorithm: str, env: str, flags: dict[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The environment, the flags under our names, and the keys that `--hyperparams` gives.

    A learner's own hyperparameter keeps its name, even if that is `lr`.
    """
    from rollwright.experiments.config import groups
    from rollwright.experiments.other_names import SYNONYMS

    foreign = flags.keys() & {*SYNONYMS, *_ALWAYS_ON, "gym_packages", "hyperparams"}
    for group in groups(algorithm, flags.get("learner")) if foreign else ():
        foreign -= group.defaults().keys()
    settings: dict[str, Any] = {}
    hyperparams: dict[str, Any] = {}
    for name, value in flags.items():
        listed = value if isinstance(value, list) else [value]
        if name not in {*foreign, "seed", "log_interval"}:
            settings[name] = value
        elif name == "gym_packages":
            env = _registered_by(listed, env)
        elif name == "hyperparams":
            hyperparams = pairs("--hyperparams", listed)
        elif not (name in _ALWAYS_ON and value is True):
            ours = SYNONYMS.get(name, name)
            if ours != name and (ours in flags or ours in settings):
                raise SettingError(f"Two flags give {ours}. Leave one out.")
            settings |= _meant(name, ours, value)
    if twice := settings.keys() & {SYNONYMS.get(name, name) for name in hyperparams}:
        raise SettingError(f"Both a flag and --hyperparams give {min(twice)}. Leave one out.")
    return env, settings, hyperparams


def _meant(name: str, ours: str, value: Any) -> dict[str, Any]:
    """To Zoo, -1 means none, the default or any."""
    import secrets

    if name == "vec_env":
        if str(value) not in _BACKENDS:
            raise SettingError(unknown("--vec-env", value, _BACKENDS))
        return {ours: _BACKENDS[value]}
    if name in ("eval_freq", "save_freq") and isinstance(value, int | float):
        return {ours: max(value, 0)}
    if (name, value) in (("n_timesteps", -1), ("log_interval", -1), ("trained_agent", "")):
        return {}
    return {ours: secrets.randbits(31) if (name, value) == ("seed", -1) else value}


def _registered_by(packages: Sequence[Any], env: str) -> str:
    """`module:Id`, with the package that registers the id, so that the run records it."""
    import gymnasium

    from rollwright.experiments.references import import_module

    if not all(isinstance(each, str) for each in packages):
        raise SettingError("--gym-packages takes the names of modules, such as minigrid.")
    source = None if env not in gymnasium.registry else packages[0]
    for package in packages:
        import_module(f"{package}:{env.rpartition(':')[2]}")
        source = source or (package if env in gymnasium.registry else None)
    return env if ":" in env else f"{source or packages[0]}:{env}"
