"""What an engine does with its steps: learn from each rollout, or keep them and learn from replay.

This is the host's side of each strategy. Their compiled sides are `AgentFunctions` and
`ReplayFunctions`.
"""

import dataclasses
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.host.wrappers import Stacking
from rollwright.envs.values import Array
from rollwright.errors import DivergenceError, RollwrightError, SettingError
from rollwright.learners.base import Learner, Phase, ReplayLearner
from rollwright.maths.layout import Spaces
from rollwright.replay import files
from rollwright.replay.allocation import size_of
from rollwright.replay.buffer import Buffer
from rollwright.replay.frames import Framing
from rollwright.replay.hindsight import Goals, HostGoals, goals_of, require_goals
from rollwright.replay.store import Contents, Store
from rollwright.settings.agent import AgentSettings
from rollwright.settings.hyperparameters import IDLE, STORED, WARM_UP
from rollwright.storage.checkpoint import Arrays
from rollwright.training.functions import AgentFunctions, Backlog
from rollwright.training.progress import Progress
from rollwright.training.raw_rows import RawRows
from rollwright.training.replay_updates import ReplayFunctions
from rollwright.transition import Transition

Layout = Mapping[str, Any]
"""What a checkpoint's manifest says of a replay."""


class Strategy:
    """What the engine and the drivers ask of both. The defaults keep nothing between updates."""

    off_policy: ClassVar[bool]
    """Whether it learns from the steps of earlier policies too."""
    rollout_setting: ClassVar[str]
    """The learner's setting for the length of a rollout."""

    learner: Learner
    buffer: Buffer | None = None
    backlog: Backlog | None = None
    """That of a new state."""
    phases: Sequence[Phase] = ()
    needs_demonstrations = False
    raw_rows: RawRows | None = None
    """If a replay lies beneath `VecNormalize`."""

    def with_replay(self) -> "FromReplay":
        """Itself, for what only a replay can do; or an error."""
        raise NotImplementedError

    def batch_rows(self, n_envs: int) -> int:
        """How many rows pass through the networks at once in an update."""
        return getattr(self.learner, "batch_size", n_envs * self.learner.rollout_length)

    def transitions_held(self, n_envs: int) -> dict[str, int]:
        """How many are in memory at once, outside any replay, by the settings that say so."""
        return {f"{self.rollout_setting} × n_envs": self.learner.rollout_length * n_envs}

    def replay_bytes(self, n_envs: int) -> int:
        """The size of a full replay. One that cannot fit is refused."""
        return 0

    def warm_up_in(self, total_timesteps: int) -> int:
        """The steps of random warm-up in a run of this length."""
        return 0

    def functions(self, common: AgentFunctions) -> AgentFunctions:
        """What the drivers compile."""
        return common

    def use(self, learner: Any) -> None:
        """Go on with other hyperparameters."""
        self.learner = learner

    def attach(self, envs: EnvBatch) -> None:
        """Go on in these environments."""

    def keep_memory(self, size: int) -> None:
        """The networks' encoders have a memory of this size, or 0."""

    def reset(self) -> None:
        """Forget every step."""

    def flush(self, rollout: Callable[[], Transition | None], *, attached: bool) -> None:
        """Keep the steps of the rollout so far, without waiting for its update."""

    def new_episodes(self) -> None:
        """The next step does not go on with the episodes of the last."""

    def before_chunk(self, rows: Array, update_steps: range, run: Progress) -> None:
        """Complete the rows of hyperparameters for the updates at these step counts."""

    def lend(self, rollout: Transition) -> Contents | None:
        """The arrays that an update on a rollout like this one uses up, if any."""
        return None

    def take_back(self, replay: Contents | None) -> None:
        """Keep what the updates made of those."""

    def after_chunk(self, updates: int, error: BaseException | None) -> BaseException | None:
        """Note how a chunk ended, and give its error, or the cause of that."""
        return error

    def pack(self) -> tuple[Layout | None, Iterable[Arrays]]:
        """Any replay, for a checkpoint."""
        return None, ()


def strategy_for(
    learner: Learner, settings: AgentSettings, spaces: Spaces, seed: int, device: Any
) -> Strategy:
    """The one that this kind of learner needs."""
    if isinstance(learner, ReplayLearner):
        return FromReplay(learner, settings, spaces, seed, device)
    return FromRollouts(learner)


class FromRollouts(Strategy):
    """Each rollout is learned from once, and then dropped."""

    off_policy, rollout_setting = False, "n_steps"

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def with_replay(self) -> "FromReplay":
        raise SettingError(f"{type(self.learner).__name__} is on-policy: it has no replay.")

    def attach(self, envs: EnvBatch) -> None:
        wrapper = self.learner.needs_raw_rewards and find_vec_normalize(envs.given)
        if wrapper and wrapper.norm_reward:
            raise SettingError(
                f"{type(self.learner).__name__} compares raw returns, whose scale must not drift. "
                "Give VecNormalize norm_reward=False."
            )


class FromReplay(Strategy):
    """Rollouts go into a buffer, and gradient steps draw from that.

    Rows reach the buffer at each update. Whoever looks at it sooner has the rollout so far flushed
    into it first. That changes no result: the same rows go in, in the same order.
    """

    off_policy, rollout_setting = True, "train_freq"
    backlog = Backlog._make(np.zeros(2, np.int32))
    learner: ReplayLearner
    buffer: Buffer

    def __init__(
        self,
        learner: ReplayLearner,
        settings: AgentSettings,
        spaces: Spaces,
        seed: int,
        device: Any,
    ) -> None:
        # The data would be compared at each compiled call. Its name lets a checkpoint ask for it.
        data = learner.demonstrations
        if data is not None and not isinstance(data, str):
            name = os.fspath(data) if isinstance(data, os.PathLike) else None
            learner = learner.replace(demonstrations=name)
        for name in {phase.data for phase in _phases_of(learner) if phase.data}:
            if not isinstance(data := getattr(learner, name), str | None):
                label = os.fspath(data) if isinstance(data, os.PathLike) else type(data).__name__
                learner = learner.replace(**{name: label})
        self.learner, self._settings, self._spaces = learner, settings, spaces
        self.datasets: dict[str, Buffer] = {}
        """Those of the phases that have their own, by the name of their setting."""
        self._stacking = Stacking()
        self._saved_framings: Sequence[Framing | None] = ()
        self._goals: Goals | None = None
        self._stored = 0
        """Steps of the current rollout that the buffer has."""
        self._writer = object()
        """Stands for the episodes under way."""
        header = self._planned(), learner.replay, learner.n_steps, learner.gamma, seed, 0
        self.buffer = Buffer._of(files.Header(*header), device)
        self.buffer._infos = (*settings.record_info, *("action_mask",) * settings.action_masks)

    def _planned(self) -> Store:
        learner = self.learner
        needs = (learner.buffer_size, learner.replay, learner.n_steps)
        store = Store.plan(self._spaces, *needs, self._stacking, learner.optimize_memory_usage)
        pairs = itertools.zip_longest(store.framings, self._saved_framings)
        framings = tuple(new and (old or new) for new, old in pairs)
        return dataclasses.replace(store, framings=framings)

    def with_replay(self) -> "FromReplay":
        return self

    def transitions_held(self, n_envs: int) -> dict[str, int]:
        batch = self.learner.batch_size * self.learner.n_steps
        return {**super().transitions_held(n_envs), "batch_size × n_steps": batch}

    def replay_bytes(self, n_envs: int) -> int:
        size = self.buffer._memory_size
        extras = (("memory", (size,), "float32"),) if size else ()
        return size_of(self.buffer._allocator.shapes(extras, n_envs))

    def warm_up_in(self, total_timesteps: int) -> int:
        return self.learner.warm_up_in(total_timesteps)

    def functions(self, common: AgentFunctions) -> ReplayFunctions:
        goals = self._goals and self._goals.current()
        return ReplayFunctions(**vars(common), store=self.buffer._store, goals=goals)

    def use(self, learner: ReplayLearner) -> None:
        self.phases, self.needs_demonstrations = _phases_of(learner), learner.needs_demonstrations
        earlier, self.learner = self.learner, learner
        self.buffer.n_steps, self.buffer.gamma = learner.n_steps, learner.gamma
        if learner.replay is not earlier.replay:
            self.buffer._refit(self._planned(), learner.replay)

    def attach(self, envs: EnvBatch) -> None:
        raw_rows = RawRows.of(envs, normalize=bool(self._settings.normalize))
        if (hindsight := self.learner.replay.hindsight) is not None:
            require_goals(self._spaces.observation)
            own = getattr(hindsight, "compute_reward", None)
            self._goals = self.buffer._goals = goals_of(envs) if own is None else HostGoals(own)
        if self.buffer._contents is None:
            self._stacking = envs.stacking
            self.buffer._refit(self._planned(), self.learner.replay)
        self.raw_rows = raw_rows

    def keep_memory(self, size: int) -> None:
        if bool(size) != (self.learner.sequences is not None):
            raise SettingError(
                f"{type(self.learner).__name__} needs both or neither: networks with a "
                "RecurrentEncoder, which a policy such as MlpLstmPolicy asks for, and `sequences`."
            )
        self.buffer._memory_size = size

    def reset(self) -> None:
        self.buffer.reset()
        self._stored = 0

    # Around the updates

    def flush(self, rollout: Callable[[], Transition | None], *, attached: bool) -> None:
        if not self.learner.stores_steps:
            return
        if not attached and self.buffer._contents is None:
            return  # the layout depends on the environments
        rows = rollout()
        steps = 0 if rows is None else len(rows.reward)
        if steps > self._stored:
            index = np.minimum(np.arange(self.learner.rollout_length), steps - 1)
            whole = jax.tree.map(lambda column: column[index], rows)  # so that it compiles once
            self.buffer._write(self._writer, whole, self._stored, steps)
        self._stored = steps

    def new_episodes(self) -> None:
        self._writer = object()

    def before_chunk(self, rows: Array, update_steps: range, run: Progress) -> None:
        if self.buffer._writer is not self._writer:  # episodes go on in the current buffer only
            self.new_episodes()
        starts = np.asarray(update_steps, np.float64) - update_steps.step
        rows[:, WARM_UP], rows[:, IDLE] = run.waits_at(starts, self.warm_up_in(run.total_timesteps))
        rows[0, STORED] = self._stored

    def lend(self, rollout: Transition) -> Contents:
        if not self.learner.stores_steps:
            return self.buffer._filled
        return self.buffer._lend(self._writer, rollout)

    def take_back(self, replay: Contents | None) -> None:
        self.buffer._take_back(replay)

    def after_chunk(self, updates: int, error: BaseException | None) -> BaseException | None:
        if isinstance(error, DivergenceError):
            # The update is discarded, but not its rows.
            self._stored = self.learner.rollout_length * self.learner.stores_steps
            return self.cause_of(error)
        if updates:
            self._stored = 0
        return error

    def cause_of(self, error: DivergenceError) -> RollwrightError:
        """A failure in hindsight's Python functions shows first as a divergence."""
        try:
            if self._goals is not None:
                self._goals.check()
        except RollwrightError as cause:
            return cause
        return error

    # Other rows than the agent's own

    def holds_earlier_steps(self, n_envs: int) -> bool:
        """Whether the buffer has more than the steps since the last update."""
        return self.buffer.offered > self._stored * n_envs

    def start_with(self, demonstrations: object) -> Iterator[Transition]:
        """Fill the buffer anew. Gives the transitions back in blocks."""
        self.buffer._take_over(self.buffer_of("demonstrations", demonstrations))
        return self.buffer._rows.oldest_first()

    def buffer_of(self, name: str, data: object) -> Buffer:
        """One like the replay, with all the transitions that this setting holds."""
        arrived, settings = self.buffer.fresh(), self._settings
        has_masks = settings.action_masks and self._spaces.action.options
        masks = ("action_mask", "next_action_mask") if has_masks else ()
        arrived._extend(data, settings.record_info, masks)
        if not len(arrived):
            raise SettingError(f"{name} holds no transitions.")
        if arrived.offered > arrived.capacity:
            raise SettingError(
                f"{name} holds {arrived.offered:,} transitions, but buffer_size is "
                f"{arrived.capacity:,}. Raise buffer_size."
            )
        return arrived

    def buffer_for(self, phase: Phase) -> Buffer:
        """What a phase draws from."""
        if phase.data is None or getattr(self.learner, phase.data) is None:
            return self.buffer
        if phase.data not in self.datasets:
            raise SettingError(
                f"{type(self.learner).__name__} has yet to finish its {phase.name} phase. Pass "
                f"{phase.data}= to load(), or save with replay=True."
            )
        return self.datasets[phase.data]

    def pack_datasets(self) -> Arrays:
        """Each as the bytes of its file."""
        saved_files = {name: io.BytesIO() for name in self.datasets}
        for name, file in saved_files.items():
            self.datasets[name].save(file)
        return {
            name: np.frombuffer(file.getvalue(), np.uint8) for name, file in saved_files.items()
        }

    def unpack_datasets(self, arrays: Arrays) -> None:
        """Undo `pack_datasets`."""
        for name, content in arrays.items():
            saved = Buffer.load(io.BytesIO(content.tobytes()), replay=self.learner.replay)
            self.datasets[name] = self.buffer_of(name, saved)

    def swap(self, buffer: Buffer) -> None:
        """Learn from another buffer. Swapping back before any step leaves no trace."""
        if not isinstance(buffer, Buffer):
            raise SettingError(f"replay_buffer must be a rw.replay.Buffer, got {buffer!r:.60}.")
        store, parts = buffer._store, self.learner.replay
        self._spaces.require(store.spaces, "buffer")
        suits = store.planes == self._planned().planes and (
            parts.in_order or not any(store.framings)
        )
        if not suits or type(buffer._parts.sampler) is not type(parts.sampler):
            raise SettingError(
                "That buffer was made for other replay parts. Start from replay_buffer.fresh(), "
                "or copy its rows with replay_buffer.extend(buffer)."
            )
        self._require_memory_in(buffer)
        buffer._move_to(self.buffer._device)
        buffer._memory_size, self.buffer = self.buffer._memory_size, buffer

    def _require_memory_in(self, other: Buffer) -> None:
        if (size := self.buffer._memory_size) and other._contents is not None:
            held = other._contents.rows.extras.get("memory")
            if held is None or held.shape[1:] != (size,):
                raise SettingError(
                    "That replay's rows do not hold this policy's memory. To learn from them with "
                    "a blank one, copy them with replay_buffer.extend(...)."
                )

    def pack(self) -> tuple[Layout, Iterable[Arrays]]:
        buffer = self.buffer
        layout, shards = files.pack(buffer._store, buffer._parts, buffer._contents)
        return {**layout, "open": buffer._writer is self._writer, "stored": self._stored}, shards

    def unpack(self, layout: Layout, shards: Iterable[Arrays], *, resumed: bool) -> None:
        """Take on a saved buffer: the one that this run was `resumed` with, or any other."""
        store, parts = files.saved_store(layout, self._spaces), self.learner.replay
        saved = self.buffer._like(store, parts)
        saved._unpack(layout, shards)
        self._require_memory_in(saved)
        self._saved_framings = () if saved._contents is None else store.framings
        if store != self._planned() or (parts.in_order and not layout["in_order"]):
            saved._rebuild(self._planned(), parts)
        elif resumed and layout["open"]:
            saved._writer = self._writer
        self.buffer._take_over(saved)
        if resumed:
            self._stored = int(layout["stored"])


def _phases_of(learner: ReplayLearner) -> tuple[Phase, ...]:
    name, phases = f"{type(learner).__name__}.phases", learner.phases
    if not (isinstance(phases, list | tuple) and all(isinstance(each, Phase) for each in phases)):
        raise SettingError(f"{name} must be a property that gives a tuple of rw.learners.Phase.")
    if len({phase.name for phase in phases}) < len(phases):
        raise SettingError(f"{name} must have different names.")
    for phase in phases:
        if not isinstance(phase.steps, int) or phase.steps < 0:
            raise SettingError(
                f"In {name}, {phase.name!r} needs a count of steps, not {phase.steps!r}."
            )
        if not callable(getattr(learner, str(phase.method), None)):
            raise SettingError(f"In {name}, {phase.method!r} is not the name of a method.")
        if phase.data is not None and phase.data not in learner.values():
            raise SettingError(f"In {name}, {phase.data!r} is not the name of a setting.")
    return tuple(phases)
