"""Our environments behind the interface of SB3's `VecEnv`, for scripts that step them by hand."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwright.envs import assignments, registry
from rollwright.envs.base import EnvBatch, Options, StepResult
from rollwright.envs.host.sb3 import is_vec_env
from rollwright.envs.host.scoring import Scores
from rollwright.envs.host.wrappers import GET, HAS, SET, can_draw, lies_in, set_render_mode
from rollwright.envs.values import Array, action_for_environment, stack, take
from rollwright.envs.vec_base import BaseVecEnv, Indices, Step, introduce_to_sb3
from rollwright.errors import EnvError, SettingError
from rollwright.maths.layout import Layout, Leaf

_OF_MONITORS = ("get_episode_", "get_total_steps", "episode_returns", "episode_lengths")


class MissingAttributeError(EnvError, AttributeError):
    """Scripts for SB3 catch an `AttributeError`."""


def sb3_infos(layout: Layout, result: StepResult) -> list[dict[str, Any]]:
    """Each environment's info, with the keys that SB3 adds."""
    infos = [dict(info) for info in result.infos]
    endings = zip(infos, result.terminated.tolist(), result.truncated.tolist(), strict=True)
    for index, (info, terminated, truncated) in enumerate(endings):
        info["TimeLimit.truncated"] = bool(truncated and not terminated)
        if terminated or truncated:
            info["terminal_observation"] = take(layout, result.next_observation, index)
    return infos


class VecEnv(BaseVecEnv):
    """What `make_vec_env` and `get_env` return. It has all the methods of SB3's `VecEnv`.

    An agent whose environments are stepped through this starts new episodes when it goes on.
    """

    _stands_for_monitor = True
    """As SB3's `make_vec_env` would have added one. `step` reports each episode in any case."""

    def __init__(self, batch: EnvBatch, seed: int | None = None) -> None:
        self._batch, batch.vec_env = batch, batch.vec_env or self
        self.num_envs = batch.n_envs
        self.observation_space = batch.spaces.observation.space
        self.action_space = batch.spaces.action.space
        if seed is not None:
            batch.next_seed = seed
        self._mask: Array | None = None
        self._actions: Any = None
        self._scores, self._began = Scores(self.num_envs), time.time()
        introduce_to_sb3(self)

    def __getattr__(self, name: str) -> Any:
        cure = f"For an attribute of the environments, use get_attr({name!r})."
        if name == "envs":
            cure = "They are in other processes: use get_attr, set_attr and env_method."
        elif name.startswith("buf_"):
            cure = "step returns those values, and a callback has them in self.locals."
        raise MissingAttributeError(f"{type(self).__name__} has no attribute {name!r}", None, cure)

    # Stepping

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Seed the next reset, and return each environment's seed. None draws from `np.random`."""
        return super().seed(seed)

    @property
    def _next_seed(self) -> int | None:
        return self._batch.next_seed

    @property
    def _seeds(self) -> Sequence[int | None]:
        first = self._next_seed
        return [None if first is None else first + index for index in range(self.num_envs)]

    @_seeds.setter
    def _seeds(self, seeds: Sequence[int | None]) -> None:
        self._batch.next_seed = seeds[0]

    def set_options(self, options: Options | Sequence[Options] = None) -> None:
        """Give the next reset its `options`: one dictionary, or one for each environment."""
        super().set_options(options)
        self._batch.set_options(self._options)

    def reset(self) -> Any:
        """Start new episodes, and return their observations."""
        self._batch.driven_by = self
        observation, self._mask = self._batch.reset(self._next_seed)
        self._batch.next_seed, self._scores = None, Scores(self.num_envs)
        return self._batch.spaces.observation.map(_as_declared, observation)

    @property
    def reset_infos(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The info of each environment's latest reset."""
        return self._batch.reset_infos()

    def step_async(self, actions: Any) -> None:
        """Give the actions for `step_wait`."""
        if self._batch.driven_by is not self:
            raise SettingError("Call reset() before step().")
        layout = self._batch.spaces.action
        if layout.is_nested and isinstance(actions, list | np.ndarray):  # one for each environment
            actions = stack(layout, [layout.map(lambda _, a: np.asarray(a), a) for a in actions])
        if np.shape(layout.leaves[0].pick(actions))[:1] != (self.num_envs,):
            raise SettingError(
                f"step needs an action for each of the {self.num_envs} environments, "
                f"got {actions!r:.60}."
            )
        self._actions = action_for_environment(layout, actions)

    def step_wait(self) -> Step:
        """Take the step, and give what `step` does."""
        actions, self._actions = self._actions, None
        if actions is None:
            raise SettingError("Call step_async() before step_wait().")
        result, layout = self._batch.step(actions), self._batch.spaces.observation
        observation, self._mask = result.observed
        infos, dones = sb3_infos(layout, result), result.terminated | result.truncated
        for index in dones.nonzero()[0].tolist():
            last = infos[index]["terminal_observation"]
            infos[index]["terminal_observation"] = layout.map(_as_declared, last)
        for index in self._scores.add(result, dones):
            reward, length = self._scores.finish(index, infos[index])
            seconds = round(time.time() - self._began, 6)
            infos[index].setdefault("episode", {"r": reward, "l": length, "t": seconds})
            if self._batch.monitor_files is not None:
                self._batch.monitor_files.write([(index, reward, length)])
        return layout.map(_as_declared, observation), result.reward.astype(np.float32), dones, infos

    def action_masks(self) -> Array | None:
        """The masks of the current observations, for `predict`."""
        return self._mask

    def close(self) -> None:
        """Release the environments, and any window."""
        if self._window is not None:
            self._window.close()
            self._window = None
        self._batch.close()

    # Drawing

    @property
    def _env_id(self) -> str | None:
        env = None if self._batch.spec is None else self._batch.spec.env
        return env if isinstance(env, str) else None

    @functools.cached_property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """That of the environments. Those of an id can give pictures without being told to."""
        mode = self._batch.render_mode
        return "rgb_array" if mode is None and self._env_id and can_draw(self.metadata) else mode

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:  # type: ignore[override]
        """That of the environments."""
        with contextlib.suppress(EnvError):
            return dict(self._batch.metadata)
        return {"render_modes": []}

    def get_images(self) -> Sequence[Any]:
        """One frame of each environment."""
        self._let_draw()
        return self._batch.render()

    def _let_draw(self) -> None:
        """Only now, since some environments draw at every step once they have a mode."""
        if self._env_id and self._batch.render_mode is None:
            self._batch.visit(registry.let_draw, range(self.num_envs))

    # The environments within

    @property
    def envs(self) -> Sequence[Any]:
        """The environments. Compiled copies have stand-ins, which read, set and call for them."""
        if self._batch.backend == "subprocess":
            raise AttributeError("envs")  # which __getattr__ explains
        self._let_draw()
        return _Envs(self._batch.members() or (_Copy(self, i) for i in range(self.num_envs)))

    @property
    def spec(self) -> Any:
        """Gymnasium's registration of the environments, if they have one."""
        if self._env_id is not None and self._batch.backend != "envpool":
            return registry.find_spec(self._env_id)
        return self.get_attr("spec", 0)[0] if self.has_attr("spec") else None

    def env_method(
        self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each environment, or of those at `indices`."""
        batch, chosen = self._batch, self._get_indices(indices)
        if method_name in ("reset", "step") and not isinstance(batch.driven_by, VecEnv | None):
            batch.driven_by = self
        elif method_name == "render":
            self._let_draw()
        try:
            return assignments.call(batch, method_name, chosen, *args, **kwargs)
        except EnvError as error:
            if not error.problem.startswith("AttributeError: "):
                raise
            name = args[0] if method_name == GET else method_name
            cure = 'Pass make_vec_env wrapper_class=Monitor, or read info["episode"].'
            detail = cure if name.startswith(_OF_MONITORS) else error.detail
            raise MissingAttributeError(error.problem, error.env, detail) from error

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Read an attribute of each environment, or of those at `indices`."""
        if attr_name == "render_mode":  # each of SB3's wrappers asks
            return [self.render_mode] * len(self._get_indices(indices))
        return self.env_method(GET, attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute of each environment, or of those at `indices`."""
        if attr_name == "render_mode":
            self._batch.visit(functools.partial(set_render_mode, value), self._get_indices(indices))
            self.render_mode = value
        else:
            self.env_method(SET, attr_name, value, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has this attribute."""
        with contextlib.suppress(EnvError):  # they give no access
            return all(self.env_method(HAS, attr_name))
        return False

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each environment, or each at `indices`, lies in such a wrapper."""
        chosen = self._get_indices(indices)
        if wrapper_class.__name__ == "Monitor" and self._stands_for_monitor:
            return [True] * len(chosen)
        found = self._batch.visit(functools.partial(lies_in, wrapper_class), chosen)
        return found or [False] * len(chosen)


def vec_env_of(batch: EnvBatch) -> Any:
    """The one `VecEnv` of these environments: the user's own, if they gave one."""
    env = batch.given if is_vec_env(batch.given) else batch.vec_env or VecEnv(batch)
    introduce_to_sb3(env)  # which may have been imported since
    return env


def _as_declared(leaf: Leaf, array: Any) -> Any:
    return array if array.dtype == leaf.dtype else array.astype(leaf.dtype)


class _Envs(tuple[Any, ...]):
    def __setitem__(self, index: Any, env: Any) -> None:
        raise SettingError(
            "An environment cannot be replaced within its vector. Wrap it as it is made, as with "
            "make_vec_env's wrapper_class, and call set_env."
        )


class _Copy:
    """Stands for one environment that is no object in this process."""

    def __init__(self, vector: VecEnv, index: int) -> None:
        vars(self).update(_vector=vector, _index=index, unwrapped=self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as `copy` asks, of one that is not yet whole
            raise AttributeError(name)
        (value,) = self._vector.get_attr(name, self._index)
        return functools.partial(self._call, name) if callable(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._vector.set_attr(name, value, self._index)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._vector.env_method(name, *args, indices=self._index, **kwargs)[0]
