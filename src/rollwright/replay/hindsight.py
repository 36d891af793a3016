"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.compilation.sharing import hook
from rollwright.envs import values
from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.errors import EnvError, RollwrightError, SpaceError
from rollwright.maths.layout import Layout
from rollwright.replay import parts
from rollwright.replay.parts import Part
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.hyperparameters import Static
from rollwright.transition import Transition

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def require_goals(observations: Layout) -> None:
    """Refuse observations that hindsight cannot relabel."""
    space = observations.space
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise SpaceError(
            f"Hindsight needs Dict observations with {ACHIEVED!r} and {DESIRED!r}, not {space}."
        )
    achieved, desired = (Layout(space[name], name).leaves for name in (ACHIEVED, DESIRED))
    if [(leaf.shape, leaf.stored_dtype) for leaf in achieved] != [
        (leaf.shape, leaf.stored_dtype) for leaf in desired
    ]:
        raise SpaceError(f"Hindsight needs {ACHIEVED!r} and {DESIRED!r} to be of the same shape.")


@dataclasses.dataclass(frozen=True)
class CompiledGoals:
    """A compiled environment's methods, which are written for one goal in JAX."""

    rules: Static[CompiledEnv]
    freeze: Callable[[], Static[CompiledEnv]] = dataclasses.field(compare=False)

    def current(self) -> "CompiledGoals":
        """With the environment's attributes as they are now."""
        return dataclasses.replace(self, rules=self.freeze())

    def judge(self, achieved: Any, desired: Any, info: Any) -> tuple[Array, Array | None]:
        """The reward of each pair of goals; and whether it ends the episode, if that is known."""
        return hook(self.rules.value, _judged, achieved, desired, info)

    def check(self) -> None:
        """Nothing can fail once it is compiled."""


def _judged(env: Any, achieved: Any, desired: Any, info: Any) -> tuple[Array, Array | None]:
    def column(method: Callable[..., Any], dtype: Any) -> Array:
        return jnp.asarray(jax.vmap(method)(achieved, desired, info), dtype).reshape(-1)

    knows_ends = hasattr(env, "compute_terminated")
    terminated = column(env.compute_terminated, bool) if knows_ends else None
    return column(env.compute_reward, jnp.float32), terminated


class HostGoals:
    """Python functions of batches, as in Gymnasium-Robotics and SB3.

    An exception must not pass through compiled code, which holds the only copy of the replay.
    So it becomes a reward of NaN, which discards the update, and `check` raises it afterwards.
    """

    def __init__(
        self, reward: Callable[..., Any], terminated: Callable[..., Any] | None = None
    ) -> None:
        self._reward, self._terminated = reward, terminated
        self._failure: Exception | None = None

    def current(self) -> "HostGoals":
        """These call the functions anew for each batch."""
        return self

    def judge(self, achieved: Any, desired: Any, info: Any) -> tuple[Array, Array | None]:
        """The reward of each pair of goals; and whether it ends the episode, if that is known."""
        shape = jax.tree.leaves(achieved)[0].shape[:1]
        results = (jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, bool))
        reward, terminated = jax.pure_callback(self._guarded, results, achieved, desired, info)
        return reward, None if self._terminated is None else terminated

    def check(self) -> None:
        """Raise whatever went wrong since the last check."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise EnvError(
                "compute_reward failed on a batch of goals",
                detail=f"{type(failure).__name__}: {failure}",
            ) from failure

    def _guarded(self, *arguments: Any) -> tuple[Any, Any]:
        achieved, desired, columns = jax.tree.map(np.array, arguments)
        count = len(jax.tree.leaves(achieved)[0])
        infos = np.array([{k: v[row] for k, v in columns.items()} for row in range(count)])
        terminated = np.zeros(count, bool)
        try:
            given = self._reward(achieved, desired, infos)
            reward = values.read_numbers("its result", given, (count,), (count,))
            if not np.isfinite(reward).all():
                raise ValueError("its result is not finite")
            if self._terminated is not None:  # some environments answer False for a whole batch
                terminated |= np.ravel(self._terminated(achieved, desired, infos)).astype(bool)
        except Exception as error:  # noqa: BLE001 - `check` raises it
            self._failure, reward = error, np.full(count, np.nan)
        return reward.astype(np.float32), terminated


Goals = CompiledGoals | HostGoals


def goals_of(envs: EnvBatch) -> Goals:
    """The methods of these environments."""

    def has(name: str) -> bool:
        if isinstance(envs, CompiledVecEnv):
            return hasattr(envs.env, name)
        with contextlib.suppress(RollwrightError):
            return bool(envs.ask("has_wrapper_attr", name))
        return False

    def method(name: str) -> Callable[..., Any]:
        return functools.partial(envs.ask, name)

    if not has("compute_reward"):
        raise EnvError(
            "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)",
            detail="Add that method, or pass Hindsight(compute_reward=...).",
        )
    if isinstance(envs, CompiledVecEnv):
        reads_arrays = _goals_read_arrays(envs.env)

        def freeze() -> Static[CompiledEnv]:
            return envs.env._frozen(whole=reads_arrays)

        return CompiledGoals(freeze(), freeze)
    terminated = method("compute_terminated") if has("compute_terminated") else None
    return HostGoals(method("compute_reward"), terminated)


def _goals_read_arrays(env: CompiledEnv) -> bool:
    """If they do not, a task that differs in its arrays alone compiles nothing."""
    space: Any = env.observation_space
    layout, variables = Layout(space[ACHIEVED], ACHIEVED), env._variables()
    if not (count := len(jax.tree.leaves(variables))):
        return False
    goal = layout.join(np.zeros((1, *leaf.shape), leaf.stored_dtype) for leaf in layout.leaves)

    def judge(variables: Any, goal: Any) -> Any:
        return _judged(env._given(variables), goal, goal, None)

    try:
        traced = jax.make_jaxpr(judge)(variables, goal).jaxpr
    except Exception:  # noqa: BLE001 - they look at the info; a real fault will show again
        return True
    used = [*traced.outvars, *(each for step in traced.eqns for each in step.invars)]
    return any(each is array for each in used for array in traced.invars[:count])


def _strategy(value: Any) -> str:
    name = str(getattr(value, "name", value)).lower()  # SB3's are members of an enumeration
    return checks.choice("goal_selection_strategy", ("future", "final", "episode"))(name)


class Hindsight(Part):
    """Pretend that some transitions were after a goal that their episode did achieve.

    Observations must be a Dict with `achieved_goal` and `desired_goal`.
    """

    name = "hindsight"

    n_sampled_goal: int = setting(4, checks.count(0), "relabelled transitions for each real one")
    goal_selection_strategy: str = setting("future", _strategy, "future, final or episode")
    compute_reward: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "in place of the environment's; takes NumPy arrays"
    )


def new_goals(
    hindsight: Hindsight,
    before: Int[Array, " batch"],
    after: Int[Array, " batch"],
    key: PRNGKeyArray,
) -> tuple[Bool[Array, " batch"], Int[Array, " batch"]]:
    """Which transitions get a new goal, and how many steps away each finds it.

    Their episodes have so many steps `before` and `after` them.
    """
    for_choice, for_offset = parts.words(key, 2, 2, len(after))
    chosen = parts.fraction(for_choice) > 1 / (hindsight.n_sampled_goal + 1)
    if hindsight.goal_selection_strategy == "final":
        return chosen, after
    first = 0 if hindsight.goal_selection_strategy == "future" else -before
    return chosen, first + parts.below(after + 1 - first, for_offset)


def relabelled(rows: Transition, goal: Any, goals: Goals) -> Transition:
    """The transitions as they would have been under another goal."""
    reward, terminated = goals.judge(rows.next_observation[ACHIEVED], goal, rows.extras)
    terminated = rows.terminated if terminated is None else terminated
    return rows._replace(
        observation={**rows.observation, DESIRED: goal},
        reward=reward,
        next_observation={**rows.next_observation, DESIRED: goal},
        terminated=terminated,
        truncated=jnp.where(terminated, rows.truncated, rows.ended),
    )
