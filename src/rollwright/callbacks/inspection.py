"""Seeing inside: a trace of steps, per-sample dumps, and pictures of rollouts."""

import abc
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.values import action_for_environment, take
from rollwright.errors import StorageError, spell_checked
from rollwright.logging.ledger import Ledger
from rollwright.plots import plot_rollout
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import manifests
from rollwright.storage.atomic import PathLike, append, ends_in_mid_line, replacing, writing
from rollwright.training.callbacks import BaseCallback, PeriodicCallback

_BEGINNING = '{"step": '


class StepTrace(BaseCallback):
    """Append to `path` one line of JSON for each step of each environment. This is slow."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._path = Path(path)
        self._ledger = Ledger(self._path)

    def _init_callback(self) -> None:
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not _BEGINNING.startswith(next(self._lines(), "")[: len(_BEGINNING)]):
                raise StorageError(
                    f"{self._path} is not a trace of steps, and is left as it is. Move it away, "
                    "or choose another path."
                )
        self._ledger.begin()

    def _lines(self) -> Iterator[str]:
        if self._path.is_file():
            with self._path.open(encoding="latin-1", newline="\n") as file:  # any bytes, unchanged
                yield from file

    def _on_step(self) -> bool:
        if self.num_timesteps:  # a parent may call during pretraining
            step = self.model.last_step()
            lines = [self._line(step, env) for env in range(self.model.n_envs)]
            self._ledger.announce(lines)
            append(self._path, b"\n" * ends_in_mid_line(self._path) + "".join(lines).encode())
            self._ledger.confirm(lines)
        return True

    def _line(self, step: Any, env: int) -> str:
        spaces = self.model.spaces
        line = {
            "step": self.num_timesteps,
            "env": env,
            "observation": take(spaces.observation, step.observation, env),
            "action": take(spaces.action, action_for_environment(spaces.action, step.action), env),
            "reward": step.reward[env],
            "next_observation": take(spaces.observation, step.next_observation, env),
            "terminated": step.terminated[env],
            "truncated": step.truncated[env],
            "extras": {name: each[env] for name, each in step.extras.items() if name != "memory"},
        }
        return json.dumps(line, default=lambda array: array.tolist()) + "\n"

    def state(self) -> dict[str, Any]:
        return {**super().state(), **self._ledger.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "size" in state:  # format 1 may count bytes
            size, lines = manifests.count(state["size"], "size"), list(self._lines())
            rows = sum(end <= size for end in itertools.accumulate(map(len, lines)))
            is_same = rows and state["name"] == self._path.name
            state = {**state, "rows": rows, "last": lines[rows - 1] if is_same else ""}
        is_torn = ends_in_mid_line(self._path)
        if later := self._ledger.resume(state, self._lines(), is_torn=is_torn):
            with replacing(self._path) as file:
                kept = (line for place, line in enumerate(self._lines()) if place not in later)
                file.writelines(line.encode("latin-1") for line in kept)


class UpdateCallback(PeriodicCallback, abc.ABC):
    """Writes a file, named by the step count, after every so many updates.

    As a child it counts calls, and writes when the rollout under way has had its update.
    """

    @spell_checked
    def __init__(self, folder: PathLike, *, every_updates: int = 1) -> None:
        super().__init__()
        self._folder = Path(folder)
        self._every_updates: int = checked("every_updates", every_updates, checks.count())

    @abc.abstractmethod
    def _write(self, samples: dict[str, Any]) -> None:
        """Write the file, given the update's per-sample arrays."""

    def due_in(self) -> int:
        model = self.model
        updates = self._every_updates - model.num_rollouts % self._every_updates
        steps = (1 if self._is_waiting else updates) * model.rollout_length
        return max(int(steps - model.rollout_step), 1)

    def _on_step(self) -> bool:
        if self._is_child:
            self._is_waiting |= self.n_calls % self._every_updates == 0
        elif self.model.rollout_step == 0 and self.model.num_rollouts % self._every_updates == 0:
            self._write(self.model.last_samples())
        return True

    def on_settled(self) -> None:
        if (
            self._is_waiting
            and self.model.rollout_step == 0
            and (samples := self.model.last_samples())
        ):
            self.num_timesteps = self.model.num_timesteps
            self._write(samples)
            self._is_waiting = False


class SampleDump(UpdateCallback):
    """Save `samples_{step}.npz` in `folder`, after every `every_updates` updates.

    Its arrays are time × environments, in the order collected: `advantages`, `returns`, `values`
    and `log_probs`; for PPO also each sample's `ratios` and exact `kls` after the update, and its
    `clip_lows` and `clip_highs`.
    """

    def _write(self, samples: dict[str, Any]) -> None:
        with replacing(self._folder / f"samples_{self.num_timesteps}.npz") as file:
            np.savez(file, **samples)


class RolloutPlot(UpdateCallback):
    """Draw `rollout_{step}.png` in `folder`, after every `every_updates` updates.

    It shows the first environment's rollout, and the values and advantages that were made of it.
    """

    def _write(self, samples: dict[str, Any]) -> None:
        title = f"Environment 0, in the rollout that ended at step {self.num_timesteps:,}"
        path = self._folder / f"rollout_{self.num_timesteps}.png"
        plot_rollout(path, self.model.spaces, self.model.last_rollout(), samples, title)
