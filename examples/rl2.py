"""Learn to learn: a GRU policy finds the better of two arms within a trial of ten pulls."""

import jax

import rollwright as rw


def bandit(key):
    return rw.envs.Bandit(jax.random.permutation(key, jax.numpy.array([0.1, 0.9])))


settings = rw.preset("rl2", "rollwright/Bandit-v0")  # among them, episodes_per_trial=10
model = rw.RL2("MlpGruPolicy", bandit, seed=0, **settings).learn(100_000)
result = rw.evaluate(model, episodes=1000)
print("a trial's", result)  # random play earns 5

task, state, reward = rw.envs.Bandit([0.9, 0.1]), None, None
for pull in range(10):
    observation, _ = task.reset(seed=pull)
    action, state = model.predict(observation, state, reward=reward, done=True)
    reward = task.step(action)[1]
    print(f"arm {action} paid {reward:.0f}")
