"""The hyperparameters of QR-DQN, with sb3-contrib's names and defaults."""

from typing import Any

from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.dqn import DQNSettings
from rollwright.settings.networks import QNetworkSettings


class QuantileNetworkSettings(QNetworkSettings):
    """The `policy_kwargs` of QR-DQN."""

    n_quantiles: int = setting(200, checks.compiled_count(), "quantiles of each action's return")


class QRDQNSettings(DQNSettings):
    """Quantile regression DQN."""

    lacks = dict.fromkeys(
        ("categorical", "support_dim", "min_v", "max_v", "categorical_priority"),
        "its distribution of returns has quantiles, and no atoms",
    )

    policy_kwargs: QuantileNetworkSettings = redeclared(
        DQNSettings, "policy_kwargs", None, check=QuantileNetworkSettings.coerce
    )
    learning_rate: float = redeclared(DQNSettings, "learning_rate", 5e-5)
    exploration_fraction: float = redeclared(DQNSettings, "exploration_fraction", 0.005)
    exploration_final_eps: float = redeclared(DQNSettings, "exploration_final_eps", 0.01)
    max_grad_norm: float | None = redeclared(DQNSettings, "max_grad_norm", None)

    def __init__(self, **values: Any) -> None:
        if values.get("noisy"):
            values.setdefault("exploration_final_eps", 0.0)
        super().__init__(**values)
