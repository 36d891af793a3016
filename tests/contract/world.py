"""One small environment that takes any form: any spaces, a family of tasks, or a game."""

import copy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import rollwright as rw

ID, COST, HINDSIGHT_REWARD, UNREACHED = "ContractWorld-v0", 7.0, 1000.0, -1.0
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(-1, 2, (2,)),
    "unbounded": spaces.Box(np.float32([-1, -np.inf]), np.float32([2, np.inf])),
    "multi-discrete": spaces.MultiDiscrete([3, 2]),
    "multi-binary": spaces.MultiBinary(2),
}
ACTIONS["mixed"] = spaces.Dict(
    a=ACTIONS["multi-discrete"], b=ACTIONS["multi-binary"], c=ACTIONS["unbounded"]
)
_GOAL, _PLACE = spaces.Box(-1, 9, (1,)), spaces.Box(2, 3, (2,))
OBSERVATIONS = {
    "vector": _PLACE,
    "goals": spaces.Dict(achieved_goal=_GOAL, desired_goal=_GOAL, place=_PLACE),
    "nested": spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 1), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(7), _PLACE]),
    ),
}
_OPTIONS = {"discrete": 3, "mixed": 3 + 2 + 2 + 2}


class World(rw.envs.CompiledEnv):
    """Every reward is positive. With masks, the first option of the first choice is never legal."""

    max_episode_steps = 5
    base = 2.0

    def __init__(self, actions="box", observations="vector", masks=False, wage=1.0):
        self.actions, self.observations, self.masks = actions, observations, masks
        self.action_space, self.observation_space = ACTIONS[actions], OBSERVATIONS[observations]
        self.wage = jax.device_put(np.float32(wage))

    def sample_task(self, key):
        """The tasks are alike, so that Reptile runs the program that TD3 has compiled."""
        return copy.copy(self)

    @property
    def game(self):
        return Duel(self)

    def initial(self, key):
        return jnp.int32(0), 2 + jax.random.uniform(key, (2,))

    def advance(self, state, action, key):
        count, place = state
        effort = jnp.tanh(sum(jnp.sum(part) for part in jax.tree.leaves(action)) - place[0])
        terminated = (count == 2) & (place[1] > 2.5)
        reward = self.wage * (self.base + effort)
        return rw.envs.Outcome((count + 1, place[::-1]), reward, terminated, info={"cost": COST})

    def observe(self, state):
        count, place = state
        if self.observations == "nested":
            image = jnp.full((36, 36, 1), 80 * place[0]).astype(jnp.uint8)
            return {"image": image, "rest": (count, place)}
        if self.observations == "goals":
            goals = {"achieved_goal": 1.0 * count[None], "desired_goal": jnp.full(1, UNREACHED)}
            return {**goals, "place": place}
        return place

    def legal_actions(self, state):
        return jnp.arange(_OPTIONS[self.actions]) > 0 if self.masks else None

    def compute_reward(self, achieved, desired, info):
        return HINDSIGHT_REWARD + 0 * achieved


class Duel(rw.envs.CompiledGame):
    """Each player earns what its action would in the world alone, and a little for the other's."""

    max_episode_steps = World.max_episode_steps
    share = 1 / 9

    def __init__(self, world):
        self.world = world
        self.action_space, self.observation_space = world.action_space, world.observation_space

    def initial(self, key):
        return self.world.initial(key)

    def advance(self, state, actions, key):
        first, second = (self.world.advance(state, action, key) for action in actions)
        rewards = (
            first.reward + second.reward * self.share,
            second.reward + first.reward * self.share,
        )
        return first._replace(reward=rewards)

    def observe(self, state, player):
        return self.world.observe(state)

    def legal_actions(self, state, player):
        return self.world.legal_actions(state)

    def compute_reward(self, achieved, desired, info):
        return self.world.compute_reward(achieved, desired, info)


class Tax(rw.disturbances.Disturbance):
    """Changes the wage, so it suits any actions."""

    reach = 0.5

    def size(self, env):
        return 1

    def apply(self, env, action, push):
        env.unwrapped.wage = 1 + push[0] * self.reach
        return action


gymnasium.register(ID, World, disable_env_checker=True)
