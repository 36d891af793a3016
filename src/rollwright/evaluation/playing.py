"""Any policy in any environment, outside training, and the tally of its episodes."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import secrets
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
from gymnasium import Space

from rollwright.compilation import devices, sharing
from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch, Observed, Options, StepResult
from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.host.seeding import GlobalGenerators
from rollwright.envs.host.wrappers import local_envs
from rollwright.envs.normalizers import Normalizers
from rollwright.envs.opening import EnvSpec, open_envs, takes_render_mode, twin_of
from rollwright.envs.values import Array, read_numbers, take
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import EnvError, SettingError, SpaceError
from rollwright.maths.layout import Layout, Spaces
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import checked
from rollwright.training.concurrency import refuse_fork
from rollwright.training.frozen import Frozen
from rollwright.training.host.collector import Actor, HostCollector
from rollwright.training.inputs import Inputs
from rollwright.training.rollout import RolloutSpec
from rollwright.transition import Episode

_MOST_COPIES = {"host": 10, "compiled": 256}
_PREDICTS_KEYWORDS = ("state", "episode_start", "deterministic")
_SEEDED_BY_USERS = weakref.WeakSet[EnvBatch]()


class Playable(Protocol):
    """What playing needs of an agent, beyond what any policy gives."""

    @property
    def spaces(self) -> Spaces: ...
    @property
    def inputs(self) -> Inputs: ...
    @property
    def training_envs(self) -> EnvBatch | None: ...
    @property
    def base_seed(self) -> int: ...
    @property
    def device(self) -> Any: ...
    def get_settings(self) -> AgentSettings: ...
    def is_own_id(self, env: Any) -> bool: ...
    def host_actor(self, n_envs: int, seed: int, *, deterministic: bool) -> Actor: ...
    def freeze(self, *, deterministic: bool = False) -> Frozen: ...
    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec: ...


def is_agent(policy: object) -> TypeGuard[Playable]:
    """Whether this is one of our agents or regimes, and not just any policy."""
    return hasattr(type(policy), "evaluation_env")


def behind_view(policy: Any) -> Any:
    """`model.policy` plays as its agent does, with that one's masks and statistics."""
    return policy._agent if type(policy).__name__ == "PolicyView" else policy


def _training_envs(policy: Any) -> EnvBatch | None:
    return policy.training_envs if is_agent(policy) else None


def is_own(policy: Any, env: Any) -> bool:
    """Whether `env` stands for the environments that the policy trains in."""
    return env is None or (isinstance(env, VecEnv) and env._batch is _training_envs(policy))


@contextlib.contextmanager
def borrowed_envs(
    policy: Any,
    env: Any,
    episodes: int,
    *,
    seed: int | None,
    n_envs: int | None = None,
    backend: str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
    render_mode: str | None = None,
) -> Iterator[EnvBatch]:
    """Environments to play `episodes` in.

    An object plays itself. An id or a factory gives new copies, which are closed afterwards. So
    does None, for the agent's own: those get the attributes that the user has changed since. Its
    own id stands for its environment as that was made, unless there are `env_kwargs`.
    """
    follows = is_own(policy, env) and not env_kwargs
    is_named = env is None or isinstance(env, str)
    asks_for_copies = is_named or n_envs or env_kwargs or backend != "auto"
    env, env_kwargs = _staged(policy, env, env_kwargs, render_mode)
    training = _training_envs(policy)  # a loaded agent may only now have opened them
    batch = env._batch if isinstance(env, VecEnv) else None
    if training is not None and (env is training.given or batch is training):
        spec = training.spec
        if spec is None or not (asks_for_copies or _needs_copies_to_draw(spec, render_mode)):
            yield open_envs(training, n_envs, backend, env_kwargs)
            return
        env, env_kwargs = spec.env, {**spec.env_kwargs, **env_kwargs}
        backend = "envpool" if backend == "auto" and training.backend == "envpool" else backend
    if isinstance(env, str) and backend == "auto" and twin_of(env) is not None:
        backend = "gymnasium"  # scores come from the original, not from our twin of it
    if render_mode is not None and backend != "compiled" and takes_render_mode(env):
        env_kwargs = {"render_mode": render_mode, **env_kwargs}
    with GlobalGenerators(_or_random(seed), Stream.INITIALISE):
        envs = open_envs(env, n_envs or _copies_for(env, episodes), backend, env_kwargs)
    try:
        if is_agent(policy):
            policy.spaces.require(policy.inputs.seen_as(envs.spaces, policy.spaces))
        if follows and training is not None:
            assignments.follow(envs, training)
        yield envs
    finally:
        if envs.spec is not None and envs is not batch:
            envs.close()


def _staged(
    policy: Any, env: Any, env_kwargs: Mapping[str, Any] | None, render_mode: str | None
) -> EnvSpec:
    """What an agent makes of `env`: None is its own, and a regime may wrap it."""
    if is_agent(policy):
        refuse_fork()
        training = _training_envs(policy)
        if env_kwargs is None and (training is None or training.spec is not None):
            env = None if policy.is_own_id(env) else env
        if not isinstance(env, EnvSpec):
            asked = None if is_own(policy, env) else env
            env, env_kwargs = policy.evaluation_env(asked, env_kwargs or {}, render_mode)
    elif (own := getattr(policy, "own_env", None)) and env_kwargs is None:  # a chain's
        env_kwargs = own.env_kwargs if isinstance(env, str) and env == own.env else None
    if env is None:
        raise SettingError("env is needed, unless the policy is an agent with one of its own.")
    return EnvSpec(env, dict(env_kwargs or {}))


def _needs_copies_to_draw(spec: EnvSpec, render_mode: str | None) -> bool:
    made_with = spec.env_kwargs.get("render_mode")
    return render_mode not in (None, made_with) and takes_render_mode(spec.env)


def _copies_for(env: Any, episodes: int) -> int | None:
    """None for an object or a factory, which may be a vector already."""
    if EnvSpec(env, {}).is_compiled:
        return min(episodes, _MOST_COPIES["compiled"])
    return min(episodes, _MOST_COPIES["host"]) if isinstance(env, str | EnvSpec) else None


def has_own_seed(envs: EnvBatch) -> bool:
    """Whether their user has seeded these, so that their episodes follow from that."""
    bases = (getattr(each, "unwrapped", each) for each in local_envs(envs.given) or [envs.given])
    is_drawing = all(getattr(base, "_np_random", None) is not None for base in bases)
    return envs.next_seed is not None or envs in _SEEDED_BY_USERS or is_drawing


class Played(NamedTuple):
    """What plays in some environments."""

    collector: HostCollector
    actor: Actor
    inner: Any
    """The actor without the wrapper's statistics. It holds any `memory` of the policy."""


@contextlib.contextmanager
def playing(
    policy: Any,
    envs: EnvBatch,
    spec: RolloutSpec,
    *,
    deterministic: bool,
    seed: int | None,
    reseed: bool = True,
    options: Options = None,
    earlier: Played | None = None,
) -> Iterator[Played]:
    """A collector with new episodes, and an actor. No random draw of theirs is training's.

    Unless the environments `reseed`, they go on from any seed that their user has given them.
    The episodes of an `earlier` play go on instead, if nothing else has used them since.
    """
    sharing.renew()
    reset_seed, seed = seed if reseed else None, _or_random(seed)
    if reset_seed is None and envs.next_seed is not None:
        _SEEDED_BY_USERS.add(envs)
    acting_seed = derived_seed(seed, Stream.EVALUATE)
    actor = actor_for(policy, envs.spaces, envs.n_envs, acting_seed, deterministic=deterministic)
    inner: Any = actor
    with contextlib.ExitStack() as stack:
        stack.enter_context(GlobalGenerators(seed, Stream.EVALUATE))
        if is_agent(policy) or isinstance(policy, Frozen):
            stack.enter_context(devices.computing_on(policy.device))
        if is_agent(policy):
            spec = dataclasses.replace(spec, masks=policy.get_settings().action_masks)
            actor = stack.enter_context(policy.inputs.acting(actor, envs))
        stack.enter_context(_frozen_statistics(envs, is_training=envs is _training_envs(policy)))
        if earlier is not None and (collector := earlier.collector).running:
            if hasattr(inner, "memory"):
                inner.memory = earlier.inner.memory
        else:
            collector = HostCollector(envs, spec)
            collector.restart(reset_seed, options)
        try:
            yield Played(collector, actor, inner)
        finally:
            envs.driven_by = None


def _or_random(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else seed


@contextlib.contextmanager
def _frozen_statistics(envs: EnvBatch, *, is_training: bool) -> Iterator[None]:
    """Keep a `VecNormalize` from learning for a while; and Gymnasium's, if training needs it."""
    with contextlib.ExitStack() as stack:
        if (wrapper := find_vec_normalize(envs.given)) is not None:
            stack.callback(setattr, wrapper, "training", wrapper.training)
            wrapper.training = False
        elif is_training and (normalizers := Normalizers.of(envs)) is not None:
            stack.enter_context(normalizers.lent(normalizers.read()))
        yield


def share_statistics(model: Any, envs: EnvBatch) -> None:
    """Give a callback's `VecNormalize` the statistics of the one in training, as SB3 does."""
    wrapper, source = find_vec_normalize(envs.given), find_vec_normalize(model.get_env())
    if wrapper not in (None, source) and hasattr(source, "obs_rms"):
        wrapper.obs_rms = copy.deepcopy(source.obs_rms)


def actor_for(policy: Any, spaces: Spaces, n_envs: int, seed: int, *, deterministic: bool) -> Actor:
    """An agent, a frozen copy of one, anything with `predict`, a function, or "random"."""
    if is_agent(policy) or isinstance(policy, Frozen):
        return policy.host_actor(n_envs, seed, deterministic=deterministic)
    if hasattr(policy, "predict"):
        return _Predicting(policy, spaces.action, deterministic)
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return _Random(spaces.action, seed)
    if not callable(policy):
        raise SettingError(
            f'policy must be an agent, "random", or a function of an observation, got {policy!r}.'
        )

    def act(observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        observations = (
            take(spaces.observation, observed.observation, i) for i in range(len(starts))
        )
        return _stacked(spaces.action, [policy(each) for each in observations]), {}

    return act


def unmasked(policy: Any, actor: Actor, envs: EnvBatch) -> Actor:
    """The actor, told that every action is legal."""
    every = np.ones((envs.n_envs, sum(envs.spaces.action.options)), bool)
    needs_masks = is_agent(policy) and policy.inputs.masks

    def act(observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        is_masked = needs_masks or observed.action_mask is not None
        return actor(Observed(observed.observation, every if is_masked else None), starts)

    return act


def _stacked(layout: Layout, actions: list[Any]) -> Any:
    arrays = [
        np.array([read_numbers(leaf.label, leaf.pick(action), leaf.shape) for action in actions])
        for leaf in layout.leaves
    ]
    for leaf, array in zip(layout.leaves, arrays, strict=True):
        if leaf.discrete and ((array < leaf.low) | (array > leaf.high)).any():
            raise SpaceError(f"The policy's {leaf.label} is {array}, outside {layout.space}.")
    return layout.join(arrays)


class _Predicting:
    """Anything with SB3's `predict`."""

    def __init__(self, model: Any, layout: Layout, deterministic: bool) -> None:
        self._model, self._layout, self._deterministic = model, layout, deterministic
        self.memory = None
        names = list(inspect.signature(model.predict).parameters)
        takes_any = inspect.getfullargspec(model.predict).varkw is not None
        self._keywords = {*names, *(_PREDICTS_KEYWORDS if takes_any else ())}
        self._by_position = len(names) > 3 and names[3] == "deterministic"  # under any names

    def __call__(self, observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        known = dict(
            zip(_PREDICTS_KEYWORDS, (self.memory, starts, self._deterministic), strict=True)
        )
        known["action_masks"] = observed.action_mask
        leading = (known.pop("state"), known.pop("episode_start")) if self._by_position else ()
        keywords = {name: known[name] for name in known.keys() & self._keywords}
        result = self._model.predict(observed.observation, *leading, **keywords)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise SettingError(f"predict must return actions and a state, got {result!r:.60}.")
        action, self.memory = result
        return action, {}


class _Random:
    """Uniform over the legal actions."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self._layout = layout
        self._space: Space[Any] = copy.deepcopy(layout.space)
        self._space.seed(seed)

    def __call__(self, observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        action = _stacked(self._layout, [self._space.sample() for _ in starts])
        if observed.action_mask is None:
            return action, {}
        scores = np.where(
            observed.action_mask, self._space.np_random.random(observed.action_mask.shape), -1
        )
        each = iter(np.split(scores, np.cumsum(self._layout.options)[:-1], -1))
        for leaf, array in self._layout.pairs(action):
            if leaf.discrete:
                choices = np.stack([next(each).argmax(-1) for _ in range(leaf.size)], -1)
                array[...] = choices.reshape(array.shape) + leaf.low
        return action, {}


def pictures(envs: EnvBatch) -> Array:
    """One RGB frame of each environment."""
    frames = envs.render()
    if any(np.ndim(frame) != 3 for frame in frames):
        raise SettingError('Capturing frames needs an environment with render_mode="rgb_array".')
    return np.array(frames)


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

    def add(self, step: StepResult, at: int) -> list[int]:
        """Count a step. Returns the environments whose episodes are cut after it."""
        idle = step.idle
        self._lengths += self.wanted if idle is None else self.wanted & ~idle
        for episode in step.episodes:
            if self.wanted[episode.env]:
                self._count(episode, is_cut=False)
        cut = self._overlong(step)
        for env in cut:
            self._count(self._collector.finish(env, step.infos[env], at), is_cut=True)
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

    def _overlong(self, step: StepResult) -> list[int]:
        if self._horizon is not None:
            return list(np.flatnonzero(self._lengths >= self._horizon).tolist())
        long = np.flatnonzero(self._lengths > _REVIEWED - _WATCHED).tolist()
        if long and self._is_limited is None:
            self._is_limited = _has_time_limit(self._collector.envs)
        return [] if self._is_limited else [env for env in long if self._seems_endless(env, step)]

    def _seems_endless(self, env: int, step: StepResult) -> bool:
        length = self._lengths[env]
        if (until_review := -length % _REVIEWED) < _WATCHED:
            leaves = self._collector.envs.spaces.observation.split(step.next_observation)
            self._seen[env].add(hash(b"".join(leaf[env].tobytes() for leaf in leaves)))
        return not until_review and (len(self._seen.pop(env)) < _WATCHED / 2 or length >= LONGEST)


def _has_time_limit(envs: EnvBatch) -> bool:
    with contextlib.suppress(EnvError):  # they give no access to their attributes
        is_atari = envs.ask("has_wrapper_attr", "ale")  # its emulator has one
        return is_atari or any(
            envs.ask("has_wrapper_attr", name) and envs.ask("get_wrapper_attr", name) is not None
            for name in _TIME_LIMITS
        )
    return False
