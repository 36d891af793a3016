"""The actions of a level: the game's own, or options that run down to them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from rollwright.envs.rules import Rules
from rollwright.maths.randomness import branch
from rollwright.skills.options.aims import Aim
from rollwright.skills.options.subjects import Past
from rollwright.training.frozen import Player


class Running(NamedTuple):
    """The option under way, and what is under way below it."""

    goal: Array
    held_for: Int[Array, ""]
    """Frames for which it still cannot be changed."""
    memory: Any
    below: Any


class Primitives(Rules):
    """The game's actions, counted from 0."""

    def __init__(self, actions: Any) -> None:
        self.space: Any = spaces.Discrete(actions.n)
        self.start = int(actions.start)

    def blank(self) -> Any:
        return None

    def legal(self, running: Any) -> Array | None:
        return None

    def act(self, past: Past, running: Any, choice: Array, key: PRNGKeyArray) -> tuple[Array, Any]:
        return choice + self.start, None

    def settle(self, past: Past, running: Any) -> Any:
        return None


class Options(Rules):
    """The frozen options of one edge. With `holds`, one that is chosen runs until its reward."""

    def __init__(self, aim: Aim, player: Player, below: "Controls", *, holds: bool) -> None:
        self.aim, self.player, self.below, self.holds = aim, player, below, holds
        self.space = aim.space

    def blank(self) -> Running:
        """At the start of an episode."""
        kind = jnp.int32 if isinstance(self.space, spaces.Discrete) else jnp.float32
        goal = jnp.zeros(self.space.shape, kind)
        return Running(goal, jnp.int32(0), self.player.blank_memory(), self.below.blank())

    def legal(self, running: Running) -> Array | None:
        """A held option is the only legal one, so that a learner gets no credit for choosing it."""
        if not (self.holds and isinstance(self.space, spaces.Discrete)):
            return None
        return (running.held_for == 0) | (np.arange(int(self.space.n)) == running.goal)

    def act(
        self, past: Past, running: Running, choice: Array, key: PRNGKeyArray
    ) -> tuple[Array, Running]:
        """The primitive action that this choice comes to."""
        is_held = running.held_for > 0
        goal = jnp.where(is_held, running.goal, choice).astype(running.goal.dtype)
        seen, legal = self.aim.observe(past, goal), self.below.legal(running.below)
        lower, memory = self.player.act(seen, legal, running.memory, key)
        action, below = self.below.act(past, running.below, lower, branch(key, 16))
        held_for = jnp.where(is_held, running.held_for, self.aim.patience * self.holds)
        return action, Running(goal, held_for, memory, below)

    def settle(self, past: Past, running: Running) -> Running:
        """Release whatever the latest frame has rewarded, or has used up."""
        if self.holds:
            is_met = self.aim.judge(past, running.goal).met[self.aim.option(running.goal)]
            running = running._replace(held_for=jnp.where(is_met, 0, running.held_for - 1))
        return running._replace(below=self.below.settle(past, running.below))


Controls = Primitives | Options
