"""The hyperparameters of behaviour cloning."""

from typing import ClassVar

from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Fixed
from rollwright.settings.networks import EncoderSettings, QNetworkSettings, hidden_widths
from rollwright.settings.off_policy import OffPolicySettings


class CloneNetworkSettings(EncoderSettings):
    """The `policy_kwargs` of BC."""

    lacks: ClassVar = {"critic_only": "it has no critic"}

    net_arch: tuple[int, ...] | None = setting(
        None, checks.optional(hidden_widths), "hidden widths: [256, 256], or none after CnnPolicy"
    )
    dropout_rate: Fixed = redeclared(QNetworkSettings, "dropout_rate", 0.0)


class BCSettings(OffPolicySettings):
    """Behaviour cloning."""

    lacks: ClassVar = {
        **dict.fromkeys(("gamma", "tau", "n_steps"), "it learns no values"),
        **dict.fromkeys(("mer", "include_newest"), "it learns from its demonstrations alone"),
    }

    policy_kwargs: CloneNetworkSettings = setting(
        None, CloneNetworkSettings.coerce, "network and optimiser, as in {net_arch: [256, 256]}"
    )
    learning_rate: float = redeclared(OffPolicySettings, "learning_rate", 1e-3)
    learning_starts: int = redeclared(
        OffPolicySettings, "learning_starts", 0, summary="steps of play before it clones on"
    )
    offline_steps: int = setting(10_000, checks.count(0), "gradient steps before it first plays")
