"""Self-play in a game of your own: two players race to 21, by adding 1, 2 or 3 in turn."""

import jax.numpy as jnp
from gymnasium import spaces

import rollwright as rw


class RaceTo21(rw.envs.CompiledGame):
    observation_space = spaces.Discrete(25)
    action_space = spaces.Discrete(3, start=1)

    def initial(self, key):
        return 0, 0  # the total, and whose turn it is

    def advance(self, state, actions, key):
        total, turn = state
        total += jnp.where(turn == 0, *actions)  # the other player's action is ignored
        won = total >= 21
        return rw.envs.Outcome((total, 1 - turn), won * (2 * (jnp.arange(2) == turn) - 1), won)

    def observe(self, state, player):
        return state[0]


settings = {"n_envs": 64, "n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3}
model = rw.SelfPlay(
    "MlpPolicy",
    RaceTo21(),
    opponent="archive",
    match_every=10_000,
    promotion_score=0.1,
    seed=0,
    **settings,
)
model.learn(100_000)
print(f"{model.promotions} champions; Elo {model.elo:.0f}")
result = model.play("random", games=500)
print("against random play:", result)
