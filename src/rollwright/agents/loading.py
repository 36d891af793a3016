"""From a checkpoint, and whatever the caller supplies again, to an engine."""

import contextlib
import dataclasses
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollwright import registry
from rollwright.agents import extractors, overrides, saving
from rollwright.agents.keywords import seed_for, split_settings
from rollwright.agents.saving import EnvRecord, Manifest
from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch
from rollwright.envs.opening import can_copy
from rollwright.errors import RollwrightError, SettingError, StorageError
from rollwright.learners.base import Learner
from rollwright.maths.layout import Spaces
from rollwright.memory import at_most_weights
from rollwright.replay.files import saved_spaces
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Missing, Settings, checked
from rollwright.settings.plain import holds_code, missing_code, refuse_misplaced, to_plain
from rollwright.settings.schedules import Table
from rollwright.storage import checkpoint, manifests, names
from rollwright.storage.checkpoint import Checkpoint, Target, interpreting
from rollwright.training.engine import Engine
from rollwright.training.trainer import is_own_log

Opener = Callable[[Any, int | None, str, Any], EnvBatch]
"""(env, n_envs, backend, env_kwargs) → a batch of environments."""

_ENV_SETTINGS = ("n_envs", "backend", "env_kwargs")
_SHAPE_OF_ROLLOUT = ("n_steps", "train_freq", "horizon", "record_info", "action_masks")
_DDPG_AS_TD3 = (checkpoint.SB3, "ddpg", "td3")  # in SB3's files, the one is a case of the other
_NAMES_A_MODULE_OR_PATH = re.compile(
    r".*[:/\\].*|~.*|\.+|[\w -]+\.[^\W\d]\w*|[^\W\d]\w*(\.\w+)+", re.DOTALL
)
_MOST_REBUILT = {"subprocess": 1024, "gymnasium": 2**14, "envpool": 2**14}
_MOST_UNVOUCHED = 2**16  # environments, for an agent that never had any: one imported from SB3


def ask_for(missing: Sequence[str], purpose: str) -> str:
    """Say which code or paths must be supplied again."""
    return (
        "Checkpoints hold no code, and the paths in them are not opened. "
        f"{purpose}, pass these to load() again: {', '.join(missing)}."
    )


def can_rebuild(record: EnvRecord) -> bool:
    """Whether the environments can be made from the record alone, opening nothing that it names.

    Some environments import or read what an argument names, so `a:b`, `a.b` and `a/b` are refused.
    """
    arguments = record.env_kwargs, record.attributes
    return (
        record.env_id is not None
        and ":" not in record.env_id
        and not any(missing_code(record.env_kwargs))
        and not any(map(_NAMES_A_MODULE_OR_PATH.fullmatch, _texts(arguments)))
        and _has_few(record)
    )


def _has_few(record: EnvRecord) -> bool:
    return record.n_envs <= _MOST_REBUILT.get(record.backend, record.n_envs)


def require_few(record: EnvRecord) -> None:
    """Refuse to make a vast number of environments on a file's word."""
    if not _has_few(record):
        raise SettingError(
            f"This agent had {record.n_envs:,} environments. Pass n_envs= and env= to load()."
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def rebuild(record: EnvRecord, asked: Mapping[str, Any], opener: Opener) -> EnvBatch:
    """The environments of a loaded agent. `env_kwargs` that are `asked` need no vouching for."""
    unvouched = record
    if "env_kwargs" in asked:
        unvouched = dataclasses.replace(record, env_kwargs={}, attributes={})
    if not can_rebuild(unvouched):
        hint = f"env={record.env_id!r}" if record.env_id else "env=..."
        saved = f" Its env_kwargs were {record.env_kwargs!r:.200}." if unvouched.env_kwargs else ""
        raise SettingError(
            f"This agent has no environment. Pass {hint} to load(), or call set_env.{saved}"
        )
    return _opened(record, asked, opener)


def _opened(record: EnvRecord, asked: Mapping[str, Any], opener: Opener) -> EnvBatch:
    """Those of the record, except for what is `asked`. Other `env_kwargs` start from stock."""
    backend = "auto" if record.backend == "compiled" else record.backend  # the twin may be gone
    n_envs, backend = asked.get("n_envs", record.n_envs), asked.get("backend", backend)
    env_kwargs = asked.get("env_kwargs", record.env_kwargs)
    if missing := list(missing_code({"env_kwargs": env_kwargs})):
        raise SettingError(ask_for(missing, f"To make {record.env_id}"))
    try:
        envs = opener(record.env_id, n_envs, backend, env_kwargs)
        if "env_kwargs" not in asked:
            assignments.apply(envs, record.attributes, record.n_envs)
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(
            f"Cannot make {record.env_id} with env_kwargs={env_kwargs!r:.200}: {error!r:.200}."
        ) from error
    return envs


def opened(path: Target) -> contextlib.AbstractContextManager[Checkpoint]:
    """A checkpoint, or SB3's zip as one."""
    return checkpoint.opened(
        path, lambda archive, source: pkgutil.resolve_name(registry.IMPORTER).read(archive, source)
    )


def require_kind(saved: Checkpoint, path: Target, algorithm: str | None) -> None:
    """Refuse a checkpoint of anything else. `rw.Agent`, which has no name, runs any learner."""
    with interpreting(path):
        kind, held = saved.manifest["kind"], saved.manifest.get("algorithm")
        if kind == "replay":
            raise SettingError(f"{path} holds only a replay. Open it with load_replay_buffer.")
        if held == algorithm or (kind, held, algorithm) == _DDPG_AS_TD3:
            return
        if algorithm is None and held in registry.algorithms():
            return
        if (own := saved.manifest.get("learner_class")) and not registry.is_regime(held):
            raise SettingError(
                f"{path} holds an agent whose learner is {own}. Open it with "
                f"rw.load(path, learner={own})."
            )
        held = held or saved.manifest.get("learner_name") or "custom"
        raise SettingError(f"{path} holds a {held} agent. Open it with rw.load.")


def require_class(saved: Checkpoint, path: Target, agent_class: Any) -> None:
    """Refuse too what was saved by a user's subclass, unless this is that or derives from it."""
    require_kind(saved, path, agent_class.algorithm)
    own = saved.manifest.get("agent_class")
    users = [base.__name__ for base in agent_class.__mro__ if not saving.is_shipped(base)]
    if own is not None and own not in users:
        raise SettingError(
            f"{path} was saved by a subclass called {own}, and a checkpoint holds no code. Open it "
            f"with {own}.load(path); or take only its weights, with set_parameters(path)."
        )


def learner_class_for(saved: Checkpoint, path: Target, asked: Any) -> type[Learner]:
    """The class of the learner that is `asked` for; or else the one that was saved, if it is known.

    It is never a guess, and nothing is imported but what this process has registered.
    """
    manifest = Manifest.of(saved, path)
    name, own = manifest.learner_name, manifest.learner_class
    if asked is None and name not in registry.algorithms():
        if own is None:
            raise StorageError(f"{path} holds a {name} agent. Upgrade rollwright to open it.")
        registering = f" Or first call rw.register({name!r}, {own})." if name else ""
        raise SettingError(
            f"{ask_for([f'learner ({own})'], 'To open this agent')} "
            f"Write rw.load(path, learner={own}).{registering}"
        )
    kind = registry.learner_class(name if asked is None else asked)
    if own is None or (kind.__name__ == own and not saving.is_shipped(kind)):
        return kind
    if asked is None:
        raise SettingError(
            f"{path} was saved by {own}, but here the name {name!r} stands for {kind.__name__}. "
            f"Write rw.load(path, learner={own})."
        )
    other = f"{kind.__module__}.{kind.__name__}"
    warnings.warn(f"{path} was saved by {own}, but goes on as {other}, as asked.", stacklevel=2)
    return kind


@contextlib.contextmanager
def building(
    saved: Checkpoint, path: Target, *, blames_file: bool, copies: int = 2
) -> Iterator[None]:
    """A block in which no networks are built that are far larger than those in the file.

    Unless the caller's own code runs in it, its errors are damage to the file.
    """
    most = (
        copies * sum(array.size for part in saved.parts.values() for array in part.values()) + 2**13
    )
    blame = interpreting(path) if blames_file else contextlib.nullcontext()
    with at_most_weights(most, f"{saving.MISFIT} They need far more weights than it holds."), blame:
        yield


def restore(
    saved: Checkpoint,
    path: Target,
    learner_class: type[Learner],
    asked: Any,
    given: Mapping[str, Any],
) -> tuple[Engine, EnvRecord]:
    """The engine as it was saved, except for any learner that is `asked` for, and what is given."""
    manifest = Manifest.of(saved, path)
    requests, given = overrides.Requests.taken_from(given, learner_class, saved)
    if "policy_kwargs" in given and not isinstance(given["policy_kwargs"], Settings):
        checked("policy_kwargs", given["policy_kwargs"], checks.keywords)
    if not given.pop("with_replay", True):
        manifest.replay = None
    with interpreting(path):
        learner_values, agent_values = (saving.saved_values(saved, g) for g in ("learner", "agent"))
        before = learner_values | agent_values
        if not is_own_log(saved.manifest):
            agent_values["tensorboard_log"] = None
        record, own_spaces = _env_record(saved), saved_spaces(saved)
    spaces = Spaces(*map(overrides.space_for, own_spaces, requests.spaces))

    is_custom = asked is not None or not saving.is_shipped(learner_class)
    if is_custom:
        custom = asked if isinstance(asked, Learner) else learner_class
        learner_values = _own_values(custom, learner_values)
    for_learner, for_agent = split_settings(learner_class, given)
    with interpreting(path):
        learner_values = learner_class.overridden(learner_values, for_learner)
        if manifest.extractor is not None:
            options = learner_values["policy_kwargs"], before["policy_kwargs"]
            learner_values["policy_kwargs"] = extractors.restored(
                manifest.extractor, *options, saved.parts["policy"], spaces.observation
            )
        needed = ["policy_kwargs", *(["replay"] if manifest.replay else [])]
        if missing := list(missing_code({name: learner_values.get(name) for name in needed})):
            raise SettingError(ask_for(missing, "To open this agent"))
        settings = AgentSettings(**{**agent_values, "device": "auto", **for_agent})
        refuse_misplaced(settings)
    with building(saved, path, blames_file=not (is_custom or holds_code(given))):
        learner = learner_class(**learner_values)
        with interpreting(path):
            _require_data(learner, is_custom=is_custom)
        seed = manifest.seed if for_agent.get("seed") is None else seed_for(settings)
        engine = Engine(learner, settings, spaces, seed)
    after = learner.values() | settings.values()
    is_alike = all(
        to_plain(before.get(n), {}) == to_plain(after.get(n), {}) for n in _SHAPE_OF_ROLLOUT
    )
    with interpreting(path):
        saved = overrides.refitted(saved, engine, before, after)
        if requests.force_reset or spaces != own_spaces:
            saved.parts["episodes"], is_alike = {}, False
        saving.unpack(manifest, saved, engine, keep_rollout=is_alike)
    return engine, record


def _require_data(learner: Learner, *, is_custom: bool) -> None:
    """A user's own field may have held what no file can, such as an array in place of a tuple."""
    try:
        refuse_misplaced(learner)
    except ValueError:
        if is_custom and (missing := list(missing_code(learner))):
            raise SettingError(ask_for(missing, "To open this agent")) from None
        raise


def _own_values(custom: Learner | type[Learner], saved: Mapping[str, Any]) -> dict[str, Any]:
    """For a user's learner or its class: the saved values, except code and what it sets itself."""
    defaults = {
        name: default if default is dataclasses.MISSING else custom.check_field(name, default)
        for name, default in custom.defaults().items()
    }
    is_instance = isinstance(custom, Learner)
    values = custom.values() if isinstance(custom, Learner) else dict(defaults)
    for name in values.keys() & saved.keys():
        if isinstance(saved[name], Missing) and saved[name].name == type(values[name]).__name__:
            continue  # the file names only its type, as format 1 does for an array
        own, usual, kept = (_comparable(each[name]) for each in (values, defaults, saved))
        if own == usual != kept and not (is_instance and _is_code(saved[name], defaults[name])):
            is_tuple = isinstance(defaults[name], tuple) and isinstance(saved[name], list)
            values[name] = tuple(saved[name]) if is_tuple else _filled(saved[name], defaults[name])
    if isinstance(options := values.get("policy_kwargs"), Settings):
        values["policy_kwargs"] = options.values()  # so that `load` can change some of its keys
    return values


def _comparable(value: Any) -> Any:
    """As plain data. Any two Python schedules would be alike in that, so they give their values."""
    return value.at(Table.GRID).tolist() if isinstance(value, Table) else to_plain(value, {})


def _is_code(saved: Any, default: Any) -> bool:
    """Whether a value is code that an instance, which has another, replaces as a whole."""
    return not isinstance(default, Settings | None) and any(missing_code(saved))


def _filled(saved: Any, default: Any) -> Any:
    """A saved group, such as `policy_kwargs`, with the code that the class's default has for it."""
    if not (isinstance(default, Settings) and isinstance(saved, Mapping)):
        return saved
    own = default.values()
    return {
        name: own[name] if name in own and to_plain(own[name], {}) == to_plain(value, {}) else value
        for name, value in saved.items()
    }


def _env_record(saved: Checkpoint) -> EnvRecord:
    fields = names.from_stored(EnvRecord, saving.saved_values(saved, "env"))
    record: EnvRecord = manifests.typed(fields, EnvRecord, "environment")
    vouched = len(saved.parts["learner"]["returns"])  # which has an entry for each environment
    least, most = (
        (1, max(vouched, _MOST_UNVOUCHED)) if record.env_id is None else (vouched, vouched)
    )
    manifests.count(record.n_envs, "n_envs", max(least, 1), most)
    return record


def open_instead(
    record: EnvRecord, env: Any, given: Mapping[str, Any], opener: Opener
) -> EnvBatch | None:
    """The environments that `load` was asked for, if any."""
    asked = {name: given[name] for name in _ENV_SETTINGS if name in given}
    if env is None:
        return rebuild(record, asked, opener) if asked else None
    if isinstance(env, str) and env == record.env_id:
        return _opened(record, asked, opener)
    usual: dict[str, Any] = {"n_envs": None, "backend": "auto", "env_kwargs": None}
    if can_copy(env) or not hasattr(env, "step"):
        usual["n_envs"] = record.n_envs
    return opener(env, *(usual | asked).values())
