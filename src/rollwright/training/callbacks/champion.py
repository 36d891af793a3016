"""Keeping self-play's best."""

from pathlib import Path
from typing import Any

from rollwright.errors import SettingError
from rollwright.storage.atomic import PathLike
from rollwright.training.callbacks.base import NEVER, ChunkCallback


class SaveChampion(ChunkCallback):
    """Save a `SelfPlay` to `path` whenever its learner becomes champion."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._path = Path(path)

    def _init_callback(self) -> None:
        if not hasattr(self.model, "promotions"):
            raise SettingError("SaveChampion is for SelfPlay. Other agents have EvalCallback.")
        self._saved = self.model.promotions

    def due_in(self) -> int:
        return NEVER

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
