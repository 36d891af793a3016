"""Train against an adversary that pushes the pole, then test under other physics and an attack."""

import rollwright as rw

push = rw.disturbances.Force(max_force=0.1)
settings = rw.preset("rarl", "CartPole-v1") | {"disturbance": push}
model = rw.RARL("MlpPolicy", "CartPole-v1", seed=0, **settings).learn(50_000)

result = rw.robustness(model, factors={"length": [0.5, 1, 2]}, attack_steps=10_000)
print(result)
result.plot("robustness.png")
