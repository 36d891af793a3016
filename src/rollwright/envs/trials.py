"""Families of tasks, and RL²'s trials: several episodes of one task, taken for one episode."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollwright.envs.base import LOGGED, EnvBatch
from rollwright.envs.compiled import CompiledEnv, Outcome, as_state
from rollwright.envs.opening import EnvSpec, can_copy, open_envs, single_maker
from rollwright.envs.traceable import Variables
from rollwright.envs.values import read_scalar
from rollwright.errors import RollwrightError, SettingError, SpaceError
from rollwright.maths.layout import Layout, Spaces, flattened
from rollwright.maths.randomness import branch

_CHECKED = 8  # tasks of a function that are compared at the start; the rest are as they come


class Family:
    """Makes the task that a seed stands for.

    It is given a function of a JAX key or of an integer seed, an environment (or its id or class)
    whose `sample_task` is such a function, or a list of ids, factories or compiled environments.
    """

    def __init__(self, tasks: Any, env_kwargs: Mapping[str, Any]) -> None:
        self._makers: Sequence[Callable[[], Any]] = ()
        self.takes_key = False
        if isinstance(tasks, list | tuple):
            if not tasks or not all(map(can_copy, tasks)):
                raise SettingError("A list of tasks holds ids, factories or compiled environments.")
            self._makers = [single_maker(task, env_kwargs, compiled=True) for task in tasks]
        else:
            self.function = _function_of(tasks, env_kwargs)
            self.takes_key = _takes_key(self.function)
        self.example = self._make(0)
        if not all(hasattr(self.example, f"{name}_space") for name in ("observation", "action")):
            raise SettingError(f"A task must be an environment, got {self.example!r:.60}.")
        self.spaces = Spaces.of(self.example.observation_space, self.example.action_space)
        for seed in range(1, len(self._makers) or _CHECKED):
            self.task(seed).close()

    def task(self, seed: int) -> Any:
        """A new environment."""
        env = self._make(seed)
        try:
            self.spaces.require(Spaces.of(env.observation_space, env.action_space), "X", "Y")
        except SpaceError as error:
            number = seed % len(self._makers) if self._makers else seed
            problem = str(error).replace("The X's", f"task {number}'s").replace("the Y", "task 0")
            raise SpaceError(f"Tasks must have equal spaces. Yet {problem}") from None
        return env

    def _make(self, seed: int) -> Any:
        if self._makers:
            return self._makers[seed % len(self._makers)]()
        try:
            return self.function(jax.random.key(seed) if self.takes_key else seed)
        except RollwrightError:
            raise
        except Exception as error:
            given = "a JAX key" if self.takes_key else "a seed"
            problem = f"Given {given}, the task family raised {type(error).__name__}: {error}"
            raise SettingError(problem) from error

    @property
    def is_compiled(self) -> bool:
        """Whether tasks can be drawn inside compiled code: they differ in JAX arrays alone."""
        if not (self.takes_key and isinstance(self.example, CompiledEnv)):
            return False
        found = []
        try:
            jax.eval_shape(
                lambda key: found.append(self.function(key)._frozen()), jax.random.key(0)
            )
        except Exception:  # noqa: BLE001 - it needs a concrete key, which Python can give it
            return False
        return found == [self.example._frozen()] and bool(
            jax.tree.leaves(self.example._variables())
        )


def _function_of(tasks: Any, env_kwargs: Mapping[str, Any]) -> Callable[[Any], Any]:
    if isinstance(tasks, str) or (isinstance(tasks, type) and hasattr(tasks, "sample_task")):
        tasks = single_maker(tasks, env_kwargs, compiled=True)()
    elif env_kwargs:
        raise SettingError("env_kwargs needs tasks that are given by id, by class or as a list.")
    if hasattr(tasks, "step"):
        if not hasattr(tasks := getattr(tasks, "unwrapped", tasks), "sample_task"):
            raise SettingError(
                f"{type(tasks).__name__} is one task, not a family: it has no sample_task method. "
                "Pass a function from a key or a seed to an environment."
            )
        return tasks.sample_task
    if not callable(tasks):
        raise SettingError(f"tasks must be a function of a key or a seed, got {tasks!r:.60}.")
    return tasks


def _takes_key(function: Callable[[Any], Any]) -> bool:
    """By the name of its argument, or else by trying."""
    try:
        name = next(iter(inspect.signature(function).parameters), "")
    except ValueError:
        name = ""
    if "seed" in name or "key" in name:
        return "key" in name
    try:
        function(0)
    except Exception:  # noqa: BLE001 - with a key, any real fault will show again
        return True
    return False


_RESETS_KEY = 2**12  # far from any branch that the task takes
_FIRST, _LAST = f"{LOGGED}first_return", f"{LOGGED}last_return"


def trial_space(task: Spaces) -> spaces.Dict:
    """The task's observation, and as `feedback` the last action, reward and done flag."""
    feedback = spaces.Box(-np.inf, np.inf, (_feedback_size(task.action),))
    return spaces.Dict({"observation": task.observation.space, "feedback": feedback})


def _feedback_size(actions: Layout) -> int:
    return actions.continuous_size + sum(actions.options) + 2


def feedback(actions: Layout, action: Any, reward: Any, done: Any, numpy: Any = np) -> Any:
    """One vector, with choices one-hot. It is zero at a trial's start. Leading axes are kept."""
    columns = [
        flattened(leaf, numpy.reshape(array, (*numpy.shape(reward), *leaf.shape)))
        for leaf, array in actions.pairs(action)
    ]
    columns += [numpy.expand_dims(value, -1) for value in (reward, done)]
    return numpy.concatenate([column.astype(np.float32) for column in columns], -1)


@dataclasses.dataclass(frozen=True)
class Trials(EnvSpec):
    """Trials of so many episodes in a family of tasks, compiled if that allows."""

    env: Family
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)
    episodes: int

    @property
    def is_compiled(self) -> bool:
        return self.env.is_compiled

    def open(self, n_envs: int | None, backend: str) -> EnvBatch:
        if backend in ("auto", "compiled") and self.is_compiled:
            return open_envs(CompiledTrials(self.env, self.episodes), n_envs)
        if backend == "compiled":
            raise SettingError(
                'backend="compiled" needs a JAX function from a key to a CompiledEnv, which keeps '
                "what varies between tasks in attributes that are JAX arrays."
            )
        return open_envs(functools.partial(HostTrials, self.env, self.episodes), n_envs, backend)


class Trial(NamedTuple):
    task: Variables
    state: Any
    feedback: Float[Array, " size"]
    counts: Int[Array, "2"]
    """Episodes that are over, and steps in this one."""
    returns: Float[Array, "2"]
    """Of the first episode, and of this one."""


class CompiledTrials(CompiledEnv):
    """The task's arrays are part of the state."""

    def __init__(self, family: Family, episodes: int) -> None:
        super().__init__()
        self.sample: Callable[[PRNGKeyArray], CompiledEnv] = family.function
        self.example, self.episodes, self.actions = family.example, episodes, family.spaces.action
        self.observation_space, self.action_space = trial_space(family.spaces), self.actions.space
        self.metadata, self._as_made = self.example.metadata, _constants(self.example)

    def _drawn(self, key: PRNGKeyArray) -> CompiledEnv:
        """What the family gives now, with any attributes that have been set on the `example`."""
        task = self.sample(key)._given({})
        for name, value in _constants(self.example).items():
            if name not in self._as_made or value is not self._as_made[name]:
                vars(task)[name] = value
        return task

    def _task(self, state: Trial) -> CompiledEnv:
        return self._drawn(jax.random.key(0))._given(state.task)

    def initial(self, key: PRNGKeyArray) -> Trial:
        keys = jax.random.split(key)
        task = self._drawn(keys[0])
        counters = jnp.zeros(_feedback_size(self.actions)), jnp.zeros(2, jnp.int32), jnp.zeros(2)
        return Trial(task._variables(), as_state(task.initial(keys[1])), *counters)

    def advance(self, state: Trial, action: Any, key: PRNGKeyArray) -> Outcome:
        task, (episodes, steps) = self._task(state), state.counts
        outcome = task.advance(state.state, action, key)
        reward = jnp.asarray(outcome.reward, jnp.float32).reshape(())
        done = jnp.logical_or(outcome.terminated, outcome.truncated).reshape(())
        done |= task._is_last(steps)
        returns = state.returns + reward * jnp.array([episodes == 0, True])
        fresh = task.initial(branch(key, _RESETS_KEY))
        after = Trial(
            state.task,
            jax.tree.map(functools.partial(jnp.where, done), fresh, outcome.state),
            feedback(self.actions, action, reward, done, jnp),
            jnp.array([episodes + done, jnp.where(done, 0, steps + 1)]),
            returns * jnp.array([True, ~done]),
        )
        info = {**outcome.info, _FIRST: returns[0], _LAST: returns[1]}
        return Outcome(after, reward, episodes + done == self.episodes, info=info)

    def observe(self, state: Trial) -> dict[str, Any]:
        seen = self._task(state).observe(state.state)
        return {"observation": seen, "feedback": state.feedback}

    def legal_actions(self, state: Trial) -> Array | None:
        return self._task(state).legal_actions(state.state)

    def draw(self, state: Trial) -> Any:
        return self._task(state).draw(state.state)


def _constants(env: CompiledEnv) -> dict[str, Any]:
    variables = env._variables()
    return {name: value for name, value in env._dynamics().items() if name not in variables}


class HostTrials(gymnasium.Env[Any, Any]):
    """Each trial is in a new environment from the family."""

    def __init__(self, family: Family, episodes: int) -> None:
        self.family, self.episodes = family, episodes
        self.observation_space = trial_space(family.spaces)
        self.action_space = family.spaces.action.space
        self.metadata = getattr(family.example, "metadata", {})
        self.task: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        task_seed, start_seed = self.np_random.integers(2**31, size=2).tolist()
        self.task, self._returns = self.family.task(task_seed), [0.0]
        observation, info = self.task.reset(seed=start_seed, options=options)
        blank = np.zeros(_feedback_size(self.family.spaces.action), np.float32)
        return {"observation": observation, "feedback": blank}, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.task.step(action)
        reward, done = read_scalar("reward", reward), bool(terminated or truncated)
        self._returns[-1] += reward
        info = {**info, _FIRST: self._returns[0], _LAST: self._returns[-1]}
        info.pop("episode", None)  # a monitor's summary is of one episode
        is_over = done and len(self._returns) == self.episodes
        if done and not is_over:
            observation, start = self.task.reset()
            info |= {name: start[name] for name in start.keys() & {"action_mask"}}
            self._returns.append(0.0)
        seen = feedback(self.family.spaces.action, action, np.float32(reward), np.bool_(done))
        observation = {"observation": observation, "feedback": seen}
        return observation, reward, is_over, False, self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        method = getattr(getattr(self.task, "unwrapped", self.task), "action_masks", None)
        return info if method is None else {**info, "action_mask": method()}

    def render(self) -> Any:
        return self.task.render()

    def close(self) -> None:
        if self.task is not None:
            self.task.close()
