"""`predict(deterministic=True)` as one pure function of named arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from rollwright.agents.agent import Agent
from rollwright.agents.policy import unread_keys
from rollwright.envs.normalizers import normalized
from rollwright.envs.trials import feedback
from rollwright.errors import SpaceError
from rollwright.maths.layout import Layout, Leaf
from rollwright.maths.trees import where_rows
from rollwright.regimes.rl2 import RL2

Named = dict[str, Any]


def names(layout: Layout) -> list[str]:
    """What each leaf is called in the file: `observation`, `observation.goal`, `action.0`."""
    found = [".".join(map(str, (layout.role, *leaf.path))) for leaf in layout.leaves]
    if twice := [name for name in found if found.count(name) > 1]:
        raise SpaceError(f"Cannot export {layout.space}: two parts would be called {twice[0]}.")
    return found


class Acting:
    """Whatever a policy remembers travels as one vector, from `next_state` to `state`.

    For RL² that includes its last action, and the last `reward` and `done` flag are inputs too.
    """

    def __init__(self, model: Agent) -> None:
        self.observations, self.actions = model.spaces
        self.takes_feedback = isinstance(model, RL2)
        self.scaling = model.inputs.scaling(self.observations)
        self._act, blank = model.deterministic_policy()
        self._blank, self._unravel = ravel_pytree(blank)
        self.state_size = self._blank.size
        if self.takes_feedback:
            self.observations = Layout(model.observation_space["observation"], "observation")
            self.state_size += model.observation_space["feedback"].shape[0] - 2
        self.hidden = unread_keys(model.get_learner(), model.spaces)
        """Keys that the file does not take."""

    @property
    def input_names(self) -> list[str]:
        """Those of the observation's leaves that the file takes."""
        pairs = zip(names(self.observations), self.observations.leaves, strict=True)
        return [name for name, leaf in pairs if not leaf.lies_under(self.hidden)]

    def observation(self, inputs: Mapping[str, Any]) -> Any:
        """What `predict` takes: normalised, if the agent was trained under such a wrapper."""
        layout, first = self.observations, inputs[self.input_names[0]]
        arrays = jnp if isinstance(first, jax.Array) else np
        raw = layout.join(
            inputs[name]
            if name in inputs
            else arrays.broadcast_to(leaf.stand_in(()), (first.shape[0], *leaf.shape))
            for name, leaf in zip(names(layout), layout.leaves, strict=True)
        )
        return raw if self.scaling is None else normalized(self.observations, self.scaling, raw)

    def __call__(self, inputs: Mapping[str, Any]) -> Named:
        observation = self.observation(inputs)
        count, size = jax.tree.leaves(observation)[0].shape[0], self._blank.size
        memory = jnp.broadcast_to(self._blank, (count, size))
        if self.state_size:
            kept = inputs["state"][:, :size].astype(memory.dtype)
            memory = where_rows(inputs["episode_start"], memory, kept)
        if self.takes_feedback:
            latest = [inputs["state"][:, size:], inputs["reward"][:, None], inputs["done"][:, None]]
            seen = jnp.where(inputs["episode_start"][:, None], 0.0, jnp.concatenate(latest, -1))
            observation = {"observation": observation, "feedback": seen}

        memory = jax.vmap(self._unravel)(memory)
        decision = self._act(observation, inputs.get("action_masks"), memory)
        action = self.actions.map(_bounded, decision.action)
        outputs = dict(zip(names(self.actions), self.actions.split(action), strict=True))
        if self.state_size:
            state = jax.vmap(lambda tree: ravel_pytree(tree)[0])(decision.memory)
            if self.takes_feedback:
                taken = feedback(self.actions, action, inputs["reward"], inputs["done"], jnp)
                state = jnp.concatenate([state, taken[:, :-2]], -1)
            outputs["next_state"] = state.astype(jnp.float32)
        return outputs


def _bounded(leaf: Leaf, action: Any) -> Any:
    """`values.action_for_environment` in float32, with bounds that are rounded inwards."""
    if leaf.discrete:
        return action
    with np.errstate(over="ignore"):
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    low = np.where(low < leaf.low, np.nextafter(low, high), low)
    high = np.where(high > leaf.high, np.nextafter(high, low), high)
    return jnp.clip(action if leaf.dtype.kind == "f" else jnp.round(action), low, high)
