"""Give up some of the mean to avoid a rare, large loss: RiskSAC leaves the shortcuts alone."""

import rollwright as rw

env = rw.envs.Shortcuts()
reckless = rw.evaluate(lambda observation: [1.0], env, episodes=1000)
print(f"every shortcut: mean {reckless.mean:.1f}, CVaR {reckless.cvar(0.1):.1f}")
reckless.plot("reckless.png", alpha=0.1)

settings = rw.preset("risk_sac", "rollwright/Shortcuts-v0")  # among them, cvar_alpha=0.1
model = rw.RiskSAC("MlpPolicy", env, seed=0, **settings).learn(8000)
result = rw.evaluate(model, episodes=1000)
print(f"RiskSAC: mean {result.mean:.1f}, CVaR {result.cvar(0.1):.1f}")
