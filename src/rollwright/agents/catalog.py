"""Every agent by name, and opening a checkpoint of any of them."""

from typing import Any

from rollwright.agents.agent import Agent
from rollwright.agents.awac import AWAC
from rollwright.agents.named import NamedAgent
from rollwright.agents.off_policy import DDPG, DQN, SAC, TD3, OffPAC, Rainbow, RiskSAC
from rollwright.agents.on_policy import A2C, PPO, RecurrentPPO
from rollwright.errors import StorageError
from rollwright.storage import checkpoint

AGENTS: dict[str | None, type[NamedAgent]] = {
    agent.algorithm: agent
    for agent in (PPO, A2C, RecurrentPPO, DQN, Rainbow, SAC, TD3, DDPG, AWAC, RiskSAC, OffPAC)
}


def load(path: checkpoint.Target, env: Any = None, **settings: Any) -> Agent:
    """Open any agent's checkpoint. An environment that was given by id is rebuilt when needed.

    Keywords replace saved settings. Checkpoints hold no code, so a custom encoder or `learner=`
    must be passed again; so must a custom objective, loss or reward, but only to train on.
    `with_replay=False` leaves any replay in the file.
    """
    with checkpoint.opened(path) as saved:
        with checkpoint.interpreting(path):
            kind = saved.manifest.get("algorithm")
            if kind is not None and kind not in AGENTS:
                raise StorageError(f"{path} holds a {kind} agent. Upgrade rollwright to open it.")
        return AGENTS.get(kind, Agent)._from_checkpoint(saved, path, env, settings)
