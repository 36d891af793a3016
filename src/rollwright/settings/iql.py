"""The hyperparameters of implicit Q-learning."""

from typing import ClassVar

from rollwright.settings import checks
from rollwright.settings.awac import AWACSettings
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.schedules import scheduled


class IQLSettings(AWACSettings):
    """Implicit Q-learning."""

    lacks: ClassVar = {
        "awac_lambda": "its weights follow beta, which is 1 / awac_lambda",
        "sampled_baseline": "its baseline is a value network",
    }

    cloning_steps: int = redeclared(AWACSettings, "cloning_steps", 0)
    expectile: float = setting(
        0.7, scheduled(0, 1), "τ: V is the mean of Q over the data at 0.5, and its maximum near 1"
    )
    beta: float = setting(3.0, scheduled(0), "inverse temperature of the weights; 0 clones")
    max_weight: float = setting(100.0, checks.bound, "bound on the weight of one action")
