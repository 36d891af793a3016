"""The hyperparameters of TQC, with sb3-contrib's names and defaults."""

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.networks import SquashedNetworkSettings
from rollwright.settings.sac import BOX_ONLY, SACSettings


class TQCNetworkSettings(SquashedNetworkSettings):
    """The `policy_kwargs` of TQC."""

    n_quantiles: int = setting(25, checks.compiled_count(), "quantiles that each critic gives")


class TQCSettings(SACSettings):
    """Truncated quantile critics."""

    lacks = BOX_ONLY

    policy_kwargs: TQCNetworkSettings = redeclared(
        SACSettings, "policy_kwargs", None, check=TQCNetworkSettings.coerce
    )
    top_quantiles_to_drop_per_net: Adjustable = setting(
        2, checks.compiled_count(0), "the highest target quantiles to leave out, for each critic"
    )

    def validate(self) -> None:
        super().validate()
        if self.top_quantiles_to_drop_per_net >= self.policy_kwargs.n_quantiles:
            raise SettingError(
                f"top_quantiles_to_drop_per_net ({self.top_quantiles_to_drop_per_net}) must be "
                f"below n_quantiles ({self.policy_kwargs.n_quantiles}), or no target is left."
            )
