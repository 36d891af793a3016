"""Robust adversarial reinforcement learning (Pinto et al. 2017)."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rollwright import learners
from rollwright.agents.algorithms import PPO
from rollwright.agents.regime import Regime
from rollwright.callbacks.stopping import StopAtStep
from rollwright.disturbances import Disturbance, DisturbedCompiledEnv, DisturbedEnv, disturbance_for
from rollwright.envs import assignments
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.host.base import EnvSpec, HostEnvs
from rollwright.envs.host.compiled_vec_env import CompiledVecEnv
from rollwright.envs.opening import is_recipe, open_envs, single_maker
from rollwright.errors import SettingError
from rollwright.evaluation.playing import lend_training_envs
from rollwright.logging.logger import Sink
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.regimes.seats import Seating, seat
from rollwright.settings.checks import steps_in
from rollwright.settings.declaration import Missing
from rollwright.settings.regimes import RARLSettings
from rollwright.storage.checkpoint import Checkpoint
from rollwright.training.callbacks import NEVER, Dispatcher
from rollwright.training.concurrency import DeferredSignals
from rollwright.training.engine import Engine
from rollwright.training.frozen import Frozen
from rollwright.training.trainer import Loop

_INHERITED = ("n_steps", "batch_size", "n_epochs", "learning_rate", "gae_lambda", "clip_range")


class RARL(Regime):
    """A protagonist and an adversary take turns to learn, each against the other's frozen policy.

    This agent is the protagonist: it predicts, is evaluated with no adversary, and its steps are
    those that `learn` counts. It also takes the settings of its `learner`.

    Args:
        policy: The protagonist's, such as "MlpPolicy".
        env: An id, a factory or one environment.
    """

    algorithm = "rarl"
    _settings_class = RARLSettings
    _regime: RARLSettings
    _adversary: PPO | None = None

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        super().__init__(policy, env, **settings)
        if self.disturbance is not None:
            self._adversary = PPO(env=self._adversarys_envs(), **self._adversarys_settings())
            self._seated_in = self._source
            self._prepare()
        elif changed := self._regime.changed().keys() - {"learner", "disturbance"}:
            raise SettingError(f"{changed.pop()} needs a disturbance.")

    @property
    def adversary(self) -> PPO | None:
        """The other agent; None with `disturbance=None`. Change it with its `set_parameters`."""
        return self._adversary

    def _adversarys_settings(self) -> dict[str, Any]:
        engine = self._engine
        learner: Any = engine.learner
        settings = {
            "policy": "MultiInputPolicy",
            "gamma": learner.gamma,
            "normalize": engine.settings.normalize,
            "device": engine.settings.device,
            "seed": derived_seed(engine.seed, Stream.REGIME),
        }
        if isinstance(learner, learners.PPO):
            settings |= {name: getattr(learner, name) for name in _INHERITED}
        return settings | self._regime.adversary_kwargs

    def _adversarys_envs(self) -> HostEnvs:
        """Its own copies, if there can be any."""
        return Seating(self._joint, 1).open(self.n_envs, self.backend)

    def _open_wrapped(self, source: EnvSpec, n_envs: int | None, backend: str) -> HostEnvs:
        if self.disturbance is None or isinstance(self.disturbance, Missing):
            return open_envs(source.env, n_envs, backend, source.env_kwargs)
        self._joint = disturbed(source, self.disturbance, backend)
        return Seating(self._joint, 0).open(n_envs, backend)

    def _stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> EnvSpec:
        source, is_open = self._asked(env, env_kwargs), self._engine.driver is not None
        if is_open and source.env is self._source.env and not is_recipe(source.env):
            lend_training_envs(self._engine)
        return source

    def _prepare(self) -> None:
        if self.adversary is None or isinstance(self.disturbance, Missing):
            return
        if self._seated_in is not self._source:
            engine, is_loaded = self.adversary._engine, self._seated_in is None
            engine.attach(self._adversarys_envs(), same_task=is_loaded and self._is_same_task)
            self._seated_in = self._source
        ours, theirs = self._engine.attached.envs, self.adversary._engine.attached.envs
        assignments.follow(theirs, ours)
        seat(ours, *self._adversaries(self.adversary))
        seat(theirs, [Frozen(self._engine)])

    def _adversaries(self, adversary: PPO) -> tuple[list[Any], list[float]]:
        """Those that the protagonist's episodes draw from, and their chances."""
        engine, share = adversary._engine, self._regime.undisturbed_share
        if not share:
            return [Frozen(engine)], [1.0]
        if isinstance(self._engine.attached.envs, CompiledVecEnv):
            return [_Scaled(engine, 1), _Scaled(engine, 0)], [1 - share, share]
        calm = np.zeros(adversary.action_space.shape)
        return [Frozen(engine), lambda _: calm], [1 - share, share]

    @property
    def _is_same_task(self) -> bool:
        return self._engine.attached.running or not self.num_timesteps

    def _turn(self) -> int:
        """The protagonist's steps in a turn. Only PPO's own rollouts are long enough.

        Other learners count in the adversary's, or in tenths of a run that is too short for those.
        """
        assert self.adversary is not None
        learner, total = self._engine.learner, self._engine.run.total_timesteps
        steps = learner.rollout_length
        if not isinstance(learner, learners.PPO):
            usual = self.adversary._engine.learner.rollout_length
            steps = steps_in(total // self.n_envs, "auto", least=steps, usual=usual)
        return self._regime.protagonist_updates * steps * self.n_envs

    def _due_in(self) -> int:
        return NEVER if self.adversary is None else self._steps_to(self._turn())

    def _conduct(self) -> None:
        if self.adversary is None or not self._has_passed(self._turn()):
            return
        engine = self.adversary._engine
        turn = self._regime.adversary_updates * engine.learner.rollout_length * self.n_envs
        turns = math.ceil(self._engine.run.total_timesteps / self._turn())
        run = engine.run  # its counters follow the protagonist's, which learn may have reset
        run.num_timesteps = (self.num_timesteps // self._turn() - 1) * turn
        run.total_timesteps = max(turns * turn, run.num_timesteps + turn)
        self._hand_over(engine.attached.envs)
        callbacks = Dispatcher(StopAtStep(run.num_timesteps + turn))
        callbacks.start(self.adversary)
        callbacks.on_training_start({})
        engine.logger.sinks = [_Relay(self.logger.record)]
        Loop(engine, callbacks).run(DeferredSignals())
        self._hand_over(self._engine.attached.envs)

    def _hand_over(self, envs: HostEnvs) -> None:
        self._prepare()
        if not is_recipe(self._source.env):  # both step one object, so the other's episode is over
            envs.driven_by = None

    def close(self) -> None:
        """Close the environments of both players."""
        super().close()
        if self.adversary is not None:
            self.adversary.close()

    def _state(self, saved: Checkpoint) -> dict[str, Any]:
        if self.adversary is not None:
            saved.include("adversary", self.adversary.to_checkpoint(replay=False))
        return {}

    def _restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        self._seated_in = None  # type: ignore[assignment]
        if self.disturbance is None:
            return
        if "adversary" not in saved.manifest.get("inner", ()):
            raise SettingError("This agent was trained with no adversary, so it has none to load.")
        settings = {"device": self._engine.settings.device, **given.get("adversary_kwargs", {})}
        self._adversary = PPO.from_checkpoint(
            saved.inner("adversary"), "The adversary", None, settings
        )


def disturbed(source: EnvSpec, disturbance: Any, backend: str = "auto") -> Any:
    """A joint environment with an adversary as its second player, or a factory of them."""
    make = single_maker(source.env, source.env_kwargs, compiled=backend in ("auto", "compiled"))
    first = make()
    chosen = disturbance_for(disturbance, first)
    if isinstance(first, CompiledEnv):
        return DisturbedCompiledEnv(first, chosen)
    joint = DisturbedEnv(first, chosen)
    if not is_recipe(source.env):
        return joint
    joint.close()
    return functools.partial(_disturbed_copy, make, chosen)


def _disturbed_copy(make: Callable[[], Any], disturbance: Disturbance) -> DisturbedEnv:
    return DisturbedEnv(make(), disturbance)


class _Scaled(Frozen):
    """An adversary whose pushes are scaled, for a compiled seat's players must be of one class."""

    def __init__(self, engine: Engine, strength: float) -> None:
        super().__init__(engine)
        self.strength = jax.device_put(np.float32(strength), engine.device)

    def act(self, observation: Any, mask: Any, memory: Any, key: Any) -> tuple[Any, Any]:
        push, memory = super().act(observation, mask, memory, key)
        return self.strength * push, memory


class _Relay(Sink):
    """Puts the adversary's log in the protagonist's next row."""

    def __init__(self, record: Callable[[str, Any], None]) -> None:
        self._record = record

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if not key.startswith("time/"):
                self._record(f"adversary/{key.partition('/')[2]}", value)
