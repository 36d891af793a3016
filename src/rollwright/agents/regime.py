"""The base of regimes: an agent that wraps its environments, and steps in between chunks."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rollwright import registry
from rollwright.agents import loading, overrides, saving
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import agent_class
from rollwright.agents.keywords import build_learner, refuse_unknown, setting_groups
from rollwright.envs.base import EnvBatch
from rollwright.envs.opening import EnvSpec, can_copy, open_envs
from rollwright.errors import SettingError
from rollwright.learners.base import Learner
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings
from rollwright.settings.plain import from_plain, refuse_misplaced, to_plain
from rollwright.settings.regimes import RegimeSettings
from rollwright.storage import manifests
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting
from rollwright.training.callbacks import NEVER, PeriodicCallback
from rollwright.training.engine import Engine
from rollwright.training.functions import Policy
from rollwright.training.inputs import Inputs
from rollwright.training.progress import has_just_passed, steps_to_next


class Regime(Agent):
    """Trains any `learner=` against another player, or over many tasks.

    It takes the keywords of its own settings, of its learner, and of every agent. `policy` may be
    None, for the learner's default or for a learner that builds its own networks.
    """

    settings_class: ClassVar[type[RegimeSettings]] = RegimeSettings
    """Declares the regime's own settings."""
    regime_settings: Any
    """Their values."""
    env_source: EnvSpec
    """What the user gave as the environment."""
    _takes_more = True
    _served_at = 0

    def __init__(self, policy: str | type | None, env: Any, **settings: Any) -> None:
        if "algorithm" in settings:
            raise SettingError(f"{type(self).__name__} calls its algorithm learner=.")
        own, rest = self.settings_class.taken_from(settings)
        chosen = self.settings_class(**own)
        self.regime_settings = chosen.replace(learner=name_or_class(chosen.learner))
        learner, rest = build_learner(self._who, chosen.learner, policy, rest, [type(chosen)])
        self.require_learner(learner)
        super().__init__(learner, env, **rest)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        try:  # or the first save would find out, after training
            inspect.signature(cls.state).bind("self", "saved", replay=False)
            inspect.signature(cls.restore).bind("self", "state", "saved", "given")
        except TypeError:
            raise SettingError(
                f"{cls.__name__} is a regime, so write state(self, saved, *, replay) and "
                "restore(self, state, saved, given)."
            ) from None

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        return [cls.settings_class, *super()._groups()]

    @property
    def _who(self) -> str:
        learner = self.regime_settings.learner
        return f"{type(self).__name__} with learner={getattr(learner, '__name__', repr(learner))}"

    def _settings(self) -> list[Settings]:
        return [*filter(None, [vars(self).get("regime_settings")]), *super()._settings()]

    def _users_attributes(self) -> dict[str, Any]:
        return {}  # they cannot be told from its own, which `restore` sets

    # What a regime writes

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        """The environments that the learner trains in, made from those that the user gave."""
        return open_envs(source.env, n_envs, backend, source.env_kwargs)

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        source = self.source_for(env, env_kwargs)
        is_open = self.training_envs is not None
        if is_open and source.env is self.env_source.env and not can_copy(source.env):
            self.envs.driven_by = None  # that very object is played in, so its episode is over
        return source

    def require_learner(self, learner: Learner) -> None:
        """Refuse a learner that the regime cannot train, saying why."""

    def update_envs(self) -> None:
        """Bring the environments up to date with the regime's state. It may be called often."""

    def due_in(self) -> int:
        """How many steps of each environment may pass before `between_chunks` is needed."""
        return NEVER

    def between_chunks(self) -> None:
        """Called after every chunk of steps, before the user's callbacks."""

    def on_training_start(self) -> None:
        """Called as `learn` or `resume` begins."""

    def on_start_over(self) -> None:
        """Called when `learn` has set the count of steps back to zero."""

    def on_set_env(self) -> None:
        """Called when `set_env` has put other environments in place."""

    def state(self, saved: Checkpoint, *, replay: bool) -> dict[str, Any]:
        """Add any arrays to a checkpoint's `parts`, and return the rest as plain data."""
        return {}

    def restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        """Take those back, in place of `__init__`. `given` has the keywords of `load`."""

    @staticmethod
    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        """Saved settings, with a `Missing` for any path: only the user says which to open."""
        return values

    # What a regime may call

    def steps_to(self, period: int) -> int:
        """Steps of each environment until the next multiple of `period` total steps."""
        return steps_to_next(self.num_timesteps, period, self.n_envs) if period else NEVER

    def has_passed(self, period: int) -> bool:
        """Whether the latest step was the first at or after such a multiple."""
        return bool(period) and has_just_passed(self.num_timesteps, period, self.n_envs)

    def generator(self, purpose: int) -> np.random.Generator:
        """Random draws that follow from the seed and the step, so that a resume repeats them."""
        seed = derived_seed(self._seed, Stream.REGIME, self._engine.snapshot().step_count)
        return np.random.default_rng([seed, purpose])

    def source_for(self, env: Any, env_kwargs: Mapping[str, Any]) -> EnvSpec:
        """`env`; or for None what the user gave, with some of its arguments replaced."""
        if env is not None:
            return EnvSpec(env, dict(env_kwargs))
        self._require_env()
        return EnvSpec(self.env_source.env, {**self.env_source.env_kwargs, **env_kwargs})

    @property
    def envs(self) -> EnvBatch:
        """`training_envs`, for use once they are open."""
        return self._engine.attached.envs

    @property
    def has_open_episodes(self) -> bool:
        """Whether the next step will go on with the episodes of the last."""
        return self._engine.attached.running

    def episode_states(self) -> Arrays:
        """The states of a compiled environment's episodes under way, by name."""
        return self._engine.snapshot().episodes

    def forget_episodes(self) -> None:
        """For `restore`: start new episodes, in place of the saved ones."""
        self._engine.detached = self._engine.detached._replace(episodes={})

    @property
    def training_policy(self) -> Policy:
        """The `policy_state` that is being trained. It may be assigned."""
        return self._engine.state.policy

    @training_policy.setter
    def training_policy(self, policy: Policy) -> None:
        self._engine.put(self._engine.state._replace(policy=policy))

    def show(self, policy: Policy) -> None:
        """Predict, evaluate and save with this `policy_state`, whatever is being trained."""
        self._engine.eval_policy = policy

    def synchronized(self, policy: Policy) -> Policy:
        """A `policy_state` whose target networks, if any, equal the networks that they follow."""
        return self._engine.synchronized(policy)

    def restart(self, policy: Policy) -> None:
        """Train on from this `policy_state` as a new agent would, except that steps count on."""
        self._engine.restart(policy)

    @property
    def restarted_at(self) -> int:
        """The step of the latest `restart`, from which warm-up counts. It may be assigned."""
        return self._engine.run.warm_up_from

    @restarted_at.setter
    def restarted_at(self, step: int) -> None:
        self._engine.end_stretch()
        self._engine.run.warm_up_from = step

    def ordinary_agent(self, policy: Policy, envs: EnvBatch | None, seed: int) -> Agent:
        """A new agent with the same learner and this `policy_state`, but with no regime."""
        ours, name = self._engine, registry.name_of(self._engine.learner)
        kind = Agent if name is None else agent_class(name)
        settings = ours.settings.replace(n_envs=None, backend="auto", env_kwargs={}, seed=seed)
        engine, agent = Engine(ours.learner, settings, ours.spaces, seed), kind.__new__(kind)
        engine.put(engine.state._replace(policy=policy))
        engine.inputs = Inputs(ours.inputs.masks, ours.inputs.statistics)
        agent._adopt(engine, saving.EnvRecord(None, {}, self.backend, self.n_envs, None))
        if envs is not None:
            agent.use_envs(envs)
        return agent

    # Its place in the agent

    @property
    def protocol(self) -> None:
        """A regime has no Atari protocol."""
        return None

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> EnvBatch:
        source = EnvSpec(env, dict(env_kwargs or {}))
        envs = self.open_envs(source, n_envs, backend)
        envs.spec = self.env_source = source
        return envs

    def _require_env(self) -> Any:
        env = super()._require_env()
        self.update_envs()
        return env

    def _move_to(self, env: Any, asked: AgentSettings) -> None:
        before = dict(vars(self))
        try:
            super()._move_to(env, asked)
        except BaseException:
            vars(self).update(before)
            raise
        self._engine.settings = self._engine.settings.replace(backend=asked.backend)
        self.update_envs()
        self.on_set_env()

    def _start_over(self) -> None:
        super()._start_over()
        self._served_at = 0
        self.on_start_over()

    def _regime_callback(self) -> PeriodicCallback:
        self.on_training_start()
        return _RegimeCallback()

    def to_checkpoint(self, *, replay: bool = False) -> Checkpoint:
        saved = super().to_checkpoint(replay=replay)
        saved.manifest["regime"] = {
            "settings": to_plain(self.regime_settings.values(), saved.parts["schedules"]),
            "state": self.state(saved, replay=replay),
            "step": self._served_at,
        }
        return saved

    @classmethod
    def from_checkpoint(
        cls, saved: Checkpoint, path: Target, env: Any, settings: Mapping[str, Any]
    ) -> Self:
        if cls.algorithm is None and "regime" not in saved.manifest:
            raise SettingError(f"{path} was not saved by a regime. Open it with rw.load.")
        return super().from_checkpoint(saved, path, env, settings)

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        given, rest = self.settings_class.taken_from(settings)
        asked = given.get("learner")
        asked = None if asked is None else self.settings_class.check_field("learner", asked)
        kind = loading.learner_class_for(saved, path, asked)
        with interpreting(path):
            record = saved.manifest["regime"]
            values = self.without_paths(from_plain(record["settings"], saved.parts["schedules"]))
            values |= {**given, "learner": name_or_class(kind)}
            self.regime_settings = self.settings_class(**values)
            refuse_misplaced(self.regime_settings)
        groups = [self.settings_class, *setting_groups(kind)]
        refuse_unknown(self._who, rest.keys() - {"with_replay", *overrides.KEYWORDS}, groups)
        self._unpack(saved, path, kind, asked, rest)
        self.require_learner(self.get_learner())
        with interpreting(path):
            self._served_at = manifests.count(record["step"], "regime's step")
            self.restore(record["state"], saved, settings)
        self._reopen(env, rest)


def name_or_class(learner: Any) -> Any:
    """How a learner reads back as a setting: by its registered name, or else as its class."""
    kind = registry.learner_class(learner)
    return registry.name_of(kind) or kind


class _RegimeCallback(PeriodicCallback):
    """A checkpoint that a user's callback saved is from before this had its turn at that step."""

    @property
    def _is_owed(self) -> bool:
        return bool(self.model._served_at != self.model.num_timesteps)

    def due_in(self) -> int:
        if self._is_owed:
            return 0
        if not isinstance(steps := self.model.due_in(), int | np.integer):
            who = type(self.model).__name__
            raise SettingError(f"{who}.due_in must return a whole number, got {steps!r:.60}.")
        return max(int(steps), 1)  # it has had its turn at this step

    def on_step(self) -> bool:
        if self._is_owed:
            with self.model._turns.taken():  # another thread may not save halfway through
                self.model.between_chunks()
                self.model._served_at = self.model.num_timesteps
        return True
