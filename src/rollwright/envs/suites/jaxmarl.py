"""JaxMARL's environments as compiled games."""

import io
import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray
from PIL import Image, ImageDraw

from rollwright.envs.compiled import Outcome
from rollwright.envs.games.compiled import CompiledGame
from rollwright.envs.suites.common import (
    NO_LIMIT,
    Importer,
    boxes_like,
    layers,
    numbers_in,
    raw,
    shapes_from,
    to_gymnasium,
    with_attribute,
)
from rollwright.errors import SpaceError

_SIDE = 400  # of a picture of particles, in pixels
_REACH = 1.5  # how far from its centre it sees


class JaxMARL(CompiledGame):
    """It calls `step_env`, which never resets. The state is JaxMARL's, with the observations.

    A unit that has died stays among the players, since it still shares its team's reward.
    """

    def __init__(self, env: Any) -> None:
        if any(kind.__name__ == "JaxMARLWrapper" for kind in type(env).__mro__):
            raise SpaceError(
                f"JaxMARL's wrappers ({type(env).__name__}) cannot be used, since they wrap the "
                "step that resets. Pass the bare environment: MAPPO logs by itself."
            )
        self.env, self.players = env, tuple(env.agents)
        self.metadata = {"name": type(env).__name__, "render_fps": 10}
        _, seen = shapes_from(self.initial)
        if not isinstance(seen, Mapping):
            raise SpaceError(f"{type(env).__name__} gives no dictionary of observations by player.")
        self.observation_space = {player: boxes_like(seen[player]) for player in self.players}
        self.action_space = {each: to_gymnasium(env.action_space(each)) for each in self.players}

    def initial(self, key: PRNGKeyArray) -> Any:
        observations, state = self.env.reset(raw(key))
        return state, observations

    def advance(self, state: Any, actions: tuple[Any, ...], key: PRNGKeyArray) -> Outcome:
        given = raw(key), state[0], dict(zip(self.players, actions, strict=True))
        observations, after, rewards, dones, info = self.env.step_env(*given)
        is_over = has_ended = dones["__all__"]
        if any("max_steps" in vars(layer) for layer in layers(self.env, "_env")):
            endless = with_attribute(self.env, "_env", "max_steps", NO_LIMIT)
            is_over = endless.step_env(*given)[3]["__all__"]
        elif type(self.env).__name__ == "CoinGame":  # which nothing but its own limit ends
            is_over = jnp.array(False)
        earned = jnp.stack([jnp.reshape(rewards[player], ()) for player in self.players])
        ends = has_ended & is_over, has_ended & ~is_over
        return Outcome((after, observations), earned, *ends, numbers_in(info))

    def observe(self, state: Any, player: str) -> Any:
        return state[1][player]

    def global_state(self, state: Any) -> Any:
        return state[1].get("world_state")

    def legal_actions(self, state: Any, player: str) -> Array | None:
        if isinstance(self.action_space[player], spaces.Box):
            return None
        method = getattr(self.env, "get_legal_moves", self.env.get_avail_actions)
        try:
            return jnp.asarray(method(state[0])[player], bool)
        except NotImplementedError:
            return None

    def draw(self, state: Any) -> Any:
        if not hasattr(state[0], "p_pos"):
            return super().draw(state)
        picture = Image.new("RGB", (_SIDE, _SIDE), "white")
        pen, scale = ImageDraw.Draw(picture), _SIDE / (2 * _REACH)
        particles = zip(state[0].p_pos, np.asarray(self.env.rad), self.env.colour, strict=True)
        for position, radius, colour in particles:
            centre = (_REACH + position * (1, -1)) * scale
            corners = *(centre - radius * scale), *(centre + radius * scale)
            pen.ellipse(corners, fill=tuple(map(int, colour)), outline="black")
        return np.array(picture)


adapt = JaxMARL


def load(importer: Importer) -> None:
    """Its import prints, and points the streams back at the process's own, even in a notebook."""
    streams = {name: getattr(sys, name) for name in ("stdout", "__stdout__", "stderr")}
    vars(sys).update(stdout=io.StringIO(), __stdout__=io.StringIO())
    try:
        importer("jaxmarl")
    finally:
        vars(sys).update(streams)


def names() -> list[str]:
    from jaxmarl.registration import registered_envs

    return list(registered_envs)


def make(name: str, **env_kwargs: Any) -> JaxMARL:
    import jaxmarl

    if isinstance(env_kwargs.get("scenario"), str):
        from jaxmarl.environments.smax import map_name_to_scenario

        env_kwargs["scenario"] = map_name_to_scenario(env_kwargs["scenario"])
    return JaxMARL(jaxmarl.make(name, **env_kwargs))
