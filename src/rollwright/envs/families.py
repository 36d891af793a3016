"""From whatever a user passes as `tasks` to a family of environments with equal spaces."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.opening import is_recipe, single_maker
from rollwright.errors import RollwrightError, SettingError, SpaceError
from rollwright.maths.layout import Spaces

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
            if not tasks or not all(map(is_recipe, tasks)):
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
