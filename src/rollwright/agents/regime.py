"""What the regimes share: an agent that wraps its environments, and steps in between chunks."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from rollwright.agents import saving
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import AGENTS, NamedAgent
from rollwright.envs.host.base import EnvSpec, HostEnvs
from rollwright.errors import SettingError
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings
from rollwright.settings.plain import from_plain, refuse_misplaced, to_plain
from rollwright.settings.refusals import refuse_unknown
from rollwright.settings.regimes import RegimeSettings
from rollwright.storage import manifests
from rollwright.storage.checkpoint import Checkpoint, Target, interpreting
from rollwright.training.callbacks import NEVER, PeriodicCallback
from rollwright.training.engine import Engine
from rollwright.training.functions import Policy
from rollwright.training.inputs import Inputs
from rollwright.training.progress import has_just_passed, steps_to_next


class Regime(Agent, abc.ABC):
    """Takes the keywords of its own settings, of its `learner`, and of every agent."""

    _settings_class: ClassVar[type[RegimeSettings]]
    _takes_more = True
    _regime: Any
    _source: EnvSpec
    """What the user gave as the environment."""
    _conducted_at = 0

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        if "algorithm" in settings:
            raise SettingError(f"{type(self).__name__} calls its algorithm learner=.")
        own, rest = self._settings_class.taken_from(settings)
        self._regime = self._settings_class(**own)
        self._refuse_unknown(rest)
        learner, for_agent = self._ordinary_class._learner_from({"policy": policy, **rest})
        super().__init__(learner, env, **for_agent)

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        return [cls._settings_class, *super()._groups()]

    def _refuse_unknown(self, names: Iterable[str]) -> None:
        who = f"{type(self).__name__} with learner={self._regime.learner!r}"
        refuse_unknown(who, names, [self._settings_class, *self._ordinary_class._groups()])

    def _settings(self) -> list[Settings]:
        return [*filter(None, [vars(self).get("_regime")]), *super()._settings()]

    # What a regime writes

    @abc.abstractmethod
    def _open_wrapped(self, source: EnvSpec, n_envs: int | None, backend: str) -> HostEnvs:
        """The environments that the learner trains in."""

    @abc.abstractmethod
    def _stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> EnvSpec:
        """What to play in outside training, when asked for `env`, or with None for its own."""

    def _prepare(self) -> None:
        """Bring the environments up to date with the regime's state. It may be called often."""

    def _due_in(self) -> int:
        """How many steps of each environment may pass before `_conduct`."""
        return NEVER

    def _conduct(self) -> None:
        """Called after every chunk, before the user's callbacks."""

    def _state(self, saved: Checkpoint) -> dict[str, Any]:
        """Add any arrays to a checkpoint, and give the rest as plain data."""
        return {}

    def _restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        """Take those back. `given` is what was passed to `load`."""

    @staticmethod
    def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
        """Saved settings, with a `Missing` for any path: only the user says which to open."""
        return values

    # Its place in the agent

    def _open(self, env: Any, n_envs: int | None, backend: str, env_kwargs: Any) -> HostEnvs:
        source = EnvSpec(env, dict(env_kwargs or {}))
        envs = self._open_wrapped(source, n_envs, backend)
        envs.recipe = self._source = source
        return envs

    def _require_env(self) -> Any:
        env = super()._require_env()
        self._prepare()
        return env

    def _move_to(self, env: Any, asked: AgentSettings) -> None:
        before = dict(vars(self))
        try:
            super()._move_to(env, asked)
        except BaseException:
            vars(self).update(before)
            raise
        self._prepare()

    def _start_over(self) -> None:
        super()._start_over()
        self._conducted_at = 0

    def _asked(self, env: Any, env_kwargs: Mapping[str, Any]) -> EnvSpec:
        """`env`; or for None what the user gave, with some of its arguments replaced."""
        if env is not None:
            return EnvSpec(env, dict(env_kwargs))
        self._require_env()
        return EnvSpec(self._source.env, {**self._source.env_kwargs, **env_kwargs})

    def _conductor(self) -> PeriodicCallback:
        return _Conductor()

    def _steps_to(self, period: int) -> int:
        """Steps of each environment until the next multiple of `period` total steps."""
        return steps_to_next(self.num_timesteps, period, self.n_envs) if period else NEVER

    def _has_passed(self, period: int) -> bool:
        """Whether the latest step was the first at or after such a multiple."""
        return bool(period) and has_just_passed(self.num_timesteps, period, self.n_envs)

    @property
    def _ordinary_class(self) -> type[NamedAgent]:
        return AGENTS[self._regime.learner]

    def _ordinary(self, policy: Policy, envs: HostEnvs | None, seed: int) -> Agent:
        """A new agent of the learner's own class, with this policy."""
        kind, ours = self._ordinary_class, self._engine
        settings = ours.settings.replace(n_envs=None, backend="auto", env_kwargs={}, seed=seed)
        engine, agent = Engine(ours.learner, settings, ours.spaces, seed), kind.__new__(kind)
        engine.put(engine.state._replace(policy=policy))
        engine.inputs = Inputs(ours.inputs.masks, ours.inputs.statistics)
        if envs is None:
            agent._adopt(engine, saving.EnvRecord(None, {}, self.backend, self.n_envs, None))
        else:
            engine.attach(envs)
            agent._adopt(engine, saving.EnvRecord.of(envs))
        return agent

    @property
    def protocol(self) -> None:
        """A regime has no Atari protocol."""
        return None

    def to_checkpoint(self, *, replay: bool) -> Checkpoint:
        saved = super().to_checkpoint(replay=replay)
        saved.manifest["regime"] = {
            "settings": to_plain(self._regime.values(), saved.parts["schedules"]),
            "state": self._state(saved),
            "step": self._conducted_at,
        }
        return saved

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        given, rest = self._settings_class.taken_from(settings)
        with interpreting(path):
            record = saved.manifest["regime"]
            values = dict(from_plain(record["settings"], saved.parts["schedules"]))
            self._regime = self._settings_class(**self._without_paths(values) | given)
            refuse_misplaced(self._regime)
            kind = self._ordinary_class._learner_class
        self._refuse_unknown(rest.keys() - {"with_replay"})
        self._unpack(saved, path, kind, rest)
        with interpreting(path):
            self._conducted_at = manifests.count(record["step"], "regime's step")
            self._restore(record["state"], saved, given)
        self._reopen(env, rest)


class _Conductor(PeriodicCallback):
    """A checkpoint that a user's callback saved is from before this had its turn at that step."""

    @property
    def _is_owed(self) -> bool:
        return bool(self.model._conducted_at != self.model.num_timesteps)

    def due_in(self) -> int:
        return 0 if self._is_owed else self.model._due_in()

    def on_step(self) -> bool:
        if self._is_owed:
            with self.model._turns.taken():  # another thread may not save halfway through
                self.model._conduct()
                self.model._conducted_at = self.model.num_timesteps
        return True
