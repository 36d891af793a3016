"""The hyperparameters of RiskSAC."""

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.hyperparameters import Fixed
from rollwright.settings.off_policy import NO_MEMORY, refuse_empty_support, without_memory
from rollwright.settings.sac import BOX_ONLY, SACSettings
from rollwright.settings.schedules import scheduled


class RiskSACSettings(SACSettings):
    """Soft actor-critic with CVaR and a chaotic mean-variance penalty."""

    lacks = NO_MEMORY | BOX_ONLY

    policy: str = without_memory()
    cvar_alpha: float = setting(
        0.3, scheduled(1e-4, 1), "the worst share of returns that counts; 1 gives the mean"
    )
    cmv_beta: float = setting(1.0, scheduled(0), "weight of the variance of reward surprises")
    next_state_cost: bool = setting(False, checks.flag, "surprises in the next state count too")
    support_dim: int = setting(
        200, checks.compiled_count(2), "atoms of the distribution of returns"
    )
    min_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "the lowest atom; by default it follows the returns"
    )
    max_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "the highest atom; by default it follows them too"
    )

    def validate(self) -> None:
        super().validate()
        refuse_empty_support(self.min_v, self.max_v)
        if self.n_steps > 1:
            raise SettingError("RiskSAC models the reward of each step, so n_steps must be 1.")
