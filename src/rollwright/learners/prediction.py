"""What a learner's networks say of one observation, for `model.policy` to show."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from rollwright.maths.distributions import Joint, SquashedGaussian
from rollwright.networks import ActorAndCritics
from rollwright.transition import Situation


class Prediction(NamedTuple):
    """Each part is None if the learner has no such thing. Only what is asked for is computed."""

    policy: Joint | SquashedGaussian | None = None
    """The distribution of actions. A squashed one is of actions from −1 to 1."""
    value: Float[Array, ""] | None = None
    """V(s)."""
    q: Float[Array, " actions"] | Callable[[Any], Float[Array, " critics"]] | None = None
    """Q(s, a) for each discrete action; or a function from an action of the space to each
    critic's value."""
    memory: Any = None
    """The policy's memory after this observation."""


def critics_at(networks: ActorAndCritics, situation: Situation) -> Callable[[Any], Array]:
    """A `Prediction`'s `q`, for continuous actions."""
    return lambda action: networks.q(situation.observation, networks.scale.to_unit(action))
