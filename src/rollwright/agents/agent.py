"""A learner wired to environments and the loop, behind SB3's methods."""

import contextlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rollwright import registry
from rollwright.agents import copying, loading, overrides, saving
from rollwright.agents.attributes import SettingsAsAttributes
from rollwright.agents.keywords import refuse_learners_own, seed_for
from rollwright.agents.policy import Predictor, PurePolicy, deterministic_policy
from rollwright.agents.policy_view import PolicyView
from rollwright.envs.base import EnvBatch
from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.host.seeding import GlobalGenerators
from rollwright.envs.opening import EnvSpec, open_envs
from rollwright.envs.registry import protocol_of
from rollwright.envs.vec_env import VecEnv, vec_env_of
from rollwright.errors import SettingError, StorageError, spell_checked
from rollwright.learners.base import Learner
from rollwright.logging.logger import Logger, Sink
from rollwright.maths.layout import Spaces
from rollwright.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import ConstructorSignature, Docstring, Settings, checked
from rollwright.settings.plain import holds_code, missing_code
from rollwright.settings.schedules import Schedule
from rollwright.storage import checkpoint
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target
from rollwright.storage.trees import from_named, to_named
from rollwright.training.concurrency import Turns, refuse_fork
from rollwright.training.engine import Engine
from rollwright.training.executors import Executor
from rollwright.training.frozen import Frozen
from rollwright.training.functions import Policy
from rollwright.training.host.actor import LearnerActor
from rollwright.training.inputs import Inputs
from rollwright.training.progress import LONGEST_RUN
from rollwright.training.trainer import Logging, Trainer, keep_log_within
from rollwright.transition import Transition


class Agent(SettingsAsAttributes):
    """Runs any `Learner` in any environment. Every agent and regime has its methods.

    Settings read back as attributes, and a numeric hyperparameter may be assigned at any time.

    Args:
        learner: The algorithm: an instance of `rw.Learner` or `rw.ReplayLearner`.
        env: An id, a factory, a compiled environment, a Gymnasium `Env` or `VectorEnv`, or SB3's
            `VecEnv`.
    """

    algorithm: ClassVar[str | None] = None
    """The name in checkpoints and on the command line; None for `rw.Agent` itself."""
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
        self._seed = seed_for(chosen)
        with GlobalGenerators(chosen.seed):
            envs = self._open(env, chosen.n_envs, chosen.backend, chosen.env_kwargs)
        if chosen.seed is not None:
            envs.spaces.action.space.seed(chosen.seed)  # as in SB3, for scripts that sample it
        engine = Engine.new(learner, chosen, envs, self._seed)
        self._adopt(engine, saving.EnvRecord.of(envs))

    def __init_subclass__(cls) -> None:
        if vars(cls).get("algorithm"):
            cls.__doc__ = Docstring(cls.__doc__ or "")

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        """Whose fields the constructor takes as keywords."""
        return [AgentSettings]

    def _adopt(self, engine: Engine, env: saving.EnvRecord) -> None:
        self._engine, self._predictor, self._turns = engine, Predictor(engine), Turns()
        self._env, self._seed, self._trainer = env, engine.seed, Trainer(engine)
        self._generators = GlobalGenerators(engine.settings.seed, 1, engine.run.num_timesteps)
        self._policy_view = PolicyView(self)
        self._refuse_unread_overrides()

    def __repr__(self) -> str:
        where = f" on {self._env.env_id}" if self._env.env_id else ""
        return f"<{type(self).__name__}{where} at step {self.num_timesteps:,}>"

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

    @property
    def policy(self) -> PolicyView:
        """The policy, to ask for values, Q-values and distributions, or to save alone."""
        return self._policy_view

    def freeze(self, policy_state: Policy | None = None, *, deterministic: bool = False) -> Frozen:
        """A copy of the policy that later training leaves alone, to evaluate or to play against.

        Args:
            policy_state: An earlier value of `policy_state`, in place of the present one.
            deterministic: Whether the copy always takes its likeliest action.
        """
        return Frozen(self._engine, policy_state, deterministic=deterministic)

    def deterministic_policy(self) -> tuple[PurePolicy, Any]:
        """`predict(deterministic=True)` as a pure JAX function, and one blank memory for it.

        The function takes batches of `(observation, action_masks, memory)` and returns a
        `Decision`, whose actions are not yet clipped. It applies the agent's own normaliser, but
        not a wrapper's statistics, which are in `inputs`.
        """
        return deterministic_policy(self._engine)

    def host_actor(self, n_envs: int, seed: int, *, deterministic: bool) -> LearnerActor:
        """The policy, with a memory and random draws of its own, for a batch of environments."""
        return self._engine.actor(n_envs, seed, deterministic=deterministic)

    @property
    def inputs(self) -> Inputs:
        """Whether it was trained under action masks, and under a wrapper that normalises."""
        return self._engine.inputs

    # Parameters

    def get_learner(self) -> Learner:
        """The learner, with its present hyperparameters."""
        return self._engine.learner

    def get_settings(self) -> AgentSettings:
        """The settings that every agent has, as they were asked for: `backend` may be "auto"."""
        return self._engine.settings

    @property
    def policy_state(self) -> Policy:
        """The arrays of the `networks` and of the `normalizer`, as a pytree that never changes."""
        return self._engine.policy

    def get_parameters(self) -> Arrays:
        """Copies of the networks' arrays and the normaliser's, by name."""
        return to_named(self._engine.policy)

    @spell_checked
    def set_parameters(
        self,
        load_path_or_dict: Mapping[str, Any] | Target,
        exact_match: bool = True,
        device: Any = "auto",
    ) -> None:
        """Take on other parameters. If they do not fit, nothing changes.

        Args:
            load_path_or_dict: What `get_parameters` gave, or a checkpoint.
            exact_match: Refuse a dictionary that holds only some of the names.
            device: As in SB3, where a file is read to. The parameters stay on the agent's device.
        """
        engine, parameters = self._engine, _parameters_in(load_path_or_dict)
        if not checked("exact_match", exact_match, checks.flag):
            parameters = {**self.get_parameters(), **parameters}
        try:
            policy = from_named(engine.state.policy, parameters)
        except StorageError as error:
            raise SettingError(f"The parameters do not fit this agent. {error}") from None
        for name, array in parameters.items():
            if not np.isfinite(array).all():
                raise SettingError(f"The parameter {name!r} is not finite.")
        with self._turns.taken():
            engine.put(engine.state._replace(policy=policy))
            if engine.eval_policy is not None:
                engine.eval_policy = engine.state.policy

    @property
    def networks(self) -> Any:
        """The learner's networks. They take normalised observations."""
        return self._engine.functions.networks(self._engine.policy)

    # What it is, and how far it has come

    @property
    def spaces(self) -> Spaces:
        """The `observation` and `action` spaces, as the library lays them out in arrays."""
        return self._engine.spaces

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
    def total_timesteps(self) -> int:
        """The step at which the latest `learn` ends. It may be assigned."""
        return self._engine.run.total_timesteps

    @total_timesteps.setter
    def total_timesteps(self, total: int) -> None:
        total = checked("total_timesteps", total, checks.count(0, LONGEST_RUN))
        with self._turns.taken():
            self._engine.run.total_timesteps = total
            if self._engine.learning:
                self._engine.tabulate()

    @property
    def progress_remaining(self) -> float:
        """What schedules are given: 1 at the first step, and 0 at `total_timesteps`."""
        return float(self._engine.run.remaining_at(self.num_timesteps))

    @property
    def exploration_rate(self) -> float:
        """ε now, if the learner has such a step, as DQN does. Assigning it ends its schedule."""
        if self._group_with("exploration_rate") is not None:
            raise AttributeError  # which leaves a user's hyperparameter to `__getattr__`
        return _exploration_rate(self._engine.learner, self.progress_remaining)

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        learner, rate = self._engine.learner, checked("exploration_rate", rate, checks.number(0, 1))
        ends = {"exploration_initial_eps": rate, "exploration_final_eps": rate}
        if not ends.keys() <= learner.values().keys() or not all(
            np.isclose(_exploration_rate(learner.with_traced(**ends), remaining), rate)
            for remaining in (self.progress_remaining, 0.0)
        ):
            raise SettingError(
                f"{type(learner).__name__} explores in a way of its own, which exploration_rate "
                "does not set. Assign the hyperparameters that it reads."
            )
        self.exploration_initial_eps = self.exploration_final_eps = rate

    @property
    def is_finished(self) -> bool:
        """Whether the latest `learn` has taken every step and every update."""
        return self._engine.finished

    @property
    def num_rollouts(self) -> int:
        """Rollouts that the latest `learn` has finished and learned from."""
        return self._engine.run.iterations

    @property
    def rollout_length(self) -> int:
        """Steps of each environment between updates."""
        return self._engine.learner.rollout_length

    @property
    def rollout_step(self) -> int:
        """Steps of each environment since the last update."""
        return self._engine.cursor

    @property
    def pretraining_steps(self) -> int:
        """Gradient steps taken on the replay alone, before the first step of an environment."""
        return self._engine.run.pretraining_steps

    @property
    def total_pretraining_steps(self) -> int:
        """How many such steps the learner asks for."""
        return sum(phase.steps for phase in self._engine.strategy.phases)

    @property
    def base_seed(self) -> int:
        """The seed of every random draw: `seed`, or if that is None, the one that was drawn."""
        return self._seed

    def set_random_seed(self, seed: int | None = None) -> None:
        """Take every later draw from this seed, starting with new episodes. None does nothing."""
        if seed is not None:
            with self._turns.taken():
                self._engine.reseed(seed)
                self._seed = self._engine.seed
                self._generators = GlobalGenerators(self._seed, 1, self.num_timesteps)
                self.action_space.seed(self._seed)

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

    def set_logger(self, logger: Any) -> None:
        """From now on, log to the outputs of this logger, which `configure` made."""
        self._engine.logger.adopt(logger)

    def dump_logs(self) -> None:
        """Write a row of the log now."""
        self._trainer.dump_logs()

    def last_step(self) -> Transition:
        """For a callback: the latest step of every environment, with raw observations."""
        return self._engine.attached.last_step()[0]

    def last_rollout(self) -> Transition:
        """For a callback: the raw rollout of an update that has only just been taken."""
        return self._engine.last_rollout()

    def last_samples(self) -> Arrays:
        """The per-sample arrays among the metrics of the latest update, such as `advantages`."""
        return self._engine.last_samples()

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
        total = checked("total_timesteps", total_timesteps, checks.count(0, LONGEST_RUN))
        resets = checked("reset_num_timesteps", reset_num_timesteps, checks.flag)
        logging = Logging.of(self._engine.learner, log_interval, log_every)
        with self._turns.taken():
            trainer, engine = Trainer(self._engine, callback, sinks, progress_bar), self._ready()
            if resets:
                self._start_over()
            engine.run.total_timesteps = engine.run.num_timesteps + total
            logging.begin(engine, tb_log_name or self._log_name, fresh=resets)
            self._train(trainer)
        return self

    @spell_checked
    def resume(
        self,
        callback: Any = None,
        *,
        progress_bar: bool | None = None,
        sinks: Sequence[Sink] | None = None,
        total_timesteps: int | None = None,
    ) -> Self:
        """Finish a stopped or loaded `learn`, on its horizon and schedules, and return the agent.

        The arguments are `learn`'s, and what is not given stays as it was in this process. After
        `load`, pass the callbacks and sinks again, and they get their saved state back. Host
        environments then start new episodes. If `learn` has finished, this does nothing, unless
        `total_timesteps` moves its end to a later step, which schedules then span.
        """
        trainer, engine = self._trainer.continued(callback, sinks, progress_bar), self._engine
        with self._turns.taken():
            if total_timesteps is not None:
                self.total_timesteps = total_timesteps
            if not engine.finished or trainer.is_owed:
                keep_log_within(self._ready(), self._log_name)
                self._train(trainer)
        return self

    @spell_checked
    def train(self, gradient_steps: int = 1, batch_size: int | None = None) -> None:
        """Take gradient steps on the replay as it is, with no steps of an environment.

        A `batch_size` holds for these steps alone.
        """
        count, engine = checked("gradient_steps", gradient_steps, checks.count(0)), self._engine
        with self._turns.taken(), contextlib.ExitStack() as stack:
            if batch_size is not None and self.has_replay:
                stack.callback(engine.adjust, engine.learner)
                engine.adjust(engine.learner.adjusted("batch_size", batch_size))
            engine.train_on_replay(count)

    def take_turn(self, start: int, stop: int, total: int, sinks: Sequence[Sink] = ()) -> None:
        """Train within another agent's `learn`, as a regime's second player does.

        It counts from step `start` to `stop`, with schedules that end at `total`. It calls no
        callbacks, and leaves signals to the `learn` around it.
        """
        with self._turns.taken():
            engine = self._engine
            engine.run.num_timesteps, engine.run.total_timesteps = start, total
            engine.refill()
            Trainer(engine, sinks=sinks).run_until(stop)

    def use_executor(self, executor: Executor) -> None:
        """Have this make its compiled calls, so that several agents can share each call."""
        self._engine.executor = executor

    def memory_needed(self) -> int:
        """The bytes of its parameters, optimisers, rollout and any replay, when that is full."""
        return self._engine.nbytes

    def _train(self, trainer: Trainer) -> None:
        engine = self._engine
        engine.refill()
        if self._foreign_log and engine.settings.tensorboard_log is None:
            print(
                f"Not logging to {self._foreign_log!r}, which only the loaded file names. "
                "To log there, pass tensorboard_log= to load().",
                file=sys.stderr,
            )
        self._trainer, self._foreign_log = trainer, None
        with self._generators:
            trainer.run(self, self._regime_callback(), self._turns)

    @property
    def _log_name(self) -> str:
        """That of its class; or of its learner's, if that is all that sets it apart."""
        return type(self.get_learner() if type(self) is Agent else self).__name__

    def _start_over(self) -> None:
        self._engine.start_over()

    def _regime_callback(self) -> Any:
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
        self._engine.require_ready()
        return self._engine

    # Environments

    def get_env(self) -> Any:
        """The training environments as a `VecEnv`, or None if a loaded agent has none."""
        if self._engine.driver is None and not loading.can_rebuild(self._env):
            return None
        return self._require_env()

    @property
    def training_envs(self) -> EnvBatch | None:
        """The batch that `get_env` wraps; None while a loaded agent has not opened its own."""
        return None if self._engine.driver is None else self._engine.driver.envs

    def require_envs(self) -> EnvBatch:
        """The same, which a loaded agent opens now; or an error, if it cannot."""
        self._require_env()
        return self._engine.attached.envs

    @property
    def env(self) -> Any:
        """What `get_env` gives. Assigning it calls `set_env`."""
        return self.get_env()

    @env.setter
    def env(self, env: Any) -> None:
        self.set_env(env)

    def get_vec_normalize_env(self) -> Any:
        """SB3's `VecNormalize` around the training environments, or None."""
        return find_vec_normalize(self.get_env())

    @spell_checked
    def set_env(
        self,
        env: Any,
        force_reset: bool = True,
        *,
        n_envs: int | None = None,
        backend: str = "auto",
        env_kwargs: Mapping[str, Any] | None = None,
        reset_optimizer: bool = False,
    ) -> None:
        """Go on in other environments, truncating the open episodes. A callback may call this.

        Args:
            env: Anything that the constructor takes, with the same spaces.
            force_reset: As in SB3. It may be False for the training environments themselves,
                whose episodes then go on.
            n_envs: By default, as many as now. With another count, the steps since the last
                update cannot join the next rollout.
            backend: As in the constructor.
            env_kwargs: As in the constructor.
            reset_optimizer: Start the optimisers anew. The networks and any replay always stay.
        """
        resets = checked("reset_optimizer", reset_optimizer, checks.flag)
        if env is None:
            raise SettingError("set_env needs an environment, got None.")
        asked = AgentSettings(n_envs=n_envs, backend=backend, env_kwargs=env_kwargs)  # type: ignore[arg-type]
        moves = checked("force_reset", force_reset, checks.flag)
        if not moves and (asked.changed() or env is not self.get_env()):
            raise SettingError("Other environments always start new episodes: drop force_reset.")
        with self._turns.taken(), self._generators:
            if moves:
                self._move_to(env, asked)
            if resets:
                self._engine.reset_optimizer()
            if self._engine.learning:
                self._engine.inputs.require_wrapper()

    def use_envs(self, envs: EnvBatch, *, same_task: bool = False) -> None:
        """`set_env`, for a batch that is open. In the `same_task`, loaded episodes go on."""
        with self._turns.taken():
            record = saving.EnvRecord.of(envs)
            self._engine.attach(envs, same_task=same_task)
            self._env = record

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
        if record.env_id is None or record.backend == "envpool":
            return None
        return protocol_of(record.env_id, record.env_kwargs)

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> EnvBatch:
        return open_envs(env, n_envs, backend, env_kwargs)

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        """What to play in outside training, when asked for `env`, or with None for its own."""
        return EnvSpec(self._require_env() if env is None else env, dict(env_kwargs))

    def is_own_id(self, env: Any) -> bool:
        """Whether this is the id that it trains on, which alone would lose arguments or attributes.

        A loaded agent then opens its environments, since naming the id vouches for them.
        """
        if not (isinstance(env, str) and env == self._env.env_id):
            return False
        if not ((record := self._current_env).env_kwargs or record.attributes):
            return False
        if self._engine.driver is None:
            loading.require_few(record)
            self._reopen(env, {})
        return True

    @property
    def _current_env(self) -> saving.EnvRecord:
        """Attributes, and with them the backend, may have changed since `_env` was recorded."""
        driver = self._engine.driver
        return self._env if driver is None else saving.EnvRecord.of(driver.envs)

    def _require_env(self) -> Any:
        if self._engine.driver is None:
            with GlobalGenerators(self._engine.settings.seed):  # as when they were first made
                self._go_on_in(loading.rebuild(self._env, {}, self._open))
        return vec_env_of(self._engine.attached.envs)

    def _move_to(self, env: Any, asked: AgentSettings) -> None:
        given = {"backend": asked.backend, "env_kwargs": asked.env_kwargs} | asked.changed()
        envs, engine = loading.open_instead(self._env, env, given, self._open), self._engine
        assert envs is not None
        engine.attach(envs)
        engine.settings = engine.settings.replace(env_kwargs=asked.env_kwargs)
        self._env = saving.EnvRecord.of(envs)

    def _go_on_in(self, envs: EnvBatch) -> None:
        is_same = saving.compiled_class(envs) == self._env.compiled_class
        self.use_envs(envs, same_task=is_same)

    # Files

    @spell_checked
    def save(
        self,
        path: Target,
        exclude: Sequence[str] | None = None,
        include: Sequence[str] | None = None,
        *,
        replay: bool = False,
    ) -> None:
        """Write a checkpoint, to predict and resume from. Any thread may, also during `learn`.

        Args:
            path: A file's name, which gets `.zip` if it has no suffix; or an open binary file.
            exclude: As in SB3, for what cannot be pickled. No such attribute is saved anyway.
            include: As in SB3. `["replay_buffer"]` means `replay=True`.
            replay: Put any replay in too, so that training goes on exactly.
        """
        left_out, added = (
            {*checked(name, list(names or ()), checks.names)}
            for name, names in (("exclude", exclude), ("include", include))
        )
        kept = {name for name in left_out - added if self._group_with(name) is not None}
        for name in kept | added - {"replay_buffer"}:
            if name not in kept or not holds_code(getattr(self, name)):
                raise SettingError(
                    f"{name} cannot be {'excluded' if name in kept else 'included'}: a checkpoint "
                    "holds every setting, and no code, environment or attribute of yours."
                )
        replay = checked("replay", replay, checks.flag) or "replay_buffer" in added
        with self._turns.taken():
            checkpoint.write(path, self.to_checkpoint(replay=replay))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An agent that trains on as this one would, with its own replay and environments."""
        return copying.duplicate(self, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return copying.unpickled, (copying.pickled(self),)

    def _users_attributes(self) -> dict[str, Any]:
        ours = ("_engine", "_predictor", "_turns", "_env", "_seed", "_trainer", "_generators")
        return {k: v for k, v in vars(self).items() if k not in (*ours, "_policy_view")}

    @classmethod
    def load(cls, path: Target, env: Any = None, **settings: Any) -> Self:
        """`rw.load`, for a checkpoint of this class alone; or for SB3's zip of it."""
        with loading.opened(path) as saved:
            return cls.from_checkpoint(saved, path, env, settings)

    def to_checkpoint(self, *, replay: bool = False) -> Checkpoint:
        """What `save` writes, to put within the checkpoint of something that holds this agent."""
        companions, env = self._trainer.companion_states(), self._current_env
        return saving.pack(type(self), self._engine, env, companions, self._unknown, replay=replay)

    @classmethod
    def from_checkpoint(
        cls, saved: Checkpoint, path: Target, env: Any, settings: Mapping[str, Any]
    ) -> Self:
        """Undo `to_checkpoint`. The rest is as for `load`; `path` only names it in errors."""
        refuse_fork()
        loading.require_class(saved, path, cls)
        agent = cls.__new__(cls)
        is_sb3, settings = saved.manifest["kind"] == checkpoint.SB3, overrides.flattened(settings)
        (agent._import if is_sb3 else agent._load)(saved, path, env, settings)
        if "tensorboard_log" not in settings and agent.tensorboard_log is None:
            named = saved.manifest["data" if is_sb3 else "agent"].get("tensorboard_log")
            agent._foreign_log = named if isinstance(named, str) else None
        return agent

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        asked = self._learner_asked(settings)
        self._unpack(saved, path, loading.learner_class_for(saved, path, asked), asked, settings)
        self._reopen(env, settings)

    def _learner_asked(self, settings: dict[str, Any]) -> Any:
        """Take any `learner=` out of the keywords of `load`."""
        asked = settings.pop("learner", None)
        if asked is not None and self.algorithm is not None:
            kind = registry.learner_class(asked)
            if registry.name_of(kind) != self.algorithm:
                raise SettingError(
                    f"{type(self).__name__} has a learner of its own. For {kind.__name__}, write "
                    f"rw.load(path, learner={kind.__name__})."
                )
        return asked

    def _import(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        asked = self._learner_asked(settings) or self.algorithm or saved.manifest["algorithm"]
        if isinstance(asked, Learner):
            raise SettingError("SB3's file has its own hyperparameters: pass the learner's class.")
        settings.pop("with_replay", None)  # SB3's zip never holds one
        with checkpoint.interpreting(path):
            record = saving.EnvRecord(None, {}, "gymnasium", saved.manifest["data"]["n_envs"], None)
        envs = loading.open_instead(record, env, settings, self._open)
        restore = pkgutil.resolve_name(registry.IMPORTER).restore
        engine, unknown = restore(saved, path, registry.learner_class(asked), envs, settings)
        self._adopt(engine, record)
        self._unknown = frozenset(unknown)
        self._settle_in(envs, settings)

    def _unpack(
        self,
        saved: Checkpoint,
        path: Target,
        kind: type[Learner],
        asked: Any,
        settings: dict[str, Any],
    ) -> None:
        self._adopt(*loading.restore(saved, path, kind, asked, settings))
        self._trainer.states = saved.manifest["companions"]
        self._unknown = frozenset(saved.manifest["unknown"]) - {*settings}

    def _reopen(self, env: Any, settings: dict[str, Any]) -> None:
        with GlobalGenerators(self._engine.settings.seed):
            self._settle_in(loading.open_instead(self._env, env, settings, self._open), settings)

    def _settle_in(self, envs: EnvBatch | None, settings: dict[str, Any]) -> None:
        """Take on any environments and demonstrations that `load` was given."""
        if envs is not None:
            self._go_on_in(envs)
        if self.has_replay and (demonstrations := settings.get("demonstrations")) is not None:
            self._engine.take_demonstrations(demonstrations)
        self._engine.take_datasets(settings)

    # Replay

    @property
    def has_replay(self) -> bool:
        """Whether it learns from a replay, and not from its latest rollout."""
        return self._engine.strategy.off_policy

    @property
    def replay_buffer(self) -> Buffer | None:
        """The replay, up to the latest step; or None for an on-policy agent. It may be assigned."""
        with self._turns.taken():
            return self._engine.buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Buffer) -> None:
        with self._turns.taken():
            self._engine.buffer = buffer

    @spell_checked
    def save_replay_buffer(self, path: Target) -> None:
        """Write the replay to a file of its own."""
        with self._turns.taken():
            self._engine.require_buffer().save(path)

    @spell_checked
    def load_replay_buffer(self, path: Target, truncate_last_traj: bool = True) -> None:
        """Replace the replay with a saved one, or a checkpoint's, under this agent's settings."""
        if not checked("truncate_last_traj", truncate_last_traj, checks.flag):
            raise SettingError(
                "A loaded replay's last episodes are always cut. To go on with them, save the "
                "agent with replay=True."
            )
        with self._turns.taken():
            self._engine.load_replay(path)


Agent.__doc__ = Docstring(Agent.__doc__)


def _exploration_rate(learner: Any, remaining: float) -> float:
    values = learner.values().items()
    now = {name: value(remaining) for name, value in values if isinstance(value, Schedule)}
    return float(learner.with_traced(**now).exploration_rate(np.float64(1 - remaining)))


def _parameters_in(source: Mapping[str, Any] | Target) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    saved = checkpoint.read(source)
    if saved.manifest.get("kind") == checkpoint.SB3:
        raise SettingError(f"{source} is SB3's. Open it with load().")
    return saved.parts.get("policy", {})
