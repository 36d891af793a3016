"""The hyperparameters of DQN and Rainbow, with SB3's names and defaults."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Adjustable, Fixed
from rollwright.settings.networks import QNetworkSettings
from rollwright.settings.off_policy import OffPolicySettings, SequenceSettings, refuse_empty_support


class DQNSettings(SequenceSettings):
    """Deep Q-learning."""

    policy_kwargs: QNetworkSettings = setting(
        None, QNetworkSettings.coerce, "network and optimiser, as in {net_arch: [256, 256]}"
    )
    learning_rate: float = redeclared(OffPolicySettings, "learning_rate", 1e-4)
    batch_size: Adjustable = redeclared(OffPolicySettings, "batch_size", 32)
    tau: float = redeclared(OffPolicySettings, "tau", 1.0)
    train_freq: int | tuple[int, str] = redeclared(OffPolicySettings, "train_freq", 4)
    target_update_interval: Adjustable = setting(
        10_000, checks.compiled_count(), "steps between target updates"
    )
    exploration_fraction: float = setting(
        0.1, checks.number(0, 1), "share of training over which ε falls"
    )
    exploration_initial_eps: float = setting(1.0, checks.number(0, 1), "ε at first; 0 with noisy")
    exploration_final_eps: float = setting(0.05, checks.number(0, 1), "ε in the end; 0 with noisy")
    evaluation_eps: float | None = setting(
        None,
        checks.optional(checks.number(0, 1)),
        "ε of sampled actions outside training, if not training's",
    )
    max_grad_norm: float | None = redeclared(OffPolicySettings, "max_grad_norm", 10.0)
    double: bool = setting(False, checks.flag, "the online network picks the target's action")
    dueling: bool = setting(False, checks.flag, "separate streams for value and advantages")
    categorical: bool = setting(False, checks.flag, "learn the distribution of returns")
    noisy: bool = setting(False, checks.flag, "explore through noisy layers")
    prioritized: bool = setting(False, checks.flag, "sample transitions by their error")
    support_dim: int = setting(
        51, checks.compiled_count(2), "categorical: atoms of the distribution"
    )
    min_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "categorical: the lowest atom; follows the returns"
    )
    max_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "categorical: the highest atom; follows the returns"
    )
    categorical_priority: str = setting(
        "kl",
        checks.choice("categorical_priority", ("kl", "cross_entropy")),
        "categorical: the error that priorities follow, kl or cross_entropy",
    )
    noisy_std: Fixed = setting(0.5, checks.number(0), "noisy: the initial scale of the noise")

    def __init__(self, **values: Any) -> None:
        if values.get("noisy", self.defaults()["noisy"]):
            for name in ("exploration_initial_eps", "exploration_final_eps"):
                if self.__dataclass_fields__[name] is DQNSettings.__dataclass_fields__[name]:
                    values.setdefault(name, 0.0)  # unless a subclass has a default of its own
        super().__init__(**values)

    def validate(self) -> None:
        super().validate()
        # Format 1's checkpoints and configs hold this pair for every DQN, categorical or not.
        ends = () if (self.min_v, self.max_v) == (-10, 10) else ("min_v", "max_v")
        needs = dict.fromkeys(("support_dim", *ends, "categorical_priority"), "categorical")
        for name, switch in {**needs, "noisy_std": "noisy"}.items():
            is_set = getattr(self, name) != self.defaults().get(name, getattr(self, name))
            if is_set and not getattr(self, switch):
                raise SettingError(f"{name} needs {switch}=True.")
        refuse_empty_support(self.min_v, self.max_v)


class RainbowSettings(DQNSettings):
    """Deep Q-learning with all six improvements."""

    n_steps: int = redeclared(DQNSettings, "n_steps", 3)
    double: bool = redeclared(DQNSettings, "double", True)
    dueling: bool = redeclared(DQNSettings, "dueling", True)
    categorical: bool = redeclared(DQNSettings, "categorical", True)
    noisy: bool = redeclared(DQNSettings, "noisy", True)
    prioritized: bool = redeclared(DQNSettings, "prioritized", True)
