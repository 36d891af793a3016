"""Which run wrote which rows of a log, so that a resumed run takes back only its own."""

import collections
import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.storage import manifests
from rollwright.storage.atomic import append, hidden_beside, remove

Claims = dict[tuple[str, int], str]
"""The digests of rows by their run and their number in it, in the order of writing."""


class Ledger:
    """One run's account of a log. A row is any plain data.

    A hidden file beside the log has a line for each write: the run, its count of earlier rows, and
    a digest of each new one. Rows that are not in it belong to a run that keeps no such file: one
    in a run folder, or one whose log was copied without it.
    """

    def __init__(self, log: Path) -> None:
        self._log, self._path = log, hidden_beside(log, ".runs")
        self._run: str | None = None
        self._count = 0
        self._last: Any = {}
        self.is_kept = True

    def begin(self) -> None:
        """As a run that has written nothing here."""
        self._run, self._count, self._last = os.urandom(6).hex() if self.is_kept else None, 0, {}
        if not self._log.exists() and self._path.exists():
            remove(self._path)
        self.announce([])

    def state(self) -> dict[str, Any]:
        return {"name": self._log.name, "run": self._run, "rows": self._count, "last": self._last}

    def resume(self, state: Mapping[str, Any], rows: Iterable[Any], *, is_torn: bool) -> set[int]:
        """Go on from a `state`. Returns the places of the `rows` that the run wrote after it.

        If the last one `is_torn`, as by a kill, it is among them unless somebody claims it.
        """
        count, (claims, runs) = manifests.count(state["rows"], "rows"), self._read()
        run = str(state.get("run") or _digest(state["last"]))
        digests = [_digest(row) for row in rows]
        if run in runs and digests:
            later = _later_rows(digests, claims, run, count)
            if is_torn and digests[-1] not in claims.values():
                later.add(len(digests) - 1)
        elif (unclaimed := self._unclaimed(digests, claims, state)) is not None:
            later = set(unclaimed[count:])
        else:
            self.begin()
            return set()
        self._run, self._count, self._last = run if self.is_kept else None, count, state["last"]
        return later

    def announce(self, rows: Sequence[Any]) -> None:
        """These are about to be written, in place of any that were taken back."""
        if self._run is not None:
            line = json.dumps([self._run, self._count, *map(_digest, rows)], separators=(",", ":"))
            append(self._path, f"\n{line}".encode())  # after whatever a kill has left

    def confirm(self, rows: Sequence[Any]) -> None:
        """They have been."""
        self._count, self._last = self._count + len(rows), rows[-1]

    def _read(self) -> tuple[Claims, dict[str, int]]:
        """The rows that are claimed, and each run's count."""
        claims: Claims = {}
        counts: dict[str, int] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # torn
                run, first, *digests = json.loads(line)
                for number in range(first, counts.get(run, 0)):  # taken back, or never written
                    claims.pop((run, number), None)
                claims |= {(run, number): each for number, each in enumerate(digests, first)}
                counts[run] = first + len(digests)
        return claims, counts

    def _unclaimed(
        self, digests: Sequence[str], claims: Claims, state: Mapping[str, Any]
    ) -> list[int] | None:
        """The places of the rows that nobody claims, if they begin as the state says."""
        claimed, places = collections.Counter(claims.values()), []
        for place, digest in enumerate(digests):
            if claimed[digest]:
                claimed[digest] -= 1
            else:
                places.append(place)
        if (count := state["rows"]) == 0:
            is_ours = state["name"] == self._log.name and not state.get("run")
        else:
            is_ours = count <= len(places) and digests[places[count - 1]] == _digest(state["last"])
        return places if is_ours else None


def _later_rows(digests: Sequence[str], claims: Claims, run: str, count: int) -> set[int]:
    """Runs with one seed write equal rows, which only the order of writing tells apart."""
    is_later = collections.defaultdict[str, list[bool]](list)
    places = collections.defaultdict[str, list[int]](list)
    wanted = {digest for (by, number), digest in claims.items() if by == run and number >= count}
    for (by, number), digest in claims.items():
        if digest in wanted:
            is_later[digest].append(by == run and number >= count)
    for place, digest in enumerate(digests):
        if digest in wanted:
            places[digest].append(place)
    return {
        place
        for digest, marks in is_later.items()
        if len(places[digest]) >= len(marks)  # or else ours may be the one that is gone
        for place in itertools.compress(places[digest][-len(marks) :], marks)
    }


def _digest(row: Any) -> str:
    return hashlib.blake2b(json.dumps(row, sort_keys=True).encode(), digest_size=6).hexdigest()
