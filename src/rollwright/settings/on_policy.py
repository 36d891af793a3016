"""The hyperparameters that PPO and A2C share, with SB3's names and defaults."""

from collections.abc import Callable
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Settings, setting
from rollwright.settings.networks import POLICIES, NetworkSettings
from rollwright.settings.schedules import scheduled


class ActorCriticSettings(Settings):
    """What PPO and A2C have in common.

    A field that is annotated `float` may hold a schedule; learners see its current value.
    """

    policy: str = setting(
        "MlpPolicy",
        checks.choice("policy", list(POLICIES)),
        "MlpPolicy, CnnPolicy, MultiInputPolicy; with a memory, MlpLstmPolicy, CnnGruPolicy, ...",
    )
    policy_kwargs: NetworkSettings = setting(
        None, NetworkSettings.coerce, "network and optimiser, as in {net_arch: [256, 256]}"
    )
    learning_rate: float = setting(3e-4, scheduled(0), "step size, or a schedule: lin_0.001")
    n_steps: int = setting(
        2048, checks.compiled_count(), "steps of each environment between updates"
    )
    gamma: float = setting(0.99, checks.number(0, 1), "discount")
    gae_lambda: float = setting(0.95, scheduled(0, 1), "decay of the advantage estimate")
    normalize_advantage: bool = setting(True, checks.flag, "standardise advantages")
    ent_coef: float = setting(0.0, scheduled(), "weight of the entropy bonus")
    vf_coef: float = setting(0.5, scheduled(0), "weight of the value loss")
    max_grad_norm: float | None = setting(
        0.5, checks.optional(checks.bound), "bound on the gradient's norm"
    )
    use_sde: bool = setting(False, checks.flag, "state-dependent exploration (gSDE)")
    sde_sample_freq: int = setting(
        -1,
        checks.compiled_count(-1),
        "steps between draws of gSDE's noise; -1 draws once a rollout",
    )
    extra_loss: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "f(networks, batch) giving a loss and metrics"
    )

    def validate(self) -> None:
        self.policy_kwargs.refuse_unused(self.policy, use_sde=self.use_sde)
        if self.sde_sample_freq > 0 and not self.use_sde:
            raise SettingError("sde_sample_freq needs use_sde=True.")

    @property
    def recurrent(self) -> bool:
        """Whether the policy has a memory."""
        return POLICIES[self.policy].core is not None
