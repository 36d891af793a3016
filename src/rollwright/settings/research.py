"""The hyperparameters of AWAC, RiskSAC and OffPAC."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.checks import or_auto
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Fixed
from rollwright.settings.networks import NetworkSettings
from rollwright.settings.off_policy import (
    ContinuousSettings,
    OffPolicySettings,
    SACSettings,
    refuse_empty_support,
)
from rollwright.settings.schedules import scheduled

POLICY_LOSSES = ("gradient", "kl", "earth_mover", "mse")

_positive, _share = checks.number(0, above=True), checks.number(0, 1)
_EPISODE_PIECE = 128


class AWACSettings(ContinuousSettings):
    """Advantage-weighted actor-critic."""

    learning_starts: int = redeclared(ContinuousSettings, "learning_starts", 0)
    demonstrations: str | None = setting(
        None, checks.optional(checks.text), "a Minari id or folder, a saved replay, or an .npz"
    )
    cloning_steps: int = setting(1000, checks.count(0), "gradient steps of behaviour cloning")
    offline_steps: int = setting(10_000, checks.count(0), "gradient steps before going online")
    awac_lambda: float = setting(
        2.0, scheduled(1e-6), "temperature of the weights, in reward units; large values clone"
    )
    sampled_baseline: bool = setting(
        False, checks.flag, "measure advantages from a sampled action, not the likeliest"
    )


class RiskSACSettings(SACSettings):
    """Soft actor-critic with CVaR and a chaotic mean-variance penalty."""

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


def _policy_loss(value: Any) -> str:
    name = str(value).lower().replace("-", "_").removeprefix("capo_")
    return checks.choice("policy_loss", POLICY_LOSSES)({"emd": "earth_mover"}.get(name, name))


class OffPACSettings(OffPolicySettings):
    """Off-policy actor-critic. A round is the gradient steps that follow one collection."""

    policy_kwargs: NetworkSettings = setting(
        None, NetworkSettings.coerce, "network and optimiser, as in {net_arch: [256, 256]}"
    )
    learning_rate: float = redeclared(OffPolicySettings, "learning_rate", 7e-4)
    learning_starts: int = setting(
        "auto",
        or_auto(checks.count(0)),
        "steps of random warm-up: a tenth of the run, up to 50,000",
    )
    train_freq: int | tuple[int, str] = redeclared(
        OffPolicySettings, "train_freq", (128, "episode")
    )
    batch_size: int = setting(32, checks.compiled_count(), "trajectories in a gradient step")
    n_steps: int = setting(
        None,
        checks.optional(checks.compiled_count()),
        f"the longest trajectory: train_freq steps, or {_EPISODE_PIECE} when it counts episodes",
    )
    tau: float = redeclared(OffPolicySettings, "tau", 0.9)
    target_update_interval: int = setting(
        10, checks.compiled_count(), "rounds between target updates"
    )
    behaviour_update_interval: int = setting(
        100, checks.compiled_count(), "rounds between updates of the behaviour policy and of ε"
    )
    behaviour_tau: float = setting(1.0, _share, "how far the behaviour policy then moves")
    clear_replay: bool = setting(True, checks.flag, "forget what the earlier behaviour collected")
    exploration_fraction: float = setting(0.5, _share, "share of training over which ε falls")
    exploration_initial_eps: float = setting(0.5, _share, "share of uniform actions at first")
    exploration_final_eps: float = setting(0.01, _share, "share of uniform actions in the end")
    policy_loss: str = setting(
        "gradient", _policy_loss, "gradient; or CAPO's logit targets under kl, earth_mover or mse"
    )
    logit_step: str = setting(
        "inverse",
        checks.choice("logit_step", ("inverse", "log")),
        "CAPO: a target moves by about 1/p (inverse) or ln(1/p) (log)",
    )
    critic_rounds: int = setting(
        2,
        checks.compiled_count(0),
        "CAPO: rounds of the critic before each of the policy; 0 joins them",
    )
    ent_coef: float = setting(0.0, scheduled(), "weight of the entropy bonus")
    logit_coef: float = setting(0.0, scheduled(0), "weight of the logits' norm")
    vf_coef: float = setting(0.5, scheduled(0), "weight of the critic's loss")
    value_head: bool = setting(False, checks.flag, "learn V apart, in place of Σπ·Q")
    max_grad_norm: float = setting(0.5, _positive, "bound on the gradient's norm")

    def __init__(self, **values: Any) -> None:
        if values.get("n_steps") is None:
            given = values.get("train_freq", self.defaults()["train_freq"])
            frequency = self.check_field("train_freq", given)
            values["n_steps"] = frequency if isinstance(frequency, int) else _EPISODE_PIECE
        super().__init__(**values)

    def validate(self) -> None:
        if self.mer or self.include_newest:
            raise SettingError(
                "mer and include_newest need single transitions, but OffPAC samples trajectories."
            )
        self.policy_kwargs.refuse_unused(self.policy, use_sde=False)
        for name in ("logit_step", "critic_rounds"):
            if self.policy_loss == "gradient" and getattr(self, name) != self.defaults()[name]:
                raise SettingError(f"{name} needs a policy_loss of kl, earth_mover or mse.")

    @property
    def alternates(self) -> bool:
        """Whether the critic and the policy take turns."""
        return self.policy_loss != "gradient" and self.critic_rounds > 0
