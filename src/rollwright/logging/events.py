"""TensorBoard's events, as bytes.

tensorboardX cannot reopen a file, and imports PyTorch wherever that is installed, which takes as
long as a small run. So the few protobuf messages are written here. Each `_field` has its number
in TensorBoard's `.proto` files.
"""

import functools
import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np

from rollwright.logging import media

_STRING_TENSOR = 7
_STRING, _BOOL, _FLOAT = 1, 2, 3  # the types of hyperparameters
_SUCCESS = 1
_NUMBERS = (float, int)


def beginning() -> bytes:
    """What a file starts with."""
    return _record(_field(3, "brain.Event:2"), None)


def event(step: int, values: Mapping[str, Any], wall_time: float | None = None) -> bytes:
    """For the results of `media.loggable`. Numbers and text share one event."""
    numbers = {key: value for key, value in values.items() if isinstance(value, _NUMBERS)}
    with np.errstate(over="ignore"):
        packed = np.array([*numbers.values()], "<f4").tobytes()
    summary = b"".join(_label(key) + packed[4 * i : 4 * i + 4] for i, key in enumerate(numbers))
    summaries = []
    for key, value in values.items() if len(numbers) < len(values) else ():
        if isinstance(value, str):
            summary += _text(key, value)
        elif isinstance(value, np.ndarray):
            summary += histogram(key, value)
        elif isinstance(value, media.Picture):
            summary += _picture(key, value)
        elif isinstance(value, media.HParam):
            summaries += _hyperparameters(value)
    return b"".join(of_summary(step, each, wall_time) for each in (summary, *summaries) if each)


def of_summary(step: int, summary: bytes, wall_time: float | None = None) -> bytes:
    """The event that holds these values."""
    return _record(_field(2, int(step)) + _field(5, summary), wall_time)


def histogram(key: str, values: Any, bins: Any = None) -> bytes:
    """A summary. The default `bins` are TensorFlow's, each a tenth wider than the last."""
    if not (numbers := media.finite(values)).size:
        return b""
    if bins is None:
        bins = _usual_edges()
        counts, edges = np.histogram(numbers.clip(bins[0], bins[-1]), bins)
    else:
        counts, edges = np.histogram(numbers, bins)
    filled = np.flatnonzero(counts)
    first, last = (filled[0], filled[-1]) if filled.size else (0, 0)
    moments = numbers.min(), numbers.max(), len(numbers), numbers.sum(), numbers @ numbers
    content = b"".join(_field(number, float(each)) for number, each in enumerate(moments, 1))
    # Buckets have only their right edges, so an empty one gives the first its left.
    content += _field(6, edges[first : last + 2].astype("<f8").tobytes())
    content += _field(7, np.append(0, counts[first : last + 1]).astype("<f8").tobytes())
    return _value(key, _field(5, content))


@functools.cache
def _usual_edges() -> np.ndarray:
    positive = 1e-12 * 1.1 ** np.arange(774)  # up to 1e20
    return np.concatenate([-positive[::-1], [0], positive])


def _text(key: str, text: str) -> bytes:
    shape = _field(2, _field(1, 1))
    tensor = _field(1, _STRING_TENSOR) + _field(2, shape) + _field(8, text)
    return _value(f"{key}/text_summary", _field(8, tensor) + _plugin("text"))


def _picture(key: str, picture: media.Picture) -> bytes:
    first, content = media.encoded(picture)
    sizes = _field(1, first.height) + _field(2, first.width) + _field(3, len(first.getbands()))
    return _value(key, _field(4, sizes + _field(4, content)))


def _hyperparameters(hparam: media.HParam) -> list[bytes]:
    """The experiment's columns, this run's values, and its end."""
    experiment, start = b"", b""
    for name, value in media.hyperparameters(hparam).items():
        if isinstance(value, str):
            kind, content = _STRING, _field(3, value)
        elif isinstance(value, bool):
            kind, content = _BOOL, _field(4, value)
        else:
            kind, content = _FLOAT, _field(2, float(value))
        experiment += _field(4, _field(1, name) + _field(4, kind))
        start += _field(1, _field(1, name) + _field(2, content))
    for name in hparam.metric_dict:
        experiment += _field(5, _field(1, _field(2, str(name))))
    parts = {
        "experiment": _field(2, experiment),
        "session_start_info": _field(3, start),
        "session_end_info": _field(4, _field(1, _SUCCESS)),
    }
    return [_value(f"_hparams_/{name}", _plugin("hparams", part)) for name, part in parts.items()]


def _plugin(name: str, content: bytes = b"") -> bytes:
    return _field(9, _field(1, _field(1, name) + _field(2, content)))


@functools.lru_cache(1024)
def _label(key: str) -> bytes:
    """A value, except for the four bytes of its number."""
    return _value(key, b"\x15" + bytes(4))[:-4]


def _value(key: str, content: bytes) -> bytes:
    return _field(1, _field(1, key) + content)


def _record(fields: bytes, wall_time: float | None) -> bytes:
    """One TFRecord: a length and an event, each with its masked checksum."""
    content, record = _field(1, float(wall_time or time.time())) + fields, b""
    for piece in (struct.pack("<Q", len(content)), content):
        crc = google_crc32c.value(piece)
        record += piece + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
    return record


def _field(number: int, content: bytes | str | float) -> bytes:
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    if isinstance(content, bytes):
        return bytes([number << 3 | 2]) + _varint(len(content)) + content
    if isinstance(content, int):
        return bytes([number << 3]) + _varint(content % 2**64)
    return bytes([number << 3 | 1]) + struct.pack("<d", content)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
