"""The hyperparameters of AWAC."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.off_policy import NO_MEMORY, ContinuousSettings, without_memory
from rollwright.settings.schedules import scheduled


class AWACSettings(ContinuousSettings):
    """Advantage-weighted actor-critic."""

    lacks = NO_MEMORY

    policy: str = without_memory()
    learning_starts: int = redeclared(ContinuousSettings, "learning_starts", 0)
    cloning_steps: int = setting(1000, checks.count(0), "gradient steps of behaviour cloning")
    cloning_data: Any = setting(
        None, lambda data: data, "what to clone, if not the demonstrations; in the same forms"
    )
    offline_steps: int = setting(10_000, checks.count(0), "gradient steps before going online")
    awac_lambda: float = setting(
        2.0, scheduled(1e-6), "temperature of the weights, in reward units; large values clone"
    )
    sampled_baseline: bool = setting(
        False, checks.flag, "measure advantages from a sampled action, not the likeliest"
    )

    def validate(self) -> None:
        super().validate()
        if self.cloning_data is not None and not self.cloning_steps:
            raise SettingError("cloning_data needs cloning_steps.")
