"""Tasks whose best policy depends on the attitude to risk, and can be worked out exactly."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.values import Array as NumpyArray
from rollwright.settings import checks
from rollwright.settings.declaration import checked

# For each state: its two payouts, and the chance of the second.
_PAYOUTS = np.array([[0, 0, 0], [-2, 10, 0.5], [2, 7, 0.1], [0, 0, 0], [1, 1, 0], [6, 6, 0]])
_FORK, _FORK_OTHER_WAY = 3, 5
_BENDS, _BEND_LENGTH, _PRIZE = 3, 3, 10.0


class Routes(CompiledEnv):
    """The first action's largest coordinate picks a route, which pays at the second step.

    Gamble pays −2 or 10, evenly. Bonus pays 2, or 7 one time in ten. Fork shows which of 0 and 6
    it will pay, after a fair coin. Safe pays 1. Observations are one-hot.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    names: ClassVar = ("gamble", "bonus", "fork", "safe")
    """Of the routes, in the order of the action's coordinates."""
    observation_space = spaces.Box(0, 1, (len(_PAYOUTS),))
    action_space = spaces.Box(-1, 1, (len(names),))

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.int32(0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        luck, route = jax.random.uniform(key), 1 + action.argmax()
        route = jnp.where((route == _FORK) & (luck < 0.5), _FORK_OTHER_WAY, route)
        usual, other, chance = jnp.asarray(_PAYOUTS)[state]
        reward = jnp.where(luck < chance, other, usual)
        return Outcome(jnp.where(state == 0, route, state), reward, terminated=state > 0)

    def observe(self, state: Array) -> Array:
        return jax.nn.one_hot(state, len(_PAYOUTS))


class Shortcuts(CompiledEnv):
    """A road with three bends. At each, a positive action takes the shortcut.

    Every step costs 1, and the end pays 10. A bend takes three steps. Its shortcut takes one, but
    with probability `chance` it costs `loss` more. The position is observed one-hot.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(0, 1, (_BENDS * _BEND_LENGTH,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, *, chance: float = 0.05, loss: float = 20.0) -> None:
        super().__init__()
        self.chance = checked("chance", chance, checks.number(0, 1))
        self.loss = checked("loss", loss, checks.number(0))

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.int32(0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        cuts = (state % _BEND_LENGTH == 0) & (action[0] > 0)
        falls = cuts & (jax.random.uniform(key) < self.chance)
        state += jnp.where(cuts, _BEND_LENGTH, 1)
        arrived = state == _BENDS * _BEND_LENGTH
        return Outcome(state, _PRIZE * arrived - 1 - self.loss * falls, arrived)

    def observe(self, state: Array) -> Array:
        return jax.nn.one_hot(state, _BENDS * _BEND_LENGTH)

    def returns(self, shortcuts: int) -> tuple[NumpyArray, NumpyArray]:
        """The possible returns of taking this many shortcuts, rising, and their probabilities."""
        falls = np.arange(shortcuts, -1, -1)
        steps = shortcuts + (_BENDS - shortcuts) * _BEND_LENGTH
        ways = np.array([math.comb(shortcuts, count) for count in falls])
        probs = ways * self.chance**falls * (1 - self.chance) ** (shortcuts - falls)
        return _PRIZE - steps - self.loss * falls, probs
