"""The hyperparameters of A2C, with SB3's names and defaults."""

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.on_policy import ActorCriticSettings


class A2CSettings(ActorCriticSettings):
    """Advantage actor-critic."""

    learning_rate: float = redeclared(ActorCriticSettings, "learning_rate", 7e-4)
    n_steps: int = redeclared(ActorCriticSettings, "n_steps", 5)
    gae_lambda: float = redeclared(ActorCriticSettings, "gae_lambda", 1.0)
    normalize_advantage: bool = redeclared(ActorCriticSettings, "normalize_advantage", False)
    use_rms_prop: bool = setting(True, checks.flag, "RMSprop rather than Adam")
    rms_prop_eps: float = setting(1e-5, checks.number(0, above=True), "RMSprop's epsilon")

    def validate(self) -> None:
        super().validate()
        if self.rms_prop_eps != self.defaults()["rms_prop_eps"] and not self.uses_rms_prop:
            raise SettingError(
                "rms_prop_eps needs use_rms_prop=True and no optimizer_class. "
                "For another optimiser, put eps in optimizer_kwargs."
            )

    @property
    def uses_rms_prop(self) -> bool:
        """Whether the default RMSprop is in use, as opposed to a chosen optimiser."""
        return self.use_rms_prop and self.policy_kwargs.optimizer_class is None
