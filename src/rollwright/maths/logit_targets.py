"""Coordinate ascent policy optimisation (CAPO): targets for logits, and distances to them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rollwright.maths.distributions import Categorical

Logits = Float[Array, "*batch actions"]
Flags = Bool[Array, "*batch actions"]

_LARGEST_STEP, _LEAST_STEP, _LARGEST_LOGIT = 10.0, 0.1, 50.0


def logit_targets(
    logits: Logits, taken: Flags, legal: Flags, advantage: Float[Array, "*batch"], *, rule: str
) -> Logits:
    """Move the taken action's logit with the advantage's sign: further, the rarer it is."""
    assert advantage.shape == logits.shape[:-1]
    log_prob = Categorical.of(logits, legal).log_probs.sum(-1, where=taken)
    if rule == "log":
        size = jnp.minimum(-log_prob, _LARGEST_STEP)
    else:
        size = jnp.minimum(jnp.exp(-log_prob), _LARGEST_STEP) * -jnp.expm1(log_prob)
    step = jnp.sign(advantage) * (size + _LEAST_STEP)
    moved = logits + step[..., None] * (taken - legal / legal.sum(-1, keepdims=True))
    return jax.lax.stop_gradient(jnp.clip(moved, -_LARGEST_LOGIT, _LARGEST_LOGIT))


def distance(name: str, logits: Logits, targets: Logits, legal: Flags) -> Float[Array, "*batch"]:
    """One of `kl` (of the policy from its target), `earth_mover` and `mse`."""
    policy, wanted = Categorical.of(logits, legal), Categorical.of(targets, legal)
    if name == "kl":
        return (policy.probs * (policy.log_probs - wanted.log_probs)).sum(-1)
    if name == "earth_mover":
        return jnp.abs((policy.probs - wanted.probs).cumsum(-1)).mean(-1, where=legal)
    return ((logits - targets) ** 2).mean(-1, where=legal)
