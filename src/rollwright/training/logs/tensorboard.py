"""The TensorBoard sink."""

import os
import re
import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from rollwright.storage.atomic import PathLike, writing
from rollwright.training.logs.logger import charted
from rollwright.training.logs.sink import Sink

# Field numbers with their wire types: of Event, of its Summary, and of that one's Value.
_WALL_TIME, _STEP, _VERSION, _SUMMARY = b"\x09", b"\x10", b"\x1a", b"\x2a"
_VALUE = b"\x0a"
_TAG, _NUMBER = b"\x0a", b"\x15"


class TensorBoard(Sink):
    """Writes each row's numbers as one event.

    A resumed run cuts the file back to its length at the checkpoint, and so repeats no step.
    tensorboardX cannot reopen a file, and imports PyTorch wherever that is installed, which takes
    as long as a small run. So the few protobuf fields of a scalar event are written here.
    """

    kind = "tensorboard"

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self._path = self.folder
        self._waiting = bytearray()

    def open(self, state: Any) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            known = self.folder.glob("events.out.tfevents.*")
            for path in (path for path in known if state and path.name == state["name"]):
                self._path = path
                os.truncate(path, min(state["size"], path.stat().st_size))
                return
        name = f"{time.time():.6f}.{secrets.token_hex(4)}"  # TensorBoard reads files in name order
        self._path = self.folder / f"events.out.tfevents.{name}"
        self._add(_nested(_VERSION, b"brain.Event:2"))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        _, step, values = charted(step, values)
        summary = b"".join(
            _nested(_VALUE, _nested(_TAG, key.encode()) + _NUMBER + np.float32(value).tobytes())
            for key, value in values.items()
            if isinstance(value, int | float)
        )
        self._add(_STEP + _varint(int(step)) + _nested(_SUMMARY, summary))

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        self._flush()
        return {"name": self._path.name, "size": self._path.stat().st_size}

    def close(self) -> None:
        self._flush()

    def _add(self, fields: bytes) -> None:
        """One TFRecord: a length and an event, each with its masked checksum."""
        event = _WALL_TIME + struct.pack("<d", time.time()) + fields
        for piece in (struct.pack("<Q", len(event)), event):
            crc = google_crc32c.value(piece)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
            self._waiting += piece + struct.pack("<I", masked)

    def _flush(self) -> None:
        if self._waiting:
            with writing(self._path), self._path.open("ab") as file:
                file.write(self._waiting)
            self._waiting.clear()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _nested(field: bytes, content: bytes) -> bytes:
    return field + _varint(len(content)) + content


def numbered_folder(parent: PathLike, name: str, *, fresh: bool) -> Path:
    """SB3's `name_1`, `name_2`, ...: the next one if `fresh`, or else the latest."""
    matches = (
        re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name) for path in Path(parent).glob("*")
    )
    latest = max((int(match[1]) for match in matches if match), default=0)
    return Path(parent) / f"{name}_{max(latest + fresh, 1)}"
