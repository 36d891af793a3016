"""Learn offline from a clumsy controller's episodes with AWAC, and then a little online."""

import numpy as np

import rollwright as rw

random = np.random.default_rng(0)


def clumsy(observation):
    """Half the time it pushes with the swing, or balances near the top. Otherwise it flails."""
    cos, sin, spin = observation
    torque = -8 * sin - 2 * spin if cos > 0.85 else spin * (17 - 15 * cos - spin**2 / 2)
    return [np.clip(torque, -1.9, 1.9) if random.random() < 0.5 else random.uniform(-2, 2)]


data = rw.collect(clumsy, "Pendulum-v1", episodes=40, seed=0)
print("the data:", data.episodes)

settings = rw.preset("awac", "Pendulum-v1") | {"offline_steps": 5000}
model = rw.AWAC("MlpPolicy", "Pendulum-v1", demonstrations=data, seed=0, **settings)
model.learn(0)  # cloning, then offline learning; neither is ever repeated
print("offline:", rw.evaluate(model))

model.learn(1000)
result = rw.evaluate(model)
print("online:", result)
