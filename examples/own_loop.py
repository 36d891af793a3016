"""Use the replay alone, in a loop of your own: tabular Q-learning with priorities and two steps."""

import gymnasium as gym
import numpy as np

import rollwright as rw

env = gym.make("CliffWalking-v1", max_episode_steps=100)
spaces = env.observation_space, env.action_space
buffer = rw.replay.Buffer(*spaces, 2000, replay=rw.replay.Prioritized(), n_steps=2, seed=0)
q, random = np.zeros((48, 4)), np.random.default_rng(0)

state, _ = env.reset(seed=0)
for step in range(4000):
    action = random.integers(4) if random.random() < 0.1 - step / 20_000 else q[state].argmax()
    following, reward, terminated, truncated, _ = env.step(action)
    buffer.add(state, action, reward, following, terminated, truncated)
    state = env.reset()[0] if terminated or truncated else following

    batch = buffer.sample(32, progress=step / 4000)
    target = batch.reward + batch.discount * q[batch.next_observation].max(1)
    errors = target - q[batch.observation, batch.action]
    q[batch.observation, batch.action] += 0.2 * batch.weight * errors
    buffer.update_priorities(batch.slot, errors)

result = rw.evaluate(lambda state: q[state].argmax(), env)
print(result)
