"""Small games for teams, whose right answers are known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollwright as rw

TINY = {"n_envs": 4, "n_steps": 12, "batch_size": 48, "n_epochs": 1, "seed": 0}
LINEAR = {"policy_kwargs": {"net_arch": []}}


class Shifts(rw.envs.CompiledGame):
    """Each player is paid its wage for naming its own coin. One leaves early, and one joins late.

    The third action pays far more, but is never legal. An absent player would see NaN.
    """

    players = ("worker_0", "worker_1", "worker_2")
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)
    max_episode_steps = 6
    HOURS = ((0, 99), (0, 2), (3, 99))

    def __init__(self, wage=1.0):
        self.wage = wage

    def initial(self, key):
        return jnp.int32(0), jax.random.bernoulli(key, shape=(3,))

    def advance(self, state, actions, key):
        actions = jnp.stack(actions)
        pay = self.wage * jnp.arange(1, 4) * (actions == state[1]) + 100 * (actions == 2)
        info = {"hour": state[0], "place": jnp.arange(3)}
        return rw.envs.Outcome((state[0] + 1, self.initial(key)[1]), pay, info=info)

    def observe(self, state, player):
        place = self.players.index(player)
        start, end = self.HOURS[place]
        return jnp.where(
            (start <= state[0]) & (state[0] <= end), 2.0 * state[1][place] - 1, jnp.nan
        )

    def legal_actions(self, state, player):
        return jnp.array([1, 1, 0]) * self.is_present(state, player)

    def is_present(self, state, player):
        start, end = self.HOURS[self.players.index(player)]
        return (start <= state[0]) & (state[0] < end)

    def draw(self, state):
        return np.full((16, 16, 3), 40 * state[0], np.uint8)


BEST = 6 * 1 + 2 * 2 + 3 * 3


class ParallelShifts(ParallelEnv):
    """The same, as PettingZoo has games."""

    metadata = {"name": "shifts", "render_modes": ["rgb_array"]}  # noqa: RUF012
    possible_agents = Shifts.players
    state = "data of its own, and no method"

    def __init__(self, wage=1.0):
        self.wage, self.random = wage, np.random.default_rng()

    def observation_space(self, agent):
        return Shifts.observation_space

    def action_space(self, agent):
        return Shifts.action_space

    def reset(self, seed=None, options=None):
        self.hour = 0
        if seed is not None:
            self.random, _ = gymnasium.utils.seeding.np_random(seed)
        return self._draw([])

    def _draw(self, leaving):
        hours = zip(self.possible_agents, Shifts.HOURS, strict=True)
        self.agents = [player for player, (start, end) in hours if start <= self.hour < end]
        self.coins = {player: self.random.integers(2) for player in (*self.agents, *leaving)}
        seen = {player: np.float32([2 * coin - 1]) for player, coin in self.coins.items()}
        info = {"action_mask": [1, 1, 0], "hour": self.hour - 1}
        return seen, {player: info | {"place": int(player[-1])} for player in seen}

    def step(self, actions):
        assert [*actions] == self.agents
        pay = {
            p: self.wage * (int(p[-1]) + 1) * (a == self.coins[p]) + 100 * (a == 2)
            for p, a in actions.items()
        }
        self.hour += 1
        seen, infos = self._draw(self.agents)
        left = {player: player not in self.agents for player in seen}
        cut = dict.fromkeys(seen, self.hour == 6)
        self.agents = [] if self.hour == 6 else self.agents
        return seen, pay, left, cut, infos

    def render(self):
        return Shifts().draw([self.hour])


class Unlike(rw.envs.CompiledGame):
    """Two callers see a coin, and a mover is paid for its push. Only the state shows the prize."""

    players = ("caller_0", "mover", "caller_1")
    max_episode_steps = 4

    def __init__(self):
        coin, place = spaces.Discrete(2), spaces.Dict(place=spaces.Box(-1, 1, (2,)))
        push = spaces.Box(-1, 1, (1,))
        self.observation_space = {"caller_0": coin, "caller_1": coin, "mover": place}
        self.action_space = {"caller_0": coin, "caller_1": coin, "mover": push}

    def initial(self, key):
        return jax.random.bernoulli(key, shape=(2,)).astype(int)

    def advance(self, state, actions, key):
        first, push, second = actions
        rewards = [first == state[0], push[0] + 5 * state[1], second == state[0]]
        return rw.envs.Outcome(self.initial(key), jnp.array(rewards, float), terminated=True)

    def observe(self, state, player):
        return {"place": jnp.zeros(2)} if player == "mover" else state[0]

    def global_state(self, state):
        return state.astype(float)
