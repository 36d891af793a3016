"""The hyperparameters of AWAC."""

from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.off_policy import ContinuousSettings
from rollwright.settings.schedules import scheduled


class AWACSettings(ContinuousSettings):
    """Advantage-weighted actor-critic."""

    learning_starts: int = redeclared(ContinuousSettings, "learning_starts", 0)
    cloning_steps: int = setting(1000, checks.count(0), "gradient steps of behaviour cloning")
    offline_steps: int = setting(10_000, checks.count(0), "gradient steps before going online")
    awac_lambda: float = setting(
        2.0, scheduled(1e-6), "temperature of the weights, in reward units; large values clone"
    )
    sampled_baseline: bool = setting(
        False, checks.flag, "measure advantages from a sampled action, not the likeliest"
    )
