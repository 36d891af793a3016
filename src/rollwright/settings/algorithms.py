"""The names that the command line and checkpoints use."""

from rollwright.settings import off_policy, on_policy, research
from rollwright.settings.declaration import Settings

ALGORITHMS: dict[str, type[Settings]] = {
    "ppo": on_policy.PPOSettings,
    "a2c": on_policy.A2CSettings,
    "ppo_lstm": on_policy.RecurrentPPOSettings,
    "dqn": off_policy.DQNSettings,
    "rainbow": off_policy.RainbowSettings,
    "sac": off_policy.SACSettings,
    "td3": off_policy.TD3Settings,
    "ddpg": off_policy.DDPGSettings,
    "awac": research.AWACSettings,
    "risk_sac": research.RiskSACSettings,
    "offpac": research.OffPACSettings,
}
