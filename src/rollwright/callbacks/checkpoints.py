"""Saving as training goes: at intervals, at the best training score, and self-play's best."""

import contextlib
import glob
import math
import re
import statistics
from pathlib import Path
from typing import Any

from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.errors import SettingError, StorageError, spell_checked
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import checkpoint, manifests
from rollwright.storage.atomic import (
    PathLike,
    RefusedError,
    drafting,
    remove,
    remove_drafts,
    writing,
)
from rollwright.storage.manifests import Count
from rollwright.training.callbacks import PeriodicCallback, require_one_period


def saved_checkpoints(folder: Path, prefix: str) -> dict[int, Path]:
    """The checkpoints in a folder by step count, oldest first."""
    pattern = re.compile(rf"{re.escape(prefix)}_(\d+)_steps\.zip")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("*.zip"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def prune_checkpoints(folder: Path, prefix: str, steps: list[int], keep: int) -> list[int]:
    """Remove all but the last few of these checkpoints. Returns those that are left."""
    in_use = []
    for step in steps[:-keep]:
        try:
            remove(_statistics_path(folder, prefix, step))
            remove(_checkpoint_path(folder, prefix, step))
        except RefusedError:
            in_use.append(step)
    return in_use + steps[-keep:]


def _checkpoint_path(folder: Path, prefix: str, step: int) -> Path:
    return folder / f"{prefix}_{step}_steps.zip"


def _statistics_path(folder: Path, prefix: str, step: int) -> Path:
    return folder / f"{prefix}_vecnormalize_{step}_steps.pkl"


class CheckpointCallback(PeriodicCallback):
    """Save `{name_prefix}_{steps}_steps.zip` at intervals, and on Ctrl-C or SIGTERM.

    Args:
        save_freq: The interval in calls, as in SB3: steps of each environment.
        save_path: The folder for the checkpoints.
        name_prefix: How their names begin.
        every: The interval in total steps. Give this or `save_freq`.
        keep: Of the checkpoints that this run has saved, remove all but this many of the newest.
        at_start: Also save before the first step.
        save_replay_buffer: Put any replay inside, as an exact resume needs.
        save_vecnormalize: Have SB3's `VecNormalize` save itself alongside. The agent's own
            normaliser is always inside.
        verbose: From 2, print each path.
    """

    @spell_checked
    def __init__(
        self,
        save_freq: int | None = None,
        save_path: PathLike | None = None,
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = True,
        save_vecnormalize: bool = False,
        verbose: int = 0,
        *,
        every: int | None = None,
        keep: int | None = None,
        at_start: bool = False,
    ) -> None:
        require_one_period(every, "save_freq", save_freq)
        super().__init__(every, verbose, every_calls=save_freq)
        if save_path is None:
            raise SettingError("CheckpointCallback needs a save_path: a folder for checkpoints.")
        self.save_path, self.name_prefix = save_path, name_prefix
        self.save_replay_buffer, self.save_vecnormalize = save_replay_buffer, save_vecnormalize
        self._keep: int | None = checked("keep", keep, checks.optional(checks.count()))
        self._wanted = at_start
        self._saved: list[int] = []

    @property
    def save_freq(self) -> int | None:
        """None if `every` was given. It may be assigned."""
        return self._period if self._counts_calls else None

    @save_freq.setter
    def save_freq(self, calls: int) -> None:
        self._period, self._counts_calls = checked("save_freq", calls, checks.count()), True

    @property
    def _folder(self) -> Path:
        return Path(self.save_path)

    def _checkpoint_path(self, checkpoint_type: str = "", extension: str = "") -> str:
        """For a subclass that saves more beside each checkpoint, as in SB3."""
        name = f"{self.name_prefix}_{checkpoint_type}{self.num_timesteps}_steps.{extension}"
        return str(self._folder / name)

    def _init_callback(self) -> None:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        if self.model.num_timesteps < max(self._saved, default=0):  # this is another run
            self._saved = []

    def _on_training_start(self) -> None:
        remove_drafts(self._folder, f"{glob.escape(self.name_prefix)}_*_steps.*")

    def _on_period(self) -> None:
        self._wanted = True

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        self._wanted |= phase_ended or self.has_passed(before, self.model.pretraining_steps)
        return True

    def on_settled(self) -> None:
        if self._wanted:
            self._save()

    def on_interrupt(self) -> str:
        return str(self._save())

    def state(self) -> dict[str, Any]:
        return {**super().state(), "saved": self._saved if self._keep else []}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._wanted &= not self._path.exists()  # the one that is being resumed
        saved = manifests.typed(state.get("saved", []), list[Count], "saved checkpoints")
        if saved and _checkpoint_path(self._folder, self.name_prefix, saved[-1]).exists():
            self._saved = list(saved)

    @property
    def _path(self) -> Path:
        return _checkpoint_path(self._folder, self.name_prefix, self.model.num_timesteps)

    def _save(self) -> Path:
        place, step = (self._folder, self.name_prefix), self.model.num_timesteps
        if self.save_vecnormalize and (wrapper := find_vec_normalize(self.training_env)):
            with drafting(_statistics_path(*place, step)) as draft:
                wrapper.save(draft)
        earlier = self._saved
        self._saved = [*(each for each in earlier if each != step), step]  # it lists itself
        try:
            self.model.save(self._path, replay=self.save_replay_buffer)
        except BaseException:
            self._saved = earlier
            raise
        self._wanted = False
        if self.verbose >= 2:
            print(f"Saved {self._path}")
        if self._keep is not None:
            self._saved = prune_checkpoints(*place, self._saved, self._keep)
        return self._path


class SaveBest(PeriodicCallback):
    """Save the agent whenever its training score is the best so far. It plays no episodes.

    The score is the mean return of the latest `stats_window_size` training episodes, as in the log.
    Earlier policies played some of those, and they explored.

    Args:
        path: A `.zip`, or a folder for `best_model.zip`.
        every: The interval between looks at the score, in total steps.
        min_episodes: A score counts once it is the mean of this many episodes, or of a full window.
            A run that ends with fewer saves its last agent.
        verbose: From 1, print each new best.
    """

    @spell_checked
    def __init__(
        self, path: PathLike, every: int = 1000, *, min_episodes: int = 10, verbose: int = 0
    ) -> None:
        super().__init__(every, verbose)
        self._path = Path(path) if Path(path).suffix == ".zip" else Path(path, "best_model.zip")
        self._least: int = checked("min_episodes", min_episodes, checks.count())
        self._wanted = False
        self.best_score = -math.inf
        """That of the saved agent."""

    def _init_callback(self) -> None:
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)

    def _on_period(self) -> None:
        self._wanted = True

    def on_settled(self) -> None:
        model, episodes = self.model, self.model.ep_info_buffer
        is_due, self._wanted = self._wanted or model.is_finished, False
        is_last_chance = model.is_finished and self.best_score == -math.inf
        least = 1 if is_last_chance else min(self._least, model.stats_window_size)
        if not is_due or len(episodes) < least:
            return
        earlier, score = self.best_score, statistics.fmean(each["r"] for each in episodes)
        if score <= earlier:
            return
        self.best_score = score  # the file holds its own score
        try:
            model.save(self._path)
        except BaseException:
            self.best_score = earlier
            raise
        if self.verbose:
            print(f"Best training score so far, {score:.2f}, at step {model.num_timesteps:,}")

    def state(self) -> dict[str, Any]:
        return {**super().state(), "training_score": self.best_score}

    def restore(self, state: dict[str, Any]) -> None:
        """A run that was killed may have saved a better agent after its last checkpoint."""
        super().restore(state)
        self.best_score = -math.inf
        with contextlib.suppress(StorageError), checkpoint.interpreting(self._path):
            for saved in checkpoint.read(self._path).manifest["companions"].values():
                if isinstance(saved, dict) and "training_score" in saved:
                    self.best_score = manifests.typed(saved["training_score"], float, "best score")


class SaveChampion(PeriodicCallback):
    """Save a `SelfPlay` to `path` whenever its learner becomes champion."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._path = Path(path)

    def _init_callback(self) -> None:
        if not hasattr(self.model, "promotions"):
            raise SettingError("SaveChampion is for SelfPlay. Other agents have EvalCallback.")
        self._saved = self.model.promotions

    def on_settled(self) -> None:
        if self.model.promotions > self._saved:
            self.model.save(self._path)
            self._saved = self.model.promotions

    def state(self) -> dict[str, Any]:
        is_owed = self.model.promotions > self._saved
        return {**super().state(), "owed_at": self.model.num_timesteps if is_owed else None}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._saved -= state.get("owed_at") == self.model.num_timesteps
