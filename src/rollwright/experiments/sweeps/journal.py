"""A study's record, in the format of Optuna's `JournalFileBackend`: a line of JSON for each event.

Optuna's own class keeps a lock file, which a killed sweep would leave, and cannot go on after half
a line, which a kill or a full disk would leave.
"""

import json
import os
from pathlib import Path
from typing import Any

from rollwright.errors import StorageError
from rollwright.storage.atomic import append, writing


class Journal:
    """For one process at a time: the sweep holds its folder's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            content = path.read_bytes() if path.exists() else b""
            *lines, torn = content.split(b"\n")
            if torn:
                os.truncate(path, len(content) - len(torn))
        try:
            self._events: list[dict[str, Any]] = [*map(json.loads, lines)]
        except ValueError as error:
            raise StorageError(f"{path} is damaged: {error}.") from None

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._events[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(event, separators=(",", ":")) + "\n" for event in logs]
        append(self._path, "".join(lines).encode())
        self._events += map(json.loads, lines)
