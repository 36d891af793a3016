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


def canonical(name: str) -> str:
    """A name as files have it, however it was typed: `RiskSAC` is `risk_sac`."""
    folded = name.lower().replace("-", "").replace("_", "").replace("²", "2")
    spelt = {known.replace("_", ""): known for known in ALGORITHMS}
    return spelt.get(folded, "ppo_lstm" if folded == "recurrentppo" else folded)
