"""Every agent and regime by name, and opening a checkpoint of any of them."""

from typing import Any

from rollwright.agents.agent import Agent
from rollwright.agents.catalog import AGENTS
from rollwright.errors import StorageError
from rollwright.regimes.rarl import RARL
from rollwright.regimes.reptile import Reptile
from rollwright.regimes.rl2 import RL2
from rollwright.regimes.self_play import SelfPlay
from rollwright.skills.chain import Chain
from rollwright.skills.evolution import CMAES
from rollwright.storage import checkpoint

MODELS: dict[str | None, Any] = {
    **AGENTS,
    **{regime.algorithm: regime for regime in (SelfPlay, RARL, RL2, Reptile)},
}


def load(path: checkpoint.Target, env: Any = None, **settings: Any) -> Any:
    """Open any agent's or chain's checkpoint. An environment given by id is rebuilt as needed.

    Keywords replace saved settings. Checkpoints hold no code, so a custom encoder or `learner=`
    must be passed again; so must a custom objective, loss or reward, but only to train on.
    `with_replay=False` leaves any replay in the file.
    """
    with checkpoint.opened(path) as saved:
        with checkpoint.interpreting(path):
            kind = saved.manifest.get("algorithm")
            kinds = MODELS | {each.algorithm: each for each in (Chain, CMAES)}
            if kind is not None and kind not in kinds:
                raise StorageError(f"{path} holds a {kind} agent. Upgrade rollwright to open it.")
        return kinds.get(kind, Agent)._from_checkpoint(saved, path, env, settings)
