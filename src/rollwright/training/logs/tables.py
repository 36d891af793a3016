"""CSV sinks."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.storage import manifests
from rollwright.storage.atomic import PathLike, WriteError, append, replacing
from rollwright.training.logs.sink import Sink

if TYPE_CHECKING:  # sweeps read logs, and need no JAX
    from rollwright.experience.transition import Episode

Row = dict[str, str]

_ROWS_AT_ONCE = 1000


def read_rows(path: Path) -> Iterator[Row]:
    """The filled cells of each row, by column; nothing if there is no such file."""
    if path.is_file():
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(file):
                yield {name: cell for name, cell in row.items() if name and cell}


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    """The content of a file with these lines of cells."""
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()


class CSV(Sink):
    """Writes one line to the file at `path` for each row of the log.

    Columns are added as keys appear, and a file that exists is added to. A resumed run takes back
    the lines that were written after its checkpoint.
    """

    kind = "csv"

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._columns: dict[str, None] = {}
        self._count, self._last = 0, Row()
        self._waiting: list[Row] = []

    def open(self, state: Any) -> None:
        keep = None if state is None else self._rows_until(state)
        self._columns, self._count, self._last = {}, 0, {}
        for row in itertools.islice(read_rows(self._path), keep):
            self._columns |= dict.fromkeys(row)
            self._count, self._last = self._count + 1, row
        self._rewrite(self._columns, itertools.islice(read_rows(self._path), keep))
        if state is not None:
            self._waiting = list(
                manifests.typed(state.get("waiting", []), list[Row], "unwritten rows")
            )

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._add(values)

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        with contextlib.suppress(WriteError):  # the state keeps the rows, and `tick` complains
            self._flush()
        written = {"name": self._path.name, "rows": self._count, "last": self._last}
        return {**written, "waiting": list(self._waiting)}

    def close(self) -> None:
        self._flush()

    def _rows_until(self, state: Any) -> int | None:
        """How many the checkpoint knew; or None, for all, unless this is the very same file."""
        count = manifests.count(state["rows"], "rows")
        if count == 0:
            return 0 if state["name"] == self._path.name else None
        last = next(itertools.islice(read_rows(self._path), count - 1, None), None)
        return count if last == state["last"] else None

    def _add(self, values: Mapping[str, Any]) -> None:
        self._waiting.append(
            {
                name: f"{value:.8g}" if isinstance(value, float) else str(value)
                for name, value in values.items()
                if value is not None and value != ""
            }
        )

    def _flush(self) -> None:
        """Write all the rows that wait, or none."""
        if not (rows := self._waiting):
            return
        columns = dict.fromkeys(itertools.chain(self._columns, *rows))
        if len(columns) > len(self._columns):
            self._rewrite(columns, itertools.chain(read_rows(self._path), rows))
        else:
            append(self._path, as_csv(map(row.get, columns) for row in rows))
        self._columns, self._waiting = columns, []
        self._count, self._last = self._count + len(rows), rows[-1]

    def _rewrite(self, columns: Mapping[str, None], rows: Iterator[Row]) -> None:
        with replacing(self._path) as file:
            file.write(as_csv([columns] if columns else []))
            while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                file.write(as_csv(map(row.get, columns) for row in block))


class EpisodeCSV(CSV):
    """Writes one line to the file at `path` for each training episode.

    The columns are `step`, `env`, `return`, `length`, and the logged info numbers.
    """

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:
        for step, env, reward, length, info in episodes:
            self._add({"step": step, "env": env, "return": reward, "length": length, **info})
