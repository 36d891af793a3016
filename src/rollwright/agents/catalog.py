"""Every agent by name."""

from rollwright.agents.awac import AWAC
from rollwright.agents.named import NamedAgent
from rollwright.agents.off_policy import DDPG, DQN, SAC, TD3, OffPAC, Rainbow, RiskSAC
from rollwright.agents.on_policy import A2C, PPO, RecurrentPPO

AGENTS: dict[str | None, type[NamedAgent]] = {
    agent.algorithm: agent
    for agent in (PPO, A2C, RecurrentPPO, DQN, Rainbow, SAC, TD3, DDPG, AWAC, RiskSAC, OffPAC)
}
