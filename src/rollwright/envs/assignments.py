"""What a user has changed in environments that are open, so that new copies can be given the same.

It is plain data: `{"g": {"all": 2.0, "1": 5.0}}` says that `g` is 2, except in copy 1.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled_vec_env import PLAYING, CompiledVecEnv
from rollwright.envs.host.wrappers import GET, HAS, SET
from rollwright.envs.twin_vec_env import TwinVecEnv
from rollwright.errors import SettingError
from rollwright.settings.plain import missing_code

Assignments = Mapping[str, Mapping[str, Any]]

_ALL = "all"
_OF_ONE_EPISODE = {"state", "np_random", "last_u", "steps_beyond_terminated", "_elapsed_steps"}


def call(
    envs: EnvBatch, name: str, indices: Sequence[int], /, *args: Any, **kwargs: Any
) -> list[Any]:
    """Call a method of some environments, and note the attributes that it changes."""
    is_watched = name not in (GET, SET, HAS, *PLAYING, "close", "action_masks")
    before = envs.parameters(indices) if is_watched else []
    answers = envs.call(name, indices, *args, **kwargs)
    changes: dict[str, dict[int, Any]] = {}
    if name == SET and False not in answers:
        changes[args[0]] = dict.fromkeys(indices, args[1] if len(args) > 1 else kwargs["value"])
    elif before:
        for index, earlier, later in zip(indices, before, envs.parameters(indices), strict=True):
            for attribute, value in later.items():
                if attribute not in earlier or not _is_same(value, earlier[attribute]):
                    changes.setdefault(attribute, {})[index] = value
    for attribute in changes.keys() - _OF_ONE_EPISODE:
        values = _by_copy(changes[attribute], envs.n_envs)
        kept = {} if _ALL in values else envs.assigned.get(attribute, {})
        envs.assigned = {**envs.assigned, attribute: {**kept, **values}}
    return answers


def _by_copy(values: Mapping[int, Any], n_envs: int) -> dict[str, Any]:
    first = values.get(0)
    if len(values) == n_envs and all(_is_same(value, first) for value in values.values()):
        return {_ALL: first}
    return {str(index): value for index, value in values.items()}


def _is_same(value: Any, other: Any) -> bool:
    return value is other or np.array_equal(value, other)


def _held(envs: EnvBatch, *, changed_only: bool) -> dict[str, Mapping[str, Any]]:
    """A twin's constants are read, since its originals may have been changed directly."""
    constants = envs.constants(changed_only=changed_only) if isinstance(envs, TwinVecEnv) else {}
    read = {name: _by_copy(dict(enumerate(each)), len(each)) for name, each in constants.items()}
    return {**envs.assigned, **read}


def of(envs: EnvBatch) -> dict[str, dict[str, Any]]:
    """The attributes that have been changed in these environments, for a checkpoint."""
    return {
        name: {copy: _described(value) for copy, value in values.items()}
        for name, values in _held(envs, changed_only=True).items()
    }


def apply(envs: EnvBatch, assignments: Assignments, n_envs: int) -> None:
    """Make the changes that `of` found in `n_envs` others. Copy i gets those of i modulo that."""
    for name, values in assignments.items():
        if any(missing_code(values)):
            raise SettingError(
                f"The environment's {name} was set to an object, which a checkpoint cannot hold. "
                "Pass load() an environment that has it, or env_kwargs={} for a plain one."
            )
        if name.startswith("__") or not all(key == _ALL or key.isdecimal() for key in values):
            raise SettingError(f"The saved attribute {name!r} of the environment makes no sense.")
        _assign(envs, name, {copy: _restored(value) for copy, value in values.items()}, n_envs)


def follow(envs: EnvBatch, leader: EnvBatch) -> None:
    """Give these environments the attributes that the `leader`'s have been given."""
    if (
        type(envs) is CompiledVecEnv
        and type(leader) is CompiledVecEnv
        and type(envs.env) is type(leader.env)
        and not leader.inseparable
    ):
        envs.imitate(leader)  # they may share the user's object, which is not ours to set
        return
    for name, values in _held(leader, changed_only=False).items():
        _assign(envs, name, values, leader.n_envs)


def maker(leader: EnvBatch, make: Callable[[], Any]) -> Callable[[], Any]:
    """A factory whose environments have the attributes that the `leader`'s first has been given."""
    held = _held(leader, changed_only=False)
    first = {name: each[key] for name, each in held.items() for key in (_ALL, "0") if key in each}

    def make_changed() -> Any:
        env = make()
        for name, value in first.items():
            env.set_wrapper_attr(name, value)
        return env

    return make_changed


def _assign(envs: EnvBatch, name: str, values: Mapping[str, Any], period: int) -> None:
    for copy in sorted(values, key=lambda copy: copy != _ALL):
        chosen = range(envs.n_envs) if copy == _ALL else range(int(copy), envs.n_envs, period)
        if chosen:
            call(envs, SET, chosen, name, values[copy])


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array) and getattr(value.dtype, "kind", "O") in "biuf":
        kind = "$numpy" if isinstance(value, np.ndarray) else "$jax"
        return {kind: [value.dtype.name, value.tolist()]}
    if isinstance(value, dict):
        return {name: _described(item) for name, item in value.items()}
    if type(value) is tuple:
        return {"$tuple": list(map(_described, value))}
    return list(map(_described, value)) if isinstance(value, list) else value


def _restored(value: Any) -> Any:
    match value:
        case {"$numpy": [str(dtype), items]}:
            return np.array(items, dtype)
        case {"$jax": [str(dtype), items]}:
            return jax.device_put(np.array(items, dtype))
        case {"$tuple": list(items)}:
            return tuple(map(_restored, items))
        case dict():
            return {name: _restored(item) for name, item in value.items()}
    return list(map(_restored, value)) if isinstance(value, list) else value
