"""Change one step of a shipped algorithm: SAC with the median of three critics."""

import jax.numpy as jnp

import rollwright as rw


class MedianSAC(rw.learners.SAC):
    def combine_critics(self, values):  # critics × batch → batch, for the target and the actor
        return jnp.median(values, axis=0)


learner = MedianSAC(learning_rate=1e-3, policy_kwargs={"n_critics": 3, "net_arch": [64, 64]})
model = rw.Agent(learner, "Pendulum-v1", seed=0).learn(10_000)
result = rw.evaluate(model)
print(result)
