"""The TensorBoard sink."""

import os
import re
import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from rollwright.storage.atomic import PathLike, writing
from rollwright.training.logs.logger import STEP_KEY
from rollwright.training.logs.sink import Sink


class TensorBoard(Sink):
    """Writes each row's numbers as one event.

    It keeps its own file, which tensorboardX's writer cannot reopen: a resumed run cuts the
    file back to its length at the checkpoint, and so repeats no step.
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
        self._path = self.folder / f"events.out.tfevents.{int(time.time())}.{secrets.token_hex(4)}"
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for key, value in values.items():
            if key != STEP_KEY and isinstance(value, int | float):
                event.summary.value.add(tag=key, simple_value=value)
        self._add(event)

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        self._flush()
        return {"name": self._path.name, "size": self._path.stat().st_size}

    def close(self) -> None:
        self._flush()

    def _add(self, event: Any) -> None:
        data = event.SerializeToString()
        for piece in (struct.pack("<Q", len(data)), data):
            self._waiting += piece + struct.pack("<I", masked_crc32c(piece))

    def _flush(self) -> None:
        if self._waiting:
            with writing(self._path), self._path.open("ab") as file:
                file.write(self._waiting)
            self._waiting.clear()


def numbered_folder(parent: PathLike, name: str, *, fresh: bool) -> Path:
    """SB3's `name_1`, `name_2`, ...: the next one if `fresh`, or else the latest."""
    matches = (
        re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name) for path in Path(parent).glob("*")
    )
    latest = max((int(match[1]) for match in matches if match), default=0)
    return Path(parent) / f"{name}_{max(latest + fresh, 1)}"
