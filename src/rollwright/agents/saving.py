"""What goes into an agent's checkpoint, and how it comes back."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.envs.host.base import HostEnvs
from rollwright.envs.host.stepped_copies import SteppedCopies
from rollwright.errors import SettingError, StorageError
from rollwright.experience.transition import Transition
from rollwright.maths.layout import Layout
from rollwright.settings.plain import from_plain, to_plain
from rollwright.storage import manifests, optimizers
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import by_name, from_named, to_named
from rollwright.training.driver import Snapshot
from rollwright.training.engine import Engine
from rollwright.training.program import State
from rollwright.training.run import Run

MISFIT = "The checkpoint does not fit these settings."
_LOG = {
    "values": dict[str, float | str | None],
    "counts": dict[str, int],
    "excluded": dict[str, list[str]],
    "due": bool,
}


@dataclasses.dataclass(frozen=True)
class EnvRecord:
    """What a checkpoint remembers of the environments."""

    id: str | None
    env_kwargs: dict[str, Any]
    backend: str
    n_envs: int
    compiled_class: str | None
    """Saved episodes go on only in a compiled environment of the same class."""

    @classmethod
    def of(cls, envs: HostEnvs) -> "EnvRecord":
        """The record of these environments."""
        env, env_kwargs = envs.recipe or (None, {})
        if not isinstance(env, str):
            env, env_kwargs = None, {}
        compiled = envs.env._nested_classes() if isinstance(envs, SteppedCopies) else None
        return cls(env, env_kwargs, envs.backend, envs.n_envs, compiled)


def pack(
    algorithm: str | None,
    engine: Engine,
    env: EnvRecord,
    companions: dict[str, Any],
    *,
    replay: bool,
) -> Checkpoint:
    """Everything needed to predict, and to go on training."""
    tables: Arrays = {}
    bounds: Arrays = {}
    engine.flush()
    snapshot, state = engine.snapshot(), engine.state
    layout, shards = engine.feed.pack() if replay and engine.feed else (None, ())
    manifest = {
        "kind": "agent",
        "algorithm": algorithm,
        "learner_class": type(engine.learner).__name__,
        "learner": to_plain(engine.learner.values(), tables),
        "agent": to_plain(engine.settings.values(), tables),
        "seed": engine.seed,
        "spaces": [stored_spaces.describe(layout.space, bounds) for layout in engine.spaces],
        "env": to_plain(vars(env), tables),
        "clock": snapshot.clock,
        "run": engine.run.state(),
        "log": engine.logger.state(),
        "companions": companions,
        "replay": layout,
    }
    parts = {
        "policy": to_named(engine.policy),
        "learner": to_named(_beside_policy(state)),
        "rollout": to_named(snapshot.rollout and snapshot.rollout.by_leaf(engine.spaces)),
        "episodes": snapshot.episodes,
        "spaces": bounds,
        "schedules": tables,
    }
    return Checkpoint(manifest, parts, shards)


def _beside_policy(state: State) -> dict[str, Any]:
    learner = optimizers.portable(state.learner)
    carried = {"returns": state.returns, "backlog": state.backlog, "rounding": state.rounding}
    return {"state": learner, **carried}


def saved_values(checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """The settings of `"learner"`, `"agent"` or `"env"`, with a `Missing` in place of code."""
    return dict(from_plain(checkpoint.manifest[group], checkpoint.parts["schedules"]))


def unpack(checkpoint: Checkpoint, engine: Engine, *, keep_rollout: bool) -> None:
    """Put the saved state into an engine that was built from the saved settings."""
    manifest, parts, shards = checkpoint
    engine.put(_state(engine.state, parts))
    engine.run = _run(manifest["run"])
    log = manifest["log"]
    engine.logger.restore({k: manifests.typed(log[k], _LOG.get(k, Any), f"log's {k}") for k in log})
    rollout = _rollout(engine, parts["rollout"]) if keep_rollout and parts["rollout"] else None
    clock = manifests.count(manifest["clock"], "clock")
    engine.detached = Snapshot(clock, rollout, parts["episodes"])
    if engine.feed is not None and manifest["replay"] is not None:
        engine.feed.unpack(manifest["replay"], shards, resumed=True)
        if keep_rollout:
            manifests.count(engine.feed.stored, "stored steps", most=engine.learner.rollout_length)


def _state(fresh: State, parts: Mapping[str, Arrays]) -> State:
    returns: Any = np.zeros(len(parts["learner"]["returns"]), np.float32)
    try:
        policy = from_named(fresh.policy, parts["policy"])
        rest = from_named(_beside_policy(fresh._replace(returns=returns)), parts["learner"])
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
    learner = optimizers.laid_out_as(fresh.learner, rest["state"])
    return State(policy, learner, rest["returns"], rest["backlog"], rest["rounding"])


def _run(state: Mapping[str, Any]) -> Run:
    run = Run.restored(manifests.typed_fields(state, Run))
    if not 0 <= run.seconds < math.inf or run.log_unit not in ("updates", "episodes", "steps"):
        raise ValueError("its counters make no sense")
    return run


def _rollout(engine: Engine, arrays: Arrays) -> Transition:
    steps = len(arrays["reward"])
    manifests.count(steps, "unfinished rollout's length", 1, engine.learner.rollout_length)
    axes = (steps, len(engine.state.returns))

    def rows(name: str, kinds: str = "biuf", size: int | None = None) -> Any:
        array = arrays[name]
        fits = array.shape[:2] == axes and size in (None, math.prod(array.shape[2:]))
        if not fits or array.dtype.kind not in kinds:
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
        rows("reward", "f", 1).reshape(axes),
        nested("next_observation", spaces.observation),
        rows("terminated", "b", 1).reshape(axes),
        rows("truncated", "b", 1).reshape(axes),
        {name.removeprefix(prefix): rows(name) for name in arrays if name.startswith(prefix)},
    )
