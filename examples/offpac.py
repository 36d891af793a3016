"""An actor-critic that learns from replayed trajectories, here through CAPO's logit targets."""

import rollwright as rw

settings = rw.preset("offpac", "CartPole-v1")
model = rw.OffPAC("MlpPolicy", "CartPole-v1", policy_loss="kl", seed=0, **settings)
model.learn(100_000)
result = rw.evaluate(model)
print(result)
