"""Change one step of a shipped algorithm: SAC with the median of three critics."""

import jax.numpy as jnp

import rollwright as rw


class MedianSAC(rw.learners.SAC):
    def combine_critics(self, values):  # critics × batch → batch, for the target and the actor
        return jnp.median(values, axis=0)


networks = {"n_critics": 3, "net_arch": [32, 32]}
learner = MedianSAC(learning_rate=3e-3, gamma=0.95, batch_size=64, policy_kwargs=networks)
model = rw.Agent(learner, "Pendulum-v1", seed=0).learn(8000)
result = rw.evaluate(model)
print(result)
