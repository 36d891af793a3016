"""What can be logged besides numbers and text: pictures, videos, histograms and hyperparameters."""

import dataclasses
import io
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_AXES = "NTHWC"
_MOST_COLUMNS = 8


@dataclasses.dataclass(eq=False)
class Image:
    """A picture for `logger.record`.

    Args:
        image: An array or a tensor, of bytes or of floats from 0 to 1.
        dataformats: Its axes, such as "HWC", "CHW" or "HW". With "N", the pictures form a grid.
    """

    image: Any
    dataformats: str = "HWC"

    def __post_init__(self) -> None:
        _require_axes("An Image", self.image, self.dataformats, needed="HW")

    def _pictures(self) -> list[Any]:
        return _pictures(self.image, self.dataformats)


@dataclasses.dataclass(eq=False)
class Figure:
    """A plot for `logger.record`. It is drawn when its row is written.

    Args:
        figure: A matplotlib figure.
        close: Have pyplot close it afterwards.
    """

    figure: Any
    close: bool = True

    def __post_init__(self) -> None:
        if not hasattr(self.figure, "savefig"):
            raise SettingError(f"A Figure needs a matplotlib figure, got {self.figure!r:.60}.")

    def _pictures(self) -> list[Any]:
        import PIL.Image  # noqa: PLC0415 - slow to import

        self.figure.savefig(file := io.BytesIO(), format="png")
        if self.close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            pyplot.close(self.figure)
        return [PIL.Image.open(file).convert("RGB")]


@dataclasses.dataclass(eq=False)
class Video:
    """Frames for `logger.record`, which are stored as a GIF.

    Args:
        frames: An array or a tensor, of bytes or of floats from 0 to 1.
        fps: Frames in a second.
        dataformats: Its axes: by default videos, time, channels, height and width. The frames that
            environments render are "THWC".
    """

    frames: Any
    fps: float = 30
    dataformats: str = "NTCHW"

    def __post_init__(self) -> None:
        checked("fps", self.fps, checks.number(0, above=True))
        _require_axes("A Video", self.frames, self.dataformats, needed="THW")

    def _pictures(self) -> list[Any]:
        return _pictures(self.frames, self.dataformats)


@dataclasses.dataclass(eq=False)
class HParam:
    """A run's hyperparameters for `logger.record`, to compare runs by.

    Args:
        hparam_dict: Their values by name. Those that are not numbers are shown as text.
        metric_dict: Its keys name the logged values that TensorBoard shows beside them.
    """

    hparam_dict: Mapping[str, Any]
    metric_dict: Mapping[str, float]

    def __post_init__(self) -> None:
        if not (isinstance(self.hparam_dict, Mapping) and isinstance(self.metric_dict, Mapping)):
            raise SettingError("An HParam needs two dictionaries: hyperparameters and metrics.")
        if not self.metric_dict:
            raise SettingError("metric_dict needs a key, or TensorBoard shows no hyperparameters.")


Picture = Image | Figure | Video
Media = Picture | HParam
PLAIN = (float, int, str, type(None))
_FIELDS: dict[Any, tuple[str, str]] = {
    Image: ("image", "dataformats"),
    Figure: ("figure", "close"),
    Video: ("frames", "fps"),
    HParam: ("hparam_dict", "metric_dict"),
}
"""As in SB3's classes of the same names."""


def plain(value: Any) -> Any:
    """The number in an array or a tensor of one element. Anything else stays as it is."""
    shape = getattr(value, "shape", None)
    is_one = shape is not None and hasattr(value, "item") and math.prod(shape) == 1
    return value.item() if is_one else value


def loggable(value: Any) -> Any:
    """Anything as a number, text or None; as one of our media; or as an array of numbers."""
    if isinstance(value := plain(value), PLAIN) or isinstance(value, Media):
        return value
    for kind, fields in _FIELDS.items():
        if all(hasattr(value, name) for name in fields):
            return kind(*(getattr(value, name) for name in fields))
    if hasattr(value, "shape") and (array := as_array(value)).dtype.kind in "biuf":
        return array
    return str(value)


def suited_to(receiver: object, value: Any) -> Any:
    """SB3's own logger and formats know only SB3's classes of media."""
    sb3 = sys.modules.get("stable_baselines3.common.logger") if isinstance(value, Media) else None
    if sb3 is None or not isinstance(receiver, sb3.Logger | sb3.KVWriter):
        return value
    if isinstance(value, Video):
        frames = _arranged(value.frames, value.dataformats)
        return sb3.Video(frames.transpose(0, 1, 4, 2, 3), value.fps)
    kind = next(kind for kind in _FIELDS if isinstance(value, kind))
    return getattr(sb3, kind.__name__)(*(getattr(value, name) for name in _FIELDS[kind]))


def as_array(value: Any) -> np.ndarray:
    """From NumPy, JAX or PyTorch, on any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def finite(values: Any) -> np.ndarray:
    """What a histogram counts."""
    flat = as_array(values).astype(float).ravel()
    return flat[np.isfinite(flat)]


def hyperparameters(hparam: HParam) -> dict[str, bool | float | str]:
    """As plain data, without those that are None."""
    values = {str(name): plain(value) for name, value in hparam.hparam_dict.items()}
    return {
        k: v if isinstance(v, int | float) else str(v) for k, v in values.items() if v is not None
    }


def encoded(picture: Picture) -> tuple[Any, bytes]:
    """Its first frame as Pillow's image; and all of it as a GIF if it moves, or else as a PNG."""
    (first, *later), file = picture._pictures(), io.BytesIO()
    if isinstance(picture, Video):
        pause = 1000 / picture.fps
        first.save(file, "GIF", save_all=True, append_images=later, duration=pause, loop=0)
    else:
        first.save(file, "PNG")
    return first, file.getvalue()


def _require_axes(what: str, array: Any, axes: Any, needed: str) -> None:
    letters = checked("dataformats", axes, checks.text).upper()
    if len(set(letters)) < len(letters) or not set(needed) <= set(letters) <= {*needed, "N", "C"}:
        raise SettingError(
            f"{what}'s dataformats must have each of {needed} once, and may have N and C, "
            f"got {axes!r}."
        )
    try:
        shape = tuple(np.shape(array))
    except ValueError:
        raise SettingError(f"{what} needs an array, but its parts differ in shape.") from None
    sizes = dict(zip(letters, shape, strict=False))
    if len(shape) != len(letters) or 0 in shape or sizes.get("C", 1) not in (1, 3, 4):
        got = f"the shape {shape}" if shape else f"{array!r:.60}"
        advice = ' To get frames, make the environment with render_mode="rgb_array".'
        raise SettingError(
            f"{what} needs an array with the axes {axes}, and 1, 3 or 4 channels, got {got}."
            + advice * (array is None)
        )


def _arranged(array: Any, axes: str) -> np.ndarray:
    """With all the axes, in their usual order."""
    absent = "".join(letter for letter in _AXES if letter not in axes.upper())
    whole = np.expand_dims(as_array(array), tuple(range(len(absent))))
    return whole.transpose([(absent + axes.upper()).index(letter) for letter in _AXES])


def _pictures(array: Any, axes: str) -> list[Any]:
    """One of Pillow's images for each moment, with the batch as a grid."""
    import PIL.Image  # noqa: PLC0415 - slow to import

    pixels = _arranged(array, axes)
    if pixels.dtype != np.uint8:
        scale = 1 if pixels.dtype.kind in "iu" and pixels.max() > 1 else 255
        pixels = np.nan_to_num(pixels.astype(np.float32) * scale).clip(0, 255).astype(np.uint8)
    count, time, height, width, channels = pixels.shape
    columns = min(count, _MOST_COLUMNS)
    padded = np.pad(pixels, [(0, -count % columns), *[(0, 0)] * 4])
    grid = padded.reshape(-1, columns, time, height, width, channels).transpose(2, 0, 3, 1, 4, 5)
    frames = grid.reshape(time, -1, columns * width, channels)
    return [PIL.Image.fromarray(each.repeat(3, -1) if channels == 1 else each) for each in frames]
