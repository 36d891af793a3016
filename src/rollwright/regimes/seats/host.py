"""Seats in games that Python steps. The other player acts in all of them at once."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.games.pettingzoo import PLAYER_INFOS
from rollwright.envs.host.base import HostEnvs, Info, Options, Seen, Stepped
from rollwright.envs.values import Array, action_for_environment, check_finite, check_observation
from rollwright.experience.host_collector import Actor
from rollwright.maths.layout import Spaces
from rollwright.regimes.seats.results import SLOT, result_info
from rollwright.training.frozen import Frozen
from rollwright.training.playing import actor_for


class HostSeats(HostEnvs):
    """The place of player `side`; or with None, of either, by a coin at each game's start."""

    def __init__(self, joint: HostEnvs, side: int | None) -> None:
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

    def reset(self, seed: int | None, options: Options = None) -> Seen:
        if seed is not None:
            self._random, self._actors = np.random.default_rng(seed), {}
        return self._start(self.joint.reset(seed, options), np.ones(self.n_envs, bool))

    def step(self, actions: Any) -> Stepped:
        reply = action_for_environment(self.others_spaces.action, self._reply())
        stepped = self.joint.step(self._ordered((actions, reply)))
        others = np.array([info[OTHER_REWARD] for info in stepped.infos], float)
        rewards = self._ordered((stepped.reward, others))
        check_finite("the other player's reward", rewards[1])
        self._returns += np.stack(rewards, -1)
        return stepped._replace(
            next_observation=self._ordered(stepped.next_observation)[0],
            reward=rewards[0],
            infos=[self._info(env, info) for env, info in enumerate(stepped.infos)],
            raw_reward=stepped.raw_reward if self.side == 0 else None,
            seen=self._start(stepped.seen, stepped.terminated | stepped.truncated),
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

    def _start(self, seen: Seen, starts: Array) -> Seen:
        """Draw sides and opponents for the games that start, and share out what is seen."""
        self._starts = starts
        if count := np.count_nonzero(starts):
            self._returns[starts] = 0
            self.slots[starts] = self._random.choice(len(self._chances), count, p=self._chances)
            if self.side is None:
                self._is_second[starts] = self._random.random(count) < 0.5
        masks: Any = (None, None)
        if seen.action_mask is not None:
            parts = np.split(seen.action_mask, [self._first_options], -1)
            masks = self._ordered(tuple(part if part.size else None for part in parts))
        own, self._others_view = map(Seen, self._ordered(seen.observation), masks)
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


def _where(chosen: Array, these: Any, others: Any) -> Any:
    return jax.tree.map(
        lambda this, other: np.where(chosen.reshape(-1, *[1] * (np.ndim(other) - 1)), this, other),
        these,
        others,
    )
