"""Playing until so many episodes have ended, even where they would not end by themselves."""

import collections
import contextlib

import numpy as np

from rollwright.envs.host.base import HostEnvs, Options
from rollwright.envs.values import Array
from rollwright.errors import EnvError
from rollwright.experience.host_collector import HostCollector, Step
from rollwright.experience.transition import Episode
from rollwright.settings import checks
from rollwright.settings.declaration import checked

LONGEST = 100_000
"""Steps of an episode, where there is neither a time limit nor a horizon."""
_REVIEWED = 10_000  # at each multiple of this, such an episode is cut if it goes in circles
_WATCHED = 1000  # the steps before a review, whose observations tell
_TIME_LIMITS = ("_max_episode_steps", "max_episode_steps")  # Gymnasium's wrapper's, and ours


def quotas(total: int, n_envs: int) -> Array:
    """Each environment's share, fixed beforehand, so that short episodes are not favoured."""
    return (total + np.arange(n_envs)[::-1]) // n_envs


class Tally:
    """Counts each environment's share of the episodes, and cuts those that go on too long.

    Only all environments can be reset at once, so one whose episode was cut waits for the others.
    """

    def __init__(
        self, collector: HostCollector, total: int, horizon: int | None, options: Options = None
    ) -> None:
        self._collector, self._options, n_envs = collector, options, collector.envs.n_envs
        self._horizon: int | None = checked("horizon", horizon, checks.optional(checks.count()))
        self._left, self._lengths = quotas(total, n_envs), np.zeros(n_envs, int)
        self._is_limited: bool | None = None
        self._seen: dict[int, set[int]] = collections.defaultdict(set)
        self.wanted = self._left > 0
        """The environments whose next step counts. None, once the total is reached."""
        self.episodes: list[tuple[Episode, bool]] = []
        """Each with whether it was cut."""

    def add(self, step: Step, at: int) -> list[int]:
        """Count a step. Returns the environments whose episodes are cut after it."""
        idle = step.stepped.idle
        self._lengths += self.wanted if idle is None else self.wanted & ~idle
        for episode in step.episodes:
            if self.wanted[episode.env]:
                self._count(episode, is_cut=False)
        cut = self._overlong(step)
        for env in cut:
            self._count(self._collector.finish(env, step.stepped.infos[env], at), is_cut=True)
        if self._left.any() and not self.wanted.any():
            self._collector.restart(None, self._options, at=at)
            self.wanted = self._left > 0
        return cut

    def _count(self, episode: Episode, *, is_cut: bool) -> None:
        self.episodes.append((episode, is_cut))
        self._left[episode.env] -= 1
        self._lengths[episode.env] = 0
        self._seen.pop(episode.env, None)
        self.wanted[episode.env] = self._left[episode.env] > 0 and not is_cut

    def _overlong(self, step: Step) -> list[int]:
        if self._horizon is not None:
            return list(np.flatnonzero(self._lengths >= self._horizon).tolist())
        long = np.flatnonzero(self._lengths > _REVIEWED - _WATCHED).tolist()
        if long and self._is_limited is None:
            self._is_limited = _has_time_limit(self._collector.envs)
        return [] if self._is_limited else [env for env in long if self._seems_endless(env, step)]

    def _seems_endless(self, env: int, step: Step) -> bool:
        length = self._lengths[env]
        if (until_review := -length % _REVIEWED) < _WATCHED:
            leaves = self._collector.envs.spaces.observation.split(step.stepped.next_observation)
            self._seen[env].add(hash(b"".join(leaf[env].tobytes() for leaf in leaves)))
        return not until_review and (len(self._seen.pop(env)) < _WATCHED / 2 or length >= LONGEST)


def _has_time_limit(envs: HostEnvs) -> bool:
    with contextlib.suppress(EnvError):  # they give no access to their attributes
        is_atari = envs.ask("has_wrapper_attr", "ale")  # its emulator has one
        return is_atari or any(
            envs.ask("has_wrapper_attr", name) and envs.ask("get_wrapper_attr", name) is not None
            for name in _TIME_LIMITS
        )
    return False
