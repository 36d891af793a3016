"""A learner wired to environments and the loop, behind SB3's methods."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rollwright.agents import loading, saving
from rollwright.agents.prediction import Predictor
from rollwright.agents.sb3 import importing
from rollwright.agents.session import Session
from rollwright.envs import registry
from rollwright.envs.host.base import HostEnvs
from rollwright.envs.host.sb3 import is_vec_env
from rollwright.envs.opening import is_recipe, open_envs
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError, StorageError, spell_checked
from rollwright.experience.replay.buffer import Buffer
from rollwright.learners.learner import Learner
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import checked
from rollwright.settings.hyperparameters import is_adjustable
from rollwright.settings.plain import missing_code
from rollwright.storage import checkpoint, sb3
from rollwright.storage.checkpoint import Arrays, Target
from rollwright.storage.trees import from_named, to_named
from rollwright.training.engine import Engine
from rollwright.training.feed import Feed
from rollwright.training.logs.logger import Logger
from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tensorboard import numbered_folder

_ADJUSTABLE = ("verbose", "tensorboard_log", "stats_window_size")


class Agent:
    """Runs any `Learner` in any environment. The keywords are those of `AgentSettings`.

    Settings read back as attributes, and a numeric hyperparameter may be assigned at any time.
    """

    algorithm: ClassVar[str | None] = None
    """The name in checkpoints and on the command line; None for a user's own learner."""
    learner_class: ClassVar[type[Learner] | None] = None
    default_log_interval: ClassVar[int] = 1
    _unknown: frozenset[str] = frozenset()
    """Settings that SB3's file held only as pickles. They have stand-ins, which never train."""

    def __init__(self, learner: Learner, env: Any, **settings: Any) -> None:
        if not isinstance(learner, Learner):
            raise SettingError(f"learner must be an instance of rw.Learner, got {learner!r}.")
        chosen = AgentSettings(**settings)
        envs = self._open(env, chosen.n_envs, chosen.backend, chosen.env_kwargs)
        if chosen.seed is None and isinstance(env, VecEnv):
            chosen = chosen.replace(seed=env.next_seed)
        engine = Engine(learner, chosen, envs.spaces, loading.seed_for(chosen))
        engine.attach(envs)
        if engine.feed is not None:
            engine.feed.shelf.shapes((), envs.n_envs)  # refuses a capacity that cannot fit
        self._adopt(engine, saving.EnvRecord.of(envs))

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> HostEnvs:
        return open_envs(env, n_envs, backend, env_kwargs)

    def _adopt(self, engine: Engine, env: saving.EnvRecord) -> None:
        self.engine, self._env = engine, env
        self._predictor, self._session = Predictor(engine), Session()

    # Training

    @spell_checked
    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        sinks: Sequence[Sink] = (),
        log_every: int | None = None,
    ) -> Self:
        """Train for this many more steps, rounded up to whole rollouts.

        A row is logged every `log_interval` updates, or with replay, episodes: -1 takes the
        algorithm's default, and None logs none. `log_every` counts total steps instead.
        Schedules span this call, and earlier ones too if the count is not reset.
        """
        total = checked("total_timesteps", total_timesteps, checks.count(0))
        unit = self.engine.learner.log_unit
        if log_every is not None:
            if log_interval != -1:
                raise SettingError("Give one of log_interval and log_every.")
            log_interval, unit = checked("log_every", log_every, checks.count()), "steps"
        elif log_interval == -1:
            log_interval = 4 if unit == "episodes" else self.default_log_interval
        log_interval = checked("log_interval", log_interval, checks.optional(checks.count()))
        session, engine = Session(callback, sinks, progress_bar), self._ready()
        if reset_num_timesteps:
            self._start_over()
        run = engine.run
        run.total_timesteps, run.log_interval = run.num_timesteps + total, log_interval
        run.log_unit, run.tensorboard_folder = unit, None
        run.log_is_due(run.num_timesteps)
        if engine.settings.tensorboard_log is not None:
            parent, name = engine.settings.tensorboard_log, tb_log_name or type(self).__name__
            run.tensorboard_folder = str(numbered_folder(parent, name, fresh=reset_num_timesteps))
        self._session = session
        session.run(self, engine, self._conductor())
        return self

    @spell_checked
    def resume(
        self,
        callback: Any = None,
        progress_bar: bool | None = None,
        *,
        sinks: Sequence[Sink] | None = None,
    ) -> Self:
        """Finish a stopped or loaded `learn`, on its horizon and schedules.

        What is not given stays as it was in this process. After `load`, pass the callbacks and
        sinks again, and they get their saved state back. Host environments start new episodes.
        """
        if self.engine.finished:
            return self
        engine, earlier = self.engine, self._session
        stored = None if engine.feed is None else engine.feed.buffer.offered
        self._ready()
        unflushed = engine.cursor * self.n_envs
        if (
            stored is not None
            and stored <= unflushed < self.num_timesteps - engine.run.warm_up_from
        ):
            warnings.warn(
                "The replay is empty, so this will differ from an unbroken run. "
                "To keep it, save with replay=True, or resume from a CheckpointCallback's file.",
                stacklevel=3,
            )
        self._session = Session(
            earlier.callbacks if callback is None else callback,
            earlier.sinks if sinks is None else sinks,
            earlier.progress_bar if progress_bar is None else progress_bar,
        )
        self._session.states = earlier.states
        self._session.run(self, engine, self._conductor())
        return self

    def _start_over(self) -> None:
        self.engine.start_over()

    def _conductor(self) -> Any:
        """A regime's own callback."""
        return None

    def _ready(self) -> Engine:
        engine = self.engine
        if engine.learning:
            raise SettingError("This agent is already training.")
        if missing := list(missing_code(engine.learner.values() | engine.settings.values())):
            raise SettingError(loading.ask_for(missing, "To train on"))
        if self._unknown:
            raise SettingError(
                "SB3's file held some settings only as pickles, which are never opened. To train "
                f"on, pass these to load(): {', '.join(sorted(self._unknown))}."
            )
        self.require_env()
        return engine

    # Acting

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for a raw observation, or for a batch; and the memory to pass back in."""
        return self._predictor(observation, state, episode_start, deterministic, action_masks)

    # Environments

    def get_env(self) -> Any:
        """The training environments as a `VecEnv`, or None if a loaded agent has none."""
        if self.engine.driver is None and not loading.can_rebuild(self._env):
            return None
        return self.require_env()

    def require_env(self) -> Any:
        """`get_env`, with an error in place of None."""
        if self.engine.driver is None:
            self._go_on_in(loading.rebuild(self._env, self._open))
        envs = self.engine.attached.envs
        return envs.given if is_vec_env(envs.given) else VecEnv(envs)

    def set_env(self, env: Any, *, reset_optimizer: bool = False, **settings: Any) -> None:
        """Go on in other environments with the same spaces, truncating the open episodes.

        The networks and any replay stay. Takes `n_envs`, `backend` and `env_kwargs`. With
        another count of environments, the steps since the last update cannot join the next rollout.
        """
        asked = AgentSettings(**settings)
        for name in settings.keys() - {"n_envs", "backend", "env_kwargs"}:
            raise SettingError(f"set_env cannot change {name}.")
        n_envs = asked.n_envs or (
            self.n_envs if is_recipe(env) or not hasattr(env, "step") else None
        )
        envs = self._open(env, n_envs, asked.backend, asked.env_kwargs)
        resets = checked("reset_optimizer", reset_optimizer, checks.flag)
        self.engine.attach(envs)
        self._env = saving.EnvRecord.of(envs)
        if resets:
            self.engine.reset_optimizer()

    def close(self) -> None:
        """Close the training environments."""
        if self.engine.driver is not None:
            self.engine.driver.envs.close()

    # Parameters and files

    def get_parameters(self) -> Arrays:
        """Copies of the networks' arrays and the normaliser's, by name."""
        return to_named(self.engine.policy)

    def set_parameters(
        self, parameters: Mapping[str, Any] | Target, exact_match: bool = True
    ) -> None:
        """Take on such a dictionary, or a checkpoint's. Without `exact_match`, a part will do."""
        if not isinstance(parameters, Mapping):
            saved = checkpoint.read(parameters)
            if saved.manifest.get("kind") == sb3.KIND:
                raise SettingError(f"{parameters} is SB3's. Open it with load().")
            parameters = saved.parts.get("policy", {})
        arrays = parameters if exact_match else {**self.get_parameters(), **parameters}
        try:
            policy = from_named(self.engine.state.policy, arrays)
        except StorageError as error:
            raise SettingError(f"The parameters do not fit this agent. {error}") from None
        for name in (name for name, array in parameters.items() if not np.isfinite(array).all()):
            raise SettingError(f"The parameter {name!r} is not finite.")
        self.engine.put(self.engine.state._replace(policy=policy))
        if self.engine.published is not None:
            self.engine.published = self.engine.state.policy

    @spell_checked
    def save(self, path: Target, *, replay: bool = False) -> None:
        """Write a checkpoint, to predict and resume from. Any replay goes in only if asked."""
        checkpoint.write(path, self._pack(replay=replay))

    def _pack(self, *, replay: bool) -> checkpoint.Checkpoint:
        companions = self._session.companion_states()
        saved = saving.pack(self.algorithm, self.engine, self._env, companions, replay=replay)
        saved.manifest["unknown"] = sorted(self._unknown)
        return saved

    @classmethod
    def load(cls, path: Target, env: Any = None, **settings: Any) -> Self:
        """Open a checkpoint, or SB3's zip. Keywords replace saved settings, and supply code."""
        with checkpoint.opened(path) as saved:
            return cls._from_checkpoint(saved, path, env, settings)

    @classmethod
    def _from_checkpoint(
        cls, saved: checkpoint.Checkpoint, path: Target, env: Any, settings: dict[str, Any]
    ) -> Self:
        loading.require_kind(saved, path, cls.algorithm)
        agent = cls.__new__(cls)
        if saved.manifest["kind"] == sb3.KIND:
            agent._import(saved, path, env, loading.flattened(settings))
        else:
            agent._load(saved, path, cls.learner_class, settings)
            agent._reopen(env, settings)
        return agent

    def _import(
        self, saved: checkpoint.Checkpoint, path: Target, env: Any, settings: dict[str, Any]
    ) -> None:
        assert self.learner_class is not None
        settings.pop("with_replay", None)  # SB3's zip never holds one
        with checkpoint.interpreting(path):
            record = saving.EnvRecord(None, {}, "gymnasium", saved.manifest["data"]["n_envs"], None)
        envs = loading.open_instead(record, env, settings, self._open)
        engine, unknown = importing.restore(saved, path, self.learner_class, envs, settings)
        self._adopt(engine, record)
        self._unknown = frozenset(unknown)
        if envs is not None:
            self._go_on_in(envs)

    def _load(
        self, saved: checkpoint.Checkpoint, path: Target, kind: Any, settings: dict[str, Any]
    ) -> None:
        self._adopt(*loading.restore(saved, path, kind, settings))
        with checkpoint.interpreting(path):
            self._session.states = dict(saved.manifest["companions"])
            unknown = frozenset(saved.manifest.get("unknown", ()))
            self._unknown = unknown.difference(loading.flattened(settings))

    def _reopen(self, env: Any, settings: dict[str, Any]) -> None:
        if (envs := loading.open_instead(self._env, env, settings, self._open)) is not None:
            self._go_on_in(envs)

    def _go_on_in(self, envs: HostEnvs) -> None:
        record = saving.EnvRecord.of(envs)
        self.engine.attach(envs, same_task=record.compiled_class == self._env.compiled_class)
        self._env = record

    # Replay

    @property
    def replay_buffer(self) -> Buffer | None:
        """The replay, up to the latest step; or None for an on-policy agent."""
        return None if self.engine.feed is None else self._feed().buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Buffer) -> None:
        self._feed().swap(buffer)

    def save_replay_buffer(self, path: Target) -> None:
        """Write the replay to a file of its own."""
        self._feed().buffer.save(path)

    def load_replay_buffer(self, path: Target) -> None:
        """Replace the replay with a saved one, or a checkpoint's, under this agent's settings."""
        loading.restore_replay(path, self.engine, self._feed())

    def _feed(self) -> Feed:
        if self.engine.feed is None:
            raise SettingError(f"{type(self).__name__} is on-policy: it has no replay.")
        self.engine.flush()
        return self.engine.feed

    # What can be read

    @property
    def _engine(self) -> Engine:
        return self.engine

    @property
    def num_timesteps(self) -> int:
        """Steps taken, summed over the environments."""
        return self.engine.run.num_timesteps

    @property
    def num_episodes(self) -> int:
        """Training episodes finished."""
        return self.engine.run.episodes

    @property
    def ep_info_buffer(self) -> Sequence[dict[str, float]]:
        """The latest episodes, with their return `r` and length `l`."""
        return self.engine.run.recent

    @property
    def networks(self) -> Any:
        """The learner's networks. They take normalised observations."""
        return self.engine.program.networks(self.engine.policy)

    @property
    def logger(self) -> Logger:
        return self.engine.logger

    @property
    def n_envs(self) -> int:
        return self._env.n_envs

    @property
    def backend(self) -> str:
        """What runs the environments: never "auto"."""
        return self._env.backend

    @property
    def protocol(self) -> str | None:
        """For an Atari id, "classic" or "dopamine"."""
        record = self._env
        if record.id is None or record.backend == "envpool":
            return None
        return registry.protocol_of(record.id, record.env_kwargs)

    @property
    def device(self) -> Any:
        return self.engine.device

    @property
    def observation_space(self) -> Any:
        return self.engine.spaces.observation.space

    @property
    def action_space(self) -> Any:
        return self.engine.spaces.action.space

    @property
    def env(self) -> Any:
        return self.get_env()

    def __getattr__(self, name: str) -> Any:
        if name in self._unknown:
            raise AttributeError(f"SB3's file held {name} only as a pickle.")
        with contextlib.suppress(KeyError):
            engine = self.__dict__["engine"]
            group = (
                engine.learner if name in engine.learner.__dataclass_fields__ else engine.settings
            )
            if name in group.__dataclass_fields__:
                value = getattr(group, name)
                return value.changed() if name == "policy_kwargs" else value
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        engine = self.__dict__.get("engine")
        if engine is None or name not in engine.learner.values() | engine.settings.values():
            super().__setattr__(name, value)
        elif name in _ADJUSTABLE:
            engine.settings = engine.settings.replace(**{name: value})
        elif is_adjustable(engine.learner, name) or name == "replay":
            engine.use(engine.learner.adjusted(name, value))
            self._unknown -= {name}
            if engine.learning:
                engine.tabulate()
        else:
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )
