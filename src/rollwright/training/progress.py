"""How far a run has come: its counters, and what is due."""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rollwright.settings.schedules import Floats
from rollwright.storage import manifests, names
from rollwright.storage.manifests import Count
from rollwright.training.rollout import CLIPPED, SUCCESS
from rollwright.transition import Episode

LONGEST_RUN = int(sys.float_info.max)
"""In steps. Schedules divide by it in double precision."""
_Asked = Annotated[int, msgspec.Meta(ge=0)]  # this may be far beyond any count of steps taken
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


@dataclasses.dataclass
class Progress:
    """How far the latest `learn` has come, and what it was asked for."""

    num_timesteps: Count = 0
    total_timesteps: _Asked = 0
    iterations: Count = 0
    n_updates: Count = 0
    pretrained: dict[str, Count] = dataclasses.field(default_factory=dict)
    """The gradient steps that each phase has taken. Like `n_updates`, it outlives the run."""
    warm_up_from: Count = 0
    """The step at which `learning_starts` began to count."""
    replay_is_lost: bool = False
    """Whether the agent was loaded without its replay, and has yet to begin refilling it."""
    refill_until: _Asked = 0
    """The step up to which the policy refills a lost replay, with no gradient steps."""
    warms_up: bool = True
    """Whether actions are random until `learning_starts`."""
    episodes: Count = 0
    seconds: _Seconds = 0.0
    log_interval: _Asked | None = 1
    log_unit: Literal["updates", "episodes", "steps"] = "updates"
    """What `log_interval` counts."""
    intervals_logged: Count = 0
    tensorboard_folder: str | None = None
    recent: collections.deque[dict[str, float]] = dataclasses.field(
        default_factory=collections.deque
    )
    """The latest episodes: `r`, `l` and the logged info numbers."""

    @property
    def pretraining_steps(self) -> int:
        return sum(self.pretrained.values())

    def anew(self) -> "Progress":
        """The next run of the same agent, which counts from zero."""
        return Progress(
            n_updates=self.n_updates, pretrained=self.pretrained, replay_is_lost=self.replay_is_lost
        )

    def warm_up_again(self) -> None:
        """From this step on, fill an empty replay as a new agent does."""
        self.warm_up_from, self.warms_up = self.num_timesteps, True
        self.replay_is_lost, self.refill_until = False, 0

    def refill(self, steps: int) -> None:
        """Take these steps before any more gradient steps. A trained policy needs no warm-up."""
        self.replay_is_lost = False
        if steps > 0 and (self.num_timesteps or self.n_updates):  # or nothing was lost
            self.refill_until = self.num_timesteps + steps
            self.warms_up &= bool(self.num_timesteps) or not self.n_updates

    def waits_at(self, steps: Any, learning_starts: int) -> tuple[Floats, Floats]:
        """At these step counts: how many more are random, and how many have no gradient steps."""
        steps = np.asarray(steps, np.float64)
        random = np.maximum(self.warm_up_from + learning_starts * self.warms_up - steps, 0)
        return random, np.maximum(random, self.refill_until - steps)

    def steps_left(self, n_envs: int, n_steps: int, cursor: int) -> int:
        """For each environment. As in SB3, the last rollout is finished even past the total."""
        wanted = max(-((self.num_timesteps - self.total_timesteps) // n_envs), 0)
        return wanted + -(cursor + wanted) % n_steps

    def remaining_at(self, steps: Any) -> Floats:
        """What schedules are given at these step counts: 1 at the start, and 0 at the total."""
        return np.maximum(1 - np.asarray(steps, np.float64) / max(self.total_timesteps, 1), 0.0)

    def log_is_due(self, step: int) -> bool:
        """Whether the update at this step is the first in a new interval. Ask once for each."""
        if not self.log_interval:
            return False
        unit = self.log_unit
        count = (
            step if unit == "steps" else self.episodes if unit == "episodes" else self.iterations
        )
        earlier, self.intervals_logged = self.intervals_logged, count // self.log_interval
        return self.intervals_logged > earlier

    def add(self, episode: Episode, window: int) -> None:
        """Count a finished episode."""
        self.episodes += 1
        self.recent.append({**episode.info, "r": episode.reward, "l": episode.length})
        while len(self.recent) > window:
            self.recent.popleft()

    def means(self) -> dict[str, float]:
        """Means over the latest episodes, under their log keys."""
        keys = {"r": "ep_rew_mean", "l": "ep_len_mean", SUCCESS: "success_rate"}
        if self.recent and CLIPPED in self.recent[-1]:
            keys["r"] = "ep_clipped_rew_mean"
        means = {}
        for name in dict.fromkeys(itertools.chain.from_iterable(self.recent)):
            values = [episode[name] for episode in self.recent if name in episode]
            if name != CLIPPED:
                means[f"rollout/{keys.get(name, f'ep_{name}_mean')}"] = sum(values) / len(values)
        return means

    def state(self) -> dict[str, Any]:
        """As plain data."""
        return names.to_stored(Progress, {**vars(self), "recent": list(self.recent)})

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Progress":
        """Undo `state`, for data that may be damaged."""
        fields = names.from_stored(cls, state)
        recent = manifests.typed(fields["recent"], list[dict[str, int | float | bool]], "episodes")
        run: Progress = manifests.typed(fields | {"recent": collections.deque(recent)}, cls, "run")
        if max(run.total_timesteps, run.refill_until, run.log_interval or 0) > LONGEST_RUN:
            raise ValueError("its counters make no sense")
        return run


def steps_to_next(step: int, every: int, n_envs: int) -> int:
    """Steps of each environment from this count until the next multiple of `every`."""
    return -((step % every - every) // n_envs)


def has_just_passed(step: int, every: int, n_envs: int) -> bool:
    """Whether this count is the first at or after a multiple of `every`."""
    return step % every < n_envs
