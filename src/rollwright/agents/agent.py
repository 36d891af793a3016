"""A learner wired to environments and the loop, behind SB3's methods."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rollwright.agents import loading, saving
from rollwright.agents.policy import Predictor
from rollwright.envs import registry
from rollwright.envs.host.base import EnvSpec, HostEnvs
from rollwright.envs.host.sb3 import find_vec_normalize, is_vec_env
from rollwright.envs.host.seeding import GlobalGenerators
from rollwright.envs.opening import open_envs
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError, StorageError, spell_checked
from rollwright.interop.sb3 import archive, importing
from rollwright.learners.base import Learner, ReplayLearner
from rollwright.logging.logger import Logger, Sink
from rollwright.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings, checked
from rollwright.settings.documenting import ConstructorSignature, documented
from rollwright.settings.hyperparameters import is_adjustable
from rollwright.settings.plain import missing_code
from rollwright.settings.refusals import refuse_learners_own
from rollwright.storage import checkpoint, manifests
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target
from rollwright.storage.trees import from_named, to_named
from rollwright.training.concurrency import Turns, refuse_fork
from rollwright.training.engine import Engine
from rollwright.training.feed import Feed
from rollwright.training.room import require_room
from rollwright.training.trainer import Logging, Session, keep_log_within

_ADJUSTABLE = ("verbose", "tensorboard_log", "stats_window_size")


class Model:
    """Acts, and can be read. The rest of the library reaches its inside through `_engine`."""

    _unknown: frozenset[str] = frozenset()
    """Settings that SB3's file held only as pickles. They have stand-ins, which never train."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._predictor, self._turns = engine, Predictor(engine), Turns()

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Choose an action. This has random draws of its own, so it never changes training.

        Args:
            observation: One, as the environment gave it; or a batch, with one more leading axis.
            state: What the last call returned, or None for a blank memory.
            episode_start: Whether each observation is its episode's first, which clears memory.
            deterministic: Take the likeliest action, and don't explore.
            action_masks: For each observation, a flag for each option: whether it is legal. An
                agent that was trained under masks needs them.

        Returns:
            The action, or a batch of them; and the policy's memory, which is None if it has none.
        """
        refuse_fork()
        self._engine.inputs.require_masks(action_masks, "pass action_masks= to predict")
        return self._predictor(observation, state, episode_start, deterministic, action_masks)

    def get_parameters(self) -> Arrays:
        """Copies of the networks' arrays and the normaliser's, by name."""
        return to_named(self._engine.policy)

    @spell_checked
    def set_parameters(
        self, load_path_or_dict: Mapping[str, Any] | Target, exact_match: bool = True
    ) -> None:
        """Take on other parameters. If they do not fit, nothing changes.

        Args:
            load_path_or_dict: What `get_parameters` gave, or a checkpoint.
            exact_match: Refuse a dictionary that holds only some of the names.
        """
        engine, parameters = self._engine, _parameters_in(load_path_or_dict)
        if not checked("exact_match", exact_match, checks.flag):
            parameters = {**self.get_parameters(), **parameters}
        try:
            policy = from_named(engine.state.policy, parameters)
        except StorageError as error:
            raise SettingError(f"The parameters do not fit this agent. {error}") from None
        for name in (name for name, array in parameters.items() if not np.isfinite(array).all()):
            raise SettingError(f"The parameter {name!r} is not finite.")
        with self._turns.taken():
            engine.put(engine.state._replace(policy=policy))
            if engine.published is not None:
                engine.published = engine.state.policy

    @property
    def networks(self) -> Any:
        """The learner's networks. They take normalised observations."""
        return self._engine.program.networks(self._engine.policy)

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._engine.spaces.observation.space

    @property
    def action_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._engine.spaces.action.space

    @property
    def device(self) -> Any:
        """The JAX device that holds the parameters."""
        return self._engine.device

    @property
    def num_timesteps(self) -> int:
        """Steps taken, summed over the environments."""
        return self._engine.run.num_timesteps

    @property
    def num_episodes(self) -> int:
        """Training episodes finished."""
        return self._engine.run.episodes

    @property
    def ep_info_buffer(self) -> Sequence[dict[str, float]]:
        """The latest `stats_window_size` episodes, with their return `r` and length `l`."""
        return self._engine.run.recent

    @property
    def logger(self) -> Logger:
        """Records values of your own in the log."""
        return self._engine.logger

    # Settings as attributes

    def _settings(self) -> list[Settings]:
        """None until there is an engine."""
        engine = vars(self).get("_engine")
        return [] if engine is None else [engine.learner, engine.settings]

    def _group_with(self, name: str) -> Settings | None:
        groups = [] if name.startswith("_") else self._settings()
        return next((group for group in groups if name in group.values()), None)

    def __getattr__(self, name: str) -> Any:
        if name in self._unknown:
            raise AttributeError(f"SB3's file held {name} only as a pickle.")
        if (group := self._group_with(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        value = getattr(group, name)
        return value.changed() if name == "policy_kwargs" and isinstance(value, Settings) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if (group := self._group_with(name)) is None:
            super().__setattr__(name, value)
            return
        engine = self._engine
        if group is engine.settings and name in _ADJUSTABLE:
            engine.settings = engine.settings.replace(**{name: value})
        elif group is engine.learner and (is_adjustable(group, name) or name == "replay"):
            with self._turns.taken():
                engine.use(engine.learner.adjusted(name, value))
                self._unknown -= {name}
                if engine.learning:
                    engine.tabulate()
        else:
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )

    def __dir__(self) -> list[str]:
        settings = {name for group in self._settings() for name in group.values()}
        return sorted(settings.union(super().__dir__()) - self._unknown)


def _parameters_in(source: Mapping[str, Any] | Target) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    saved = checkpoint.read(source)
    if saved.manifest.get("kind") == archive.KIND:
        raise SettingError(f"{source} is SB3's. Open it with load().")
    return saved.parts.get("policy", {})


class Agent(Model):
    """Runs any `Learner` in any environment. Every agent and regime has its methods.

    Settings read back as attributes, and a numeric hyperparameter may be assigned at any time.

    Args:
        learner: The algorithm: an instance of `rw.Learner` or `rw.ReplayLearner`.
        env: An id, a factory, a compiled environment, a Gymnasium `Env` or `VectorEnv`, or SB3's
            `VecEnv`.
    """

    algorithm: ClassVar[str | None] = None
    """The name in checkpoints and on the command line; None for a user's own learner."""
    _learner_class: ClassVar[type[Learner] | None] = None
    _updates_a_row: ClassVar[int] = 1
    _foreign_log: str | None = None
    """A loaded file's `tensorboard_log` that is not used, until the user has been told so."""
    __signature__ = ConstructorSignature()

    def __init__(self, learner: Learner, env: Any, **settings: Any) -> None:
        if not isinstance(learner, Learner):
            raise SettingError(f"learner must be an instance of rw.Learner, got {learner!r:.60}.")
        refuse_fork()
        refuse_learners_own(learner, AgentSettings.taken_from(settings)[1])
        chosen = AgentSettings(**settings)
        if chosen.seed is None and isinstance(env, VecEnv):
            chosen = chosen.replace(seed=env._next_seed)
        self._seed = loading.seed_for(chosen)
        with GlobalGenerators(chosen.seed):
            envs = self._open(env, chosen.n_envs, chosen.backend, chosen.env_kwargs)
        if chosen.seed is not None:
            envs.spaces.action.space.seed(chosen.seed)  # as in SB3, for scripts that sample it
        engine = Engine(learner, chosen, envs.spaces, self._seed)
        engine.attach(envs)
        if engine.feed is not None:
            engine.feed.shelf.shapes((), envs.n_envs)  # refuses a capacity that cannot fit
        self._adopt(engine, saving.EnvRecord.of(envs))

    def __init_subclass__(cls) -> None:
        if vars(cls).get("algorithm"):
            cls.__doc__ = documented(cls, cls._groups())

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        """Whose fields the constructor takes as keywords."""
        return [AgentSettings]

    def _adopt(self, engine: Engine, env: saving.EnvRecord) -> None:
        Model.__init__(self, engine)
        self._env, self._seed, self._session = env, engine.seed, Session()
        self._generators = GlobalGenerators(engine.settings.seed, 1, engine.run.num_timesteps)

    def __repr__(self) -> str:
        where = f" on {self._env.id}" if self._env.id else ""
        return f"<{type(self).__name__}{where} at step {self.num_timesteps:,}>"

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
        """Train, and return the agent.

        Args:
            total_timesteps: How many more steps to take, rounded up to whole rollouts.
            callback: One from `rw.callbacks` or SB3, a function of `(locals, globals)`, or a list.
            log_interval: Updates between rows of the log; with replay, episodes. -1 takes the
                algorithm's default, and None logs no rows.
            tb_log_name: The run's name within `tensorboard_log`.
            reset_num_timesteps: Count from zero, with new episodes. If not, schedules span the
                earlier steps too.
            progress_bar: Show one in the terminal.
            sinks: Where else the log goes, from `rw.sinks`.
            log_every: Total steps between rows, in place of `log_interval`.
        """
        total = checked("total_timesteps", total_timesteps, checks.count(0, saving.LONGEST_RUN))
        resets = checked("reset_num_timesteps", reset_num_timesteps, checks.flag)
        logging = Logging.of(self._engine.learner, log_interval, log_every, self._updates_a_row)
        with self._turns.taken():
            session, engine = Session(callback, sinks, progress_bar), self._ready()
            if resets:
                self._start_over()
            engine.run.total_timesteps = engine.run.num_timesteps + total
            logging.begin(engine, tb_log_name or type(self).__name__, fresh=resets)
            self._train(session)
        return self

    @spell_checked
    def resume(
        self,
        callback: Any = None,
        *,
        progress_bar: bool | None = None,
        sinks: Sequence[Sink] | None = None,
    ) -> Self:
        """Finish a stopped or loaded `learn`, on its horizon and schedules, and return the agent.

        The arguments are `learn`'s, and what is not given stays as it was in this process. After
        `load`, pass the callbacks and sinks again, and they get their saved state back. Host
        environments then start new episodes. If `learn` has finished, this does nothing.
        """
        session, engine = self._session.continued(callback, sinks, progress_bar), self._engine
        with self._turns.taken():
            if not engine.finished or session.is_owed:
                keep_log_within(self._ready(), type(self).__name__)
                self._train(session)
        return self

    def _train(self, session: Session) -> None:
        engine, run, learner = self._engine, self._engine.run, self._engine.learner
        if run.replay_is_lost and isinstance(learner, ReplayLearner):
            # Gradient steps follow the first row after these.
            rows = max(learner.warm_up_in(run.total_timesteps), learner.batch_size - 1)
            run.refill(rows - self._feed().buffer.offered)
        if self._foreign_log and engine.settings.tensorboard_log is None:
            print(
                f"Not logging to {self._foreign_log!r}, which only the loaded file names. "
                "To log there, pass tensorboard_log= to load().",
                file=sys.stderr,
            )
        self._session, self._foreign_log = session, None
        with self._generators:
            session.run(self, engine, self._conductor(), self._turns)

    def _start_over(self) -> None:
        self._engine.start_over()

    def _conductor(self) -> Any:
        """A regime's own callback."""
        return None

    def _ready(self) -> Engine:
        """The engine, with all that it needs to train."""
        if self._engine.learning:
            raise SettingError("This agent is already training.")
        if missing := list(missing_code(self._settings())):
            raise SettingError(loading.ask_for(missing, "To train on"))
        if self._unknown:
            raise SettingError(
                "SB3's file held some settings only as pickles, which are never opened. To train "
                f"on, pass these to load(): {', '.join(sorted(self._unknown))}."
            )
        self._require_env()
        self._engine.inputs.require_wrapper()
        require_room(self._engine)
        return self._engine

    # Environments

    def get_env(self) -> Any:
        """The training environments as a `VecEnv`, or None if a loaded agent has none."""
        if self._engine.driver is None and not loading.can_rebuild(self._env):
            return None
        return self._require_env()

    @property
    def env(self) -> Any:
        """What `get_env` gives."""
        return self.get_env()

    def get_vec_normalize_env(self) -> Any:
        """SB3's `VecNormalize` around the training environments, or None."""
        return find_vec_normalize(self.get_env())

    @spell_checked
    def set_env(
        self,
        env: Any,
        *,
        n_envs: int | None = None,
        backend: str = "auto",
        env_kwargs: Mapping[str, Any] | None = None,
        reset_optimizer: bool = False,
    ) -> None:
        """Go on in other environments, truncating the open episodes. A callback may call this.

        Args:
            env: Anything that the constructor takes, with the same spaces.
            n_envs: By default, as many as now. With another count, the steps since the last
                update cannot join the next rollout.
            backend: As in the constructor.
            env_kwargs: As in the constructor.
            reset_optimizer: Start the optimisers anew. The networks and any replay always stay.
        """
        resets = checked("reset_optimizer", reset_optimizer, checks.flag)
        if env is None:
            raise SettingError("set_env needs an environment, got None.")
        asked: dict[str, Any] = {"n_envs": n_envs, "backend": backend, "env_kwargs": env_kwargs}
        with self._turns.taken(), self._generators:
            self._move_to(env, AgentSettings(**asked))
            if resets:
                self._engine.reset_optimizer()
            if self._engine.learning:
                self._engine.inputs.require_wrapper()

    def close(self) -> None:
        """Close the training environments."""
        if self._engine.driver is not None:
            self._engine.driver.envs.close()

    @property
    def n_envs(self) -> int:
        """How many environments it trains in."""
        return self._env.n_envs

    @property
    def backend(self) -> str:
        """What runs the environments: never "auto"."""
        return self._current_env.backend

    @property
    def protocol(self) -> str | None:
        """For an Atari id, "classic" or "dopamine"."""
        record = self._env
        if record.id is None or record.backend == "envpool":
            return None
        return registry.protocol_of(record.id, record.env_kwargs)

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> HostEnvs:
        return open_envs(env, n_envs, backend, env_kwargs)

    def _stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> EnvSpec:
        """What to play in outside training, when asked for `env`, or with None for its own."""
        return EnvSpec(self._require_env() if env is None else env, dict(env_kwargs))

    def _unless_own(self, env: Any) -> Any:
        """None for the id that it trains on, if that alone would lose arguments or attributes."""
        if not (isinstance(env, str) and env == self._env.id):
            return env
        if not ((record := self._current_env).env_kwargs or record.attributes):
            return env
        if self._engine.driver is None:
            loading.require_few(record)
            self._reopen(env, {})  # naming the id vouches for its arguments, as in `load`
        return None

    @property
    def _current_env(self) -> saving.EnvRecord:
        """Attributes, and with them the backend, may have changed since `_env` was recorded."""
        driver = self._engine.driver
        return self._env if driver is None else saving.EnvRecord.of(driver.envs)

    def _require_env(self) -> Any:
        if self._engine.driver is None:
            with GlobalGenerators(self._engine.settings.seed):  # as when they were first made
                self._go_on_in(loading.rebuild(self._env, self._open))
        envs = self._engine.attached.envs
        return envs.given if is_vec_env(envs.given) else VecEnv(envs)

    def _move_to(self, env: Any, asked: AgentSettings) -> None:
        given = {"backend": asked.backend, "env_kwargs": asked.env_kwargs} | asked.changed()
        envs, engine = loading.open_instead(self._env, env, given, self._open), self._engine
        assert envs is not None
        engine.attach(envs)
        engine.settings = engine.settings.replace(env_kwargs=asked.env_kwargs)
        self._env = saving.EnvRecord.of(envs)

    def _go_on_in(self, envs: HostEnvs) -> None:
        record = saving.EnvRecord.of(envs)
        self._engine.attach(envs, same_task=record.compiled_class == self._env.compiled_class)
        self._env = record

    # Files

    @spell_checked
    def save(self, path: Target, *, replay: bool = False) -> None:
        """Write a checkpoint, to predict and resume from. Any thread may, also during `learn`.

        Args:
            path: A file's name, which gets `.zip` if it has no suffix; or an open binary file.
            replay: Put any replay in too, so that training goes on exactly.
        """
        with self._turns.taken():
            checkpoint.write(
                path, self.to_checkpoint(replay=checked("replay", replay, checks.flag))
            )

    @classmethod
    def load(cls, path: Target, env: Any = None, **settings: Any) -> Self:
        """`rw.load`, for a checkpoint of this class alone; or for SB3's zip of it."""
        with checkpoint.opened(path) as saved:
            return cls.from_checkpoint(saved, path, env, settings)

    def to_checkpoint(self, *, replay: bool) -> Checkpoint:
        companions, env = self._session.companion_states(), self._current_env
        saved = saving.pack(self.algorithm, self._engine, env, companions, replay=replay)
        saved.manifest["unknown"] = sorted(self._unknown)
        return saved

    @classmethod
    def from_checkpoint(
        cls, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]
    ) -> Self:
        refuse_fork()
        loading.require_kind(saved, path, cls.algorithm)
        agent = cls.__new__(cls)
        is_sb3, settings = saved.manifest["kind"] == archive.KIND, loading.flattened(settings)
        (agent._import if is_sb3 else agent._load)(saved, path, env, settings)
        if "tensorboard_log" not in settings and agent.tensorboard_log is None:
            named = saved.manifest["data" if is_sb3 else "agent"].get("tensorboard_log")
            agent._foreign_log = named if isinstance(named, str) else None
        return agent

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        self._unpack(saved, path, self._learner_class, settings)
        self._reopen(env, settings)

    def _import(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        assert self._learner_class is not None
        settings.pop("with_replay", None)  # SB3's zip never holds one
        with checkpoint.interpreting(path):
            record = saving.EnvRecord(None, {}, "gymnasium", saved.manifest["data"]["n_envs"], None)
        envs = loading.open_instead(record, env, settings, self._open)
        engine, unknown = importing.restore(saved, path, self._learner_class, envs, settings)
        self._adopt(engine, record)
        self._unknown = frozenset(unknown)
        if envs is not None:
            self._go_on_in(envs)

    def _unpack(self, saved: Checkpoint, path: Target, kind: Any, settings: dict[str, Any]) -> None:
        self._adopt(*loading.restore(saved, path, kind, settings))
        with checkpoint.interpreting(path):
            states, unknown = saved.manifest["companions"], saved.manifest["unknown"]
            self._session.states = manifests.typed(states, dict, "companions")
            self._unknown = frozenset(manifests.typed(unknown, list[str], "unknown")) - {*settings}

    def _reopen(self, env: Any, settings: dict[str, Any]) -> None:
        with GlobalGenerators(self._engine.settings.seed):
            if (envs := loading.open_instead(self._env, env, settings, self._open)) is not None:
                self._go_on_in(envs)

    # Replay

    @property
    def replay_buffer(self) -> Buffer | None:
        """The replay, up to the latest step; or None for an on-policy agent. It may be assigned."""
        return None if self._engine.feed is None else self._feed().buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Buffer) -> None:
        with self._turns.taken():
            self._feed().swap(buffer)

    @spell_checked
    def save_replay_buffer(self, path: Target) -> None:
        """Write the replay to a file of its own."""
        with self._turns.taken():
            self._feed().buffer.save(path)

    @spell_checked
    def load_replay_buffer(self, path: Target) -> None:
        """Replace the replay with a saved one, or a checkpoint's, under this agent's settings."""
        with self._turns.taken():
            loading.restore_replay(path, self._engine, self._feed())

    def _feed(self) -> Feed:
        if self._engine.feed is None:
            raise SettingError(f"{type(self).__name__} is on-policy: it has no replay.")
        with self._turns.taken():
            self._engine.flush()
        return self._engine.feed


Agent.__doc__ = documented(Agent, Agent._groups())
