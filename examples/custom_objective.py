"""Change PPO's surrogate: a quadratic penalty on the ratio, in place of clipping."""

import jax.numpy as jnp

import rollwright as rw


def soft_trust_region(sample):
    """The value to maximise for each sample. It peaks at a ratio of 1 ± width."""
    width = 0.2 * (1.1 - sample.progress)
    penalty = jnp.abs(sample.advantage) * (sample.ratio - 1) ** 2 / (2 * width)
    return sample.ratio * sample.advantage - penalty


settings = rw.preset("ppo", "CartPole-v1")
model = rw.PPO("MlpPolicy", "CartPole-v1", objective=soft_trust_region, seed=0, **settings)
model.learn(40_000)
result = rw.evaluate(model)
print(result)
