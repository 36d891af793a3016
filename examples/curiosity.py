"""A curiosity bonus of your own, for PPO and DQN: pay for steps that a model fails to predict."""

import equinox as eqx
import jax
import jax.numpy as jnp

import rollwright as rw


class Curiosity(rw.rewards.Reward):
    weight: float = 1.0

    def init(self, observation_space, action_space, key):
        size = observation_space.shape[0]
        model = eqx.nn.MLP(size + 1, size, width_size=32, depth=1, key=key)
        return model, rw.learners.Optimizer(model, learning_rate=1e-3).initial_state()

    def surprise(self, model, step):
        guess = step.observation + model(jnp.append(step.observation, step.action))
        return jnp.square(guess - step.next_observation).sum()

    def reward(self, state, transition):
        return transition.reward + self.weight * self.surprise(state[0], transition)

    def update(self, state, batch, key):
        def loss(model, batch):
            error = jax.vmap(lambda step: self.surprise(model, step))(batch).mean()
            return error, {"loss": error}

        optimizer = rw.learners.Optimizer(state[0], learning_rate=1e-3)
        model, moments, metrics = optimizer.once(loss, state[1], batch)
        return (model, moments), metrics


for agent, name in [(rw.PPO, "ppo"), (rw.DQN, "dqn")]:
    settings = rw.preset(name, "CartPole-v1")
    model = agent("MlpPolicy", "CartPole-v1", reward_fn=Curiosity(), seed=0, **settings)
    result = rw.evaluate(model.learn(30_000))
    print(name, result)
