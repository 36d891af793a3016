"""Copies of an agent, for `copy.deepcopy` and for worker processes.

A copy goes through a checkpoint, beside the code and the environments that no checkpoint holds. An
environment object that cannot be copied, such as one with a process or a window, stays behind.
"""

import contextlib
import contextvars
import copy
import io
import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from rollwright.agents import loading, saving
from rollwright.envs import assignments
from rollwright.envs.opening import EnvSpec
from rollwright.settings.plain import holds_code
from rollwright.settings.schedules import Table
from rollwright.storage import checkpoint
from rollwright.storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    from rollwright.agents.agent import Agent

_UNTRUSTED = ("opponent", "tensorboard_log", "device")  # `load` takes none of these from a file
_BEING_PICKLED = contextvars.ContextVar[tuple["Agent", ...]]("being_pickled", default=())


class Parcel(NamedTuple):
    """All that a copy is made from."""

    kind: type["Agent"]
    saved: bytes
    settings: dict[str, Any]
    """What `load` has to be given again."""
    env: Any = None
    changes: assignments.Assignments | None = None
    """To the attributes of environments that came from a factory."""

    def open(self) -> Any:
        env, settings = self.env, self.settings
        if type(env) is EnvSpec:
            env, settings = env.env, {**settings, "env_kwargs": env.env_kwargs}
        agent = self.kind.load(io.BytesIO(self.saved), env, **settings)
        if self.changes:
            assignments.apply(agent.require_envs(), self.changes, agent.n_envs)
        return agent


def policy_alone(agent: "Agent") -> Checkpoint:
    """A checkpoint that opens with this policy, but with new optimisers and no environments."""
    with agent._turns.taken():
        return saving.without_training(agent.to_checkpoint())


def of_policy(agent: "Agent") -> Parcel:
    """For an agent that has only this one's policy."""
    return _parcel(agent, policy_alone(agent))


def duplicate(agent: "Agent", memo: dict[int, Any]) -> Any:
    """What `copy.deepcopy` gives. Functions such as a `reward_fn` are shared."""
    bare, whole = _parcels(agent)
    with contextlib.suppress(Exception):
        bare = whole._replace(env=copy.deepcopy(whole.env, {id(agent): agent}))
    memo[id(agent)] = other = bare.open()
    vars(other).update(copy.deepcopy(agent._users_attributes(), memo))
    return other


def pickled(agent: "Agent") -> bytes:
    """For `unpickled`. Unlike `pickle` itself, this takes lambdas."""
    if agent in _BEING_PICKLED.get():  # its own environment or attribute refers to it
        return pickled_policy(agent)
    (bare, whole), attributes = _parcels(agent), agent._users_attributes()
    with contextlib.ExitStack() as stack:
        stack.callback(_BEING_PICKLED.reset, _BEING_PICKLED.set((*_BEING_PICKLED.get(), agent)))
        with contextlib.suppress(Exception):
            return cloudpickle.dumps((whole, attributes))
        return cloudpickle.dumps((bare, attributes))


def pickled_policy(agent: "Agent") -> bytes:
    """The same, for an agent that has only this one's policy."""
    return cloudpickle.dumps((of_policy(agent), {}))


def unpickled(data: bytes) -> Any:
    """The copy. Only the user's own `pickle.loads` calls this."""
    parcel, attributes = pickle.loads(data)
    agent = parcel.open()
    vars(agent).update(attributes)
    return agent


def _parcels(agent: "Agent") -> tuple[Parcel, Parcel]:
    """Without and with any environments that the checkpoint cannot rebuild."""
    with agent._turns.taken():
        bare, envs = _parcel(agent, agent.to_checkpoint(replay=True)), agent.training_envs
    if envs is None or loading.can_rebuild(agent._current_env):
        return bare, bare
    if envs.spec is None:
        return bare, bare._replace(env=envs.given)
    return bare, bare._replace(env=envs.spec, changes=assignments.of(envs))


def _parcel(agent: "Agent", saved: Checkpoint) -> Parcel:
    checkpoint.write(file := io.BytesIO(), saved)
    values = {name: value for group in agent._settings() for name, value in group.values().items()}
    settings = {
        name: getattr(agent, name) if name == "policy_kwargs" else value
        for name, value in values.items()
        if name not in ("learner", "env_kwargs") and (name in _UNTRUSTED or holds_code(value))
    }
    tables = {name: value for name, value in values.items() if isinstance(value, Table)}
    settings |= {name: table.function for name, table in tables.items() if table.function}
    if not saving.is_shipped(kind := type(agent.get_learner())):
        settings["learner"] = kind
    return Parcel(type(agent), file.getvalue(), settings)
