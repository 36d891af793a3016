"""Find a starting point from which TD3 reaches a new goal after little training."""

import rollwright as rw

settings = rw.preset("reptile", "rollwright/PointNavigation-v0") | {"inner_steps": 500}
model = rw.Reptile("MlpPolicy", "rollwright/PointNavigation-v0", seed=0, **settings)
model.learn(5000)

task = rw.envs.PointNavigation(goal=(-0.6, 0.8))
print("before:", rw.evaluate(model, task))
agent = model.adapt(task, steps=1000)  # an ordinary rw.TD3
result = rw.evaluate(agent)
print("after:", result)
