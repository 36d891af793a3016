"""Saving as training goes."""

import re
from pathlib import Path

from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.errors import SettingError, spell_checked
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike
from rollwright.training.callbacks.base import PeriodicCallback


def saved_checkpoints(folder: Path, prefix: str) -> dict[int, Path]:
    """The checkpoints in a folder by step count, oldest first."""
    pattern = re.compile(rf"{re.escape(prefix)}_(\d+)_steps\.zip")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("*.zip"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


class CheckpointCallback(PeriodicCallback):
    """Save `{name_prefix}_{steps}_steps.zip` at intervals, and on Ctrl-C or SIGTERM.

    `keep` removes all but the newest few, and `at_start` also saves before the first step. Any
    replay is inside, unless `save_replay_buffer=False`. So is the agent's own normaliser;
    `save_vecnormalize` has SB3's save itself alongside.
    """

    @spell_checked
    def __init__(
        self,
        save_freq: int | None = None,
        save_path: PathLike | None = None,
        name_prefix: str = "rl_model",
        *,
        every: int | None = None,
        keep: int | None = None,
        at_start: bool = False,
        save_replay_buffer: bool = True,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(every, ("save_freq", save_freq), verbose)
        if save_path is None:
            raise SettingError("CheckpointCallback needs a save_path: a folder for checkpoints.")
        self.save_freq, self.save_path, self.name_prefix = save_freq, Path(save_path), name_prefix
        self.keep: int | None = checked("keep", keep, checks.optional(checks.count()))
        self.save_replay_buffer, self.save_vecnormalize = save_replay_buffer, save_vecnormalize
        self._wanted = at_start

    def _on_step(self) -> bool:
        self._wanted |= self.is_due
        return True

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        self._wanted |= phase_ended or self.passed_since(before)
        return True

    def on_settled(self) -> None:
        if self._wanted:
            self.save()

    def on_interrupt(self) -> str:
        return str(self.save())

    def save(self) -> Path:
        """Save now."""
        self._wanted, step = False, self.model.num_timesteps
        path = self.save_path / f"{self.name_prefix}_{step}_steps.zip"
        self.model.save(path, replay=self.save_replay_buffer)
        if self.save_vecnormalize and (wrapper := find_vec_normalize(self.training_env)):
            wrapper.save(self.save_path / f"{self.name_prefix}_vecnormalize_{step}_steps.pkl")
        if self.verbose >= 2:
            print(f"Saved {path}")
        if self.keep is not None:
            saved = saved_checkpoints(self.save_path, self.name_prefix)
            for old in [each for count, each in saved.items() if count <= step][: -self.keep]:
                old.unlink(missing_ok=True)
        return path
