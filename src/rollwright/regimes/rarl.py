"""Robust adversarial reinforcement learning (Pinto et al. 2017)."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rollwright import learners, registry
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import from_checkpoint, make_agent
from rollwright.agents.loading import ask_for
from rollwright.agents.regime import Regime, name_or_class
from rollwright.agents.saving import is_shipped
from rollwright.disturbances import Disturbance, DisturbedCompiledEnv, DisturbedEnv, disturbance_for
from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.opening import EnvSpec, can_copy, single_maker
from rollwright.errors import SettingError
from rollwright.logging.logger import Sink
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.regimes.seats import Seating, seat
from rollwright.settings.checks import steps_in
from rollwright.settings.declaration import Missing
from rollwright.settings.networks import POLICIES
from rollwright.settings.regimes import RARLSettings
from rollwright.storage.checkpoint import Checkpoint
from rollwright.training.callbacks import NEVER
from rollwright.training.frozen import Frozen

_INHERITED = ("n_steps", "batch_size", "n_epochs", "learning_rate", "gae_lambda", "clip_range")
_USUAL_ROLLOUT = 2048  # PPO's


class RARL(Regime):
    """A protagonist and an adversary take turns to learn, each against the other's frozen policy.

    This agent is the protagonist: it predicts, is evaluated with no adversary, and its steps are
    those that `learn` counts. It also takes the settings of its `learner`.

    Args:
        policy: The protagonist's, such as "MlpPolicy".
        env: An id, a factory or one environment.
    """

    algorithm = "rarl"
    settings_class = RARLSettings
    regime_settings: RARLSettings
    _adversary: Agent | None = None
    _seated_in: EnvSpec | None = None
    """What the adversary's environments were made from; None until a loaded one has any."""

    def __init__(self, policy: str | None, env: Any, **settings: Any) -> None:
        super().__init__(policy, env, **settings)
        if self.disturbance is not None:
            chosen, envs = self.regime_settings.adversary_learner, self._adversarys_envs()
            self._adopt_adversary(make_agent(chosen, envs, **self._adversarys_settings()))
            self._seated_in = self.env_source
            self.update_envs()
        elif changed := self.regime_settings.changed().keys() - {"learner", "disturbance"}:
            raise SettingError(f"{changed.pop()} needs a disturbance.")

    @property
    def adversary(self) -> Agent | None:
        """The other agent; None with `disturbance=None`. Change it with its `set_parameters`."""
        return self._adversary

    def _adopt_adversary(self, adversary: Agent) -> None:
        self._adversary, learner = adversary, name_or_class(adversary.get_learner())
        self.regime_settings = self.regime_settings.replace(adversary_learner=learner)

    def _adversarys_settings(self) -> dict[str, Any]:
        chosen, ours = self.regime_settings.adversary_learner, self.get_learner()
        shared = _INHERITED if isinstance(ours, learners.PPO) else ()
        discount = {name: value for name, value in ours.values().items() if name == "gamma"}
        return {
            **usual_for(chosen, discount, {name: getattr(ours, name) for name in shared}),
            "normalize": self.normalize,
            "device": self.get_settings().device,
            "seed": derived_seed(self.base_seed, Stream.REGIME),
            **self.regime_settings.adversary_kwargs,
        }

    def _adversarys_envs(self) -> EnvBatch:
        """Its own copies, if there can be any."""
        return Seating(self._joint, 1).open(self.n_envs, self.backend)

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        if self.disturbance is None or isinstance(self.disturbance, Missing):
            return super().open_envs(source, n_envs, backend)
        self._joint = disturbed(source, self.disturbance, backend)
        return Seating(self._joint, 0).open(n_envs, backend)

    def update_envs(self) -> None:
        if self.adversary is None or isinstance(self.disturbance, Missing):
            return
        if self._seated_in is not self.env_source:
            goes_on = self._seated_in is None and (self.has_open_episodes or not self.num_timesteps)
            self.adversary.use_envs(self._adversarys_envs(), same_task=goes_on)
            self._seated_in = self.env_source
        theirs = self.adversary.training_envs
        assert theirs is not None
        assignments.follow(theirs, self.envs)
        seat(self.envs, *self._adversaries(self.adversary))
        seat(theirs, [self.freeze()])

    def _adversaries(self, adversary: Agent) -> tuple[list[Any], list[float]]:
        """Those that the protagonist's episodes draw from, and their chances."""
        player, share = adversary.freeze(), self.regime_settings.undisturbed_share
        if not share:
            return [player], [1.0]
        if isinstance(self.envs, CompiledVecEnv):
            return [_Scaled(player, 1), _Scaled(player, 0)], [1 - share, share]
        calm = np.zeros(adversary.action_space.shape)
        return [player, lambda _: calm], [1 - share, share]

    def _rollouts(self, adversary: Agent) -> tuple[int, int]:
        """The steps of each environment that count as one update: the protagonist's, and theirs.

        A learner with short rollouts counts in the other's if those are long, as PPO's are; or in
        tenths of a run that is too short for that.
        """
        usual = adversary.rollout_length if _has_long_rollouts(adversary) else _USUAL_ROLLOUT
        ours = self.rollout_length
        if not _has_long_rollouts(self):
            ours = steps_in(self.total_timesteps // self.n_envs, "auto", least=ours, usual=usual)
        if _has_long_rollouts(adversary):
            return ours, usual
        return ours, math.ceil(ours / adversary.rollout_length) * adversary.rollout_length

    def _turn(self) -> int:
        """The protagonist's steps in a turn."""
        assert self.adversary is not None
        steps, _ = self._rollouts(self.adversary)
        return self.regime_settings.protagonist_updates * steps * self.n_envs

    def due_in(self) -> int:
        return NEVER if self.adversary is None else self.steps_to(self._turn())

    def between_chunks(self) -> None:
        if self.adversary is None or not self.has_passed(self._turn()):
            return
        _, steps = self._rollouts(self.adversary)
        turn = self.regime_settings.adversary_updates * steps * self.n_envs
        start = (self.num_timesteps // self._turn() - 1) * turn  # learn may have reset the count
        total = max(math.ceil(self.total_timesteps / self._turn()) * turn, start + turn)
        self._hand_over(self.adversary)
        self.adversary.take_turn(start, start + turn, total, [_Relay(self.logger.record)])
        self._hand_over(self)

    def _hand_over(self, player: Agent) -> None:
        self.update_envs()
        if not can_copy(self.env_source.env) and (envs := player.training_envs) is not None:
            envs.driven_by = None  # both step one object, so this player's episode is over

    def close(self) -> None:
        """Close the environments of both players."""
        super().close()
        if self.adversary is not None:
            self.adversary.close()

    @staticmethod
    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        """Nor the adversary's learner, which is for its own checkpoint to name."""
        return {name: value for name, value in values.items() if name != "adversary_learner"}

    def state(self, saved: Checkpoint, *, replay: bool) -> dict[str, Any]:
        if self.adversary is not None:
            saved.include("adversary", self.adversary.to_checkpoint(replay=replay))
        return {}

    def restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        if self.disturbance is None:
            return
        if "adversary" not in saved.manifest.get("inner", ()):
            raise SettingError("This agent was trained with no adversary, so it has none to load.")
        inner = saved.inner("adversary")
        settings = {"device": self.get_settings().device, **(given.get("adversary_kwargs") or {})}
        settings["with_replay"] = given.get("with_replay", True)
        own, name = inner.manifest["learner_class"], inner.manifest["learner_name"]
        if "adversary_learner" in given:
            settings["learner"] = self.regime_settings.adversary_learner
        elif own is not None and name not in registry.algorithms():
            raise SettingError(ask_for([f"adversary_learner ({own})"], "To open this agent"))
        if inner.manifest["algorithm"] not in (None, *registry.algorithms()):
            raise ValueError("its adversary is not an ordinary agent")
        self._adopt_adversary(from_checkpoint(inner, "The adversary", None, settings))


def _has_long_rollouts(player: Agent) -> bool:
    return isinstance(player.get_learner(), learners.PPO)


def usual_for(learner: Any, general: dict[str, Any], of_ppo: dict[str, Any]) -> dict[str, Any]:
    """Hyperparameters for an adversary, except those that a user's class or instance has set."""
    if isinstance(learner, kind := registry.learner_class(learner)):
        return {}
    usual = general | (of_ppo if issubclass(kind, learners.PPO) else {})
    usual = {name: value for name, value in usual.items() if name in kind.defaults()}
    if (policy := kind.defaults().get("policy")) in POLICIES and not issubclass(kind, learners.ARS):
        usual["policy"] = policy.replace("Mlp", "MultiInput")  # which takes any observations
    own = [inspect.get_annotations(base) for base in kind.__mro__ if not is_shipped(base)]
    return {name: value for name, value in usual.items() if not any(name in each for each in own)}


def disturbed(source: EnvSpec, disturbance: Any, backend: str = "auto") -> Any:
    """A joint environment with an adversary as its second player, or a factory of them."""
    make = single_maker(source.env, source.env_kwargs, compiled=backend in ("auto", "compiled"))
    first = make()
    chosen = disturbance_for(disturbance, first)
    if isinstance(first, CompiledEnv):
        return DisturbedCompiledEnv(first, chosen)
    joint = DisturbedEnv(first, chosen)
    if not can_copy(source.env):
        return joint
    joint.close()
    return functools.partial(_disturbed_copy, make, chosen)


def _disturbed_copy(make: Callable[[], Any], disturbance: Disturbance) -> DisturbedEnv:
    return DisturbedEnv(make(), disturbance)


class _Scaled(Frozen):
    """An adversary whose pushes are scaled, for a compiled seat's players must be of one class."""

    def __init__(self, player: Frozen, strength: float) -> None:
        vars(self).update(vars(player))
        self.strength = jax.device_put(np.float32(strength), player.device)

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
