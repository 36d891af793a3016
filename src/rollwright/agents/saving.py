"""What goes into an agent's checkpoint, and how it comes back."""

import dataclasses
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from rollwright.envs.host.base import HostEnvs
from rollwright.envs.host.stepped_copies import SteppedCopies
from rollwright.errors import SettingError, StorageError
from rollwright.experience.transition import Transition
from rollwright.maths.layout import Spaces
from rollwright.settings.plain import from_plain, to_plain
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import from_named, to_named
from rollwright.training.driver import Snapshot
from rollwright.training.engine import Engine
from rollwright.training.program import State
from rollwright.training.run import Run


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
        env, env_kwargs = envs.recipe or (None, {})
        if not isinstance(env, str):
            env, env_kwargs = None, {}
        compiled = None
        if isinstance(envs, SteppedCopies):
            compiled = _nested_classes(envs.env)
        return cls(env, env_kwargs, envs.backend, envs.n_envs, compiled)


def _nested_classes(env: Any) -> str:
    held = getattr(env, "__dict__", {})
    inner = (held[name] for name in ("joint", "game", "env", "example") if name in held)
    return "/".join([type(env).__name__, *map(_nested_classes, inner)])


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
        "written_by": metadata.version("rollwright"),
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
    return {"state": state.learner, "returns": state.returns, "backlog": state.backlog}


def saved_values(checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """The settings of `"learner"`, `"agent"` or `"env"`, with a `Missing` in place of code."""
    return dict(from_plain(checkpoint.manifest[group], checkpoint.parts["schedules"]))


def unpack(checkpoint: Checkpoint, engine: Engine) -> None:
    """Put the saved state into an engine that was built from the saved settings."""
    manifest, parts, shards = checkpoint
    template = engine.state._replace(returns=parts["learner"]["returns"])  # type: ignore[arg-type]
    try:
        policy = from_named(engine.state.policy, parts["policy"])
        rest = from_named(_beside_policy(template), parts["learner"])
    except StorageError as error:
        raise SettingError(f"The checkpoint does not fit these settings. {error}") from error
    engine.put(State(policy, rest["state"], rest["returns"], rest["backlog"]))
    engine.run = Run.restored(manifest["run"])
    engine.logger.restore(manifest["log"])
    rollout = _unpack_rollout(engine.spaces, parts["rollout"])
    engine.detached = Snapshot(int(manifest["clock"]), rollout, parts["episodes"])
    if engine.feed is not None and manifest["replay"] is not None:
        engine.feed.unpack(manifest["replay"], shards, resumed=True)


def _unpack_rollout(spaces: Spaces, arrays: Mapping[str, Any]) -> Transition | None:
    if not arrays:
        return None

    def nested(field: str) -> Any:
        layout = spaces.action if field == "action" else spaces.observation
        return layout.join(arrays[f"{field}.{index}"] for index in range(len(layout.leaves)))

    prefix = "extras."
    return Transition(
        nested("observation"),
        nested("action"),
        arrays["reward"],
        nested("next_observation"),
        arrays["terminated"],
        arrays["truncated"],
        {
            name.removeprefix(prefix): rows
            for name, rows in arrays.items()
            if name.startswith(prefix)
        },
    )
