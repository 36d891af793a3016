"""Change the network: any Equinox module that maps one observation to a vector."""

import equinox as eqx
import jax.numpy as jnp

import rollwright as rw


class FourierFeatures(eqx.Module):
    frequencies: eqx.nn.Linear

    def __init__(self, observation_space, *, key, size=16):
        self.frequencies = eqx.nn.Linear(observation_space.shape[0], size, key=key)

    def __call__(self, observation):
        return jnp.concatenate([observation, jnp.sin(self.frequencies(observation))])


encoder = {"features_extractor_class": FourierFeatures, "features_extractor_kwargs": {"size": 32}}
settings = rw.preset("ppo", "CartPole-v1")
model = rw.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=encoder, seed=0, **settings)
model.learn(40_000).save("fourier.zip")

# A checkpoint holds no code, so the class is passed again.
loaded = rw.load("fourier.zip", policy_kwargs=encoder)
result = rw.evaluate(loaded)
print(result)
