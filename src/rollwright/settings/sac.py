"""The hyperparameters of SAC, with SB3's names and defaults."""

from math import log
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
        "auto", checks.or_auto(scheduled()), "for Box actions, auto is minus their number"
    )
    target_entropy_scale: float = setting(
        0.5, scheduled(0, 1), "for Discrete actions, auto is this share of the largest entropy"
    )
    policy_delay: int = setting(
        1, checks.compiled_count(), "critic steps for each step of the actor"
    )
    qf_learning_rate: float | None = setting(
        None, checks.optional(scheduled(0)), "the critics' step size, if not learning_rate"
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
        if self.scales_entropy and not (self.learns_temperature and self.target_entropy == "auto"):  # type: ignore[comparison-overlap]
            raise SettingError('target_entropy_scale needs "auto" as ent_coef and target_entropy.')
        if self.mer and self.qf_learning_rate is not None:
            raise SettingError("mer boosts learning_rate alone, so leave out qf_learning_rate.")

    @property
    def scales_entropy(self) -> bool:
        """Whether `target_entropy_scale` has been given."""
        usual = self.defaults().get("target_entropy_scale", self.target_entropy_scale)
        return bool(self.target_entropy_scale != usual)

    def require_fit(self, options: int) -> None:
        """Refuse settings that are not for actions with this many options; a Box has 0."""
        if not options:
            if self.scales_entropy:
                raise SettingError("target_entropy_scale needs Discrete actions.")
        elif self.use_sde or self.action_noise is not None:
            name = "use_sde=True" if self.use_sde else "action_noise"
            raise SettingError(f"{name} needs Box actions, but they are Discrete.")
        elif isinstance(self.target_entropy, float) and not 0 < self.target_entropy < log(options):
            raise SettingError(
                f"target_entropy must be between 0 and {log(options):.3g}, which is the largest "
                f"entropy of {options} actions; got {self.target_entropy:g}."
            )

    @property
    def initial_temperature(self) -> float:
        """Where a learned temperature starts: 0.1 for "auto_0.1", and 1 for "auto"."""
        return float(str(self.ent_coef).partition("_")[2] or 1)

    @property
    def learns_temperature(self) -> bool:
        """Whether `ent_coef` is one of the `auto` forms."""
        return isinstance(self.ent_coef, str)


BOX_ONLY = {"target_entropy_scale": "that is for Discrete actions, which SAC takes"}
"""What a variant `lacks` that takes Box actions alone."""
