"""The parts of a trust-region step (Schulman et al. 2015)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from rollwright.maths.distributions import Categorical, Joint

Vector = Float[Array, " size"]

_SOLVED = 1e-10  # the squared norm of a residual


def fisher_product(
    policy_at: Callable[[Vector], Joint], weights: Vector
) -> Callable[[Vector], Vector]:
    """The product with the Hessian of the mean KL from the policy at these weights.

    That is JᵀHJ, for the network's Jacobian J and the KL's Hessian H in the policy's parameters,
    so it needs no second derivative of the network.
    """
    old, forwards = jax.linearize(policy_at, weights)
    backwards = jax.linear_transpose(forwards, weights)

    def kl(policy: Joint) -> Array:
        # Normalised again, so that its gradient at `old` is zero in every direction.
        choices = policy.discrete and Categorical.of(policy.discrete.log_probs)
        return policy._replace(discrete=choices).kl(old).mean()

    _, hessian = jax.linearize(jax.grad(kl), old)
    return lambda vector: backwards(hessian(forwards(vector)))[0]


def conjugate_gradient(product: Callable[[Vector], Vector], b: Vector, steps: int) -> Vector:
    """Solve Ax = b from x = 0, for a positive definite A that is given by its `product`."""

    def improved(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, x, residual, direction = state
        bent = product(direction)
        length = residual @ residual / (direction @ bent)
        after = residual - length * bent
        turned = after + (after @ after) / (residual @ residual) * direction
        return step + 1, x + length * direction, after, turned

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[0] < steps) & (state[2] @ state[2] >= _SOLVED)

    start: tuple[Array, ...] = (jnp.int32(0), jnp.zeros_like(b), b, b)
    return jax.lax.while_loop(goes_on, improved, start)[1]


def line_search(
    is_good: Callable[[Vector], Array], start: Vector, step: Vector, shrink: ArrayLike, tries: int
) -> tuple[Vector, Bool[Array, ""]]:
    """The first good point among start + shrinkⁿ·step, or else `start`; and whether one was."""

    def tried(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, _ = state
        point = start + jnp.float32(shrink) ** count * step
        return count + 1, point, is_good(point)

    first: tuple[Array, ...] = (jnp.int32(0), start, jnp.array(False))
    _, point, is_found = jax.lax.while_loop(lambda now: (now[0] < tries) & ~now[2], tried, first)
    return jnp.where(is_found, point, start), is_found
