"""Returns, advantages and other quantities along the time axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


def td_residuals(
    rewards: Float[Array, "*batch"],
    values: Float[Array, "*batch"],
    next_values: Float[Array, "*batch"],
    terminated: Bool[Array, "*batch"],
    *,
    discount: ArrayLike,
) -> Float[Array, "*batch"]:
    """One-step errors. `next_values` are of the true successors, so timeouts bootstrap."""
    assert rewards.shape == values.shape == next_values.shape == terminated.shape
    return rewards + discount * jnp.where(terminated, 0.0, next_values) - values


def generalized_advantage(
    residuals: Float[Array, "time envs"], ended: Bool[Array, "time envs"], *, decay: ArrayLike
) -> Float[Array, "time envs"]:
    """Sum TD residuals backwards, discounted by `decay` = γλ (Schulman et al. 2016).

    `ended` includes truncations: their bootstrap is already in the residual. Given rewards and
    γ, this is the discounted return.
    """
    assert residuals.shape == ended.shape

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        residual, end = row
        advantage = residual + decay * jnp.where(end, 0.0, later)
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros_like(residuals[0]), (residuals, ended), reverse=True)[1]


def retrace(
    rewards: Float[Array, "time batch"],
    discounts: Float[Array, "time batch"],
    q: Float[Array, "time batch"],
    next_values: Float[Array, "time batch"],
    ratios: Float[Array, "time batch"],
    real: Bool[Array, "time batch"],
) -> Float[Array, "time batch"]:
    """Targets for the `q` of the actions taken, along trajectories (Munos et al. 2016).

    `discounts` are 0 at terminations. `ratios` are π/μ. A trajectory ends with its `real` steps.
    """
    rows = (rewards, discounts, q, next_values, jnp.where(real, jnp.minimum(ratios, 1.0), 0.0))
    assert len({row.shape for row in rows}) == 1

    def step(correction: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, q, next_value, trace = row
        target = reward + discount * (next_value + correction)
        return trace * (target - q), target

    return jax.lax.scan(step, jnp.zeros_like(rewards[0]), rows, reverse=True)[1]


def running_returns(
    carried: Float[Array, " envs"],
    rewards: Float[Array, "time envs"],
    ended: Bool[Array, "time envs"],
    *,
    discount: ArrayLike,
) -> tuple[Float[Array, " envs"], Float[Array, "time envs"]]:
    """Discounted sums of each episode's past rewards: what to carry on, and every step's sum."""

    def step(earlier: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, end = row
        total = earlier * discount + reward
        return jnp.where(end, 0.0, total), total

    return jax.lax.scan(step, carried, (rewards, ended))


def mean_of(values: Array, counted: Bool[Array, "*batch"] | None) -> Float[Array, ""]:
    """The mean of those that are `counted`, or for None of all. It is 0 if there are none."""
    if counted is None:
        return values.mean()
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def standardize(
    values: Float[Array, "*batch"], counted: Bool[Array, "*batch"] | None = None
) -> Float[Array, "*batch"]:
    """Shift to mean 0 and scale to sample deviation 1. A lone value is left as it is.

    Those that are not `counted` take no part, and become 0.
    """
    if counted is not None:
        count, centred = counted.sum(), jnp.where(counted, values - mean_of(values, counted), 0)
        deviation = jnp.sqrt((centred**2).sum() / jnp.maximum(count - 1, 1))
        return jnp.where(count > 1, centred / (deviation + 1e-8), jnp.where(counted, values, 0))
    if values.size == 1:
        return values
    return (values - values.mean()) / (values.std(ddof=1) + 1e-8)


def explained_variance(
    predictions: Array, targets: Array, counted: Array | None = None
) -> Float[Array, ""]:
    """1 for perfect predictions, 0 for a constant, and NaN where the targets do not vary."""
    spread = targets.var(where=counted)
    return jnp.where(spread > 0, 1 - (targets - predictions).var(where=counted) / spread, jnp.nan)


def linear_decay(start: Any, end: Any, progress: Any, fraction: Any) -> Any:
    """From `start` to `end` over the first `fraction` of training, as ε falls.

    `progress` rises from 0 to 1, and is a float, or an array of NumPy's or JAX's.
    """
    done = progress / (fraction + 1e-30)
    done = min(done, 1.0) if isinstance(done, float) else done.clip(max=1.0)
    return (1 - done) * start + done * end
