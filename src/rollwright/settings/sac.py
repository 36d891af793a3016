"""The hyperparameters of SAC, with SB3's names and defaults."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.networks import SquashedNetworkSettings
from rollwright.settings.off_policy import ContinuousSettings
from rollwright.settings.schedules import scheduled


def _temperature(value: Any) -> Any:
    try:
        if not (isinstance(value, str) and value.startswith("auto")):
            return scheduled(0)(value)
        if value != "auto":
            checks.number(0, above=True)(float(value.removeprefix("auto_")))
    except (Expected, ValueError):
        raise Expected('"auto", "auto_0.1" to start from 0.1, a number or a schedule') from None
    return value


class SACSettings(ContinuousSettings):
    """Soft actor-critic."""

    policy_kwargs: SquashedNetworkSettings = redeclared(
        ContinuousSettings, "policy_kwargs", None, check=SquashedNetworkSettings.coerce
    )
    ent_coef: float = setting("auto", _temperature, "temperature: a number, auto, or auto_0.1")
    target_entropy: float = setting(
        "auto", checks.or_auto(scheduled()), "auto is minus the number of actions"
    )
    target_update_interval: Adjustable = setting(
        1, checks.compiled_count(), "gradient steps between target updates"
    )
    use_sde: bool = setting(False, checks.flag, "state-dependent exploration (gSDE)")
    sde_sample_freq: int = setting(
        -1,
        checks.compiled_count(-1),
        "steps between draws of gSDE's noise; -1 draws after each update",
    )
    use_sde_at_warmup: bool = setting(False, checks.flag, "warm up with gSDE, not uniformly")

    def validate(self) -> None:
        super().validate()
        asked = [*self.policy_kwargs.changed().keys() & {"log_std_init", "use_expln", "clip_mean"}]
        asked += ["sde_sample_freq"] * (self.sde_sample_freq > 0)
        asked += ["use_sde_at_warmup"] * self.use_sde_at_warmup
        if asked and not self.use_sde:
            raise SettingError(f"{asked[0]} needs use_sde=True.")
        if self.use_sde and not isinstance(self.train_freq, int):
            raise SettingError(
                "gSDE's noise lasts between updates, so train_freq must count steps."
            )
        if self.target_entropy != "auto" and not self.learns_temperature:  # type: ignore[comparison-overlap]
            raise SettingError('target_entropy needs ent_coef="auto".')

    @property
    def initial_temperature(self) -> float:
        """Where a learned temperature starts: 0.1 for "auto_0.1", and 1 for "auto"."""
        return float(str(self.ent_coef).partition("_")[2] or 1)

    @property
    def learns_temperature(self) -> bool:
        """Whether `ent_coef` is one of the `auto` forms."""
        return isinstance(self.ent_coef, str)
