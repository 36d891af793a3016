"""An agent's episodes as MP4 or GIF."""

import contextlib
import itertools
import re
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.values import Array
from rollwright.errors import SettingError, import_extra
from rollwright.evaluation.evaluate import Evaluation
from rollwright.evaluation.playing import borrowed_envs, pictures, playing
from rollwright.storage.atomic import drafting
from rollwright.training.concurrency import give_way
from rollwright.training.rollout import RolloutSpec
from rollwright.transition import Episode

LONGEST_FILM = 10_000
"""In steps, unless more are asked for."""
_LONGEST_STILL = 60_000  # milliseconds; a GIF has room for eleven times that


def record(
    model: Any,
    path: Path,
    *,
    seed: int,
    deterministic: bool,
    episodes: int = 1,
    max_steps: int = LONGEST_FILM,
    fps: float | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Write frames as they are drawn. Returns the episodes; one under way at `max_steps` is cut."""
    encode = {".mp4": encode_mp4, ".gif": _encode_gif}.get(path.suffix.lower())
    if encode is None:
        raise SettingError(f"A video's name must end in .mp4 or .gif, got {path}.")
    import_extra("imageio", "Recording", "video")
    recorded: list[tuple[Episode, bool]] = []
    with (
        drawn_env(model, env, env_kwargs, seed) as envs,
        playing(model, envs, RolloutSpec(), deterministic=deterministic, seed=seed) as players,
        drafting(path) as draft,
    ):
        collector, actor, _ = players

        def frames() -> Iterator[Array]:
            for count in range(1, max_steps + 1):
                give_way()
                yield pictures(envs)[0]
                _, step = collector.step(actor, count)
                recorded.extend((episode, False) for episode in step.episodes if episode.env == 0)
                if len(recorded) >= episodes:
                    return
            if (last := collector.finish(0, step.infos[0], max_steps)).length:
                recorded.append((last, True))

        encode(draft, frames(), fps or envs.metadata.get("render_fps") or 30)
    return Evaluation.of(recorded)


@contextlib.contextmanager
def drawn_env(
    model: Any, env: Any, env_kwargs: Mapping[str, Any] | None, seed: int
) -> Iterator[EnvBatch]:
    """One environment that gives pictures."""
    borrowed = borrowed_envs(
        model, env, 1, seed=seed, env_kwargs=env_kwargs, render_mode="rgb_array"
    )
    with contextlib.ExitStack() as stack:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*render_mode")  # an error follows, if need be
                envs = stack.enter_context(borrowed)
        except SettingError as error:
            if not re.search(r"argument 'render_mode'|takes no arguments", str(error)):
                raise
            raise SettingError(
                'This environment cannot be filmed: it must take render_mode="rgb_array", and '
                "have a render() that gives a picture."
            ) from error
        yield envs


def _encode_gif(path: Path, frames: Iterator[Array], fps: float) -> None:
    imageio = import_extra("imageio.v3", "Recording", "video")
    stills: list[Array] = []
    durations: list[float] = []
    for frame in frames:
        if not (stills and np.array_equal(frame, stills[-1])):  # a stuck agent gives thousands
            stills.append(frame)
            durations.append(0)
        each = max(1000 / fps, 20)  # viewers slow quicker frames
        durations[-1] = min(durations[-1] + each, _LONGEST_STILL)
    options = {"duration": durations if len(stills) > 1 else durations[0], "loop": 0}
    path.write_bytes(imageio.imwrite("<bytes>", stills, extension=".gif", **options))


def encode_mp4(path: Path, frames: Iterator[Array], fps: float) -> None:
    """imageio's own writer would not say if ffmpeg failed at the end, as on a full disk."""
    first = next(frames)
    height, width, _ = first.shape
    program = import_extra("imageio_ffmpeg", "Recording MP4", "video")
    options = [
        *f"-y -xerror -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps}".split(),
        *("-i", "-", "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"),  # H.264 needs even sides
        *("-vcodec", "libx264", "-crf", "25", "-pix_fmt", "yuv420p", "-f", "mp4", f"file:{path}"),
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "os.fork")  # JAX's; the child only starts ffmpeg
        ffmpeg = subprocess.Popen(
            [program.get_ffmpeg_exe(), *options],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
    assert ffmpeg.stdin is not None
    try:
        with contextlib.suppress(BrokenPipeError):  # it has failed, and says why
            for frame in itertools.chain([first], frames):
                if frame.shape != first.shape:
                    raise SettingError(f"The frames change from {first.shape} to {frame.shape}.")
                ffmpeg.stdin.write(frame[..., :3].astype(np.uint8).tobytes())
    finally:
        complaints = ffmpeg.communicate()[1].decode(errors="replace").strip()
    if ffmpeg.returncode:
        cause = complaints.partition("\n")[0].rpartition(": ")[2]
        raise OSError(cause or f"ffmpeg ended with status {ffmpeg.returncode}")
