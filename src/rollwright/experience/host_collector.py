"""The collector for environments that Python steps. Training, evaluation and `collect` use it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs import values
from rollwright.envs.host.base import HostEnvs, Info, Options, Seen, Stepped, blaming
from rollwright.errors import EnvError
from rollwright.experience.plan import CLIPPED, Plan
from rollwright.experience.transition import Episode, Transition

Actor = Callable[[Seen, values.Array], tuple[Any, dict[str, Any]]]
"""(what is seen, which episodes start) → a batch of raw actions, and their extras."""


class Step(NamedTuple):
    """One step of every environment."""

    transition: Transition
    stepped: Stepped
    episodes: list[Episode]
    """Those that it finished."""


class HostCollector:
    """Turns an actor and environments into checked transitions and finished episodes."""

    _starts: values.Array

    def __init__(self, envs: HostEnvs, plan: Plan) -> None:
        self.envs, self.plan = envs, plan
        self._seen = Seen(None, None)
        self._forget()

    @property
    def running(self) -> bool:
        """Whether the episodes that we know of are still those of the environments."""
        return self.envs.driven_by is self

    @property
    def episode_starts(self) -> values.Array:
        """Which environments are at the start of an episode."""
        return self._starts

    def restart(self, seed: int | None, options: Options = None, *, at: int = 0) -> None:
        """Abandon any open episodes and start new ones. `at` is the step count, for errors."""
        seed = self.envs.next_seed if seed is None else seed
        self.envs.driven_by = self.envs.next_seed = None
        try:
            self._seen = self._checked(self.envs.reset(seed, options))
        except EnvError as error:
            error.step = at
            raise
        self._forget()
        self.envs.driven_by = self

    def join(self, seen: Seen, returns: values.Array, lengths: values.Array) -> None:
        """Go on with episodes that another collector has played so far."""
        self._seen, self._starts = seen, lengths == 0
        self._rewards, self._lengths = returns.tolist(), lengths.tolist()
        self.envs.driven_by = self

    def cut(self, last: Step, at: int) -> Step:
        """Truncate the episodes that go on after `last`, and reset every environment."""
        going_on = np.flatnonzero(self._lengths).tolist()
        episodes = [self.finish(env, last.stepped.infos[env], at) for env in going_on]
        self.restart(None, at=at)
        truncated: Any = last.stepped.truncated | ~last.transition.terminated
        stepped = last.stepped._replace(truncated=truncated, seen=self._seen)
        transition = last.transition._replace(truncated=truncated)
        return Step(transition, stepped, last.episodes + episodes)

    def step(self, actor: Actor, at: int) -> Step:
        """Act once in every environment. `at` is the step count once that is done."""
        try:
            return self._step(actor, at)
        except BaseException as error:
            self.envs.driven_by = None
            if isinstance(error, EnvError):
                error.step = at
            raise

    def _step(self, actor: Actor, at: int) -> Step:
        spaces, seen = self.envs.spaces, self._seen
        action, extras = actor(seen, self._starts)
        stepped = self.envs.step(values.action_for_environment(spaces.action, action))
        reward = stepped.reward.astype(np.float32)
        values.check_finite("reward", reward)
        if stepped.next_observation is not stepped.seen.observation:
            values.check_observation(spaces.observation, stepped.next_observation)
        self._seen = self._checked(stepped.seen)
        if (self._seen.action_mask is None) != (seen.action_mask is None):
            raise EnvError("the action mask must come with every reset and step, or with none")
        if seen.action_mask is not None:
            extras["action_mask"] = seen.action_mask
            extras["next_action_mask"] = self._next_mask(stepped)
        if self.plan.record_info:
            extras = self.plan.joined(extras, self._recorded(stepped))
        terminated = stepped.terminated
        starts = ended = terminated | stepped.truncated
        if stepped.life_lost is not None:
            terminated = terminated | (stepped.life_lost & ~stepped.truncated)
            starts = ended | stepped.life_lost
        self._starts = starts if stepped.idle is None else starts | stepped.idle
        outcome: Any = (reward, stepped.next_observation, terminated, stepped.truncated)
        transition = Transition(seen.observation, action, *outcome, extras)  # type: ignore[call-arg]
        return Step(transition, stepped, self._score(stepped, ended, at))

    def _next_mask(self, stepped: Stepped) -> values.Array:
        """The true successors' masks. Where an ending shows none, every action counts as legal."""
        masks = np.array(stepped.seen.action_mask)
        masks[stepped.terminated | stepped.truncated] = True
        for env in np.flatnonzero(stepped.truncated & ~stepped.terminated).tolist():
            if (final := stepped.infos[env].get("action_mask")) is not None:
                with blaming(env):
                    masks[env] = values.read_mask(self.envs.spaces.action, final)
        return masks

    def _checked(self, seen: Seen) -> Seen:
        values.check_observation(self.envs.spaces.observation, seen.observation)
        if not self.plan.masks:
            return Seen(seen.observation, None)
        values.check_mask(self.envs.spaces.action, seen.action_mask)
        return seen

    def _recorded(self, stepped: Stepped) -> dict[str, values.Array]:
        columns: dict[str, values.Array] = {}
        for env, info in enumerate(stepped.infos):
            if stepped.idle is not None and stepped.idle[env]:
                continue
            for name, value in self.plan.recorded(info, env).items():
                with blaming(env):
                    if name not in columns:
                        columns[name] = np.zeros((self.envs.n_envs, *np.shape(value)), np.float32)
                    shape = columns[name].shape[1:]
                    columns[name][env] = values.read_numbers(f"info[{name!r}]", value, shape)
        for name, column in columns.items():
            values.check_finite(f"info[{name!r}]", column)
        return columns

    def _score(self, stepped: Stepped, ended: values.Array, at: int) -> list[Episode]:
        # Plain lists: for the few environments that Python can step, they beat NumPy's overhead.
        rewards = stepped.reward if stepped.raw_reward is None else stepped.raw_reward
        idle, lost = stepped.idle, stepped.life_lost
        for env, reward in enumerate(rewards.tolist()):
            if idle is None or not idle[env]:
                self._rewards[env] += reward
                self._lengths[env] += 1
        if True not in ended.tolist():
            return []
        finished = np.flatnonzero(ended if lost is None else ended & ~lost).tolist()
        return [self.finish(env, stepped.infos[env], at) for env in finished]

    def finish(self, env: int, info: Info, at: int) -> Episode:
        """Score the episode under way as it stands."""
        reward, length = self._rewards[env], self._lengths[env]
        monitored = info.get("episode")
        if isinstance(monitored, dict) and {"r", "l"} <= monitored.keys():
            reward, length = monitored["r"], monitored["l"]  # from beneath any reward wrappers
        with blaming(env):
            logged = {
                name: values.read_scalar(f"info[{name!r}]", value)
                for name, value in self.plan.logged(info, env).items()
            }
        if self.envs.clips_rewards:
            logged[CLIPPED] = 1.0
        self._rewards[env] = self._lengths[env] = 0
        return Episode(at, env, float(reward), int(length), logged)

    def _forget(self) -> None:
        self._rewards = [0.0] * self.envs.n_envs
        self._lengths = [0] * self.envs.n_envs
        self._starts = np.ones(self.envs.n_envs, bool)
