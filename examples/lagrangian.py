"""Drive as far as a limit on fuel allows. A Lagrange multiplier learns the price of fuel."""

import gymnasium as gym
import jax.numpy as jnp

import rollwright as rw


class Lagrangian(rw.rewards.Reward):
    limit: float = 0.25  # on the mean cost of a step

    def init(self, observation_space, action_space, key):
        return jnp.zeros(())

    def observe(self, multiplier, rollout):
        cost = rollout.extras["cost"].mean()
        excess = cost - 0.9 * self.limit  # the cost hovers around its aim, so aim below the limit
        multiplier = jnp.maximum(multiplier + 0.2 * excess, 0)
        return multiplier, {"cost": cost, "multiplier": multiplier}

    def reward(self, multiplier, transition):
        return transition.reward - multiplier * transition.extras["cost"]


class Drive(rw.envs.CompiledEnv):  # half throttle just meets the limit, and scores 23
    observation_space = action_space = gym.spaces.Box(-1.0, 1.0, (1,))
    max_episode_steps = 50
    initial = staticmethod(lambda key: jnp.zeros(1))
    observe = staticmethod(lambda speed: speed)

    def advance(self, speed, throttle, key):
        speed = 0.8 * speed + 0.2 * throttle
        return rw.envs.Outcome(speed, speed[0], info={"cost": throttle[0] ** 2})


settings = {"n_envs": 8, "n_steps": 50, "batch_size": 100, "gamma": 0.95, "record_info": ["cost"]}
model = rw.PPO("MlpPolicy", Drive(), reward_fn=Lagrangian(), seed=0, **settings).learn(100_000)
played = rw.collect(model, episodes=10, deterministic=True, record_info=["cost"])
print(result := played.episodes, f"at a cost of {played.extras['cost'].mean():.3f} a step")
