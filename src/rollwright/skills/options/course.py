"""A level without its game: pure functions that both kinds of level share with `predict`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from rollwright.envs.compiled import Outcome
from rollwright.envs.traceable import Traceable
from rollwright.maths.randomness import branch
from rollwright.skills.options.aims import Aim, Features, Past, Task, at_random
from rollwright.skills.scene import Scene
from rollwright.training.frozen import Player


class Running(NamedTuple):
    """The option under way, and what is under way below it."""

    goal: Array
    held_for: Int[Array, ""]
    """Frames for which it still cannot be changed."""
    memory: Any
    below: Any


class Primitives(Traceable):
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


class Options(Traceable):
    """The frozen options of one edge. With `holds`, one that is chosen runs until its reward.

    Any `triggers` are actions of the game, which are further choices after the options.
    """

    def __init__(
        self, aim: Aim, player: Player, below: "Controls", triggers: tuple[int, ...], *, holds: bool
    ) -> None:
        self.aim, self.player, self.below, self.holds = aim, player, below, holds
        self.triggers = triggers
        self.space = spaces.Discrete(aim.space.n + len(triggers)) if triggers else aim.space

    def blank(self) -> Running:
        """At the start of an episode."""
        kind = jnp.int32 if isinstance(self.space, spaces.Discrete) else jnp.float32
        goal = jnp.zeros(self.space.shape, kind)
        return Running(goal, jnp.int32(0), self.player.blank_memory(), self.below.blank())

    def legal(self, running: Running) -> Array | None:
        """A held option is the only legal one, so that a learner gets no credit for choosing it."""
        if not (self.holds and isinstance(self.space, spaces.Discrete)):
            return None
        return (running.held_for <= 0) | (np.arange(int(self.space.n)) == running.goal)

    def act(
        self, past: Past, running: Running, choice: Array, key: PRNGKeyArray
    ) -> tuple[Array, Running]:
        """The primitive action that this choice comes to."""
        is_held = running.held_for > 0
        goal = jnp.where(is_held, running.goal, choice).astype(running.goal.dtype)
        choice, goal = goal, jnp.minimum(goal, self.aim.space.n - 1) if self.triggers else goal
        seen, legal = self.aim.observe(past, goal), self.below.legal(running.below)
        lower, memory = self.player.act(seen, legal, running.memory, key)
        action, below = self.below.act(past, running.below, lower, branch(key, 16))
        held_for = jnp.where(is_held, running.held_for, self.aim.patience * self.holds)
        for index, trigger in enumerate(self.triggers):
            is_chosen = choice == self.aim.space.n + index
            action, held_for = jnp.where(is_chosen, trigger, action), held_for * ~is_chosen
        return action, Running(goal, held_for, memory, below)

    def settle(self, past: Past, running: Running) -> Running:
        """Release whatever the latest frame has rewarded, or has used up."""
        if self.holds:
            is_met = self.aim.judge(past, running.goal).met[self.aim.option(running.goal)]
            running = running._replace(held_for=jnp.where(is_met, 0, running.held_for - 1))
        return running._replace(below=self.below.settle(past, running.below))


Controls = Primitives | Options


class Progress(NamedTuple):
    past: Past
    running: Any
    goal: Array


class Course(Traceable):
    """What is wanted, and the controls to reach it with. A `horizon` of 0 cuts no episode."""

    def __init__(self, scene: Scene, aim: Aim, controls: Controls, horizon: int = 0) -> None:
        self.scene, self.aim, self.controls = scene, aim, controls
        self.horizon = jax.device_put(np.int32(horizon))

    def observation_space(self) -> spaces.Dict:
        frame = jax.ShapeDtypeStruct((sum(self.scene.counts), 3), jnp.float32)
        shapes = jax.eval_shape(lambda it: self.observe(self.begin(it, jax.random.key(0))), frame)
        return spaces.Dict({k: spaces.Box(-np.inf, np.inf, v.shape) for k, v in shapes.items()})

    def begin(self, frame: Array, key: PRNGKeyArray) -> Progress:
        return Progress(Past.begun(frame), self.controls.blank(), at_random(self.aim.space, key))

    def observe(self, progress: Progress) -> Features:
        return self.aim.observe(progress.past, progress.goal)

    def legal(self, progress: Progress) -> Array | None:
        return self.controls.legal(progress.running)

    def act(self, progress: Progress, choice: Array, key: PRNGKeyArray) -> tuple[Array, Progress]:
        """The primitive action."""
        action, running = self.controls.act(progress.past, progress.running, choice, key)
        return action, Progress(progress.past.taking(action), running, progress.goal)

    def follow(self, progress: Progress, frame: Array, key: PRNGKeyArray) -> Outcome:
        """Take in the frame that the action led to, and now and then draw another goal."""
        aim, past = self.aim, progress.past.then(frame)
        verdict, option = aim.judge(past, progress.goal), aim.option(progress.goal)
        is_over = jax.random.uniform(key) * aim.patience < 1
        is_over |= aim.ends_when_met & verdict.met[option]
        goal = jnp.where(is_over, at_random(aim.space, branch(key, 1)), progress.goal)
        after = Progress(past, self.controls.settle(past, progress.running), goal)
        info = {"option": option, "met": verdict.met, "occurred": verdict.occurred}
        return Outcome(after, verdict.reward, truncated=past.age == self.horizon, info=info)

    def with_game(self, own: Any, game: Any) -> Outcome:
        """Nothing of the game's step gets through but its end; and for the task, what it scored."""
        own = own._replace(truncated=own.truncated | game.truncated)
        if not isinstance(self.aim, Task):  # a true end would be a way out of an option's costs
            return own._replace(truncated=own.truncated | game.terminated)
        scored = {key: value for key, value in game.info.items() if key == "is_success"}
        return own._replace(reward=game.reward, terminated=game.terminated, info=scored)
