"""dm_control's tasks through Shimmy, from states or from pixels."""

import ctypes.util
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation

from rollwright.envs import values
from rollwright.errors import EnvError, MissingExtraError, SettingError, import_extra, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import Settings, setting

PREFIX = "dm_control/"
_GPUS = ("/dev/nvidiactl", "/dev/dri/renderD128")
_HEADLESS = "Without a screen, install Debian's libosmesa6 (MUJOCO_GL=osmesa), or EGL (egl)."


def choose_renderer() -> None:
    """Without a screen, pick a way to render off-screen, unless the user has. MuJoCo reads this
    when it is imported."""
    if sys.platform != "linux" or os.environ.get("DISPLAY") or "MUJOCO_GL" in os.environ:
        return
    ways = [("OSMesa", "osmesa"), ("EGL", "egl")]
    for library, name in reversed(ways) if any(map(os.path.exists, _GPUS)) else ways:
        if os.environ.get("PYOPENGL_PLATFORM", name) == name and ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = name
            return


def register(env_id: str) -> None:
    """Have Shimmy register its ids."""
    choose_renderer()
    if sys.version_info >= (3, 13) and importlib.util.find_spec("dm_control") is None:
        raise MissingExtraError(
            f"{env_id} needs Python 3.11 or 3.12: dm_control depends on labmaze, "
            "which has no wheel for newer ones."
        )
    import_extra("dm_control.suite", env_id, "dm-control")
    import_extra("shimmy", env_id, "dm-control")


def _camera(value: Any) -> int | str:
    return value if isinstance(value, str) else checks.count(-1)(value)


class View(Settings):
    """The `env_kwargs` that are ours. The rest go to Shimmy."""

    pixels: bool = setting(False, checks.flag, "observe the camera, not the state")
    camera: int | str = setting(0, _camera, "its number or name; -1 is the free camera")
    size: int = setting(100, values.SIDE, "the side of its pictures")
    frame_stack: int | None = setting(None, checks.optional(values.FRAMES), "3 with pixels")
    action_repeat: int | None = setting(None, checks.optional(values.FRAMES), "4 with pixels")
    video_camera: int | str = setting(0, _camera, "the camera of render")
    video_size: int = setting(448, values.SIDE, "the side of its pictures")

    def validate(self) -> None:
        for name in ("camera", "size"):
            if not self.pixels and getattr(self, name) != self.defaults()[name]:
                raise SettingError(f"{name} needs pixels=True. For videos, set video_{name}.")


def make(make_bare: Callable[..., Any], options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """One vector of the task's numbers, or stacked pictures with their channels first."""
    view = View(**{name: options.pop(name) for name in View.defaults() if name in options})
    render_mode = options.pop("render_mode", None)
    env: Any = Control(make_bare(**options), view, render_mode)
    depth = view.frame_stack or (3 if view.pixels else 1)
    if depth == 1:
        return env
    first, *rest = env.observation_space.shape
    return ReshapeObservation(FrameStackObservation(env, depth), (depth * first, *rest))


class Control(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats actions, and renders only the frames that are looked at."""

    def __init__(self, env: Any, view: View, render_mode: str | None) -> None:
        super().__init__(env)
        if render_mode not in (None, "rgb_array"):
            raise SettingError('dm_control tasks render with render_mode="rgb_array" only.')
        self._view, self._render_mode, self._task = view, render_mode, env.unwrapped
        self._repeat = view.action_repeat or (4 if view.pixels else 1)
        fps = 1 / (self._task.control_timestep() * self._repeat)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self._check_camera("camera", view.camera if view.pixels else -1)
        self._check_camera("video_camera", view.video_camera if render_mode else -1)
        parts = env.observation_space.spaces
        self._names = [name for name, part in parts.items() if part.dtype != np.uint8]
        for name, observable in getattr(self._task.task, "observables", {}).items():
            observable.enabled &= name in self._names  # a walker's own camera renders at each step
        if view.pixels:
            self.observation_space = spaces.Box(0, 255, (3, view.size, view.size), np.uint8)
        else:
            size = sum(int(np.prod(parts[name].shape)) for name in self._names)
            self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    @property
    def render_mode(self) -> str | None:
        return self._render_mode

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        self._render_mode = mode

    def _check_camera(self, setting: str, camera: int | str) -> None:
        model = self._task.physics.model
        names = [model.id2name(index, "camera") for index in range(model.ncam)]
        if camera not in (*names, *range(-1, len(names))):
            raise SettingError(f"{setting}: {unknown('camera', camera, filter(None, names))}")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        parts, info = self.env.reset(seed=seed, options=options)
        return self._observe(parts), _plain(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._repeat):
            parts, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return self._observe(parts), total, terminated, truncated, _plain(info)

    def render(self) -> Any:
        if self._render_mode is None:
            return None
        return self._picture(self._view.video_camera, self._view.video_size)

    def _observe(self, parts: Any) -> Any:
        if self._view.pixels:
            return self._picture(self._view.camera, self._view.size).transpose(2, 0, 1).copy()
        return np.concatenate([np.ravel(parts[name]) for name in self._names], dtype=np.float32)

    def _picture(self, camera: int | str, size: int) -> Any:
        try:
            return self._task.physics.render(size, size, camera)
        except Exception as error:
            raise EnvError(f"dm_control cannot render: {error}", detail=_HEADLESS) from error


def _plain(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if isinstance(value, float)}
