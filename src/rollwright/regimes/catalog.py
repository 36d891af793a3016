"""Every agent and regime by name, and opening a checkpoint of any of them."""

from typing import Any

from rollwright import skills
from rollwright.agents.agent import Agent
from rollwright.agents.catalog import AGENTS
from rollwright.errors import StorageError
from rollwright.regimes.rarl import RARL
from rollwright.regimes.reptile import Reptile
from rollwright.regimes.rl2 import RL2
from rollwright.regimes.self_play import SelfPlay
from rollwright.storage import checkpoint

MODELS: dict[str | None, Any] = {
    **AGENTS,
    **{regime.algorithm: regime for regime in (SelfPlay, RARL, RL2, Reptile)},
}
_SKILLS = {"chain": "Chain", "cmaes": "CMAES"}  # by name, so that training never imports them


def load(path: checkpoint.Target, env: Any = None, **settings: Any) -> Any:
    """Open any agent's or chain's checkpoint. An environment given by id is rebuilt as needed.

    Keywords replace saved settings. Checkpoints hold no code, so a custom encoder or `learner=`
    must be passed again; so must a custom objective, loss or reward, but only to train on.
    `with_replay=False` leaves any replay in the file.
    """
    with checkpoint.opened(path) as saved:
        with checkpoint.interpreting(path):
            kind = saved.manifest.get("algorithm")
            if kind is not None and kind not in MODELS | _SKILLS:
                raise StorageError(f"{path} holds a {kind} agent. Upgrade rollwright to open it.")
        model = getattr(skills, _SKILLS[kind]) if kind in _SKILLS else MODELS.get(kind, Agent)
        return model._from_checkpoint(saved, path, env, settings)
