"""A seat in a compiled game. The other player's parameters change without compiling again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.copies import as_given, as_seen
from rollwright.envs.games import OTHER_REWARD
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import branch
from rollwright.maths.trees import where
from rollwright.regimes.seats.results import SLOT, result_info
from rollwright.training.frozen import Player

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
