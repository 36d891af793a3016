"""CSV sinks."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.experience.transition import Episode
from rollwright.storage.atomic import PathLike, replacing, writing
from rollwright.training.logs.sink import Sink

Row = dict[str, str]


def read_rows(path: Path) -> Iterator[Row]:
    """The filled cells of each row, by column; nothing if there is no such file."""
    if path.is_file():
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(file):
                yield {name: cell for name, cell in row.items() if name and cell}


class CSV(Sink):
    """One line for each row of the log. Columns are added as keys appear."""

    kind = "csv"

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._columns: dict[str, None] = {}
        self._count, self._last = 0, Row()
        self._waiting: list[Row] = []

    def open(self, state: Any) -> None:
        keep = None
        if state is not None:
            # Take rows back only from the very file that the checkpoint knew.
            known = list(itertools.islice(read_rows(self.path), state["rows"]))[-1:]
            keep = state["rows"] if known == [state["last"]] else None
            if state["rows"] == 0 and state["name"] == self.path.name:
                keep = 0
        self._columns, self._count, self._last = {}, 0, {}
        for row in itertools.islice(read_rows(self.path), keep):
            self._note(row)
        self._rewrite(itertools.islice(read_rows(self.path), keep))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._add(values)

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        self._flush()
        return {"name": self.path.name, "rows": self._count, "last": self._last}

    def close(self) -> None:
        self._flush()

    def _add(self, values: Mapping[str, Any]) -> None:
        self._waiting.append(
            {name: _cell(value) for name, value in values.items() if value not in (None, "")}
        )

    def _note(self, row: Row) -> None:
        self._columns.update(dict.fromkeys(row))
        self._count, self._last = self._count + 1, row

    def _flush(self) -> None:
        rows, self._waiting, width = self._waiting, [], len(self._columns)
        for row in rows:
            self._note(row)
        if len(self._columns) > width:
            self._rewrite(itertools.chain(read_rows(self.path), rows))
        elif rows:
            with writing(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, list(self._columns)).writerows(rows)

    def _rewrite(self, rows: Iterable[Row]) -> None:
        with replacing(self.path) as binary:
            file = io.TextIOWrapper(binary, "utf-8", newline="")
            writer = csv.DictWriter(file, list(self._columns))
            if self._columns:
                writer.writeheader()
            writer.writerows(rows)
            file.detach()


class EpisodeCSV(CSV):
    """One line for each training episode: step, env, return, length and logged info numbers."""

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def write_episodes(self, episodes: Sequence[Episode]) -> None:
        for step, env, reward, length, info in episodes:
            self._add({"step": step, "env": env, "return": reward, "length": length, **info})


def _cell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
