"""A seat: one side of a game as an ordinary environment, with the other player inside."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.base import LOGGED, EnvBatch, Info, Observed, Options, StepResult
from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.games.joint import PLAYER_INFOS
from rollwright.envs.opening import EnvSpec, open_envs
from rollwright.envs.values import action_for_environment, check_finite, check_observation
from rollwright.envs.vmap import as_given, as_seen
from rollwright.errors import SettingError
from rollwright.evaluation.playing import actor_for, behind_view, is_agent
from rollwright.maths.layout import Layout, Spaces, is_bounded
from rollwright.maths.randomness import branch
from rollwright.maths.trees import where
from rollwright.training.frozen import Frozen, Player
from rollwright.training.host.collector import Actor

SLOT = "opponent_slot"


def result_info(own: Any, other: Any) -> dict[str, Any]:
    """From both players' returns. Where they sum to zero, the score difference is one's own."""
    lead = (own - other) / 2
    results = {"win": lead > 0, "draw": lead == 0, "loss": lead < 0, "score_difference": lead}
    return {LOGGED + name: value for name, value in results.items()}


class _Scripted(Player):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def act(self, observation: Any, mask: Any, memory: None, key: PRNGKeyArray) -> tuple[Any, None]:
        return self.function(observation), None


class _Random(Player):
    """Uniform over the legal actions; normal where a Box has no bounds."""

    def __init__(self, actions: Layout) -> None:
        self.actions = actions

    def act(self, observation: Any, mask: Any, memory: None, key: PRNGKeyArray) -> tuple[Any, None]:
        layout, arrays = self.actions, []
        scores = jax.random.uniform(key, (sum(layout.options),))
        scores = scores if mask is None else jnp.where(mask, scores, -1)
        each = iter(jnp.split(scores, np.cumsum(layout.options, dtype=int)[:-1]))
        for index, leaf in enumerate(layout.leaves):
            if leaf.discrete:
                choices = jnp.stack([next(each).argmax() for _ in range(leaf.size)])
                arrays.append(choices.reshape(leaf.shape) + leaf.low.astype(np.int32))
            elif is_bounded(leaf.low, leaf.high).all():
                share = jax.random.uniform(branch(key, index), leaf.shape)
                arrays.append(leaf.low + share * (leaf.high - leaf.low))
            else:
                arrays.append(jax.random.normal(branch(key, index), leaf.shape))
        return layout.join(arrays), None


def compiled_player(policy: Any, spaces: Spaces) -> Player | None:
    """The policy as a `Player`, or None if only Python can run it."""
    if isinstance(policy, Player):
        return policy
    if isinstance(policy, str):
        return _Random(spaces.action)
    is_script = not hasattr(policy, "predict") and _is_jax(policy, spaces.observation)
    return _Scripted(policy) if is_script else None


def _is_jax(function: Callable[[Any], Any], observations: Layout) -> bool:
    """Whether JAX computes its result from the observation.

    A function that draws from NumPy's generator would compile too, but to a constant.
    """
    found: list[bool] = []

    def probe(observation: Any) -> None:
        leaves = jax.tree.leaves(function(observation))
        found.extend(getattr(leaf, "batch_dim", None) is not None for leaf in leaves)

    shapes = (
        jax.ShapeDtypeStruct((1, *leaf.shape), leaf.stored_dtype) for leaf in observations.leaves
    )
    try:
        jax.eval_shape(jax.vmap(probe), observations.join(shapes))
    except Exception:  # noqa: BLE001 - if it is truly at fault, it will fail again in Python
        return False
    return bool(found) and all(found)


_OTHERS_KEYS = 2**12  # far from any branch that the game takes


class Sitting(NamedTuple):
    game: Any
    is_second: Bool[Array, ""]
    slot: Int[Array, ""]
    """Of the player that this game is against."""
    memory: Any
    returns: Float[Array, "2"]


class CompiledSeat(CompiledEnv):
    """The place of player `side`; or with None, of either, by a coin at each game's start."""

    max_episode_steps: Any = Forwarded("joint")

    def __init__(self, joint: CompiledEnv, side: int | None) -> None:
        super().__init__()
        self.joint, self.side = joint, side
        self.metadata = joint.metadata
        observations: Any = joint.observation_space
        actions: Any = joint.action_space
        self.observation_space, self.action_space = observations[side or 0], actions[side or 0]
        other = 1 - (side or 0)
        self.others_spaces = Spaces.of(observations[other], actions[other])
        self.first_options = sum(Spaces.of(observations[0], actions[0]).action.options)

    def seat(self, players: Sequence[Player], chances: Sequence[float]) -> None:
        """Each new game draws one of these players, who differ in their arrays alone."""
        self.player, self.chances = players[0], jax.device_put(np.array(chances, np.float32))
        self.bench = None
        if len(players) > 1:
            each = [player._variables() for player in players]
            self.bench = jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *each))

    def initial(self, key: PRNGKeyArray, **options: Any) -> Sitting:
        keys = jax.random.split(key, 3)
        is_second = (
            jax.random.bernoulli(keys[0]) if self.side is None else jnp.array(self.side == 1)
        )
        slot = jax.random.categorical(keys[1], jnp.log(self.chances))
        game = self.joint.initial(keys[2], **options)
        return Sitting(game, is_second, slot, self.player.blank_memory(), jnp.zeros(2))

    def advance(self, state: Sitting, action: Any, key: PRNGKeyArray) -> Outcome:
        spaces = self.others_spaces
        view = as_seen(spaces.observation, self._ordered(state, self.joint.observe(state.game))[1])
        situation = (view, self._masks(state)[1], state.memory, branch(key, _OTHERS_KEYS))
        if self.bench is None:
            reply, memory = self.player.act(*situation)
        else:  # one batched pass costs less than gathering each game's own parameters
            replies = jax.vmap(lambda arrays: self.player._given(arrays).act(*situation))(
                self.bench
            )
            reply, memory = jax.tree.map(lambda each: each[state.slot], replies)
        actions = self._ordered(state, (action, as_given(spaces.action, reply)))

        outcome = self.joint.advance(state.game, actions, key)
        info = dict(outcome.info)
        rewards = self._ordered(state, (outcome.reward, info.pop(OTHER_REWARD)))
        returns = state.returns + jnp.array(rewards).ravel()
        if self.side is None:
            info |= {**result_info(*returns), SLOT: state.slot}
        after = state._replace(game=outcome.state, memory=memory, returns=returns)
        return outcome._replace(state=after, reward=rewards[0], info=info)

    def observe(self, state: Sitting) -> Any:
        return self._ordered(state, self.joint.observe(state.game))[0]

    def legal_actions(self, state: Sitting) -> Array | None:
        return self._masks(state)[0]

    def draw(self, state: Sitting) -> Any:
        return self.joint.draw(state.game)

    @property
    def compute_reward(self) -> Any:
        """For hindsight. Like the next, it exists only if the game or the environment has it."""
        return self._played.compute_reward

    @property
    def compute_terminated(self) -> Any:
        return self._played.compute_terminated

    @property
    def _played(self) -> Any:
        held = vars(self.joint)
        return held.get("game", held.get("env"))

    def _masks(self, state: Sitting) -> tuple[Any, Any]:
        if (both := self.joint.legal_actions(state.game)) is None:
            return None, None
        parts = jnp.split(jnp.asarray(both, bool).ravel(), [self.first_options])
        return self._ordered(state, tuple(part if len(part) else None for part in parts))

    def _ordered(self, state: Sitting, pair: tuple[Any, ...]) -> tuple[Any, ...]:
        """From the players' order to ours and the other's, or back."""
        if self.side is None:
            return where(state.is_second, pair[::-1], pair)
        return pair[::-1] if self.side else pair


class HostSeats(EnvBatch):
    """The place of player `side`; or with None, of either, by a coin at each game's start."""

    def __init__(self, joint: EnvBatch, side: int | None) -> None:
        self.joint, self.side, self.n_envs = joint, side, joint.n_envs
        self.backend = "subprocess" if joint.backend == "subprocess" else "gymnasium"
        observations, actions = (layout.space for layout in joint.spaces)
        pair = [Spaces.of(observations[player], actions[player]) for player in (0, 1)]  # type: ignore[index]
        self.spaces, self.others_spaces = pair[::-1] if side else pair
        self.slots = np.zeros(self.n_envs, int)
        self._first_options = sum(pair[0].action.options)
        self._is_second = np.full(self.n_envs, side == 1)
        self._returns = np.zeros((self.n_envs, 2))
        self._random = np.random.default_rng()
        self._actors: dict[int, Actor] = {}
        self._players: Sequence[Any] = ()

    def seat(self, players: Sequence[Any], chances: Sequence[float]) -> None:
        """Each new game draws one of these players, which are any policies."""
        earlier: Any = self._players
        self._players, self._chances = players, chances
        for slot, actor in self._actors.items():
            if (
                isinstance(players[slot], Frozen)
                and players[slot].policy is not earlier[slot].policy
            ):
                self._actors[slot] = self._actor(slot, actor)

    def _actor(self, slot: int, earlier: Any = None) -> Actor:
        player = self._players[slot]
        seed = int(self._random.integers(2**30))
        actor: Any = actor_for(player, self.others_spaces, self.n_envs, seed, deterministic=False)
        if earlier is not None:
            actor.memory = earlier.memory  # its games go on
        return actor

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        if seed is not None:
            self._random, self._actors = np.random.default_rng(seed), {}
        return self._start(self.joint.reset(seed, options), np.ones(self.n_envs, bool))

    def step(self, actions: Any) -> StepResult:
        reply = action_for_environment(self.others_spaces.action, self._reply())
        result = self.joint.step(self._ordered((actions, reply)))
        others = np.array([info[OTHER_REWARD] for info in result.infos], float)
        rewards = self._ordered((result.reward, others))
        check_finite("the other player's reward", rewards[1])
        self._returns += np.stack(rewards, -1)
        return result._replace(
            next_observation=self._ordered(result.next_observation)[0],
            reward=rewards[0],
            infos=[self._info(env, info) for env, info in enumerate(result.infos)],
            raw_reward=result.raw_reward if self.side == 0 else None,
            observed=self._start(result.observed, result.terminated | result.truncated),
        )

    def _reply(self) -> Any:
        check_observation(self.others_spaces.observation, self._others_view.observation)
        reply = None
        for slot in np.unique(self.slots).tolist():
            if slot not in self._actors:
                self._actors[slot] = self._actor(slot)
            action, _ = self._actors[slot](self._others_view, self._starts)
            reply = action if reply is None else _where(self.slots == slot, action, reply)
        return reply

    def _start(self, observed: Observed, starts: np.ndarray) -> Observed:
        """Draw sides and opponents for the games that start, and share out what is seen."""
        self._starts = starts
        if count := np.count_nonzero(starts):
            self._returns[starts] = 0
            self.slots[starts] = self._random.choice(len(self._chances), count, p=self._chances)
            if self.side is None:
                self._is_second[starts] = self._random.random(count) < 0.5
        masks: Any = (None, None)
        if observed.action_mask is not None:
            parts = np.split(observed.action_mask, [self._first_options], -1)
            masks = self._ordered(tuple(part if part.size else None for part in parts))
        own, self._others_view = map(Observed, self._ordered(observed.observation), masks)
        return own

    def _info(self, env: int, joint: Info) -> Info:
        side = int(self._is_second[env])
        info = copy.copy(joint[PLAYER_INFOS][side]) if PLAYER_INFOS in joint else dict(joint)
        of_first = ("action_mask",) if self.side == 0 else ("action_mask", "episode")
        for name in (OTHER_REWARD, *of_first):
            info.pop(name, None)
        if (both := joint.get("action_mask")) is not None:
            own = np.split(np.ravel(both), [self._first_options])[side]
            info |= {"action_mask": own} if own.size else {}
        if self.side is None:
            info |= {**result_info(*self._returns[env]), SLOT: self.slots[env]}
        return info

    def _ordered(self, pair: tuple[Any, ...]) -> tuple[Any, ...]:
        """From the players' order to ours and the other's, or back."""
        if self.side is None:
            return _where(self._is_second, pair[::-1], pair)
        return pair[::-1] if self.side else pair

    def render(self) -> Sequence[Any]:
        return self.joint.render()

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        return self.joint.call(name, indices, *args, **kwargs)

    def sources(self) -> Sequence[Any]:
        return [getattr(source, "game", source) for source in self.joint.sources()]

    def close(self) -> None:
        self.joint.close()


def _where(chosen: np.ndarray, these: Any, others: Any) -> Any:
    return jax.tree.map(
        lambda this, other: np.where(chosen.reshape(-1, *[1] * (np.ndim(other) - 1)), this, other),
        these,
        others,
    )


@dataclasses.dataclass(frozen=True)
class Seating(EnvSpec):
    """A joint environment or its factory, the learner's side, and the other side's policies.

    With no policies yet, they must be agents' copies, and `seat` brings them in later.
    """

    env: Any
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)
    side: int | None
    others: Sequence[Any] = ()

    @property
    def is_compiled(self) -> bool:
        if not isinstance(self.env, CompiledEnv):
            return False
        spaces = CompiledSeat(self.env, self.side).others_spaces
        return all(compiled_player(other, spaces) for other in self.others)

    def open(self, n_envs: int | None, backend: str) -> EnvBatch:
        envs: EnvBatch
        if self.is_compiled and backend in ("auto", "compiled"):
            envs = CompiledVecEnv(CompiledSeat(self.env, self.side), n_envs or 1, inseparable=True)
        elif backend in ("compiled", "envpool"):
            raise SettingError(
                f"backend={backend!r} cannot run this: Python must step the environment, or the "
                'other player. Use backend="auto".'
            )
        else:
            envs = HostSeats(open_envs(self.env, n_envs, backend), self.side)
        if self.others:
            seat(envs, self.others)
        return envs


def as_other(policy: Any, *, deterministic: bool = False) -> Any:
    """A policy as `seat` takes it: an agent is copied, so that it stays as it is now."""
    policy = behind_view(policy)
    return policy.freeze(deterministic=deterministic) if is_agent(policy) else policy


def seat(envs: Any, others: Sequence[Any], chances: Sequence[float] | None = None) -> None:
    """Put these policies in the slots of open seats. New games draw one by its chance."""
    seats: Any = envs.env if isinstance(envs, CompiledVecEnv) else envs
    spaces = seats.others_spaces
    for other in others:
        if isinstance(other, Frozen):
            spaces.require(other.functions.spaces, "other player", "game")
    if isinstance(seats, CompiledSeat):
        others = [compiled_player(other, spaces) for other in others]
    seats.seat(others, chances or [1 / len(others)] * len(others))
