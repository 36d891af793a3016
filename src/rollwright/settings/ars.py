"""The hyperparameters of ARS, with sb3-contrib's names and defaults."""

from typing import Any, ClassVar

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Settings, setting
from rollwright.settings.networks import POLICIES, EncoderSettings, hidden_widths
from rollwright.settings.schedules import scheduled


def _policy(value: Any) -> str:
    if isinstance(value, str) and value in POLICIES.keys() - {"MlpPolicy"}:
        raise SettingError(
            f"ARS searches among weights, so it needs few: use MlpPolicy or LinearPolicy in place "
            f"of {value}. They flatten any observation."
        )
    return checks.choice("policy", ("MlpPolicy", "LinearPolicy"))(value)


class SearchNetworkSettings(EncoderSettings):
    """The `policy_kwargs` of ARS."""

    lacks: ClassVar = {
        "critic_only": "it has no critic",
        "dropout_rate": "its step must judge the very policy that acted",
        **dict.fromkeys(("optimizer_class", "optimizer_kwargs"), "it takes a step of its own"),
    }

    net_arch: tuple[int, ...] | None = setting(
        None, checks.optional(hidden_widths), "hidden widths of MlpPolicy: [64, 64]"
    )
    with_bias: bool | None = setting(
        None, checks.optional(checks.flag), "layers have biases; by default, in MlpPolicy"
    )
    squash_output: bool | None = setting(
        None, checks.optional(checks.flag), "tanh bounds Box actions; by default, in MlpPolicy"
    )


class ARSSettings(Settings):
    """Augmented random search. A generation is the episodes of all its candidates."""

    policy: str = setting(
        "MlpPolicy",
        _policy,
        "MlpPolicy or LinearPolicy",
    )
    policy_kwargs: SearchNetworkSettings = setting(
        None, SearchNetworkSettings.coerce, "the network, as in {net_arch: [16]}"
    )
    n_delta: int = setting(8, checks.count(1, 2**16), "directions that each generation tries")
    n_top: int | None = setting(
        None, checks.optional(checks.count()), "the best directions, which make the step; or all"
    )
    learning_rate: float = setting(0.02, scheduled(0), "step size, or a schedule: lin_0.02")
    delta_std: float = setting(0.05, scheduled(0), "how far candidates lie from the policy")
    zero_policy: bool = setting(True, checks.flag, "every weight starts at zero")
    alive_bonus_offset: float = setting(0.0, scheduled(), "added to the reward of each step")
    n_eval_episodes: int = setting(1, checks.count(1, 2**12), "episodes of each candidate")
    max_grad_norm: float | None = setting(
        None, checks.optional(checks.bound), "bound on the norm of the estimated gradient"
    )
    n_steps: int = setting(
        1, checks.compiled_count(), "steps between looks at whether a generation is over"
    )

    def validate(self) -> None:
        if self.n_top is not None and self.n_top > self.n_delta:
            raise SettingError(f"n_top ({self.n_top}) must be at most n_delta ({self.n_delta}).")
        if self.policy == "LinearPolicy" and self.policy_kwargs.net_arch:
            raise SettingError("LinearPolicy has no hidden layers. For net_arch, use MlpPolicy.")

    @property
    def episodes_in_generation(self) -> int:
        """Each direction is tried forwards and backwards."""
        return 2 * self.n_delta * self.n_eval_episodes
