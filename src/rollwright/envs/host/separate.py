"""Batches of separate Gymnasium environments. All that one returns is copied and checked."""

import abc
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict

from rollwright.envs.base import (
    LIFE_LOST,
    EnvBatch,
    Info,
    Observed,
    Options,
    StepResult,
    T,
    blaming,
    record,
    stacked_masks,
)
from rollwright.envs.host.scoring import RewardTap, detached
from rollwright.envs.host.seeding import seed_sources
from rollwright.envs.host.wrappers import (
    Stacking,
    adapted_member,
    attribute,
    innermost,
    is_a,
    parameters,
    stacking_of,
)
from rollwright.envs.values import Array, read_mask, read_observation, read_scalar, stack, take
from rollwright.errors import SettingError, SpaceError
from rollwright.maths.layout import Layout, Spaces

FOR_GAMES = 'Train on it with rw.MAPPO("MlpPolicy", game), or with rw.SelfPlay if it has two sides.'

Answer = tuple[Any, float, float, Info, tuple[bool, bool, Any, Array | None] | None]
"""A step's successor, reward, raw reward and info; then whether it terminated, whether it was
truncated, the observation to act on, and its mask. Those are None if there is nothing to tell."""


class SingleEnv:
    """Steps one environment, and resets it as soon as an episode ends.

    It answers in plain tuples: named ones cost several times as much to make, and to send between
    processes. `SeparateEnvs` stacks them into an `Observed` or a `StepResult`.
    """

    def __init__(self, env: Any, *, in_worker: bool = False) -> None:
        refuse_game(env)
        if not all(hasattr(env, name) for name in ("step", "observation_space", "action_space")):
            raise SpaceError(
                f"Expected a Gymnasium environment with both spaces, but got {type(env).__name__}."
            )
        self.env, self._in_worker = env, in_worker
        self.spaces = _spaces_of(env)
        self._reset_info: dict[str, Any] = {}
        self._options: Options = None
        self._mask_method = attribute(env, "action_masks", None)
        self._tap = RewardTap.beneath(env)

    def describe(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def stacking(self) -> Stacking:
        return stacking_of(self.env)

    def parameters(self) -> dict[str, Any]:
        return parameters(self.env)

    def reset_info(self) -> dict[str, Any]:
        return self._reset_info

    def visit(self, function: Callable[[Any], T]) -> T:
        return function(self.env)

    def reset(self, seed: int | None, options: Options, once: Options = None) -> tuple[Any, Any]:
        """The observation and any mask. Later resets reuse `options`, but not those of `once`."""
        self._options, tap = options, self._tap
        arguments: dict[str, Any] = {}
        if seed is not None:
            arguments["seed"] = seed
            seed_sources(self.env, seed, in_worker=self._in_worker)
        if options is not None or once:
            arguments["options"] = {**(once or {}), **(options or {})}
        reset = self.env.reset
        result = reset(**arguments) if tap is None else tap.call(reset, **arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise SpaceError("reset must return (observation, info), as Gymnasium requires")
        self._reset_info = result[1]
        return read_observation(self.spaces.observation, result[0]), self._mask(result[1])

    def step(self, action: Any) -> Answer:
        """Its part of a `StepResult`."""
        tap = self._tap
        result = self.env.step(action) if tap is None else tap.call(self.env.step, action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise SpaceError(
                "step must return (observation, reward, terminated, truncated, info), "
                "as Gymnasium requires"
            )
        observation, reward, terminated, truncated, info = result
        observation = read_observation(self.spaces.observation, observation)
        reward = reward if type(reward) is float else read_scalar("reward", reward)
        raw = reward if tap is None else float(tap.take(reward))
        terminated = terminated is not False and bool(read_scalar("terminated", terminated))
        truncated = truncated is not False and bool(read_scalar("truncated", truncated))
        if not (terminated or truncated):
            events = None
            if self._mask_method is not None or "action_mask" in info or LIFE_LOST in info:
                events = False, False, observation, self._mask(info)
            return observation, reward, raw, dict(info), events
        info = detached(info)
        if not terminated and callable(self._mask_method):  # a timeout's target needs it
            info["action_mask"] = self._mask(info)
        if not attribute(self.env, "was_real_done", True):  # as SB3's EpisodicLifeEnv tells
            info[LIFE_LOST] = True
        observed = self.reset(None, self._options)
        return observation, reward, raw, info, (terminated, truncated, *observed)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, *inner = name.split(".")
        member = adapted_member(self.env, name, *args) or functools.reduce(
            getattr, inner, attribute(self.env, outer)
        )
        return member(*args, **kwargs) if callable(member) else member

    def _mask(self, info: Info) -> Array | None:
        mask = self._mask_method() if callable(self._mask_method) else info.get("action_mask")
        return None if mask is None else read_mask(self.spaces.action, mask)


def refuse_game(env: Any) -> None:
    """Say what takes a game for several players."""
    if hasattr(env, "possible_agents") or is_a(env, "CompiledGame"):
        name = getattr(env, "metadata", {}).get("name") or type(env).__name__
        raise SpaceError(f"{name} is a game for several players. {FOR_GAMES}")


def _spaces_of(env: Any) -> Spaces:
    try:
        return Spaces.of(env.observation_space, env.action_space)
    except SpaceError as error:
        parts = env.observation_space.spaces if isinstance(env.observation_space, Dict) else {}
        usable = [key for key, space in parts.items() if _is_usable(space)]
        if len(usable) in (0, len(parts)):
            raise
        cure = f"To leave it out, wrap it: gymnasium.wrappers.FilterObservation(env, {usable})."
        if "mission" in parts:
            cure += (
                " MiniGrid has its own wrappers, which --env-wrapper takes too: "
                "minigrid.wrappers:FlatObsWrapper encodes the mission, and "
                "minigrid.wrappers:ImgObsWrapper keeps only the grid."
            )
        raise SpaceError(f"{error} {cure}") from None


def _is_usable(space: Any) -> bool:
    try:
        Layout(space, "observation")
    except SpaceError:
        return False
    return True


Requests = dict[int, tuple[Any, ...]]
"""Arguments, by the index of the environment that gets them."""


class SeparateEnvs(EnvBatch):
    """Asks each `SingleEnv`, wherever it runs, and stacks the answers."""

    takes_options = True

    @abc.abstractmethod
    def _ask(self, method: str, requests: Requests) -> list[Any]:
        """Call a method of `SingleEnv` in each of these environments."""

    def _learn_spaces(self) -> None:
        first, *others = (
            Spaces.of(*pair)
            for pair in self._ask("describe", dict.fromkeys(range(self.n_envs), ()))
        )
        for index, spaces in enumerate(others, 1):
            if spaces != first:
                raise SpaceError(f"Environment {index} has other spaces than environment 0.")
        self.spaces = first
        (self.stacking,) = self._ask("stacking", {0: ()})

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        requests = {
            i: (None if seed is None else seed + i, options, once)
            for i, once in enumerate(self._own_options())
        }
        observations, masks = zip(*self._ask("reset", requests), strict=True)
        return Observed(stack(self.spaces.observation, observations), stacked_masks(masks))

    def _own_options(self) -> Sequence[Options]:
        """Each environment's, for the next reset alone."""
        options, self.next_options = self.next_options, None
        return options or [None] * self.n_envs

    def reset_infos(self) -> list[dict[str, Any]]:
        return self._ask("reset_info", dict.fromkeys(range(self.n_envs), ()))

    def visit(self, function: Callable[[Any], T], indices: Sequence[int]) -> list[T]:
        return self._ask("visit", dict.fromkeys(indices, (function,)))

    def _step_each(self, actions: Any) -> list[Answer]:
        return self._ask("step", {i: (actions[i],) for i in range(self.n_envs)})

    def step(self, actions: Any) -> StepResult:
        (layout, taken), n_envs = self.spaces, self.n_envs
        if taken.is_nested:
            actions = [take(taken, actions, i) for i in range(n_envs)]
        successors, rewards, raw, infos, events = zip(*self._step_each(actions))  # noqa: B905 - twice as quick
        observation = next_observation = stack(layout, successors)
        terminated, truncated = np.zeros(n_envs, bool), np.zeros(n_envs, bool)
        mask = life_lost = None
        if any(events):
            observations, masks = list(successors), [None] * n_envs
            for i, told in enumerate(events):
                if told is not None:
                    terminated[i], truncated[i], observations[i], masks[i] = told
            if any(map(operator.is_not, observations, successors)):
                observation = stack(layout, observations)
            mask, lost = stacked_masks(masks), [LIFE_LOST in info for info in infos]
            life_lost = np.array(lost) if True in lost else None
        observed = record(Observed, (observation, mask))
        raw_reward = None if raw == rewards else np.array(raw)
        outcome = next_observation, np.array(rewards), terminated, truncated
        return record(StepResult, (*outcome, infos, observed, raw_reward, None, life_lost, ()))

    def render(self) -> Sequence[Any]:
        return self.call("render", range(self.n_envs))

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        if name in ("reset", "step"):
            self.driven_by = None
        return self._ask("call", dict.fromkeys(indices, (name, args, kwargs)))

    def parameters(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        return self._ask("parameters", dict.fromkeys(indices, ()))


class SerialEnvs(SeparateEnvs):
    """Environments stepped one after another, in this process."""

    def __init__(self, envs: Sequence[Any]) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise SettingError("The factory returned the same environment twice. Make a new one.")
        self._envs = [SingleEnv(env) for env in envs]
        self.n_envs = len(envs)
        self._learn_spaces()

    def _ask(self, method: str, requests: Requests) -> list[Any]:
        answers = []
        for index, arguments in requests.items():
            with blaming(index):
                answers.append(getattr(self._envs[index], method)(*arguments))
        return answers

    def _step_each(self, actions: Any) -> list[Answer]:
        answers: list[Answer] = []
        try:
            for index, single in enumerate(self._envs):
                answers.append(single.step(actions[index]))
        except Exception:  # entered only now, since this is every step's path
            with blaming(len(answers)):
                raise
        return answers

    def members(self) -> Sequence[Any]:
        return [single.env for single in self._envs]

    def sources(self) -> Sequence[Any]:
        return [layer for single in self._envs for layer in innermost(single.env)]

    def close(self) -> None:
        for single in self._envs:
            single.env.close()
