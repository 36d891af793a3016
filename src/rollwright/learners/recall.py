"""Acting with networks whose encoders have a memory, whatever the learner.

The learner is shown a `Recalled` observation, and its own memory as if there were no other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.learners.base import Learner
from rollwright.learners.prediction import Prediction
from rollwright.networks.memory import Recalled, memory_size, next_memory
from rollwright.transition import Decision, Situation


def initial_memory(learner: Learner, networks: Any) -> Any:
    """One environment's whole memory at the start of an episode."""
    own, size = learner.initial_memory(networks), memory_size(networks)
    return _joined(jnp.zeros(size, jnp.float32), own) if size else own


def act(learner: Learner, networks: Any, situation: Situation, key: PRNGKeyArray) -> Decision:
    """The learner's decision. The encoders' memory is carried on, and kept with the transition."""
    situation = _recalling(networks, situation)
    decision = learner.act(networks, situation, key)
    if not isinstance(decision, Decision):
        raise SettingError(f"act must return a Decision, not a {type(decision).__name__}.")
    if not isinstance(seen := situation.observation, Recalled):
        return decision
    action = jax.tree.map(jnp.asarray, decision.action)
    memory = _joined(next_memory(networks, seen, action), decision.memory)
    return Decision(decision.action, memory, {**decision.extras, "memory": seen.memory})


def prediction(learner: Learner, networks: Any, situation: Situation) -> Prediction:
    """The learner's prediction. The encoders' memory is that after the likeliest action."""
    said = learner.prediction(networks, _recalling(networks, situation))
    if not isinstance(said, Prediction):
        who = type(learner).__name__
        raise SettingError(f"{who}.prediction must return a rw.learners.Prediction.")
    if not memory_size(networks):
        return said
    return said._replace(memory=act(learner, networks, situation, situation.rollout_key).memory)


def _joined(of_encoders: Any, own: Any) -> Any:
    return of_encoders if own is None else (of_encoders, own)


def _recalling(networks: Any, situation: Situation) -> Situation:
    if not memory_size(networks):
        return situation
    whole = situation.memory
    memory, own = whole if isinstance(whole, tuple) else (whole, None)
    return situation._replace(observation=Recalled(situation.observation, memory), memory=own)
