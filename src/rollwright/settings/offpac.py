"""The hyperparameters of OffPAC."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.checks import or_auto, steps_in
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.networks import NetworkSettings
from rollwright.settings.off_policy import OffPolicySettings
from rollwright.settings.schedules import scheduled

POLICY_LOSSES = ("gradient", "kl", "earth_mover", "mse")
_EPISODE_PIECE = 128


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
    behaviour_tau: float = setting(
        1.0, checks.number(0, 1), "how far the behaviour policy then moves"
    )
    clear_replay: bool = setting(True, checks.flag, "forget what the earlier behaviour collected")
    exploration_fraction: float = setting(
        0.5, checks.number(0, 1), "share of training over which ε falls"
    )
    exploration_initial_eps: float = setting(
        0.5, checks.number(0, 1), "share of uniform actions at first"
    )
    exploration_final_eps: float = setting(
        0.01, checks.number(0, 1), "share of uniform actions in the end"
    )
    policy_loss: str = setting(
        "gradient", _policy_loss, "gradient; or CAPO's logit targets under kl, earth_mover or mse"
    )
    logit_step: str = setting(
        "inverse",
        checks.choice("logit_step", ("inverse", "log")),
        "CAPO: a target moves by about 1/p (inverse) or ln(1/p) (log)",
    )
    max_alpha: float = setting(10.0, scheduled(0), "CAPO: the bound on that 1/p or ln(1/p)")
    critic_rounds: int = setting(
        2,
        checks.compiled_count(0),
        "CAPO: rounds of the critic before each of the policy; 0 joins them",
    )
    ent_coef: float = setting(0.0, scheduled(), "weight of the entropy bonus")
    logit_coef: float = setting(0.0, scheduled(0), "weight of the logits' norm")
    vf_coef: float = setting(0.5, scheduled(0), "weight of the critic's loss")
    value_head: bool = setting(False, checks.flag, "learn V apart, in place of Σπ·Q")
    max_grad_norm: float | None = redeclared(OffPolicySettings, "max_grad_norm", 0.5)

    def __init__(self, **values: Any) -> None:
        if values.get("n_steps", self.defaults()["n_steps"]) is None:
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
        for name in ("logit_step", "max_alpha", "critic_rounds"):
            if self.policy_loss == "gradient" and getattr(self, name) != self.defaults()[name]:
                raise SettingError(f"{name} needs a policy_loss of kl, earth_mover or mse.")

    def warm_up_in(self, total_timesteps: int) -> int:
        """The steps of random warm-up in a run of this length."""
        return steps_in(total_timesteps, self.learning_starts, usual=50_000)

    @property
    def alternates(self) -> bool:
        """Whether the critic and the policy take turns."""
        return self.policy_loss != "gradient" and self.critic_rounds > 0
