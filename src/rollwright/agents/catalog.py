"""Every agent by name, and opening a checkpoint of any of them."""

from typing import Any

from rollwright.agents.agent import Agent
from rollwright.agents.on_policy import A2C, PPO, NamedAgent, RecurrentPPO
from rollwright.errors import StorageError
from rollwright.storage import checkpoint

AGENTS: dict[str | None, type[NamedAgent]] = {
    agent.algorithm: agent for agent in (PPO, A2C, RecurrentPPO)
}


def load(path: checkpoint.Target, env: Any = None, **settings: Any) -> Agent:
    """Open any agent's checkpoint. An environment that was given by id is rebuilt when needed.

    Keywords replace saved settings. Checkpoints hold no code, so a custom encoder or `learner=`
    must be passed again; so must a custom objective, loss or reward, but only to train on.
    """
    saved = checkpoint.read(path)
    with checkpoint.interpreting(path):
        algorithm = saved.manifest["algorithm"]
        if algorithm is not None and algorithm not in AGENTS:
            raise StorageError(f"{path} holds a {algorithm} agent. Upgrade rollwright to open it.")
    return AGENTS.get(algorithm, Agent)._from_checkpoint(saved, path, env, settings)
