"""Opening what has been trained: a checkpoint, or the model that a folder holds."""

import warnings
from pathlib import Path
from typing import Any

from rollwright.agents.agent import Agent
from rollwright.callbacks.checkpoints import saved_checkpoints
from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import CHECKPOINT_PREFIX, RunFolder, require_empty
from rollwright.interop.sb3 import archive
from rollwright.regimes.catalog import load
from rollwright.settings.plain import to_plain
from rollwright.skills.chain import Chain
from rollwright.storage import checkpoint


def open_model(path: Path, *, best: bool = False, no_normalize: bool = False) -> Any:
    """What a file holds; a discovery's chain; or a run's best, final or else newest agent."""
    if no_normalize and (path.is_dir() or checkpoint.read(path).manifest["kind"] != archive.KIND):
        raise SettingError(f"--no-normalize is for SB3's zips. {path} knows how it was trained.")
    folder = RunFolder(path)
    if not path.is_dir() or (not folder.is_begun and folder.chain.is_file()):
        file = folder.chain if path.is_dir() else path
        model = load(file, with_replay=False, **{"normalize": False} if no_normalize else {})
        if best:
            raise SettingError(f"--best chooses within a run folder, but {file} is one file.")
        return model
    config = Config.load(RunFolder.existing(path).config)
    if best or folder.model.exists():
        return _load(folder.best if best else folder.model, config)
    model = newest_checkpoint(folder, config, with_replay=False)
    if model is None:
        raise StorageError(f"{path} holds no model yet.")
    return model


def open_agent(path: Path, purpose: str, **options: bool) -> Agent:
    """The same, for a command that cannot take a chain."""
    if not isinstance(model := open_model(path, **options), Agent):
        raise SettingError(f"{purpose} needs an agent, but {path} holds a {type(model).__name__}.")
    return model


def newest_checkpoint(
    folder: RunFolder, config: Config, *, with_replay: bool = True
) -> Agent | None:
    """The agent in the newest checkpoint that opens, with a warning for each that does not."""
    damage: list[StorageError] = []
    for path in reversed(saved_checkpoints(folder.checkpoints, CHECKPOINT_PREFIX).values()):
        try:
            model = _load(path, config, with_replay=with_replay)
        except StorageError as error:
            damage.append(error)
            continue
        for earlier in damage:
            warnings.warn(f"{earlier} Using {path.name} instead.", stacklevel=2)
        return model
    if damage:
        raise damage[0]
    return None


def explores_in_evaluation(model: Any) -> bool:
    """Whether the agent's settings ask for it to be scored with a little randomness."""
    return bool(getattr(model, "evaluation_eps", None))


def _load(path: Path, config: Config, *, with_replay: bool = True) -> Agent:
    """In the task that it had come to. Only the config may name modules and paths."""
    env = config.env
    if config.run.tasks:
        with checkpoint.opened(path) as saved, checkpoint.interpreting(path):
            reached = saved.manifest["env"]["id"]
        env = reached if reached in config.run.tasks else env
    given = {k: v for k, v in config.settings.items() if k in ("n_devices", "opponent")}
    return load(path, env, with_replay=with_replay, **given)


def chain_at(path: Path, env: str, **settings: Any) -> Chain:
    """A new chain for an empty folder; or the one in it, if that was begun in the same way."""
    new = Chain(env, **settings)
    if not path.exists():
        require_empty(path.parent)
        return new
    saved = load(path)
    if not isinstance(saved, Chain):
        raise StorageError(f"{path} is not a chain.")
    asked, held = ({"env": c.env_id, **to_plain(c.settings, {})} for c in (new, saved))
    free = ("verbose", "task", "max_frames") if saved.task_agent is None else ("verbose",)
    for name in (name for name in asked if name not in free and asked[name] != held[name]):
        raise StorageError(
            f"{path.parent} holds a chain whose {name} is {held[name]}, not {asked[name]}. Ask "
            "for the same to go on with it, or choose another --out."
        )
    return Chain.load(path, env, **settings)
