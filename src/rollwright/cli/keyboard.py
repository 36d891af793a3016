"""The command that records demonstrations. The docstring is the help."""

from pathlib import Path
from typing import Any

import tyro

from rollwright.cli.playing import wrappers_in
from rollwright.cli.training import keywords
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked


def play(
    env: str,
    /,
    out: Path,
    keys: str = "{}",
    fps: float | None = None,
    turns: bool = False,
    seed: int | None = None,
    env_kwargs: str = "{}",
    env_wrapper: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    chain: Path | None = None,
    edge: tuple[str, str] | None = None,
) -> None:
    """Play at the keyboard, and save the steps as demonstrations.

    Args:
        env: A Gymnasium id, or module:object, that can be rendered.
        out: An .npz file. If it holds earlier play of this game, the new steps are added.
        keys: Each key's action, in YAML, such as "{left: 2, right: 3, up+space: 4, none: 0}".
            Default: a joystick's on Atari, and otherwise numbers and arrows.
        fps: Steps a second. Default: the environment's.
        turns: Wait for a key at each step.
        seed: Of the environment. Default: a new one each time.
        env_kwargs: The environment's, in YAML.
        env_wrapper: A wrapper to play in, as module:object, or a list.
        chain: A discovery's folder or file. The keys then choose among the options of its task.
        edge: A parent and a target: play the level of that edge, and not the task's.
    """
    import secrets

    from rollwright.evaluation.keyboard import session
    from rollwright.experiments import trained
    from rollwright.storage import yaml_files

    fps = checked("--fps", fps, checks.optional(checks.number(0, above=True)))
    seed = secrets.randbits(31) if seed is None else checked("--seed", seed, checks.count(0))
    given = keywords("--env-kwargs", env_kwargs), wrappers_in(env_wrapper)
    game, arguments = trained.named_game(env, *given)
    notes: list[str] = []
    if chain is not None:
        game, notes = _level(chain, game, arguments, edge)
        arguments = {}
    elif edge is not None:
        raise SettingError("--edge needs --chain.")
    chords = yaml_files.parse(keys, "--keys")
    steps = session.play(
        game, out, env_kwargs=arguments, keys=chords, fps=fps, turns=turns, seed=seed, notes=notes
    )
    print(f"Added {steps:,} steps to {out}" if steps else "No step was played.")


def _level(path: Path, game: Any, arguments: dict[str, Any], edge: Any) -> tuple[Any, list[str]]:
    """With what its actions stand for."""
    from rollwright.envs.opening import takes_render_mode
    from rollwright.experiments.run_folder import RunFolder
    from rollwright.skills.chain import Chain
    from rollwright.skills.reporting import choices_of

    file = RunFolder(path).chain if path.is_dir() else path
    own = Chain.load(file).own_env
    saved = own.env_kwargs if own is not None and own.env == game else {}
    drawn = {"render_mode": "rgb_array"} if takes_render_mode(game) else {}
    chain = Chain.load(file, game, env_kwargs=saved | drawn | arguments)
    level, names = chain.level(*edge or ()), choices_of(chain, edge and edge[0])
    return level, [f"Action {number} is {name}." for number, name in enumerate(names)]
