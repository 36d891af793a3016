"""An agent's episodes as MP4 or GIF."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import SettingError, import_extra
from rollwright.experience.plan import Plan
from rollwright.experience.transition import Episode
from rollwright.storage.atomic import replacing
from rollwright.training.evaluation import Evaluation
from rollwright.training.playing import borrowed_envs, pictures, playing


def record(
    model: Any,
    path: Path,
    *,
    seed: int,
    deterministic: bool,
    episodes: int = 1,
    max_steps: int = 10_000,
    fps: float | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Write frames as they are drawn. Returns the episodes that ended within `max_steps`."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"A video's name must end in .mp4 or .gif, got {path}.")
    imageio = import_extra("imageio.v2", "Recording", "video")
    finished: list[Episode] = []
    with (
        borrowed_envs(model, env, 1, env_kwargs=env_kwargs, render_mode="rgb_array") as envs,
        playing(model, envs, Plan(), deterministic=deterministic, seed=seed) as (collector, actor),
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "os.fork")  # JAX's; the child only starts ffmpeg
        fps = fps or envs.ask("metadata").get("render_fps") or 30
        if path.suffix.lower() == ".gif":
            options = {"duration": max(1000 / fps, 20), "loop": 0}  # viewers slow quicker frames
        else:
            import_extra("imageio_ffmpeg", "Recording MP4", "video")
            options = {"fps": fps, "macro_block_size": 1}
        draft = Path(scratch) / f"video{path.suffix.lower()}"
        with imageio.get_writer(draft, **options) as writer:
            for step in range(1, max_steps + 1):
                frame = pictures(envs)[0]
                odd = [(0, side % 2) for side in frame.shape[:2]]  # H.264 needs even sides
                writer.append_data(np.pad(frame, [*odd, (0, 0)], "edge"))
                finished += collector.step(actor, step).episodes
                if len(finished) >= episodes:
                    break
        with replacing(path) as file:
            file.write(draft.read_bytes())
    return Evaluation.of(finished)
