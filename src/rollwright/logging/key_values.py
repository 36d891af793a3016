"""A row that is being gathered, and the interface of the formats that SB3 writes rows to."""

import collections
import os
from collections.abc import Sequence
from typing import Any

from rollwright.errors import SettingError
from rollwright.logging.media import plain, suited_to
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike

DEBUG, INFO, WARN, ERROR, DISABLED = 10, 20, 30, 40, 50
NOWHERE = ("",)
"""What SB3 excludes a value from by default."""

Exclude = str | Sequence[str] | None
Excluded = dict[str, tuple[str, ...]]


class KVWriter:
    """An output format. Subclass it and write `write`."""

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        """Take one row. For each of its keys, `key_excluded` names the formats to leave it out."""
        raise SettingError(f"{type(self).__name__} must have a write method of its own.")

    def close(self) -> None:
        """The logger is being closed."""


class SeqWriter:
    """An output format that takes the messages of `logger.info` and the like."""

    def write_sequence(self, sequence: list[str]) -> None:
        """Take the words of one message."""
        raise SettingError(f"{type(self).__name__} must have a write_sequence method of its own.")


class Messages:
    """The four levels of `log`."""

    def log(self, *args: Any, level: int = INFO) -> None:
        """Write a line to the console and to text logs, unless `set_level` asks for more."""
        raise NotImplementedError

    def debug(self, *args: Any) -> None:
        """`log`, at level 10."""
        self.log(*args, level=DEBUG)

    def info(self, *args: Any) -> None:
        """`log`, at level 20."""
        self.log(*args, level=INFO)

    def warn(self, *args: Any) -> None:
        """`log`, at level 30."""
        self.log(*args, level=WARN)

    def error(self, *args: Any) -> None:
        """`log`, at level 40."""
        self.log(*args, level=ERROR)


class Logger(Messages):
    """Gathers values, and writes them as a row to each of its formats. Give it to `set_logger`.

    Args:
        folder: What `get_dir` gives.
        output_formats: Instances of `KVWriter`, `SeqWriter` or both.
    """

    def __init__(self, folder: PathLike | None, output_formats: list[Any]) -> None:
        if not isinstance(output_formats, list | tuple) or not all(map(_is_format, output_formats)):
            raise SettingError(
                "output_formats must be a list of instances of KVWriter, got "
                f'{output_formats!r:.60}. For names such as "csv", use configure().'
            )
        self.dir = None if folder is None else os.fspath(folder)
        self.output_formats, self.level = output_formats, INFO
        self.name_to_value: dict[str, Any] = collections.defaultdict(float)
        self.name_to_count: dict[str, int] = collections.defaultdict(int)
        self.name_to_excluded: Excluded = {}

    @staticmethod
    def to_tuple(string_or_tuple: Exclude) -> tuple[str, ...]:
        """The names in an `exclude`."""
        names = string_or_tuple
        return NOWHERE if not names else (names,) if isinstance(names, str) else tuple(names)

    def record(self, key: str, value: Any, exclude: Exclude = None) -> None:
        """Set a value in the next row. `exclude` names formats, such as "stdout"."""
        self.name_to_value[key] = value if type(value) is float else plain(value)
        self.name_to_excluded[key] = self.to_tuple(exclude) if exclude else NOWHERE

    def record_mean(self, key: str, value: Any, exclude: Exclude = None) -> None:
        """Log the mean of the values recorded under this key since the last row."""
        if value is not None:
            count, mean = self.name_to_count[key] + 1, self.name_to_value.get(key, 0.0)
            try:
                mean = mean + (plain(value) - mean) / count
            except TypeError:
                raise SettingError(f"{key} has no mean: it is {value!r:.60}.") from None
            self.record(key, mean, exclude)
            self.name_to_count[key] = count

    def dump(self, step: int = 0) -> None:
        """Write the row now, as that of `step` total steps."""
        values, excluded = {}, {}
        if self.output_formats and self.level != DISABLED:
            values = dict(self.name_to_value)
            excluded = dict.fromkeys(values, NOWHERE) | self.name_to_excluded
        for each in (self.name_to_value, self.name_to_count, self.name_to_excluded):
            each.clear()
        for writer in self.output_formats if values else ():
            if isinstance(writer, KVWriter):
                writer.write(dict(values), excluded, step)
            elif hasattr(writer, "write"):
                writer.write({k: suited_to(writer, v) for k, v in values.items()}, excluded, step)

    def log(self, *args: Any, level: int = INFO) -> None:
        for writer in self.output_formats if level >= self.level else ():
            if hasattr(writer, "write_sequence"):
                writer.write_sequence([str(each) for each in args])

    def set_level(self, level: int) -> None:
        """Drop the messages below this level. At `DISABLED`, drop the rows too."""
        self.level = checked("level", level, checks.count(0))

    def get_dir(self) -> str | None:
        """The folder of its files."""
        return self.dir

    def close(self) -> None:
        """Close its formats."""
        for writer in self.output_formats:
            if hasattr(writer, "close"):
                writer.close()


def _is_format(writer: object) -> bool:
    """A file has a `write` too, and so has a sink."""
    kinds = {base.__name__ for base in type(writer).__mro__}
    return bool(kinds & {"KVWriter", "SeqWriter"})
