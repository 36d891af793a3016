"""What goes into an agent's checkpoint, and how it comes back."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypedDict, cast

import jax.numpy as jnp
import msgspec
import numpy as np

from rollwright import registry
from rollwright.agents import extractors
from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.normalizers import Statistics
from rollwright.errors import SettingError, StorageError
from rollwright.maths.layout import Layout
from rollwright.settings.plain import from_plain, to_plain
from rollwright.storage import manifests, names, trees
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting
from rollwright.storage.manifests import Count
from rollwright.storage.trees import by_name, from_named, to_named
from rollwright.training.driver import Snapshot
from rollwright.training.engine import Engine
from rollwright.training.functions import State
from rollwright.training.inputs import Inputs
from rollwright.training.progress import Progress
from rollwright.transition import Transition

MISFIT = "The checkpoint does not fit these settings."
_NO_ENV: dict[str, Any] = {"env_id": None, "env_kwargs": {}, "attributes": {}}


class Log(TypedDict):
    """The row of the log that was not yet written."""

    values: dict[str, int | float | bool | str | None]
    counts: dict[str, Count]
    excluded: dict[str, list[str]]
    due: bool


class InputsRecord(msgspec.Struct):
    """What `Inputs` holds. The arrays of the statistics are in a part of their own."""

    masks: bool | None
    statistics: dict[str, Any] | None


class Manifest(msgspec.Struct, kw_only=True):
    """What an agent's checkpoint holds besides arrays. Settings classes check their values."""

    kind: Literal["agent"] = "agent"
    algorithm: str | None
    agent_class: str | None
    """The name of a user's subclass of an agent, if that overrides something."""
    learner_name: str | None
    """The name under which the learner was registered, if it was."""
    learner_class: str | None
    """The name of the learner's class, if that is a user's."""
    learner: dict[str, Any]
    agent: dict[str, Any]
    unknown: list[str]
    """Settings that SB3's file held only as pickles."""
    seed: Annotated[int, msgspec.Meta(ge=0)]
    spaces: list[Any]
    env: dict[str, Any]
    inputs: InputsRecord
    step_count: Count = msgspec.field(name="clock")
    run: dict[str, Any]
    log: Log
    companions: dict[str, Any]
    """The state of each callback and sink."""
    replay: dict[str, Any] | None
    extractor: extractors.ExtractorRecord | None = None
    policy_only: bool = False
    """Whether the learner's state, such as its optimisers', was left out."""

    @classmethod
    def of(cls, saved: Checkpoint, path: Target) -> "Manifest":
        """That of a checkpoint, checked."""
        with interpreting(path):
            manifest: Manifest = manifests.typed(saved.manifest, cls, "manifest")
        return manifest


@dataclasses.dataclass(frozen=True)
class EnvRecord:
    """What a checkpoint remembers of the environments."""

    env_id: str | None
    env_kwargs: dict[str, Any]
    backend: str
    n_envs: int
    compiled_class: str | None
    """Saved episodes go on only in a compiled environment of the same class."""
    attributes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Those that have been changed since the environments were made."""

    @classmethod
    def of(cls, envs: EnvBatch) -> "EnvRecord":
        """The record of these environments."""
        env, env_kwargs = envs.spec or (None, {})
        compiled = compiled_class(envs)
        if not isinstance(env, str):
            return cls(None, {}, envs.backend, envs.n_envs, compiled)
        return cls(env, env_kwargs, envs.backend, envs.n_envs, compiled, assignments.of(envs))


def compiled_class(envs: EnvBatch) -> str | None:
    """The classes of a compiled environment and its wrappers, as text."""
    return envs.env._nested_classes() if isinstance(envs, CompiledVecEnv) else None


def is_shipped(code: Any) -> bool:
    """Whether this class or function is the library's. Its name is then no part of a checkpoint.

    The learners of `rw.skills` have no registered names, and so count as a user's do.
    """
    module = code.__module__
    return bool(module.startswith("rollwright.") and not module.startswith("rollwright.skills."))


def own_members(agent_class: type) -> dict[str, Any]:
    """What a user's subclass of an agent has written, by name."""
    bases = itertools.takewhile(lambda base: not is_shipped(base), agent_class.__mro__)
    return {name: value for base in bases for name, value in vars(base).items()}


def _changes_behaviour(agent_class: type) -> bool:
    """Whether a user's subclass overrides anything but the constructor, which `load` skips."""
    shipped = next(filter(is_shipped, agent_class.__mro__))
    return any(
        hasattr(shipped, name) and (callable(value) or not name.startswith("__"))
        for name, value in own_members(agent_class).items()
        if name not in ("__init__", "__annotate_func__", "_abc_impl", "algorithm")
    )


def pack(
    agent_class: Any,
    engine: Engine,
    env: EnvRecord,
    companions: dict[str, Any],
    unknown: Iterable[str],
    *,
    replay: bool,
) -> Checkpoint:
    """Everything needed to predict, and to go on training."""
    tables: Arrays = {}
    bounds: Arrays = {}
    moments: Arrays = {}
    engine.flush()
    snapshot, state = engine.snapshot(), engine.state
    layout, shards = engine.pack_replay() if replay else (None, ())
    learner_class, settings = type(engine.learner), to_plain(engine.learner.values(), tables)
    manifest = Manifest(
        algorithm=agent_class.algorithm,
        agent_class=agent_class.__name__ if _changes_behaviour(agent_class) else None,
        learner_name=registry.name_of(learner_class),
        learner_class=None if is_shipped(learner_class) else learner_class.__name__,
        learner=settings,
        extractor=extractors.described(engine, settings),
        agent=to_plain(engine.settings.values(), tables),
        unknown=sorted(unknown),
        seed=engine.seed,
        spaces=[stored_spaces.describe(layout.space, bounds) for layout in engine.spaces],
        env=to_plain(names.to_stored(EnvRecord, vars(env)), tables),
        inputs=_describe_inputs(engine.inputs, moments),
        step_count=snapshot.step_count,
        run=dataclasses.replace(
            engine.run, replay_is_lost=bool(layout) and engine.run.replay_is_lost
        ).state(),
        log=cast(Log, engine.logger.state()),
        companions=companions,
        replay=None if layout is None else dict(layout),
    )
    parts = {
        "policy": to_named(engine.policy),
        "learner": to_named(beside_policy(state)),
        "reward": engine.pack_reward(),
        "rollout": to_named(snapshot.rollout and snapshot.rollout.by_leaf(engine.spaces)),
        "episodes": snapshot.episodes,
        "spaces": bounds,
        "schedules": tables,
        "statistics": moments,
    }
    if layout is not None and (datasets := engine.strategy.with_replay().pack_datasets()):
        parts["datasets"] = datasets
    return Checkpoint(manifests.fields(manifest), parts, shards)


def without_training(saved: Checkpoint) -> Checkpoint:
    """The same without optimisers, environments, or anything else that only training needs."""
    env = saved.manifest["env"] | to_plain(names.to_stored(EnvRecord, _NO_ENV), {})
    manifest: dict[str, Any] = {**saved.manifest, "policy_only": True, "env": env, "companions": {}}
    carried = {k: v for k, v in saved.parts["learner"].items() if not _is_of_learner(k)}
    emptied: dict[str, Arrays] = {"learner": carried, "reward": {}, "rollout": {}, "episodes": {}}
    return Checkpoint(manifest, saved.parts | emptied)


def _is_of_learner(name: str) -> bool:
    return name.partition(".")[0] == "state"


def _describe_inputs(inputs: Inputs, arrays: Arrays) -> InputsRecord:
    if (statistics := inputs.statistics) is None:
        return InputsRecord(inputs.masks, None)
    fields = statistics._asdict()
    means, variances = fields.pop("means"), fields.pop("variances")
    arrays.update({key: np.stack([means[key], variances[key]]) for key in means})
    return InputsRecord(inputs.masks, names.to_stored(Statistics, fields))


def _inputs(record: InputsRecord, arrays: Arrays) -> Inputs:
    if record.statistics is None:
        return Inputs(record.masks)
    kinds = typing.get_type_hints(Statistics)
    fields = {
        name: manifests.typed(value, kinds[name], name)
        for name, value in names.from_stored(Statistics, record.statistics).items()
    }
    means, variances = ({key: arrays[key][i].astype(float) for key in arrays} for i in (0, 1))
    return Inputs(record.masks, Statistics(means=means, variances=variances, **fields))


def beside_policy(state: State) -> dict[str, Any]:
    """The rest of the state, as a checkpoint's part `learner` has it."""
    learner = trees.portable(state.learner)
    carried = {"returns": state.returns, "backlog": state.backlog, "rounding": state.rounding}
    return {"state": learner, **carried}


def saved_values(checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """The settings of `"learner"`, `"agent"` or `"env"`, with a `Missing` in place of code."""
    return dict(from_plain(checkpoint.manifest[group], checkpoint.parts["schedules"]))


def unpack(
    manifest: Manifest, checkpoint: Checkpoint, engine: Engine, *, keep_rollout: bool
) -> None:
    """Put the saved state into an engine that was built from the saved settings."""
    _, parts, shards = checkpoint
    if manifest.policy_only:
        fresh = to_named(beside_policy(engine.state))
        kept = {name: array for name, array in fresh.items() if _is_of_learner(name)}
        parts = parts | {"learner": kept | parts["learner"]}
    engine.put(_state(engine, parts))
    engine.unpack_reward(parts["reward"])
    engine.run = Progress.restored(manifest.run)
    engine.inputs = _inputs(manifest.inputs, parts["statistics"])
    engine.inputs.masks = engine.settings.action_masks and engine.inputs.masks
    engine.logger.restore(manifest.log)
    rollout = _rollout(engine, parts["rollout"]) if keep_rollout and parts["rollout"] else None
    engine.detached = Snapshot(manifest.step_count, rollout, parts["episodes"])
    engine.unpack_replay(manifest.replay, shards, keep_rollout=keep_rollout)
    if manifest.replay is not None:
        engine.strategy.with_replay().unpack_datasets(parts.get("datasets", {}))


def _state(engine: Engine, parts: Mapping[str, Arrays]) -> State:
    fresh, returns = engine.state, engine.no_returns(len(parts["learner"]["returns"]))
    try:
        policy = from_named(fresh.policy, parts["policy"])
        rest = from_named(beside_policy(fresh._replace(returns=returns)), parts["learner"])
    except StorageError as error:
        raise SettingError(f"{MISFIT} {error}") from error
    for (name, array), like in zip(
        by_name(policy).items(), by_name(fresh.policy).values(), strict=True
    ):
        if (
            isinstance(array, np.ndarray)
            and not np.isfinite(array).all()
            and np.isfinite(like).all()
        ):
            raise ValueError(f"its {name} is not finite")
    learner = trees.laid_out_as(fresh.learner, rest.pop("state"))
    return fresh._replace(policy=policy, learner=learner, **rest)


def _rollout(engine: Engine, arrays: Arrays) -> Transition:
    steps = len(arrays["reward"])
    manifests.count(steps, "unfinished rollout's length", 1, engine.learner.rollout_length)
    axes = (steps, len(engine.state.returns))

    def rows(name: str, kind: Any = np.generic, size: int | None = None) -> Any:
        array = arrays[name]
        fits = array.shape[:2] == axes and size in (None, math.prod(array.shape[2:]))
        if not fits or not jnp.issubdtype(array.dtype, kind):
            raise ValueError(f"its unfinished rollout's {name} does not fit")
        return array

    def nested(field: str, layout: Layout) -> Any:
        return layout.join(
            rows(f"{field}.{index}", size=leaf.size).reshape(*axes, *leaf.shape)
            for index, leaf in enumerate(layout.leaves)
        )

    prefix, spaces = "extras.", engine.spaces
    return Transition(
        nested("observation", spaces.observation),
        nested("action", spaces.action),
        rows("reward", np.floating, 1).reshape(axes),
        nested("next_observation", spaces.observation),
        rows("terminated", np.bool_, 1).reshape(axes),
        rows("truncated", np.bool_, 1).reshape(axes),
        {name.removeprefix(prefix): rows(name) for name in arrays if name.startswith(prefix)},
    )
