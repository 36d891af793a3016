"""The names that the command line and checkpoints use."""

from rollwright.settings import a2c, awac, dqn, offpac, ppo, risk_sac, sac, td3
from rollwright.settings.declaration import Settings

ALGORITHMS: dict[str, type[Settings]] = {
    "ppo": ppo.PPOSettings,
    "a2c": a2c.A2CSettings,
    "ppo_lstm": ppo.RecurrentPPOSettings,
    "dqn": dqn.DQNSettings,
    "rainbow": dqn.RainbowSettings,
    "sac": sac.SACSettings,
    "td3": td3.TD3Settings,
    "ddpg": td3.DDPGSettings,
    "awac": awac.AWACSettings,
    "risk_sac": risk_sac.RiskSACSettings,
    "offpac": offpac.OffPACSettings,
}


def canonical(name: str) -> str:
    """A name as files have it, however it was typed: `RiskSAC` is `risk_sac`."""
    folded = name.lower().replace("-", "").replace("_", "").replace("²", "2")
    spelt = {known.replace("_", ""): known for known in ALGORITHMS}
    return spelt.get(folded, "ppo_lstm" if folded == "recurrentppo" else folded)
