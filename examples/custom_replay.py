"""Change how replay samples: put the newest transition in every batch."""

import jax
import jax.numpy as jnp

import rollwright as rw


class WithNewest(rw.replay.Sampler):
    def init(self, capacity):
        return jnp.zeros((), jnp.int32)

    def added(self, newest, slots, transition):
        return jnp.where(slots[-1] < 0, newest, slots[-1])  # a keeper may have turned it away

    def draw(self, newest, size, batch_size, key):
        slots = jax.random.randint(key, (batch_size,), 0, size)
        return slots.at[0].set(newest), jnp.ones(batch_size)


settings = rw.preset("dqn", "CartPole-v1")
model = rw.DQN("MlpPolicy", "CartPole-v1", replay=WithNewest(), seed=0, **settings).learn(20_000)
result = rw.evaluate(model)
print(result)
