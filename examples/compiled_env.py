"""Write a fast environment: three pure functions. It is then a Gymnasium environment too."""

import gymnasium as gym
import jax
import jax.numpy as jnp

import rollwright as rw


class ReachTheOrigin(rw.envs.CompiledEnv):
    observation_space = gym.spaces.Box(-1.0, 1.0, (2,))
    action_space = gym.spaces.Box(-1.0, 1.0, (2,))
    max_episode_steps = 50

    def initial(self, key):
        return jax.random.uniform(key, (2,), minval=-1.0)

    def advance(self, state, action, key):
        state = jnp.clip(state + 0.1 * action, -1.0, 1.0)
        distance = jnp.linalg.norm(state)
        arrived = distance < 0.1
        return rw.envs.Outcome(state, -distance, terminated=arrived, info={"is_success": arrived})

    def observe(self, state):
        return state


model = rw.PPO("MlpPolicy", ReachTheOrigin(), n_envs=8, n_steps=256, seed=0).learn(30_000)
result = rw.evaluate(model, gym.wrappers.RecordEpisodeStatistics(ReachTheOrigin()))
print(result)
