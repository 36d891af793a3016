"""Every agent and regime by name, and opening a checkpoint of any of them."""

from typing import Any

from rollwright import skills
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import AGENTS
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


def load(path: checkpoint.Target, env: Any = None, **settings: Any) -> Agent | Any:
    """Open the checkpoint of any agent, regime or chain, or SB3's zip. No code in it ever runs.

    Checkpoints hold no code, so a custom encoder or `learner=` must be passed again; so must a
    custom objective, loss or reward, but only to train on. The error names what is missing.

    Args:
        path: A file's name, with or without `.zip`; or an open binary file.
        env: Where to go on. An environment that was given by id is rebuilt when it is needed.
        **settings: These replace the saved ones, as do those in SB3's `custom_objects=`.
            `with_replay=False` leaves any replay in the file.

    Returns:
        An instance of the class that was saved: an `Agent`, unless it is from `rw.skills`.
    """
    with checkpoint.opened(path) as saved:
        with checkpoint.interpreting(path):
            kind = saved.manifest.get("algorithm")
            if kind is not None and kind not in MODELS | _SKILLS:
                raise StorageError(f"{path} holds a {kind} agent. Upgrade rollwright to open it.")
        model = MODELS.get(kind, Agent)
        if kind in _SKILLS:
            model = getattr(skills, _SKILLS[kind])
            settings.pop("with_replay", None)  # these keep no replay
        return model.from_checkpoint(saved, path, env, settings)
