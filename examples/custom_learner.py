"""Write an algorithm. It gets both drivers, schedules, logging, callbacks and exact resume."""

import jax
import jax.numpy as jnp

import rollwright as rw


class Reinforce(rw.Learner):
    learning_rate: float = 0.5  # `n_steps` and `gamma` are inherited

    def init(self, observation_space, action_space, key):
        return jnp.zeros((*observation_space.shape, action_space.n)), None  # a linear policy

    def act(self, networks, situation, key):
        logits = situation.observation @ networks
        action = logits.argmax() if situation.deterministic else jax.random.categorical(key, logits)
        return rw.Decision(action)

    def update(self, networks, state, rollout, key, progress):
        def earlier(later, step):
            return (step.reward + self.gamma * later * ~step.ended,) * 2

        returns = jax.lax.scan(earlier, 0 * rollout.reward[0], rollout, reverse=True)[1]
        weights = (returns - returns.mean(1, keepdims=True)) / returns.std()

        def loss(networks):
            log_probs = jax.nn.log_softmax(rollout.observation @ networks)
            return -(weights * (log_probs * jax.nn.one_hot(rollout.action, 2)).sum(-1)).mean()

        value, gradient = jax.value_and_grad(loss)(networks)
        return rw.Update(networks - self.learning_rate * gradient, state, {"loss": value})


model = rw.Agent(Reinforce(), "CartPole-v1", n_envs=32, normalize=True, seed=0).learn(500_000)
result = rw.evaluate(model)
print(result)
