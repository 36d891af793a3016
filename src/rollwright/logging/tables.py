"""CSV sinks."""

import codecs
import collections
import contextlib
import csv
import io
import itertools
import re
import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollwright.logging.ledger import Ledger
from rollwright.logging.logger import STEP_KEY, Sink
from rollwright.storage import manifests
from rollwright.storage.atomic import (
    PathLike,
    RefusedError,
    WriteError,
    append,
    ends_in_mid_line,
    hidden_beside,
    lock,
    patiently,
    replacing,
    spare_for,
    writing,
)

if TYPE_CHECKING:  # sweeps read logs, and need no JAX
    from rollwright.transition import Episode

Row = dict[str, str]

_ROWS_AT_ONCE = 1000
_PROMPT_FLUSHES = 100  # then they are spaced out: with a callback at every step, each step ticks
_SECONDS_BETWEEN_FLUSHES = 0.2
_SECONDS_AFTER_REFUSAL = 60
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|inf)")


def read_rows(path: Path) -> Iterator[Row]:
    """The filled cells of each row, by column; nothing if there is no such file."""
    lines = _lines(path)
    names = _names(next(lines, []))
    for line in lines:
        yield {name: cell for name, cell in zip(names, line, strict=False) if name and cell}


def _lines(path: Path) -> Iterator[list[str]]:
    """Their cells, which `_encoded` turns into the same bytes again, whatever they were."""
    if path.is_file():
        options: dict[str, Any] = {"newline": "", "encoding": "utf-8", "errors": "surrogateescape"}
        with patiently(lambda: path.open(**options)) as file:
            yield from filter(None, csv.reader(file))


def _names(header: list[str]) -> list[str]:
    return [name.removeprefix("\ufeff") for name in header]


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    """The content of a file with these lines of cells."""
    return _encoded(map(as_cell, line) for line in lines)


def as_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if not isinstance(value, str):
        return value
    is_formula = _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return "'" * bool(is_formula) + value.encode(errors="backslashreplace").decode()


def _encoded(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode(errors="surrogateescape")


class CSV(Sink):
    """Writes one line to the file at `path` for each row of the log.

    Columns are added as keys appear. A log of the same kind that exists is added to, and any other
    file is refused. A resumed run takes back the lines that it wrote after its checkpoint. While
    another program locks the file, the lines wait.
    """

    kind = "csv"
    _first_columns: Sequence[str] = (STEP_KEY,)

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._ledger = Ledger(self._path)
        self._waiting: list[Row] = []
        self._flushes, self._next_try = 0, 0.0

    def unshared(self) -> Self:
        """For a file in a folder that this run has claimed, which needs no lock or ledger."""
        self._ledger.is_kept = False
        return self

    def open(self, state: Any) -> None:
        with self._held():
            self._require_own_kind()
            if state is None:
                self._ledger.begin()
            else:
                self._take_back(state)
            append(self._path, b"")
        if state is not None:
            self._waiting = list(
                manifests.typed(state.get("waiting", []), list[Row], "unwritten rows")
            )

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._add(values)

    def tick(self, step: int, total: int) -> None:
        if self._waiting and time.monotonic() >= self._next_try:
            try:
                self._flush()
                self._flushes += 1
                pause = _SECONDS_BETWEEN_FLUSHES if self._flushes > _PROMPT_FLUSHES else 0
            except RefusedError:
                pause = _SECONDS_AFTER_REFUSAL
            self._next_try = time.monotonic() + pause

    def state(self) -> Any:
        with contextlib.suppress(WriteError):  # the state keeps the rows, and `tick` complains
            self.tick(0, 0)
        return {**self._ledger.state(), "waiting": list(self._waiting)}

    def close(self) -> None:
        try:
            self._flush()
        except RefusedError as error:
            spare = CSV(spare_for(self._path)).unshared()
            spare._first_columns, spare._waiting = self._first_columns, self._waiting
            spare._flush()
            self._waiting = []
            warnings.warn(f"{error} Its last rows are in {spare._path}.", stacklevel=1)

    def _add(self, values: Mapping[str, Any]) -> None:
        self._waiting.append(
            {
                as_cell(name): f"{value:.8g}" if isinstance(value, float) else as_cell(str(value))
                for name, value in values.items()
                if value is not None and value != ""
            }
        )

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Other processes may be adding to the same file."""
        with writing(self._path), contextlib.ExitStack() as stack:
            if self._ledger.is_kept:
                stack.enter_context(lock(hidden_beside(self._path, ".lock"), wait=True))
            try:
                yield
            except UnicodeDecodeError:
                raise self._foreign("its text is not UTF-8") from None
            except csv.Error as error:
                raise self._foreign(f"it is not a table ({error})") from None

    def _foreign(self, reason: str) -> RefusedError:
        return RefusedError(
            f"{self._path} is not a log of {type(self).__name__}'s, and is left as it is: "
            f"{reason}. Move it away, or choose another path."
        )

    def _header(self) -> list[str]:
        header = next(_lines(self._path), [])
        if header and _names(header[: len(self._first_columns)]) != list(self._first_columns):
            raise self._foreign(f"it does not begin with {','.join(self._first_columns)}")
        return header

    def _require_own_kind(self) -> None:
        self._header()
        if self._path.is_file():
            with patiently(lambda: self._path.open("rb")) as file:
                decoder = codecs.getincrementaldecoder("utf-8")()  # a kill may have torn a letter
                while block := file.read(2**20):
                    decoder.decode(block)

    def _take_back(self, state: Any) -> None:
        last = collections.deque(_lines(self._path), 1)
        is_torn = ends_in_mid_line(self._path) and last[0][0].isdigit()  # or else it is a note
        if later := self._ledger.resume(state, read_rows(self._path), is_torn=is_torn):
            self._rewrite(self._header(), [], without=later)

    def _flush(self) -> None:
        """Write all the rows that wait, or none."""
        if not (rows := self._waiting):
            return
        with self._held():
            names = _names(header := self._header())
            wanted = dict.fromkeys(itertools.chain(self._first_columns, *rows))
            added = [name for name in wanted if name not in names]
            lines = [[row.get(name) for name in names + added] for row in rows]
            self._ledger.announce(rows)
            if added:
                self._rewrite(header + added, lines)
            else:
                append(self._path, b"\r\n" * ends_in_mid_line(self._path) + _encoded(lines))
        self._ledger.confirm(rows)
        self._waiting = []

    def _rewrite(
        self, header: list[str], added: list[list[Any]], without: Collection[int] = ()
    ) -> None:
        earlier = enumerate(itertools.islice(_lines(self._path), 1, None))
        kept = (line + [""] * (len(header) - len(line)) for i, line in earlier if i not in without)
        lines = itertools.chain(kept, added)
        with replacing(self._path) as file:
            file.write(_encoded([header]))
            while block := list(itertools.islice(lines, _ROWS_AT_ONCE)):
                file.write(_encoded(block))


class EpisodeCSV(CSV):
    """Writes one line to the file at `path` for each training episode.

    The columns are `step`, `env`, `return`, `length`, and the logged info numbers.
    """

    _first_columns = ("step", "env", "return", "length")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:
        for *numbers, info in episodes:
            row = dict(zip(self._first_columns, numbers, strict=True))
            self._add(row | {f"info/{k}" if k in row else k: value for k, value in info.items()})
