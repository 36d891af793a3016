"""The hyperparameters of CrossQ, with sb3-contrib's names and defaults."""

from typing import ClassVar

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Fixed
from rollwright.settings.networks import SquashedNetworkSettings
from rollwright.settings.off_policy import NO_MEMORY, without_memory
from rollwright.settings.sac import BOX_ONLY, SACSettings

_OF_BATCH_NORM = {"batch_norm_momentum", "batch_norm_eps", "renorm_warmup_steps"}


class CrossQNetworkSettings(SquashedNetworkSettings):
    """The `policy_kwargs` of CrossQ."""

    batch_norm: bool = setting(True, checks.flag, "batch renormalisation before each dense layer")
    batch_norm_momentum: Fixed = setting(
        0.01, checks.number(0, 1), "how far the running statistics move towards a batch's"
    )
    batch_norm_eps: Fixed = setting(1e-3, checks.number(0, above=True), "added to each variance")
    renorm_warmup_steps: int = setting(
        100_000, checks.count(0, 2**24 - 1), "gradient steps of plain batch normalisation"
    )

    def validate(self) -> None:
        super().validate()
        if not self.batch_norm and (asked := _OF_BATCH_NORM & self.changed().keys()):
            raise SettingError(f"{min(asked)} needs batch_norm=True.")


class CrossQSettings(SACSettings):
    """SAC with batch renormalisation in place of target networks."""

    lacks: ClassVar = {
        **NO_MEMORY,
        **BOX_ONLY,
        **dict.fromkeys(("tau", "target_update_interval"), "it has no target networks"),
    }

    policy: str = without_memory()
    policy_kwargs: CrossQNetworkSettings = redeclared(
        SACSettings, "policy_kwargs", None, check=CrossQNetworkSettings.coerce
    )
    learning_rate: float = redeclared(SACSettings, "learning_rate", 1e-3)
    policy_delay: int = redeclared(SACSettings, "policy_delay", 3)
