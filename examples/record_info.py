"""Keep more per-step data: a cost from `info`, which the reward then pays for."""

import gymnasium as gym

import rollwright as rw


class OffCentre(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, "cost": abs(observation[0])}


model = rw.PPO(
    "MlpPolicy",
    lambda: OffCentre(gym.make("CartPole-v1")),
    record_info=["cost"],  # in every transition's extras, for reward_fn, extra_loss and learners
    log_info=["cost"],  # each episode's last value, logged as rollout/ep_cost_mean
    reward_fn=lambda transition: transition.reward - 0.5 * transition.extras["cost"],
    seed=0,
    **rw.preset("ppo", "CartPole-v1"),
)
model.learn(40_000)
result = rw.evaluate(model, log_info=["cost"])
print(result, f"and ends {result.info['cost'].mean():.2f} from the centre")
