"""Copies of an id that has a twin. Users talk to Gymnasium's own environments; the twin steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from rollwright.envs.base import Observed, Options, StepResult, T
from rollwright.envs.classic import Twin, as_constant, paint
from rollwright.envs.compiled_vec_env import PLAYING, CompiledVecEnv
from rollwright.envs.host import wrappers
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.host.wrappers import GET, HAS, SET
from rollwright.envs.values import HOST_COPIES
from rollwright.envs.vmap import Episodes
from rollwright.settings.declaration import checked

# Attributes that change as an original is played, drawn or inspected.
_PASSING = {"state", "last_u", "_elapsed_steps", "_has_reset", "_cached_spec"}
_DRAWING = {
    "screen",
    "screen_width",
    "screen_height",
    "screen_dim",
    "SCREEN_DIM",
    "clock",
    "isopen",
}
_QUICKER_ON_THE_HOST = 16  # up to this many originals take a step sooner than one call into JAX


class TwinVecEnv(CompiledVecEnv):
    """The originals are made when first asked for. From then on they are shown each step of the
    twin, and the twin is given their constants and states. Once they differ from each other, or
    in any other way from the twin, they are stepped themselves."""

    env: Twin

    def __init__(self, twin: Twin, n_envs: int, make: Callable[[], Any]) -> None:
        self._make, self._opened_with = make, twin._physics()
        self._originals: list[_Original] = []
        self._actions: Callable[[], Any] | None = None
        self._are_exposed = False
        """Whether a user may hold an original, or a part of one, and so see it without asking."""
        super().__init__(twin, n_envs)

    @property
    def may_lag(self) -> bool:
        return not (self.is_handed_over or self._are_exposed)

    def settle(self) -> bool:
        if self.is_handed_over or not self._originals:
            return not self.is_handed_over
        first, *others = (original.constants() for original in self._originals)
        is_plain = all(original.is_plain() for original in self._originals)
        if not (is_plain and self._fits(first) and all(other == first for other in others)):
            return False
        self._take(first)
        for index, original in enumerate(self._originals):
            if (state := original.moved_to()) is not None:
                self._place(index, state=state)
        return True

    def _fits(self, constants: Mapping[str, Any]) -> bool:
        """Whether the twin has such constants, of the same kinds."""
        return all(
            name in self._opened_with
            and type(value) is type(self._opened_with[name])
            and np.shape(value) == np.shape(self._opened_with[name])
            for name, value in constants.items()
        )

    def _take(self, constants: Mapping[str, Any]) -> None:
        """Give the twin these. As in the original, no other constant follows them."""
        for name, value in (self.env._physics() | dict(constants)).items():
            if as_constant(getattr(self.env, name)) != value:
                setattr(self.env, name, value)

    def constants(self, *, changed_only: bool) -> dict[str, list[Any]]:
        """The values of each: one for all copies, or one for each."""
        envs = [original.core for original in self._originals] or [self.env]
        found = {name: [getattr(env, name) for env in envs] for name in self.env.constants}
        return {
            name: values
            for name, values in found.items()
            if not changed_only
            or name in self.assigned
            or any(as_constant(value) != self._opened_with[name] for value in values)
        }

    def show(self, episodes: Episodes, actions: Callable[[], Any] | None = None) -> None:
        self.episodes, self._actions = episodes, actions
        if self._originals:
            states, lengths = np.asarray(episodes.state), np.asarray(episodes.length).tolist()
            taken = actions() if actions else [None] * self.n_envs
            for index, original in enumerate(self._originals):
                original.show(states[index], lengths[index], taken[index])

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._seed = seed
        for index, original in enumerate(self._originals):
            original.seed(seed + index)

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        self.is_handed_over = not self.settle()
        if not self.is_handed_over:
            return super().reset(seed, options)
        self._host.next_options, self.next_options = self.next_options, None
        return self._host.reset(seed, options)

    def expect_single_steps(self) -> None:
        if self.n_envs <= _QUICKER_ON_THE_HOST:
            self._open_originals()
            self.is_handed_over = True

    def step(self, actions: Any) -> StepResult:
        self.is_handed_over = not self.settle()
        return (self._host.step if self.is_handed_over else super().step)(actions)

    def render(self) -> Sequence[Any]:
        self._open_originals()
        if not self.is_handed_over:
            self.open_episodes()
        return [paint(original.core) for original in self._originals]

    def members(self) -> Sequence[Any]:
        self._are_exposed = True
        return self._open_originals().members()

    def visit(self, function: Callable[[Any], T], indices: Sequence[int]) -> list[T]:
        return self._open_originals().visit(function, indices)

    def sources(self) -> Sequence[Any]:
        return self._host.sources() if self._originals else ()

    def parameters(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        return self._open_originals().parameters(indices)

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        if not (self._originals or self.is_handed_over):  # a curriculum needs none, however many
            if name == GET and args and isinstance(self._opened_with.get(args[0]), float):
                return [getattr(self.env, args[0])] * len(indices)
            if name == HAS:
                (spare := self._make()).reset()
                return [spare.has_wrapper_attr(*args, **kwargs)] * len(indices)
            if name == SET and len(args) == 2 and len(set(indices)) == self.n_envs:
                constant = {args[0]: as_constant(args[1])}
                if self._fits(constant):
                    self._take(constant)
                    return [True] * self.n_envs
        answers = self._open_originals().call(name, indices, *args, **kwargs)
        self._are_exposed |= not all(map(_is_detached, (*answers, *args, *kwargs.values())))
        for index in indices if name in PLAYING and not self.is_handed_over else ():
            steps = self._originals[index].count_steps()
            if self.episodes is not None and steps is not None:
                self._place(index, length=steps)
        return answers

    def _open_originals(self) -> SerialEnvs:
        self._catch_up()
        if not self._originals:
            checked("n_envs", self.n_envs, HOST_COPIES)
            envs = [self._make() for _ in range(self.n_envs)]
            self._host = SerialEnvs(envs)
            self._originals = [_Original(env, self.env) for env in envs]
            for index, original in enumerate(self._originals):
                original.seed(self._seed + index)
            if self.episodes is not None:
                self.show(self.episodes, self._actions)
        return self._host

    def close(self) -> None:
        if self._originals:
            self._host.close()


def _is_detached(value: Any) -> bool:
    """Whether holding it is sure to give no way into an original at a later step."""
    if type(value) in (tuple, dict):
        return all(map(_is_detached, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | np.generic | np.ndarray)


class _Original:
    """Gymnasium's environment for one copy, which knows what has been done to it."""

    def __init__(self, env: Any, twin: Twin) -> None:
        self.core, self._env, self._twin = env.unwrapped, env, twin
        self._layers = list(wrappers.layers(env))
        self._timers: list[Any] = [each for each in self._layers if isinstance(each, TimeLimit)]
        self._free = _PASSING | _DRAWING | set(twin.constants)
        self._state: Any = None
        self._steps: int | None = None
        for name, value in twin._physics().items():
            if as_constant(getattr(self.core, name)) != value:
                setattr(self.core, name, list(value) if isinstance(value, tuple) else value)
        self._remember()

    def _remember(self) -> None:
        self._untouched = [dict(vars(layer)) for layer in self._layers]

    def constants(self) -> dict[str, Any]:
        return {name: as_constant(getattr(self.core, name)) for name in self._twin.constants}

    def is_plain(self) -> bool:
        """Whether nothing that a step could read has changed, but for constants and the state."""
        is_untouched = all(
            value is earlier[name] if name in earlier else not hasattr(type(layer), name)
            for layer, earlier in zip(self._layers, self._untouched, strict=True)
            for name, value in vars(layer).items()
            if name not in self._free
        )
        if not is_untouched or any(timer._elapsed_steps != self._steps for timer in self._timers):
            return False
        state = None if self._state is None else as_constant(self.core.state)
        return self._state is None or (isinstance(state, tuple) and len(state) == len(self._state))

    def moved_to(self) -> Any:
        """Its state, if that has been changed since this was last asked."""
        if self._state is None or (state := as_constant(self.core.state)) == self._state:
            return None
        self._state = state
        return np.array(state)

    def count_steps(self) -> int | None:
        """Those of its episode, after it has been stepped or reset itself."""
        for timer in self._timers:
            self._steps = timer._elapsed_steps
        return self._steps

    def seed(self, seed: int) -> None:
        """Unless the user has."""
        if self.is_plain():
            gymnasium.Env.reset(self.core, seed=seed)
            self._remember()

    def show(self, state: Any, steps: int, action: Any) -> None:
        if self._state is None:
            self._env.reset()
        self._twin._show(self.core, state, action if steps else None)
        self._state, self._steps = tuple(state.tolist()), steps
        for timer in self._timers:
            timer._elapsed_steps = steps
