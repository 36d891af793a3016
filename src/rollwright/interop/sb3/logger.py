"""The names of SB3's `common.logger`, for `model.set_logger`."""

import datetime
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError, StorageError, spell_checked, unknown
from rollwright.interop.sb3.frames import data_frame, import_pandas
from rollwright.logging import media
from rollwright.logging.formats import HumanOutputFormat, TensorBoardOutputFormat, without_media
from rollwright.logging.key_values import (
    DEBUG,
    DISABLED,
    ERROR,
    INFO,
    WARN,
    Excluded,
    KVWriter,
    Logger,
    SeqWriter,
)
from rollwright.logging.media import Figure, HParam, Image, Video
from rollwright.logging.reading import read_log
from rollwright.logging.tables import CSV
from rollwright.storage import text
from rollwright.storage.atomic import PathLike, append, write_file, writing

__all__ = [
    "DEBUG",
    "DISABLED",
    "ERROR",
    "INFO",
    "WARN",
    "CSVOutputFormat",
    "Figure",
    "HParam",
    "HumanOutputFormat",
    "Image",
    "JSONOutputFormat",
    "KVWriter",
    "Logger",
    "SeqWriter",
    "TensorBoardOutputFormat",
    "Video",
    "configure",
    "filter_excluded_keys",
    "make_output_format",
    "read_csv",
    "read_json",
]


class _AnyColumns(CSV):
    _first_columns = ()


class CSVOutputFormat(KVWriter):
    """Begins the file anew, and writes a line for each row. Columns are added as keys appear."""

    def __init__(self, filename: PathLike) -> None:
        write_file(Path(filename), b"")
        self._sink = _AnyColumns(filename).unshared()

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        if row := without_media(key_values, key_excluded, "csv"):
            self._sink.write(step, row)
            self._sink.close()  # which only flushes

    def close(self) -> None:
        self._sink.close()


class JSONOutputFormat(KVWriter):
    """Begins the file anew, and writes an object on a line for each row."""

    def __init__(self, filename: PathLike) -> None:
        self._path = Path(filename)
        write_file(self._path, b"")

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        if row := without_media(key_values, key_excluded, "json"):
            append(self._path, f"{json.dumps(row, default=_for_json)}\n".encode())


def _for_json(value: Any) -> Any:
    return media.as_array(value).tolist() if hasattr(value, "shape") else str(value)


def filter_excluded_keys(
    key_values: dict[str, Any], key_excluded: Excluded, _format: str
) -> dict[str, Any]:
    """The values that are not excluded from the format of this name."""
    return {k: v for k, v in key_values.items() if _format not in (key_excluded.get(k) or ())}


_FORMATS: dict[str, Any] = {
    "stdout": lambda folder, suffix: HumanOutputFormat(sys.stdout),
    "log": lambda folder, suffix: HumanOutputFormat(folder / f"log{suffix}.txt"),
    "csv": lambda folder, suffix: CSVOutputFormat(folder / f"progress{suffix}.csv"),
    "json": lambda folder, suffix: JSONOutputFormat(folder / f"progress{suffix}.json"),
    "tensorboard": lambda folder, suffix: TensorBoardOutputFormat(folder),
}


def make_output_format(_format: str, log_dir: PathLike, log_suffix: str = "") -> KVWriter:
    """The format of one of the names that `configure` takes."""
    _require_known([_format])
    return _FORMATS[_format](Path(log_dir), log_suffix)


def _require_known(names: Sequence[Any]) -> None:
    for name in names:
        if not (isinstance(name, str) and name in _FORMATS):
            raise SettingError(unknown("log format", name, _FORMATS))


@spell_checked
def configure(
    folder: PathLike | None = None, format_strings: Sequence[str] | None = None
) -> Logger:
    """Make a logger for `model.set_logger`. As in SB3, its files replace those of an earlier one.

    Args:
        folder: Default: `$SB3_LOGDIR`, or else a new temporary folder.
        format_strings: Any of "stdout", "log" (log.txt), "csv" (progress.csv), "json"
            (progress.json) and "tensorboard". Default: `$SB3_LOG_FORMAT`, or else the first three.
    """
    if format_strings is None:
        format_strings = os.environ.get("SB3_LOG_FORMAT", "stdout,log,csv")
    listed = format_strings.split(",") if isinstance(format_strings, str) else format_strings
    _require_known(names := [name for name in listed if name])  # before any file is replaced
    if folder is None:
        folder = os.environ.get("SB3_LOGDIR") or tempfile.mkdtemp(
            prefix=datetime.datetime.now().strftime("SB3-%Y-%m-%d-%H-%M-%S-")
        )
    if not isinstance(folder, str | os.PathLike):
        raise SettingError(f"folder must be a path, got {folder!r:.60}.")
    with writing(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
    logger = Logger(folder, [make_output_format(name, folder) for name in names])
    if set(names) - {"stdout"}:
        logger.info(f"Logging to {folder}")
    return logger


def read_csv(filename: PathLike) -> Any:
    """A CSV log, as a pandas DataFrame."""
    return data_frame(read_log(Path(filename)))


def read_json(filename: PathLike) -> Any:
    """A JSON log, as a pandas DataFrame."""
    rows, lines = [], text.read(Path(filename), text.LARGEST_TABLE).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise StorageError(f"{filename}, line {number}: this is not a row of JSON.") from None
    return import_pandas().DataFrame(rows)
