"""Write an off-policy algorithm: expected SARSA on a table. Replay and its parts come with it."""

import jax
import jax.numpy as jnp

import rollwright as rw


class ExpectedSarsa(rw.ReplayLearner):
    step_size: float = 0.1  # `buffer_size`, `batch_size`, `train_freq` and more are inherited
    temperature: float = 0.1

    def init(self, observation_space, action_space, key):
        return jnp.zeros((observation_space.n, action_space.n)), None

    def act(self, q, situation, key):
        logits = jnp.where(situation.warming_up, 0, q[situation.observation] / self.temperature)
        best = logits.argmax()
        return rw.Decision(best if situation.deterministic else jax.random.categorical(key, logits))

    def update(self, q, state, batch, key, progress):
        ahead = q[batch.next_observation]
        value = (jax.nn.softmax(ahead / self.temperature) * ahead).sum(-1)
        pairs = batch.observation, batch.action
        errors = batch.reward + batch.discount * value - q[pairs]
        q = q.at[pairs].set(q[pairs] + self.step_size * batch.weight * errors)
        return rw.Update(q, state, {"loss": (errors**2).mean(), "errors": errors})


learner = ExpectedSarsa(buffer_size=5000, replay="prioritized", train_freq=4, gradient_steps=4)
model = rw.Agent(learner, "CliffWalking-v1", seed=0).learn(5000)
result = rw.evaluate(model, horizon=100)
print(result)
