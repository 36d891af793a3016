"""The hyperparameters of PPO and RecurrentPPO, with SB3's names and defaults."""

import math
from collections.abc import Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.on_policy import ActorCriticSettings
from rollwright.settings.schedules import scheduled


def _objective(value: Any) -> Any:
    if not (isinstance(value, str | Mapping) or callable(value)):
        raise Expected("a name, an object from rw.objectives, or a function of a sample")
    return value


class PPOSettings(ActorCriticSettings):
    """Proximal policy optimisation."""

    batch_size: Adjustable = setting(64, checks.compiled_count(), "transitions in a minibatch")
    n_epochs: Adjustable = setting(10, checks.compiled_count(), "passes over each rollout")
    clip_range: float = setting(0.2, scheduled(0, above=True), "ε, the ratio's range around 1")
    clip_range_vf: float | None = setting(
        None, checks.optional(scheduled(0, above=True)), "how far a value may move in an update"
    )
    target_kl: float | None = setting(
        None,
        checks.optional(checks.bound),
        "end an update once its KL passes 1.5 times this",
    )
    objective: Any = setting("ratio", _objective, "the surrogate: a name, or {name: ..., ...}")
    advantage_scope: str = setting(
        "minibatch",
        checks.choice("advantage_scope", ("minibatch", "rollout")),
        "standardise advantages over each minibatch, or over the rollout",
    )
    pessimistic_value_clip: bool = setting(
        False, checks.flag, "take the larger of the clipped and unclipped value errors"
    )

    def validate(self) -> None:
        super().validate()
        if self.advantage_scope == "rollout" and not self.normalize_advantage:
            raise SettingError('advantage_scope="rollout" needs normalize_advantage=True.')
        if self.standardizes("minibatch") and self.batch_size == 1:
            raise SettingError("batch_size must be at least 2 with normalize_advantage=True.")
        if self.pessimistic_value_clip and self.clip_range_vf is None:
            raise SettingError("pessimistic_value_clip needs a clip_range_vf.")

    def standardizes(self, scope: str) -> bool:
        """Whether advantages are standardised over this scope."""
        return self.normalize_advantage and self.advantage_scope == scope

    @property
    def sequence_length(self) -> int:
        """How many consecutive steps stay together in a minibatch: the most that fill it evenly."""
        sequences = math.ceil(self.batch_size / self.n_steps)
        return self.batch_size // sequences if self.recurrent else 1


class RecurrentPPOSettings(PPOSettings):
    """PPO with sb3-contrib's defaults."""

    policy: str = redeclared(PPOSettings, "policy", "MlpLstmPolicy")
    n_steps: int = redeclared(PPOSettings, "n_steps", 128)
    batch_size: Adjustable = redeclared(PPOSettings, "batch_size", 128)

    def validate(self) -> None:
        if not self.recurrent:
            raise SettingError(
                f"The policy {self.policy} has no memory. Use MlpLstmPolicy, or plain PPO."
            )
        super().validate()
