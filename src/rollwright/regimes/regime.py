"""What the regimes share: an agent that wraps its environments, and steps in between chunks."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from rollwright.agents import loading, saving
from rollwright.agents.agent import Agent
from rollwright.agents.catalog import AGENTS
from rollwright.envs.host.base import HostEnvs, Recipe
from rollwright.errors import SettingError, unknown
from rollwright.settings.agent import AgentSettings
from rollwright.settings.plain import from_plain, missing_code, to_plain
from rollwright.settings.regimes import RegimeSettings
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting
from rollwright.training.callbacks.base import NEVER, ChunkCallback
from rollwright.training.engine import Engine
from rollwright.training.program import Policy

Parts = dict[str, Arrays]


class Regime(Agent, abc.ABC):
    """Takes the keywords of its own settings, of its `learner`, and of every agent."""

    settings_class: ClassVar[type[RegimeSettings]]
    regime: Any
    _source: Recipe
    """What the user gave as the environment."""
    _conducted_at = 0

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        if "algorithm" in settings:
            raise SettingError(f"{type(self).__name__} calls its algorithm learner=.")
        own = self.settings_class.defaults()
        self.regime = self.settings_class(**{k: v for k, v in settings.items() if k in own})
        kind = self._ordinary_class().learner_class
        known = own | kind.defaults() | AgentSettings.defaults()
        for name in (name for name in settings if name not in known):
            raise SettingError(unknown("argument", name, known))
        rest = {name: value for name, value in settings.items() if name not in own}
        for_learner, for_agent = loading.split_settings(kind, {"policy": policy, **rest})
        super().__init__(kind(**for_learner), env, **for_agent)

    # What a regime writes

    @abc.abstractmethod
    def _open_wrapped(self, source: Recipe, n_envs: int | None, backend: str) -> HostEnvs:
        """The environments that the learner trains in."""

    @abc.abstractmethod
    def stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> Recipe:
        """What to play in outside training, when asked for `env`, or with None for its own."""

    def _prepare(self) -> None:
        """Bring the environments up to date with the regime's state. It may be called often."""

    def _due_in(self) -> int:
        """How many steps of each environment may pass before `_conduct`."""
        return NEVER

    def _conduct(self) -> None:
        """Called after every chunk, before the user's callbacks."""

    def _state(self) -> tuple[dict[str, Any], Parts]:
        """Plain data and arrays, for a checkpoint."""
        return {}, {}

    def _restore(self, state: Any, parts: Parts, given: Mapping[str, Any]) -> None:
        """Take those back. `given` is what was passed to `load`."""

    # Its place in the agent

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> HostEnvs:
        source = Recipe(env, dict(env_kwargs or {}))
        envs = self._open_wrapped(source, n_envs, backend)
        envs.recipe = self._source = source
        return envs

    def require_env(self) -> Any:
        env = super().require_env()
        self._prepare()
        return env

    def set_env(self, env: Any, **settings: Any) -> None:
        """Go on with something else that the constructor takes."""
        before = dict(vars(self))
        try:
            super().set_env(env, **settings)
        except BaseException:
            vars(self).update(before)
            raise
        self._prepare()

    def _start_over(self) -> None:
        super()._start_over()
        self._conducted_at = 0

    def _own(self, env_kwargs: Mapping[str, Any]) -> Recipe:
        """What the user gave, with some of its arguments replaced."""
        self.require_env()
        return Recipe(self._source.env, {**self._source.env_kwargs, **env_kwargs})

    def _ready(self) -> Engine:
        if missing := list(missing_code(self.regime)):
            raise SettingError(loading.ask_for(missing, "To train on"))
        return super()._ready()

    def _conductor(self) -> ChunkCallback:
        return _Conductor()

    def _steps_to(self, period: int) -> int:
        """Steps of each environment until the next multiple of `period` total steps."""
        return -((self.num_timesteps % period - period) // self.n_envs) if period else NEVER

    def _has_passed(self, period: int) -> bool:
        """Whether the latest step was the first at or after such a multiple."""
        return bool(period) and self.num_timesteps % period < self.n_envs

    def _ordinary_class(self) -> Any:
        return AGENTS[self.regime.learner]

    def _ordinary(self, policy: Policy, envs: HostEnvs | None, seed: int) -> Agent:
        """A new agent of the learner's own class, with this policy."""
        kind, ours = self._ordinary_class(), self.engine
        settings = ours.settings.replace(n_envs=None, backend="auto", env_kwargs={}, seed=seed)
        engine, agent = Engine(ours.learner, settings, ours.spaces, seed), kind.__new__(kind)
        engine.put(engine.state._replace(policy=policy))
        if envs is None:
            agent._adopt(engine, saving.EnvRecord(None, {}, self.backend, self.n_envs, None))
        else:
            engine.attach(envs)
            agent._adopt(engine, saving.EnvRecord.of(envs))
        return agent

    @property
    def protocol(self) -> None:
        return None

    def _pack(self, *, replay: bool) -> Checkpoint:
        saved, (state, parts) = super()._pack(replay=replay), self._state()
        settings = to_plain(self.regime.values(), saved.parts["schedules"])
        saved.manifest["regime"] = {
            "settings": settings,
            "state": state,
            "step": self._conducted_at,
        }
        saved.parts.update(parts)
        return saved

    @classmethod
    def _from_checkpoint(
        cls, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]
    ) -> Self:
        loading.require_kind(saved, path, cls.algorithm)
        own, agent = cls.settings_class.defaults(), cls.__new__(cls)
        with interpreting(path):
            record = saved.manifest["regime"]
            values = from_plain(record["settings"], saved.parts["schedules"])
        given = {name: value for name, value in settings.items() if name in own}
        agent.regime = cls.settings_class(**values | given)
        rest = {name: value for name, value in settings.items() if name not in own}
        agent._load(saved, path, agent._ordinary_class().learner_class, rest)
        with interpreting(path):
            agent._conducted_at = int(record["step"])
            agent._restore(record["state"], saved.parts, given)
        agent._reopen(env, rest)
        return agent

    def __getattr__(self, name: str) -> Any:
        if name in self.settings_class.__dataclass_fields__:
            return getattr(self.regime, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings_class.__dataclass_fields__:
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )
        super().__setattr__(name, value)


class _Conductor(ChunkCallback):
    """A checkpoint that a user's callback saved is from before this had its turn at that step."""

    @property
    def _is_owed(self) -> bool:
        return bool(self.model._conducted_at != self.model.num_timesteps)

    def due_in(self) -> int:
        return 0 if self._is_owed else self.model._due_in()

    def on_step(self) -> bool:
        if self._is_owed:
            self.model._conduct()
            self.model._conducted_at = self.model.num_timesteps
        return True
