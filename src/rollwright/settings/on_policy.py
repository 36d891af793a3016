"""The hyperparameters of PPO and A2C, with SB3's names and defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, redeclared, setting
from rollwright.settings.networks import POLICIES, NetworkSettings
from rollwright.settings.schedules import scheduled

_positive = checks.number(0, above=True)


def _objective(value: Any) -> Any:
    if not (isinstance(value, str | Mapping) or callable(value)):
        raise Expected("a name, an object from rw.objectives, or a function of a sample")
    return value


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
    max_grad_norm: float = setting(0.5, _positive, "bound on the gradient's norm")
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


class PPOSettings(ActorCriticSettings):
    """Proximal policy optimisation."""

    batch_size: int = setting(64, checks.compiled_count(), "transitions in a minibatch")
    n_epochs: int = setting(10, checks.compiled_count(), "passes over each rollout")
    clip_range: float = setting(0.2, scheduled(0, above=True), "ε, the ratio's range around 1")
    clip_range_vf: float | None = setting(
        None, checks.optional(scheduled(0, above=True)), "how far a value may move in an update"
    )
    target_kl: float | None = setting(
        None, checks.optional(_positive), "end an update once its KL passes 1.5 times this"
    )
    objective: Any = setting("ratio", _objective, "the surrogate: a name, or {name: ..., ...}")
    advantage_scope: str = setting(
        "minibatch",
        checks.choice("advantage_scope", ("minibatch", "rollout")),
        "standardise advantages over each minibatch, or over the rollout",
    )
    pessimistic_value_clip: bool = setting(
        False, checks.flag, "take the larger of the clipped and unclipped value errors"
    )

    def validate(self) -> None:
        super().validate()
        if self.advantage_scope == "rollout" and not self.normalize_advantage:
            raise SettingError('advantage_scope="rollout" needs normalize_advantage=True.')
        if self.standardizes("minibatch") and self.batch_size == 1:
            raise SettingError("batch_size must be at least 2 with normalize_advantage=True.")
        if self.pessimistic_value_clip and self.clip_range_vf is None:
            raise SettingError("pessimistic_value_clip needs a clip_range_vf.")
        if max(self.n_steps, self.batch_size) % self.sequence_length and self.recurrent:
            raise SettingError(
                "A recurrent policy trains on whole sequences, so one of n_steps "
                f"({self.n_steps}) and batch_size ({self.batch_size}) must divide the other."
            )

    def standardizes(self, scope: str) -> bool:
        """Whether advantages are standardised over this scope."""
        return self.normalize_advantage and self.advantage_scope == scope

    @property
    def sequence_length(self) -> int:
        """How many consecutive steps stay together in a minibatch."""
        return min(self.n_steps, self.batch_size) if self.recurrent else 1


class RecurrentPPOSettings(PPOSettings):
    """PPO with sb3-contrib's defaults."""

    policy: str = redeclared(PPOSettings, "policy", "MlpLstmPolicy")
    n_steps: int = redeclared(PPOSettings, "n_steps", 128)
    batch_size: int = redeclared(PPOSettings, "batch_size", 128)

    def validate(self) -> None:
        if not self.recurrent:
            raise SettingError(
                f"The policy {self.policy} has no memory. Use MlpLstmPolicy, or plain PPO."
            )
        super().validate()


class A2CSettings(ActorCriticSettings):
    """Advantage actor-critic."""

    learning_rate: float = redeclared(ActorCriticSettings, "learning_rate", 7e-4)
    n_steps: int = redeclared(ActorCriticSettings, "n_steps", 5)
    gae_lambda: float = redeclared(ActorCriticSettings, "gae_lambda", 1.0)
    normalize_advantage: bool = redeclared(ActorCriticSettings, "normalize_advantage", False)
    use_rms_prop: bool = setting(True, checks.flag, "RMSprop rather than Adam")
    rms_prop_eps: float = setting(1e-5, _positive, "RMSprop's epsilon")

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
