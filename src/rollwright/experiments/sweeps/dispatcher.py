"""Shares runs out among workers, and hears how they end.

The run folders are the only record. `model.zip` marks a run as finished, and any other goes on
from its newest checkpoint, so it does not matter who was killed, or when.
"""

import collections
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from rollwright.errors import RollwrightError
from rollwright.experiments.config import Config
from rollwright.experiments.references import as_data
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps.processes import ENDINGS, Batch, Kind, Message, Pool, Traits
from rollwright.experiments.sweeps.shipping import Packer
from rollwright.experiments.sweeps.variants import final_score
from rollwright.settings.schedules import Linear
from rollwright.storage.atomic import WriteError, write_file

MOST_LOSSES = 3
"""Workers that may die under a run, without a new checkpoint between, before it has failed."""


class Outcome(NamedTuple):
    """How a run ended. One that is `skipped` had finished before; `refused`, it never began."""

    run: str
    state: Literal["finished", "skipped", "pruned", "failed", "refused", "restarted"]
    score: float | None = None
    cause: str = ""


class Planner(Protocol):
    """Chooses further runs from how the earlier ones go."""

    @property
    def left(self) -> int:
        """How many runs it has yet to propose."""

    def propose(self) -> Mapping[str, Config]:
        """The next few."""

    def evaluated(self, run: str, step: int, score: float) -> Iterable[str]:
        """Take note, and name any runs that are not worth finishing."""

    def ended(self, outcome: Outcome) -> Iterable[str]:
        """The same."""


@dataclasses.dataclass
class _Group:
    """Runs that differ only in their seeds and their continuous hyperparameters."""

    key: str
    runs: list[str]
    total: int
    alone: bool = False


class Dispatcher:
    """Call `add`, and then `poll` until it is `done`."""

    def __init__(self, root: Path, pool: Pool, planner: Planner | None = None) -> None:
        self._root, self._pool, self._planner = root, pool, planner
        self.configs: dict[str, Config] = {}
        self.steps: dict[str, int] = {}
        """How far each run that has not ended has come."""
        self._untried: collections.deque[_Group] = collections.deque()
        self._waiting: collections.deque[_Group] = collections.deque()
        self._busy: dict[str, _Group] = {}
        self._trying: set[str] = set()
        self._idle: list[str] = []
        self._traits: dict[str, Traits] = {}
        self._pruned: set[str] = set()
        self._losses: collections.Counter[Any] = collections.Counter()
        self._outcomes: list[Outcome] = []
        self._devices: dict[str, int] = {}
        self._failed_starts = 0
        self._packer = Packer()

    def add(self, runs: Mapping[str, Config]) -> None:
        """Take on runs by name. Their folders need not exist."""
        groups = collections.defaultdict(list)
        self.configs |= runs
        for name, config in runs.items():
            if self._folder(name).model.exists():
                self._end(Outcome(name, "skipped", final_score(self._folder(name), config)))
            else:
                self.steps[name] = 0
                groups[_group_key(config)].append(name)
        for key, names in groups.items():
            self._queue(_Group(key, names, len(names)))

    @property
    def done(self) -> bool:
        return not (self.steps or self._outcomes or self.unproposed)

    @property
    def unproposed(self) -> int:
        return 0 if self._planner is None else self._planner.left

    @property
    def code_paths(self) -> set[str]:
        """Those that the workers have named so far."""
        return {traits.code_path for traits in self._traits.values()}

    def poll(self) -> Iterator[Outcome]:
        """Do what there is to do within a moment, and give the runs that have ended."""
        if not self._outcomes:
            self._assign()
            for worker, message in self._pool.receive():
                self._hear(worker, message)
        outcomes, self._outcomes = self._outcomes, []
        return iter(outcomes)

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self._root / name)

    def _parcel(self, names: Iterable[str]) -> str:
        return self._packer.pack([self.configs[name] for name in names])

    def _queue(self, group: _Group) -> None:
        if group.runs and group.key not in self._traits:
            self._untried.append(group)  # so that an agent that cannot be built leaves no folder
        elif group.runs:
            for name in group.runs:
                self._folder(name).prepare(self.configs[name])
            self._waiting.append(group)

    def _assign(self) -> None:
        on_trial = sum(len(self._busy[worker].runs) for worker in self._trying)
        while self._idle and not self._outcomes:
            if self._untried:
                worker, group = self._idle.pop(), self._untried.popleft()
                self._busy[worker], on_trial = group, on_trial + len(group.runs)
                self._trying.add(worker)
                self._pool.send(worker, Message(Kind.TRY, value=self._parcel(group.runs[:1])))
            elif self._waiting:
                self._start(self._idle.pop())
            elif len(self._idle) <= on_trial:
                break
            elif self._planner is not None and self._planner.left:
                self.add(self._planner.propose())
            else:
                self._pool.send(self._idle.pop(), Message(Kind.LEAVE))
        unassigned = sum(len(group.runs) for group in (*self._untried, *self._waiting)) + on_trial
        self._pool.hire(len(self._busy) - len(self._trying) + unassigned + self.unproposed)

    def _start(self, worker: str) -> None:
        """Give it an even share of the first runs in line."""
        group = self._waiting[0]
        width, accelerators, vectorised, _ = self._traits[group.key]
        places = max(min(self._pool.size, accelerators) if vectorised else self._pool.size, 1)
        shares = places * math.ceil(group.total / (places * width))
        size = 1 if group.alone else math.ceil(group.total / shares)
        names, group.runs = group.runs[:size], group.runs[size:]
        if not group.runs:
            self._waiting.popleft()
        self._busy[worker] = _Group(group.key, names, len(names))
        held = {self._devices.get(other) for other in (*self._busy, *self._idle)}
        device = self._devices.setdefault(worker, min({*range(len(held) + 1)} - held))
        batch = Batch(list(names), width, vectorised, device, self._parcel(names))
        self._pool.send(worker, Message(Kind.TRAIN, value=batch))

    def _hear(self, worker: str, message: Message) -> None:
        kind, name, value = message
        if kind == Kind.READY:
            self._failed_starts = 0
            self._idle.append(worker)
            self._busy.pop(worker, None)
        elif kind == Kind.BLOCKED:
            raise WriteError(value)
        elif kind == Kind.LOST:
            self._lose(worker, value)
        elif kind in (Kind.TRIED, Kind.REFUSED):
            self._trying.remove(worker)
            group = self._busy.pop(worker)
            if kind == Kind.TRIED:
                self._traits[group.key] = Traits(*value)
                self._queue(group)
            for refused in group.runs if kind == Kind.REFUSED else ():
                self._end(Outcome(refused, "refused", cause=value[0]))
        elif kind == Kind.PROGRESS:
            self.steps[name] = value
        elif kind == Kind.EVALUATED and self._planner is not None:
            self._prune(self._planner.evaluated(name, *value))
        elif kind in ENDINGS and (kind != Kind.HALTED or name in self._pruned):
            self._busy[worker].runs.remove(name)
            if kind == Kind.FAILED:
                self._fail(name, *value)
            else:
                self._conclude(name)

    def _conclude(self, name: str) -> None:
        score = final_score(self._folder(name), self.configs[name])
        self._end(Outcome(name, "pruned" if name in self._pruned else "finished", score))

    def _fail(self, name: str, cause: str, details: str) -> None:
        if self._folder(name).config.exists():
            write_file(self._folder(name).error, details.encode(errors="replace"))
        self._end(Outcome(name, "failed", cause=cause))

    def _end(self, outcome: Outcome) -> None:
        self.steps.pop(outcome.run, None)
        self._outcomes.append(outcome)
        if self._planner is not None:
            self._prune(self._planner.ended(outcome))

    def _prune(self, names: Iterable[str]) -> None:
        doomed = self.steps.keys() & names
        self._pruned |= doomed
        for worker in self._busy.keys() - self._trying:
            for name in doomed.intersection(self._busy[worker].runs):
                self._pool.send(worker, Message(Kind.HALT, name))
        for group in list(self._waiting):
            unstarted = doomed.intersection(group.runs)
            group.runs = [name for name in group.runs if name not in unstarted]
            if not group.runs:
                self._waiting.remove(group)
            for name in sorted(unstarted):
                del self.steps[name]
                self._outcomes.append(Outcome(name, "pruned"))

    def _lose(self, worker: str, how: str) -> None:
        self._trying.discard(worker)
        if worker in self._idle:
            self._idle.remove(worker)
        elif (group := self._busy.pop(worker, None)) is None:
            self._failed_starts += 1
            if self._failed_starts >= MOST_LOSSES * max(self._pool.size, 1):
                raise RollwrightError(f"No worker will start. Of the last one, {how}.")
        else:
            self._again(group, how)

    def _again(self, group: _Group, how: str) -> None:
        """Queue a lost worker's runs. If it happens twice, part them, to find the one to blame."""
        names, alone = [], group.alone
        for name in group.runs:
            folder = self._folder(name)
            reached = name, frozenset(folder.checkpoints.glob("*.zip"))
            self._losses[reached] += 1
            if folder.model.exists() or name in self._pruned:
                self._conclude(name)
            elif self._losses[reached] >= MOST_LOSSES:
                cause = f"It lost its worker {MOST_LOSSES} times. The last time, {how}."
                self._fail(name, cause, f"{cause}\n")
            else:
                names.append(name)
                alone |= self._losses[reached] > 1
                self._outcomes.append(Outcome(name, "restarted", cause=how))
        self._queue(_Group(group.key, names, len(names), alone))


def _group_key(config: Config) -> str:
    fixed = {
        name: value
        for name, value in config.settings.items()
        if name != "seed" and not isinstance(value, float | Linear)
    }
    rest = [config.algorithm, config.env, config.run.values(), config.digests()]
    return json.dumps(as_data([*rest, fixed]))
