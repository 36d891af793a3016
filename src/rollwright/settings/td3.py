"""The hyperparameters of TD3 and DDPG, with SB3's names and defaults."""

from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.off_policy import ContinuousSettings
from rollwright.settings.schedules import scheduled


class DDPGSettings(ContinuousSettings):
    """Deep deterministic policy gradient."""

    learning_rate: float = redeclared(ContinuousSettings, "learning_rate", 1e-3)


class TD3Settings(DDPGSettings):
    """Twin delayed deep deterministic policy gradient."""

    policy_delay: Adjustable = setting(
        2, checks.compiled_count(), "critic steps for each step of the actor"
    )
    target_policy_noise: float = setting(0.2, scheduled(0), "deviation of the target's noise")
    target_noise_clip: float = setting(0.5, scheduled(0), "bound on the target's noise")
