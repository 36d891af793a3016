"""The hyperparameters of TRPO, with sb3-contrib's names and defaults."""

from typing import ClassVar

from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.networks import feed_forward
from rollwright.settings.on_policy import ActorCriticSettings
from rollwright.settings.schedules import scheduled


class TRPOSettings(ActorCriticSettings):
    """Trust region policy optimisation."""

    lacks: ClassVar = {
        "ent_coef": "its objective has no entropy bonus, unless extra_loss adds one",
        "vf_coef": "its critic has a loss of its own, whose step size is learning_rate",
    }

    policy: str = setting("MlpPolicy", feed_forward, "MlpPolicy, CnnPolicy or MultiInputPolicy")
    learning_rate: float = redeclared(
        ActorCriticSettings, "learning_rate", 1e-3, summary="the critic's step size, or a schedule"
    )
    max_grad_norm: float | None = setting(
        None, checks.optional(checks.bound), "bound on the norm of the critic's gradient"
    )
    target_kl: float = setting(0.01, scheduled(0, above=True), "the most KL of a policy step")
    cg_max_steps: Adjustable = setting(15, checks.compiled_count(), "steps of conjugate gradients")
    cg_damping: float = setting(0.1, scheduled(0), "added to the diagonal of the KL's Hessian")
    line_search_shrinking_factor: float = setting(
        0.8, checks.number(0, 1, above=True), "multiplies a step that the line search rejects"
    )
    line_search_max_iter: Adjustable = setting(
        10, checks.compiled_count(), "steps that the line search tries"
    )
    sub_sampling_factor: Adjustable = setting(
        1, checks.compiled_count(), "the policy step uses one transition in this many"
    )
    n_critic_updates: Adjustable = setting(
        10, checks.compiled_count(), "the critic's passes over each rollout"
    )
    batch_size: Adjustable = setting(
        128, checks.compiled_count(), "transitions in one of the critic's minibatches"
    )
