"""The rest of SB3's `locals`, each of which is worked out only when a callback reads it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from rollwright.errors import RollwrightError, unknown
from rollwright.training.engine import Engine
from rollwright.training.step_locals import STEP_KEYS, StepLocals
from rollwright.transition import Episode, Transition

_INSTEAD = {
    "rollout_buffer": (
        'Each step is in locals["transition"]. After an update, a PeriodicCallback can read '
        "model.last_rollout(), and advantages and returns in model.last_samples()."
    ),
    "lstm_states": 'The memory before the step is in locals["transition"].extras.',
    "episode_starts": 'Keep locals["dones"] of the step before.',
    "num_collected_episodes": "Use model.num_episodes.",
    "terminal_obs": 'Use "terminal_observation" in locals["infos"].',
    "terminal_value": 'Give "terminal_observation" in locals["infos"] to model.policy.',
}


class NoLocalError(RollwrightError, KeyError):
    """A callback's `locals` lack a key."""

    __str__ = Exception.__str__


class Locals(dict[str, Any]):
    """A callback's `locals`. The keys that `derive` gives can be read, but are not listed."""

    def __init__(self, values: Mapping[str, Any], derive: Callable[[str, "Locals"], Any]) -> None:
        super().__init__(values)
        self._derive = derive

    def __missing__(self, key: str) -> Any:
        return self._derive(key, self)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except NoLocalError:
            return default

    def copy(self) -> "Locals":
        return Locals(self, self._derive)


class RunLocals:
    """Derives the `locals` of one run."""

    def __init__(self, engine: Engine, model: Any, callback: Any) -> None:
        self._engine, self._model, self._callback = engine, model, callback
        self._first_step = engine.run.num_timesteps
        self.episodes: Sequence[Episode] = ()
        """The latest that have ended."""
        self.is_rollout_end = False

    def at_start(self, *, progress_bar: bool) -> Locals:
        """The arguments of `learn`."""
        run, model = self._engine.run, self._model
        arguments = {
            "self": model,
            "total_timesteps": run.total_timesteps,
            "log_interval": run.log_interval,
            "tb_log_name": self._engine.logger.run_name or type(model).__name__,
            "reset_num_timesteps": not run.num_timesteps,
            "progress_bar": progress_bar,
        }
        return Locals(arguments, self._derive)

    def _derive(self, key: str, known: Locals) -> Any:
        if key in STEP_KEYS:
            return self._latest_step(key)
        model, cursor = self._model, self._engine.cursor
        taken = cursor or model.rollout_length  # of the latest step's rollout
        ways: dict[str, Callable[[], Any]] = {
            "callback": lambda: self._callback,
            "env": model.get_env,
            "iteration": lambda: model.num_rollouts,
            "n_rollout_steps": lambda: model.rollout_length,
            "n_steps": lambda: taken - (not self.is_rollout_end),
            "num_collected_steps": lambda: taken,
            "obs_tensor": lambda: model.policy.obs_to_tensor(known["transition"].observation)[0],
            "action_masks": lambda: known["transition"].extras["action_mask"],
        }
        if model.has_replay:
            ways["replay_buffer"] = lambda: model.replay_buffer
            ways["buffer_actions"] = lambda: _scaled(model.action_space, known["clipped_actions"])
            for name in ("train_freq", "action_noise", "learning_starts"):
                ways[name] = lambda: getattr(model, key, None)
        else:
            ways["values"] = lambda: self._values(known)
            ways["log_probs"] = lambda: self._evaluated(known)[1]
        if not model.inputs.masks:
            del ways["action_masks"]
        if key not in ways:
            advice = _INSTEAD.get(key) or unknown("key", key, [*known, *STEP_KEYS, *ways])
            raise NoLocalError(f"This agent's callbacks have no locals[{key!r}]. {advice}")
        return ways[key]()

    def _latest_step(self, key: str) -> Any:
        """Between chunks. It has been stored by then, so a write is refused rather than lost."""
        engine, run = self._engine, self._engine.run
        if run.num_timesteps == self._first_step or not engine.attached.running:
            raise NoLocalError(
                f"There is no locals[{key!r}] before the first step. Read it in _on_step."
            )
        ended = [episode for episode in self.episodes if episode.step == run.num_timesteps]
        step = StepLocals(*engine.attached.last_step(), engine.spaces, ended, run.seconds)
        return step.values[key] if key == "infos" else jax.tree.map(_read_only, step.values[key])

    def _values(self, known: Locals) -> Any:
        if not self.is_rollout_end:
            return self._evaluated(known)[0]
        # As in SB3, they are now those of the next observations.
        step, policy = known["transition"], self._model.policy
        if "memory" not in step.extras:
            return policy.predict_values(known["new_obs"])
        _, memory = policy.get_distribution(step.observation, **_context(step))
        return policy.predict_values(known["new_obs"], memory, step.ended)

    def _evaluated(self, known: Locals) -> Any:
        step = known["transition"]
        return self._model.policy.evaluate_actions(step.observation, step.action, **_context(step))


def _context(step: Transition) -> dict[str, Any]:
    """What the policy acted on besides the observation, under its keywords."""
    names = {"action_mask": "action_masks", "memory": "lstm_states"}
    return {names[name]: value for name, value in step.extras.items() if name in names}


def _read_only(array: Any) -> np.ndarray:
    copy = np.array(array)
    copy.flags.writeable = False
    return copy


def _scaled(space: Any, actions: Any) -> Any:
    """From -1 to 1, as SB3's replay holds them."""
    if isinstance(space, spaces.Box):
        actions = 2 * (actions - space.low) / (space.high - space.low) - 1
    return jax.tree.map(_read_only, actions)
