"""A team's functions: each group of players acts and learns as one agent in more environments.

A group's rows are ordered by environment, and then by player.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from rollwright.envs.precision import without_low_bits
from rollwright.learners.base import Learner
from rollwright.maths.layout import Spaces
from rollwright.maths.trees import where_rows
from rollwright.replay.store import Contents
from rollwright.settings.agent import Normalization
from rollwright.team import CENTRAL, GLOBAL_STATE, OWN, PLAYER, PRESENT, STATUS, Team
from rollwright.training.functions import (
    ActingInput,
    AgentFunctions,
    Metrics,
    Policy,
    Row,
    Skeleton,
    State,
)
from rollwright.training.normalizer import Normalizer
from rollwright.transition import Decision, Transition

_MASKS = ("action_mask", "next_action_mask")
_OF_PLAYERS = "players:"
"""Begins the name of an extra that a group's policy has attached."""
_KEY_GAP = 0x9E3779B9  # between players' keys, in the high word: odd, unlike those of `branch`


class Group(NamedTuple):
    """Players that share weights."""

    name: str
    members: tuple[str, ...]
    places: list[int]
    """Among all the players."""
    spaces: Spaces
    """Of one member, as its networks see it."""
    options: list[slice]
    """Each member's part of the team's mask."""

    def rows(self, each: Sequence[PyTree], axis: int) -> PyTree:
        """The members' values together, where `axis` is that of the environments."""
        return jax.tree.map(lambda *arrays: _merged(jnp.stack(arrays, axis + 1), axis), *each)

    def repeated(self, shared: PyTree, axis: int) -> PyTree:
        """The same, for values that all members have."""
        return jax.tree.map(lambda array: jnp.repeat(array, len(self.members), axis), shared)

    def picked(self, by_player: Array) -> Array:
        """The same, from an array whose last axes are those of environments and players."""
        return self.rows([by_player[..., place] for place in self.places], by_player.ndim - 2)

    def apart(self, rows: PyTree) -> PyTree:
        """With a first axis of environments, and a second of members."""
        count = len(self.members)
        return jax.tree.map(lambda array: array.reshape(-1, count, *array.shape[1:]), rows)

    def observation(self, team: Team, seen: Mapping[str, Any], axis: int) -> dict[str, Any]:
        """The members' rows of a team's observations."""
        own = {OWN: self.rows([seen[player] for player in self.members], axis)}
        if team.player_ids:
            batch = seen[STATUS]["absent"].shape[:-1]
            ids = [jnp.full(batch, index, jnp.int32) for index in range(len(self.members))]
            own[PLAYER] = self.rows(ids, axis)
        if team.central_critic:
            views = tuple(seen[player] for player in team.players)
            own[CENTRAL] = self.repeated(seen.get(GLOBAL_STATE, views), axis)
        return own

    def mask(self, whole: Array | None, axis: int) -> Array | None:
        """Their rows of a team's masks."""
        if whole is None or not self.spaces.action.options:
            return None
        return self.rows([whole[..., part] for part in self.options], axis)


def _merged(array: Array, axis: int) -> Array:
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def groups_of(spaces: Spaces) -> list[Group]:
    """Those of a team with these spaces."""
    seen: Any = spaces.observation.space
    actions: Any = spaces.action.space
    team, start, options = seen.team, 0, {}
    for player in team.players:
        count = sum(Spaces.of(seen[player], actions[player]).action.options)
        options[player], start = slice(start, start + count), start + count
    return [
        Group(
            name,
            members,
            team.places(members),
            Spaces.of(seen.of_group(members), actions[members[0]]),
            [options[player] for player in members],
        )
        for name, members in team.groups
    ]


def initialised(
    spaces: Spaces, init: Callable[[Space[Any], Space[Any], PRNGKeyArray], Any], key: PRNGKeyArray
) -> dict[str, Any]:
    """What a learner's or a reward's `init` gives for each group."""
    return {
        name: init(seen.space, actions.space, jax.random.fold_in(key, index))
        for index, (name, _, _, (seen, actions), _) in enumerate(groups_of(spaces))
    }


class TeamNormalizer(Normalizer):
    """Each group has statistics of its own, from the steps of all its members."""

    groups: dict[str, Normalizer] = eqx.field(default_factory=dict)

    @classmethod
    def for_team(cls, spaces: Spaces, settings: Normalization) -> "TeamNormalizer":
        """A normaliser that has seen nothing."""
        layout = spaces.observation
        groups = {g.name: Normalizer.of(g.spaces.observation, settings) for g in groups_of(spaces)}
        return cls((None,) * len(layout.leaves), None, layout, settings, groups=groups)

    def no_rounding(self) -> Any:
        return {name: each.no_rounding() for name, each in self.groups.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeamFunctions(AgentFunctions):
    """The networks, the learner's state and any reward's are dictionaries by group."""

    team: Team

    @functools.cached_property
    def _groups(self) -> list[tuple[Group, AgentFunctions]]:
        def functions(group: Group) -> AgentFunctions:
            own = tuple(part[group.name] for part in self.skeleton.value)
            of_reward = (self.shaping.skeleton.value or {}).get(group.name)
            shaping = dataclasses.replace(self.shaping, skeleton=Skeleton.split(of_reward)[1])
            skeleton, is_frozen = Skeleton.split(own)[1], self.is_normalizer_frozen
            return AgentFunctions(
                self.learner, skeleton, group.spaces, shaping, self.size, is_frozen
            )

        return [(group, functions(group)) for group in groups_of(self.spaces)]

    def for_acting(self) -> "TeamFunctions":
        return TeamFunctions(**vars(super().for_acting()), team=self.team)

    # Acting

    def blank_memory(self, row: Row, policy: Policy, n_envs: int) -> PyTree:
        memories = {
            group.name: group.apart(
                own.blank_memory(row, _policy_of(group, policy), n_envs * len(group.members))
            )
            for group, own in self._groups
        }
        return memories if jax.tree.leaves(memories) else None

    def decide(
        self,
        row: Row,
        policy: Policy,
        given: ActingInput,
        base_keys: UInt32[Array, "2 envs 2"],
        *,
        deterministic: bool = False,
    ) -> Decision:
        actions, memories, extras = {}, {}, dict[str, Any]()
        for group, own in self._groups:
            theirs, memory = _policy_of(group, policy), (given.memory or {}).get(group.name)
            seen = given._replace(
                observation=group.observation(self.team, given.observation, 0),
                action_mask=group.mask(given.action_mask, 0),
                memory=jax.tree.map(lambda array: _merged(array, 0), memory),
            )
            gaps = np.array([[place * _KEY_GAP % 2**32, 0] for place in group.places], np.uint32)
            keys = group.rows([base_keys + gap for gap in gaps], 1)
            action, memory, attached = own.decide(
                row, theirs, seen, keys, deterministic=deterministic
            )
            absent = group.picked(given.observation[STATUS]["absent"]) > 0
            memory = where_rows(absent, own.blank_memory(row, theirs, absent.shape[0]), memory)
            action, memories[group.name], attached = group.apart((action, memory, attached))
            for index, player in enumerate(group.members):
                actions[player] = jax.tree.map(lambda array, index=index: array[:, index], action)
            extras |= {f"{_OF_PLAYERS}{group.name}:{name}": attached[name] for name in attached}
        return Decision(actions, None if given.memory is None else memories, extras)

    # Learning

    def _learn(
        self,
        learner: Learner,
        row: Row,
        state: State,
        replay: Contents | None,
        rollout: Transition,
        key: PRNGKeyArray,
    ) -> tuple[State, Contents | None, Metrics]:
        states: dict[str, State] = {}
        metrics: Metrics = {}
        returns, rounding = state.returns, dict[str, Any](state.rounding)  # type: ignore[arg-type]
        for index, (group, own) in enumerate(self._groups):
            name, steps = group.name, self._steps_of(group, rollout)
            carried = group.picked(returns), None, rounding[name], (state.reward or {}).get(name)
            before = State(_policy_of(group, state.policy), state.learner[name], *carried)
            states[name], _, reported = own._learn(
                learner, row, before, None, steps, jax.random.fold_in(key, index)
            )
            returns = returns.at[:, np.array(group.places)].set(group.apart(states[name].returns))
            metrics |= reported if len(self._groups) == 1 else _under(name, reported)

        def gathered(part: Callable[[State], Any]) -> Any:
            return {name: part(each) for name, each in states.items()}

        groups = gathered(lambda each: each.policy.normalizer)
        normalizer = dataclasses.replace(state.policy.normalizer, groups=groups)  # type: ignore[call-arg]
        state = State(
            Policy(gathered(lambda each: each.policy.networks), normalizer),
            gathered(lambda each: each.learner),
            returns,
            None,
            gathered(lambda each: each.rounding),
            state.reward and gathered(lambda each: each.reward),
        )
        return state, replay, metrics

    def _steps_of(self, group: Group, rollout: Transition) -> Transition:
        """Its members' rollout. While one is absent, each of its rows is an empty episode."""
        present, after = (
            rollout.observation[STATUS]["absent"] == 0,
            rollout.next_observation[STATUS],
        )
        # What a callback or a wrapper has added to the team's reward is shared out.
        added = (rollout.reward - after["rewards"].sum(-1)) / jnp.maximum(present.sum(-1), 1)
        reward = jnp.where(present, after["rewards"] + added[..., None], 0.0)
        terminated = ~present | (after["terminated"] > 0) | rollout.terminated[..., None]
        truncated = ~terminated & ((after["absent"] > 0) | rollout.truncated[..., None])
        extras, own = {PRESENT: group.picked(present)}, f"{_OF_PLAYERS}{group.name}:"
        for name, array in without_low_bits(rollout.extras).items():
            if name.startswith(own):
                extras[name.removeprefix(own)] = _merged(array, 1)
            elif name in _MASKS:
                extras |= {} if (mask := group.mask(array, 1)) is None else {name: mask}
            elif name.startswith(_OF_PLAYERS):
                continue
            elif array.shape[2:3] == (len(self.team.players),):  # an info with an entry for each
                extras[name] = group.rows([array[:, :, place] for place in group.places], 1)
            else:
                extras[name] = group.repeated(array, 1)
        return Transition(
            group.observation(self.team, rollout.observation, 1),
            group.rows([rollout.action[player] for player in group.members], 1),
            group.picked(reward),
            group.observation(self.team, rollout.next_observation, 1),
            group.picked(terminated),
            group.picked(truncated),
            extras,
        )


def _policy_of(group: Group, policy: Any) -> Policy:
    return Policy(policy.networks[group.name], policy.normalizer.groups[group.name])


def _under(group: str, metrics: Metrics) -> Metrics:
    """Logged as `train/GROUP/NAME`. The count of updates is the last group's."""

    def named(name: str) -> str:
        section, _, own = name.rpartition("/")
        return name if name == "n_updates" else f"{section or 'train'}/{group}/{own}"

    return {named(name): value for name, value in metrics.items()}
