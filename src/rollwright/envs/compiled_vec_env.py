"""Copies of a compiled environment, with their episodes and whatever users change in them."""

import contextlib
import copy
import functools
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rollwright.compilation.sharing import shared
from rollwright.envs import values
from rollwright.envs.base import BatchedInfos, EnvBatch, Observed, Options, StepResult, blaming
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.host import wrappers
from rollwright.envs.host.wrappers import GET, HAS, SET
from rollwright.envs.vmap import EnvInputs, Episodes, VmapEnv
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.settings.declaration import checked

PLAYING = ("reset", "step", "render")


class CompiledVecEnv(EnvBatch):
    """One compiled call steps every copy. Training compiles `vmapped` into its own loop instead.

    The copies share `env`. One that is changed apart from the others gets an environment of its
    own, unless they are `inseparable`, and then each copy is stepped by itself.
    """

    catch_up: Callable[[], None] | None = None
    """While training has run ahead of the step that callbacks see: has that step shown here."""

    takes_options = True

    def __init__(self, env: CompiledEnv, n_envs: int, *, inseparable: bool = False) -> None:
        self.env, self.n_envs, self.inseparable = env, n_envs, inseparable
        self.spaces = Spaces.of(env.observation_space, env.action_space)
        self._episodes: Episodes | None = None
        self.is_handed_over = False
        """Whether Python steps the copies in training too."""
        self._own: dict[int, CompiledEnv] = {}
        self._shallow: set[int] = set()
        """Those of their own whose attributes are still the same objects as `env`'s."""
        self._options: Options = None
        self.seed(np.random.SeedSequence().generate_state(1).item())

    @property
    def episodes(self) -> Episodes | None:
        """Those of whoever stepped last, with any changes that the user has made to them."""
        self._catch_up()
        return self._episodes

    @episodes.setter
    def episodes(self, episodes: Episodes) -> None:
        self._catch_up()
        self._episodes = episodes

    def _catch_up(self) -> None:
        if (catch_up := self.catch_up) is not None:
            catch_up()

    @property
    def may_lag(self) -> bool:
        """Whether `env` stands for every copy, and nobody can see an episode without asking."""
        return not (self._own or self.is_handed_over)

    @property
    def backend(self) -> str:  # type: ignore[override]
        return "compiled" if self.settle() else "gymnasium"

    def settle(self) -> bool:
        """Take in the user's changes, and say whether `env` still stands for every copy."""
        if len(self._own) == self.n_envs:
            first = self._own[0]
            if all(is_alike(env, first) for env in self._own.values()):
                vars(self.env).update(first._dynamics())
                self._own, self._shallow = {}, set()
        return not (self._own or self.is_handed_over)

    def vmapped(self, episodes: Episodes | None = None) -> VmapEnv:
        """The copies as pure functions, as they stand now, for a program to step by itself."""
        return VmapEnv.of(self.env, episodes=episodes)

    def show(self, episodes: Episodes, actions: Callable[[], Any] | None = None) -> None:
        """Take these as the episodes under way. `actions` gives those of their latest step."""
        self.episodes = episodes

    def imitate(self, other: "CompiledVecEnv") -> None:
        """Play the same environments as these others, in turn if they differ."""
        other.settle()
        sources = (other._own.get(index % other.n_envs) for index in range(self.n_envs))
        self._own = {index: env for index, env in enumerate(sources) if env is not None}
        is_used = len(self._own) < self.n_envs  # or else `settle` may write to it
        self.env = other.env if is_used else copy.copy(other.env)

    def seed(self, seed: int) -> None:
        """Start the copies' random draws anew."""
        streams = (Stream.STEP, Stream.RESET)
        self._base_keys = np.stack([base_keys(seed, stream, self.n_envs) for stream in streams])
        self._count, self._random = 0, np.random.default_rng(seed)
        if self.next_options is not None and self.next_seed is None:
            self.next_seed = seed  # training calls `reset` only for a seed

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        once, self.next_options = self.next_options, None
        if seed is not None:
            self.seed(seed)
        episodes = self._start_with(options, once or [None])
        self.show(episodes)
        return Observed(*_to_numpy((episodes.observation, episodes.action_mask)))

    def _start_with(self, options: Options, once: Sequence[Options]) -> Episodes:
        """`once` holds further options for each copy, or for all."""
        starts = []
        try:
            for own in once[:1] if all(is_alike(own, once[0]) for own in once) else once:
                self._options = {**own, **(options or {})} if own else options
                starts.append(self._run(_start, None))
        finally:
            self._options = options
        if len(starts) == 1:
            return starts[0]
        return jax.tree.map(_joined, *(_rows(s, slice(i, i + 1)) for i, s in enumerate(starts)))

    def step(self, actions: Any) -> StepResult:
        outcome, episodes = self._run(_step, self.episodes, actions)
        self.show(episodes, lambda: actions)
        observed = Observed(episodes.observation, episodes.action_mask)
        if (mask := outcome.state.action_mask) is not None:  # a timeout's target needs it
            outcome = outcome._replace(info={**outcome.info, "action_mask": mask})
        (observation, reward, terminated, truncated, info), observed = _to_numpy(
            (outcome._replace(state=outcome.state.observation), observed)
        )
        infos = BatchedInfos(info, self.n_envs)
        return StepResult(observation, reward.astype(float), terminated, truncated, infos, observed)

    def _run(self, function: Any, *batches: Any) -> Any:
        """A compiled function of episodes and actions: on all copies at once, or on one by one."""
        self._count += 1
        step_count = step_count_at(self._count)

        def run(env: CompiledEnv, keys: Any, episodes: Any, *rest: Any) -> Any:
            copies = VmapEnv.of(env, self._options, episodes)
            fitted = () if episodes is None else (copies.fitted(episodes),)
            return function(copies, copies.inputs, *fitted, *rest, keys, step_count)

        if not self._own:
            return run(self.env, self._base_keys, *batches)
        parts = [
            run(self._env_of(i), self._base_keys[:, i : i + 1], *_rows(batches, slice(i, i + 1)))
            for i in range(self.n_envs)
        ]
        return jax.tree.map(_joined, *parts)

    def render(self) -> Sequence[Any]:
        states = jax.device_get(self.open_episodes().state)
        return [self._env_of(i).draw(_rows(states, i)) for i in range(self.n_envs)]

    @property
    def render_mode(self) -> str | None:
        return "rgb_array" if wrappers.can_draw(self.metadata) else None

    def ask(self, name: str, *args: Any) -> Any:
        return _called(self._env_of(0), name, *args)

    def parameters(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        common = wrappers.parameters(self.env)
        return [wrappers.parameters(self._own[i]) if i in self._own else common for i in indices]

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        """Copies that share an environment share one call too, unless it draws random numbers."""
        is_state = name in (GET, SET) and args[:1] == ("state",) and not self.ask(HAS, "state")
        if name in PLAYING or (is_state and not self.inseparable):
            return [self._play(index, name, *args, **kwargs) for index in indices]
        if is_state:
            raise SettingError('The state of these environments needs backend="gymnasium".')
        within = wrappers.adapted_member(self.env, name, *args)
        member = within or getattr(_holder(self.env, name), name, None)
        may_change = name not in (GET, HAS) and callable(member)
        is_for_all, answers = len(set(indices)) == self.n_envs, {}
        if may_change and not is_for_all:
            self._single_out(indices, self.env)
        if may_change and (within or name != SET):  # it may write into anything, or draw
            self._deepen()
        if may_change and name != SET and is_for_all and not (self._own or self.inseparable):
            answers[id(self.env)] = self._call_first(name, *args, **kwargs)
        for index in indices:
            if id(env := self._env_of(index)) not in answers:
                with blaming(index):
                    answers[id(env)] = _called(env, name, *args, **kwargs)
        results = [answers[id(self._env_of(index))] for index in indices]
        for index in self._own.keys() & indices if may_change else ():
            if is_alike(self._own[index], self.env):
                del self._own[index]
        return results

    def _env_of(self, index: int) -> CompiledEnv:
        return self._own.get(index, self.env)

    def _call_first(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of `env`. If it draws, the other copies need calls of their own."""
        if self.env._np_random is None:
            self.env.np_random = self._random.spawn(1)[0]
        with blaming(0):
            before, generators = _deep_copy(self.env), _generators(self.env)
            answer = _called(self.env, name, *args, **kwargs)
        if _generators(self.env) != generators:
            self._single_out(range(1, self.n_envs), before)
            self._deepen()
        return answer

    def _single_out(self, indices: Sequence[int], like: CompiledEnv) -> None:
        if self.inseparable:
            raise SettingError(
                "These compiled copies share another player, so a change must go to all of them. "
                'To change only some, use backend="gymnasium".'
            )
        checked("n_envs", self.n_envs, values.HOST_COPIES)
        for index in indices:
            if index not in self._own:
                self._own[index] = like._given(like._variables())
                self._own[index].np_random = self._random.spawn(1)[0]
                self._shallow.add(index)

    def _deepen(self) -> None:
        for index in self._shallow & self._own.keys():
            with blaming(index):
                self._own[index] = _deep_copy(self._own[index])
        self._shallow = set()

    def open_episodes(self) -> Episodes:
        """Those under way, or else new ones."""
        if self.episodes is None:
            self.reset(None)
        assert self.episodes is not None
        return self.episodes

    def _play(self, index: int, name: str, *args: Any, **kwargs: Any) -> Any:
        """A call that concerns one copy's episode."""
        episode = _rows(self.open_episodes(), index)
        env: Any = copy.copy(self._env_of(index))
        env.np_random = self._random
        env._go_on_from(episode.state, int(episode.length))
        with blaming(index):
            if name == GET:
                return episode.state
            if name == SET:
                self._place(index, state=args[1] if len(args) > 1 else kwargs["value"])
                return True
            answer = getattr(env, name)(*args, **kwargs)
        self._place(index, state=env._episode.state, length=env._episode.steps)
        return answer

    def _place(self, index: int, **fields: Any) -> None:
        """Change the episode of one copy. What its policy saw stays, as in Gymnasium."""
        episodes = self.open_episodes()
        put = functools.partial(_put, index)
        for name, rows in fields.items():
            episodes = episodes._replace(**{name: jax.tree.map(put, getattr(episodes, name), rows)})
        self.episodes = episodes


def _holder(env: Any, name: str) -> Any:
    """As with Gymnasium's wrappers: the outermost layer that has this attribute, or else `env`."""
    return next((layer for layer in wrappers.layers(env) if hasattr(layer, name)), env)


def _called(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    holder = _holder(env, args[0] if name in (GET, SET, HAS) else name)
    member = wrappers.adapted_member(env, name, *args) or getattr(holder, name)
    return member(*args, **kwargs) if callable(member) else member


def _generators(env: CompiledEnv) -> bytes:
    """The states of those that a method may draw from."""
    return pickle.dumps(
        (env.np_random.bit_generator.state, np.random.get_state(), random.getstate())
    )


def _deep_copy(env: CompiledEnv) -> CompiledEnv:
    """Attributes that cannot be copied, such as modules and locks, stay shared."""
    other = copy.copy(env)
    for name, value in env._dynamics().items():
        with contextlib.suppress(TypeError):
            copier = _deep_copy if isinstance(value, CompiledEnv) else copy.deepcopy
            vars(other)[name] = copier(value)
    return other


def is_alike(one: Any, other: Any) -> bool:
    """Whether two environments, or two of their attributes, are equal however deep."""
    if isinstance(one, CompiledEnv) and type(other) is type(one):
        names = one._dynamics().keys() | other._dynamics().keys()
        return all(is_alike(getattr(one, name, None), getattr(other, name, None)) for name in names)
    try:
        return one is other or cloudpickle.dumps(one) == cloudpickle.dumps(other)
    except TypeError:  # which a copy cannot have been made of
        return False


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _rows(tree: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda a: a[index] if _is_key(a) else np.asarray(a)[index].copy(), tree)


def _joined(*parts: Any) -> Any:
    return (jnp if _is_key(parts[0]) else np).concatenate(parts)


def _put(index: int, array: Any, rows: Any) -> Any:
    if _is_key(array):
        return array.at[index].set(rows)
    array = np.array(array)
    array[index] = rows
    return array


def _to_numpy(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


@shared()
def _start(copies: VmapEnv, inputs: EnvInputs, keys: Array, count: Array) -> Episodes:
    return copies.given(inputs).start(keys_at(keys[1], count))


@shared()
def _step(
    copies: VmapEnv, inputs: EnvInputs, episodes: Episodes, actions: Any, keys: Array, count: Array
) -> tuple[Outcome, Episodes]:
    copies = copies.given(inputs)
    outcome = copies.step(episodes, actions, keys_at(keys[0], count), False)
    return outcome, copies.renew(outcome, keys_at(keys[1], count))
