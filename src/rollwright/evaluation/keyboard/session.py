"""Playing an environment at the keyboard, through the one collector."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.envs.base import EnvBatch, Observed
from rollwright.envs.host.wrappers import attribute
from rollwright.envs.values import Array
from rollwright.envs.window import Window
from rollwright.evaluation.keyboard.bindings import Bindings, bindings_for
from rollwright.evaluation.keyboard.demonstrations import Demonstrations
from rollwright.evaluation.playing import pictures, playing
from rollwright.evaluation.video import drawn_env
from rollwright.training.concurrency import DeferredSignals
from rollwright.training.rollout import RolloutSpec

_WAITING_FPS = 60


class _ClosedError(Exception):
    """The player has left."""


class _Player:
    """An actor that asks the window. It waits for a key at each start, or by `turns` always."""

    def __init__(
        self, window: Window, bindings: Bindings, envs: EnvBatch, fps: float, *, turns: bool
    ) -> None:
        self._window, self._bindings, self._envs = window, bindings, envs
        self._fps, self._turns, self._latest = fps, turns, None
        self.has_left: Callable[[], bool] = lambda: False
        self.title = ""

    def __call__(self, observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        picture, legal = pictures(self._envs)[0], self._legal(observed.action_mask)
        is_forced = legal is not None and len(legal) == 1
        waits = (self._turns or starts[0]) and not is_forced
        while True:
            self._window.show(picture, self.title + " Press a key." * bool(waits))
            struck, down = self._window.read(_WAITING_FPS if waits else self._fps)
            if self._window.is_closed or self.has_left():
                raise _ClosedError
            chosen = self._bindings.action(struck | down)
            action = self._latest if chosen is None else chosen
            if legal is not None and is_forced:
                action = legal[0]
            if action is not None and (struck or not waits) and (legal is None or action in legal):
                self._latest = action
                return jax.tree.map(lambda part: np.asarray(part)[None], action), {}
            waits = True

    def _legal(self, mask: Array | None) -> Array | None:
        leaf, *others = self._envs.spaces.action.leaves
        if mask is None or others or leaf.shape:
            return None
        return np.flatnonzero(mask[0]) + leaf.low


def play(
    env: Any,
    path: Path,
    *,
    env_kwargs: Mapping[str, Any] | None,
    keys: Any,
    fps: float | None,
    turns: bool,
    seed: int,
    notes: Sequence[str] = (),
) -> int:
    """Until the window is closed, or a signal comes. Returns the steps added to the file."""
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(drawn_env("random", env, env_kwargs, seed))
        meanings = [attribute(each, "get_action_meanings", list)() for each in envs.sources()]
        bindings = bindings_for(envs.spaces.action, keys, meanings[0] if meanings else None)
        file, window = Demonstrations(path, envs.spaces), Window(bindings.keys)
        stack.callback(window.close)
        print("Keys, and their actions:", bindings, *notes, "Escape ends.", sep="\n", flush=True)
        player = _Player(
            window, bindings, envs, fps or envs.metadata.get("render_fps") or 30, turns=turns
        )
        collector, *_ = stack.enter_context(
            playing("random", envs, RolloutSpec(), deterministic=False, seed=seed)
        )
        signals, score = stack.enter_context(DeferredSignals()), 0.0
        player.has_left = lambda: signals.received is not None
        stack.callback(file.save)
        with contextlib.suppress(_ClosedError):
            while True:
                player.title = f"Score {score:g}; {file.added:,} steps."
                step, result = collector.step(player, file.added + 1)
                file.add(step)
                score = 0.0 if result.episodes else score + float(step.reward[0])
                for episode in result.episodes:
                    print(f"Episode: {episode.reward:g} in {episode.length:,} steps", flush=True)
    return file.added
