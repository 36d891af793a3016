"""SB3's other wrappers of a `VecEnv`."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollwright.envs.host.monitor import ResultsWriter, header_of, summary
from rollwright.envs.host.wrappers import Stacking
from rollwright.envs.values import FRAMES, Array
from rollwright.envs.vec_base import Step
from rollwright.errors import EnvError, SettingError, SpaceError, import_extra, unknown
from rollwright.evaluation.video import encode_mp4
from rollwright.interop.sb3.vec_envs import VecEnvWrapper
from rollwright.maths.layout import Layout, Leaf
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, drafting

_LAST = "terminal_observation"
_ORDERS = checks.optional(checks.choice("channels_order", ["first", "last"]))


def _is_channels_first(leaf: Leaf) -> bool:
    return leaf.is_image and leaf.shape[0] == min(leaf.shape)


def _with_leaves(space: Any, boxes: Iterator[Space[Any]]) -> Space[Any]:
    """A space that is nested like this one."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_leaves(part, boxes)) for key, part in space.spaces.items()])
    return next(boxes)


class _ObservationWrapper(VecEnvWrapper):
    """Changes each observation by itself, an episode's last too."""

    _changed: Callable[[Any], Any]

    def reset(self) -> Any:
        return self._changed(self.venv.reset())

    def step_wait(self) -> Step:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if _LAST in info:
                info[_LAST] = self._changed(info[_LAST])
        return self._changed(observations), rewards, dones, infos


class VecExtractDictObs(_ObservationWrapper):
    """Keeps one `key` of Dict observations."""

    def __init__(self, venv: Any, key: str) -> None:
        super().__init__(venv)
        if not isinstance(space := self.observation_space, spaces.Dict):
            raise SpaceError(f"VecExtractDictObs needs Dict observations, not {space}.")
        if key not in space.spaces:
            raise SettingError(unknown("observation key", key, space.spaces))
        self.key, self.observation_space = key, space[key]

    def _changed(self, observations: Any) -> Any:
        return observations[self.key]


class VecTransposeImage(_ObservationWrapper):
    """Puts each image's channels first, unless told to `skip`. Agents take either order."""

    def __init__(self, venv: Any, skip: bool = False) -> None:
        super().__init__(venv)
        self.skip = checked("skip", skip, checks.flag)
        self._layout = Layout(space := self.observation_space, "observation")
        if not (isinstance(space, spaces.Dict) or self._layout.leaves[0].is_image):
            raise SpaceError(f"VecTransposeImage needs images, or a Dict, not {space}.")
        if not self.skip:
            self.observation_space = self.transpose_space(space)

    @staticmethod
    def transpose_space(observation_space: Any, key: str = "") -> Space[Any]:
        """The space with each image's channels first."""
        if isinstance(observation_space, spaces.Dict):
            parts = observation_space.spaces.items()
            return spaces.Dict([(k, VecTransposeImage.transpose_space(v, k)) for k, v in parts])
        if not (leaf := Layout(observation_space, key).leaves[0]).is_image:
            return observation_space
        if _is_channels_first(leaf):
            raise SpaceError(f"The image {key or leaf.shape} has its channels first already.")
        return spaces.Box(0, 255, (leaf.shape[2], *leaf.shape[:2]), np.uint8)

    @staticmethod
    def transpose_image(image: Array) -> Array:
        """One image, or a batch."""
        return np.moveaxis(image, -1, -3)

    def _changed(self, observations: Any) -> Any:
        if self.skip:
            return observations
        return self._layout.map(
            lambda leaf, array: self.transpose_image(array) if leaf.is_image else array,
            observations,
        )


class VecFrameStack(VecEnvWrapper):
    """Shows the latest `n_stack` observations at once. Before an episode's start they are zeros.

    Args:
        venv: A `VecEnv` whose observations are a Box, or a Dict of them.
        n_stack: How many.
        channels_order: Along the `"first"` or the `"last"` axis; for a Dict, perhaps by key. By
            default, along an image's channels, and else the last axis.
    """

    def __init__(
        self, venv: Any, n_stack: int, channels_order: str | Mapping[str, str] | None = None
    ) -> None:
        super().__init__(venv)
        self.n_stack: int = checked("n_stack", n_stack, FRAMES)
        self._layout = layout = Layout(space := self.observation_space, "observation")
        self._axes = [self._axis_of(leaf, channels_order) for leaf in layout.leaves]
        boxes = map(self._box, layout.leaves, self._axes)
        self.observation_space = _with_leaves(space, boxes)
        self._stacked = Layout(self.observation_space, "observation")
        ends = {axis == -1 for axis in self._axes}
        self.stacking = Stacking(self.n_stack, ends.pop() if len(ends) == 1 else None)
        self._forget()

    @staticmethod
    def _axis_of(leaf: Leaf, order: Any) -> int:
        """Counted from the end, so that it holds with or without an axis of environments."""
        if leaf.discrete or not leaf.shape or any(isinstance(step, int) for step in leaf.path):
            raise SpaceError(f"VecFrameStack needs a Box or a Dict of them, but has {leaf.label}.")
        if isinstance(order, Mapping) and leaf.path:
            order = order.get(leaf.path[0])
        order = checked("channels_order", order, _ORDERS)
        is_first = _is_channels_first(leaf) if order is None else order == "first"
        return -len(leaf.shape) if is_first else -1

    def _box(self, leaf: Leaf, axis: int) -> Space[Any]:
        """With SB3's bounds, so that agents of either library fit the other's wrapper."""
        low, high = (bound.repeat(self.n_stack, axis) for bound in (leaf.low, leaf.high))
        dtype: Any = leaf.dtype
        return spaces.Box(low, high, dtype=dtype)

    def _forget(self) -> None:
        self._stacks = [
            np.zeros((self.num_envs, *leaf.shape), leaf.dtype) for leaf in self._stacked.leaves
        ]

    def _pushed(self, stacks: Sequence[Array], observations: Any) -> Any:
        """New stacks, without their oldest frames, and with these."""
        frames = self._layout.split(observations)
        return self._layout.join(
            np.concatenate(
                (np.split(stack, [np.shape(frame)[axis]], axis)[1], frame),
                axis,
                dtype=stack.dtype,
                casting="unsafe",
            )
            for stack, frame, axis in zip(stacks, frames, self._axes, strict=True)
        )

    def _kept(self, observations: Any) -> Any:
        stacked = self._pushed(self._stacks, observations)
        self._stacks = [array.copy() for array in self._layout.split(stacked)]
        return stacked

    def reset(self) -> Any:
        self._forget()
        return self._kept(self.venv.reset())

    def step_wait(self) -> Step:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones).tolist():
            own = [stack[index] for stack in self._stacks]
            if _LAST in infos[index]:
                infos[index][_LAST] = self._pushed(own, infos[index][_LAST])
            for stack in own:
                stack[...] = 0
        return self._kept(observations), rewards, dones, infos


class VecMonitor(VecEnvWrapper):
    """`Monitor` for a whole `VecEnv`, with one file. It adds up the rewards that it is given."""

    def __init__(
        self, venv: Any, filename: PathLike | None = None, info_keywords: Sequence[str] = ()
    ) -> None:
        super().__init__(venv)
        self.info_keywords = checked("info_keywords", info_keywords, checks.names)
        self.t_start, self.episode_count, self.results_writer = time.time(), 0, None
        self.episode_returns = np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs, int)
        if filename:
            header = header_of(getattr(venv, "spec", None), self.t_start)
            self.results_writer = ResultsWriter(filename, header, self.info_keywords)

    def reset(self) -> Any:
        self.episode_returns[:] = self.episode_lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> Step:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.episode_lengths += 1
        infos = list(infos)
        for index in np.flatnonzero(dones).tolist():
            totals = self.episode_returns[index].item(), self.episode_lengths[index].item()
            episode = summary(*totals, self.t_start, infos[index], self.info_keywords)
            infos[index] = {**infos[index], "episode": episode}
            self.episode_returns[index] = self.episode_lengths[index] = 0
            self.episode_count += 1
            if self.results_writer is not None:
                self.results_writer.write_row(episode)
        return observations, rewards, dones, infos


class NotFiniteError(EnvError, ValueError):
    """Scripts for SB3 catch a `ValueError`."""


class VecCheckNan(VecEnvWrapper):
    """Says whether a NaN came from the agent or from the environment.

    Args:
        venv: The `VecEnv` to watch.
        raise_exception: Raise an error in place of a warning.
        warn_once: Warn only of the first.
        check_inf: Look for infinities too.
    """

    def __init__(
        self,
        venv: Any,
        raise_exception: bool = False,
        warn_once: bool = True,
        check_inf: bool = True,
    ) -> None:
        super().__init__(venv)
        self.raise_exception, self.warn_once, self.check_inf = raise_exception, warn_once, check_inf
        self._actions = self._observations = None
        self._has_warned = False

    def reset(self) -> Any:
        self._observations = self.venv.reset()
        self._check({"observations": self._observations}, "the environment's reset")
        return self._observations

    def step_async(self, actions: Any) -> None:
        self._check({"actions": actions}, "the agent, after the observations", self._observations)
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Step:
        self._observations, rewards, dones, infos = self.venv.step_wait()
        named = {"observations": self._observations, "rewards": rewards}
        self._check(named, "the environment, after the actions", self._actions)
        return self._observations, rewards, dones, infos

    def _check(self, named: Mapping[str, Any], source: str, *latest: Any) -> None:
        if self._has_warned and self.warn_once:
            return
        if found := [each for name in named for each in self._found(name, named[name])]:
            problem = f"Found {', '.join(found)}. It came from {source}"
            problem += "".join(f" {each}" for each in latest)
            if self.raise_exception:
                raise NotFiniteError(problem)
            self._has_warned = True
            warnings.warn(f"{problem}.", stacklevel=3)

    def _found(self, name: str, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping | tuple | list):
            for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._found(f"{name}[{key!r}]", part)
        elif np.isnan(value).any():
            yield f"nan in {name}"
        elif self.check_inf and np.isinf(value).any():
            yield f"inf in {name}"


class VecVideoRecorder(VecEnvWrapper):
    """Records MP4 videos of what `render` gives. `close` writes one that is under way.

    Args:
        venv: A `VecEnv` whose `render_mode` is `"rgb_array"`.
        video_folder: Where they go.
        record_video_trigger: Given the count of steps so far, it says whether to start one.
        video_length: The steps in each.
        name_prefix: How their names begin.
    """

    def __init__(
        self,
        venv: Any,
        video_folder: PathLike,
        record_video_trigger: Callable[[int], bool],
        video_length: int = 200,
        name_prefix: str = "rl-video",
    ) -> None:
        super().__init__(venv)
        if venv.render_mode != "rgb_array":
            raise SettingError('VecVideoRecorder needs environments with render_mode="rgb_array".')
        import_extra("imageio_ffmpeg", "Recording MP4", "video")
        self.record_video_trigger = checked(
            "record_video_trigger", record_video_trigger, checks.function
        )
        self.video_length: int = checked("video_length", video_length, checks.count())
        self.video_folder, self.name_prefix = str(Path(video_folder).resolve()), name_prefix
        self.frames_per_sec = venv.unwrapped.metadata.get("render_fps") or 30
        self.step_id, self.video_path = 0, ""
        self.recorded_frames: list[Array] = []

    @property
    def recording(self) -> bool:
        """Whether a video is under way."""
        return bool(self.recorded_frames)

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._start_if_due()
        return observations

    def step_wait(self) -> Step:
        step: Step = self.venv.step_wait()
        self.step_id += 1
        if not self.recording:
            self._start_if_due()
            return step
        self._capture()
        if len(self.recorded_frames) > self.video_length:
            self._write()
        return step

    def close(self) -> None:
        self._write()
        self.venv.close()

    def _start_if_due(self) -> None:
        if self.record_video_trigger(self.step_id):
            self._write()
            steps = f"step-{self.step_id}-to-step-{self.step_id + self.video_length}"
            self.video_path = str(Path(self.video_folder, f"{self.name_prefix}-{steps}.mp4"))
            self._capture()

    def _capture(self) -> None:
        if np.ndim(frame := self.venv.render()) != 3:
            raise EnvError(f"render must give a picture to record, but gave {frame!r:.60}")
        self.recorded_frames.append(frame)

    def _write(self) -> None:
        frames, self.recorded_frames = self.recorded_frames, []
        if frames:
            with drafting(Path(self.video_path)) as draft:
                encode_mp4(draft, iter(frames), self.frames_per_sec)
