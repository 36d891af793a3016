"""Reshape rewards: pay MountainCar for gaining energy. Logged returns stay raw."""

import jax.numpy as jnp

import rollwright as rw


def energy(observation):
    position, velocity = observation
    return 0.0025 / 3 * jnp.sin(3 * position) + velocity**2 / 2


def shaped(transition):
    """The reward to learn from, for one raw transition."""
    gained = energy(transition.next_observation) - energy(transition.observation)
    return transition.reward + 20_000 * gained


settings = {"n_envs": 8, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 2e-3}
model = rw.PPO("MlpPolicy", "MountainCar-v0", normalize=True, reward_fn=shaped, seed=0, **settings)
model.learn(100_000)
result = rw.evaluate(model)
print(result)
