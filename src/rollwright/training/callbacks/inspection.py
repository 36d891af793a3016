"""Seeing inside: a trace of steps, per-sample dumps, and pictures of rollouts."""

import abc
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.envs.values import take
from rollwright.errors import spell_checked
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, replacing, writing
from rollwright.training.callbacks.base import BaseCallback, ChunkCallback
from rollwright.training.plots.rollout import plot_rollout


class StepTrace(BaseCallback):
    """Append one line of JSON for each step of each environment. This is slow, and opt-in."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path = Path(path)

    def _on_step(self) -> bool:
        step, spaces = self.locals["transition"], self.model.engine.spaces
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                for env in range(self.model.n_envs):
                    line = {
                        "step": self.num_timesteps,
                        "env": env,
                        "observation": take(spaces.observation, step.observation, env),
                        "action": take(spaces.action, self.locals["clipped_actions"], env),
                        "reward": step.reward[env],
                        "next_observation": take(spaces.observation, step.next_observation, env),
                        "terminated": step.terminated[env],
                        "truncated": step.truncated[env],
                        "extras": {k: v[env] for k, v in step.extras.items() if k != "memory"},
                    }
                    file.write(json.dumps(line, default=lambda array: array.tolist()) + "\n")
        return True

    def state(self) -> dict[str, Any]:
        size = self.path.stat().st_size if self.path.exists() else 0
        return {**super().state(), "name": self.path.name, "size": size}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if state["name"] == self.path.name and self.state()["size"] > state["size"]:
            os.truncate(self.path, state["size"])


class UpdateCallback(ChunkCallback):
    """Writes a file, named by the step count, after every so many updates."""

    @spell_checked
    def __init__(self, folder: PathLike, *, every_updates: int = 1) -> None:
        super().__init__()
        self.folder = Path(folder)
        self.every_updates: int = checked("every_updates", every_updates, checks.count())

    @abc.abstractmethod
    def _write(self, samples: dict[str, Any]) -> None:
        """Write the file, given the update's per-sample arrays."""

    def due_in(self) -> int:
        engine = self.model.engine
        updates = self.every_updates - engine.run.iterations % self.every_updates
        return max(int(updates * engine.learner.rollout_length - engine.attached.cursor), 1)

    def _on_step(self) -> bool:
        engine = self.model.engine
        if engine.attached.cursor == 0 and engine.run.iterations % self.every_updates == 0:
            self._write(jax.device_get(engine.attached.samples))
        return True


class SampleDump(UpdateCallback):
    """Save `samples_{step}.npz`, with arrays of time × environments, in the order collected.

    It holds `advantages`, `returns`, `values` and `log_probs`; for PPO also each sample's
    `ratios` and exact `kls` after the update, and its `clip_lows` and `clip_highs`.
    """

    def _write(self, samples: dict[str, Any]) -> None:
        with replacing(self.folder / f"samples_{self.num_timesteps}.npz") as file:
            np.savez(file, **samples)


class RolloutPlot(UpdateCallback):
    """Draw `rollout_{step}.png`: the first environment's rollout, and what was made of it."""

    def _write(self, samples: dict[str, Any]) -> None:
        engine = self.model.engine
        title = f"Environment 0, in the rollout that ended at step {self.num_timesteps:,}"
        with replacing(self.folder / f"rollout_{self.num_timesteps}.png") as file:
            plot_rollout(file, engine.spaces, engine.attached.last_rollout(), samples, title)
