"""`model.policy`: an agent's policy under SB3's method names, on the observations of `predict`."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.agents import copying, sb3_attributes
from rollwright.agents.policy import read_inputs
from rollwright.agents.queries import Distribution, Query, refuse_tracing, tensors
from rollwright.errors import SettingError, SpaceError, spell_checked
from rollwright.learners import recall
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, step_count_at
from rollwright.networks.action_scale import ActionScale
from rollwright.storage import checkpoint
from rollwright.storage.checkpoint import Target

if TYPE_CHECKING:
    from rollwright.agents.agent import Agent


class PolicyView:
    """An agent's present policy. It follows the agent's training, and never changes it.

    Its methods take what `predict` takes, and apply the agent's normaliser. Except for `predict`,
    they give NumPy arrays with a leading axis, even for one observation. A policy with a memory
    takes what `predict` returned as `lstm_states`, or starts from a blank memory.
    """

    _agent: "Agent"
    _draws: "itertools.count[int]"

    def __init__(self, agent: "Agent") -> None:
        vars(self).update(_agent=agent, _draws=itertools.count())

    # Acting

    def predict(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The agent's `predict`."""
        return self._agent.predict(*args, **kwargs)

    def __call__(self, obs: Any, *args: Any, deterministic: bool = False, **kwargs: Any) -> Any:
        """As in SB3: actions, values and log-probabilities; or with a replay, only actions.

        A policy with a memory gives its next state too.
        """
        if len(args) == 1 and isinstance(args[0], bool):
            deterministic, args = args[0], ()
        if self._agent.has_replay:
            return self._act(obs, deterministic, *args, **kwargs)
        query = self._with_masks(obs, *args, **kwargs)
        policy = Distribution(query, self._next_key)
        actions, memory = policy.get_actions(deterministic), query.ask("memory")
        results = actions, query.ask("value")[:, None], policy.log_prob(actions)
        return results if memory is None else (*results, memory)

    forward = __call__

    def _act(
        self,
        obs: Any,
        deterministic: bool,
        lstm_states: Any = None,
        episode_starts: Any = None,
        action_masks: Any = None,
    ) -> Any:
        batch = self.obs_to_tensor(obs)[0]
        actions, state = self.predict(
            batch, lstm_states, episode_starts, deterministic, action_masks
        )
        actions = tensors(actions) if self._actions.options else self.scale_action(actions)
        return actions if state is None else (actions, state)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """A checked batch of the observations, still raw; and whether they came as a batch."""
        refuse_tracing()
        spaces = self._agent.spaces
        if (hidden := self._agent.get_learner().critic_only) and _lacks(spaces, observation):
            spaces = spaces._replace(observation=spaces.observation.without(hidden))
        seen, _, is_batch = read_inputs(spaces, observation, None, None)
        return tensors(seen.observation), is_batch

    # Values and distributions

    @spell_checked
    def predict_values(self, obs: Any, lstm_states: Any = None, episode_starts: Any = None) -> Any:
        """V(s), as a column. If rewards are normalised, so are values."""
        return Query(self._agent._engine, obs, lstm_states, episode_starts).ask("value")[:, None]

    @spell_checked
    def q_values(
        self, obs: Any, actions: Any = None, lstm_states: Any = None, episode_starts: Any = None
    ) -> Any:
        """Q(s, a), with a row for each observation.

        Discrete actions have a column each, unless `actions` picks one for each row. Continuous
        `actions` must be given, in the environment's units, and each critic has a column.
        """
        return Query(self._agent._engine, obs, lstm_states, episode_starts).ask("q", actions)

    @spell_checked
    def get_distribution(
        self,
        obs: Any,
        lstm_states: Any = None,
        episode_starts: Any = None,
        action_masks: Any = None,
    ) -> Any:
        """The `Distribution` of actions; with a memory, as a pair with the next memory."""
        query = self._with_masks(obs, lstm_states, episode_starts, action_masks, asks_critic=False)
        policy = Distribution(query.lasting(), self._next_key)
        return (policy, query.ask("memory")) if self._is_recurrent else policy

    @spell_checked
    def evaluate_actions(
        self,
        obs: Any,
        actions: Any,
        lstm_states: Any = None,
        episode_starts: Any = None,
        action_masks: Any = None,
    ) -> tuple[Any, Any, Any]:
        """The values, the actions' log-probabilities, and the entropies.

        An agent whose critics are of Q gives theirs for these actions, as `q_values` does.
        """
        query = self._with_masks(obs, lstm_states, episode_starts, action_masks)
        log_prob, is_of_q = query.ask("log_prob", actions), self._agent.has_replay
        value = query.ask("q", actions) if is_of_q else query.ask("value")
        return value.reshape(len(value), -1), log_prob, query.ask("entropy")

    def _with_masks(
        self,
        obs: Any,
        lstm_states: Any = None,
        episode_starts: Any = None,
        action_masks: Any = None,
        *,
        asks_critic: bool = True,
    ) -> Query:
        if action_masks is None and not self._is_recurrent:  # MaskablePPO's come in that place
            lstm_states, action_masks = None, lstm_states
        self._agent.inputs.require_masks(action_masks, "pass action_masks=")
        given = obs, lstm_states, episode_starts, action_masks
        return Query(self._agent._engine, *given, asks_critic=asks_critic)

    @property
    def _is_recurrent(self) -> bool:
        learner = self._agent.get_learner().outside_training()
        return recall.initial_memory(learner, self._agent.networks) is not None

    def _next_key(self) -> Any:
        first = base_keys(self._agent.base_seed, Stream.PREDICT)[0]
        return first + step_count_at(next(self._draws))

    # SB3's networks, whose actions run from −1 to 1

    @property
    def q_net(self) -> Callable[..., Any]:
        """`q_values`, under SB3's name."""
        return sb3_attributes.Network("q_net", self.q_values)

    @property
    def actor(self) -> Callable[..., Any]:
        """`actor(obs, deterministic=False)` gives actions from −1 to 1."""

        def act(obs: Any, deterministic: bool = False) -> Any:
            actions, _ = self.predict(self.obs_to_tensor(obs)[0], deterministic=deterministic)
            return self.scale_action(actions)

        return sb3_attributes.Network("actor", act)

    @property
    def critic(self) -> Callable[..., Any]:
        """`critic(obs, actions)` takes such actions, and gives a column for each critic."""

        def columns(obs: Any, actions: Any) -> tuple[Any, ...]:
            return tuple(self.q_values(obs, self.unscale_action(actions)).T[..., None])

        return sb3_attributes.Network("critic", columns)

    def scale_action(self, action: Any) -> Any:
        """From the environment's bounds to ±1."""
        return tensors(self._scale.to_unit(self._actions.map(lambda _, x: np.asarray(x), action)))

    def unscale_action(self, scaled_action: Any) -> Any:
        """Undo `scale_action`."""
        unit: Any = np.asarray(scaled_action, np.float32)
        return tensors(self._scale.from_unit(unit))

    @property
    def _actions(self) -> Any:
        return self._agent.spaces.action

    @property
    def _scale(self) -> ActionScale:
        if self._actions.options:
            raise SettingError(f"Only Box actions can be scaled, not {self._actions.space}.")
        return ActionScale(self._actions)

    # The rest of SB3's policy

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._agent.observation_space

    @property
    def action_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._agent.action_space

    @property
    def device(self) -> str:
        """Where a script should keep the tensors that it passes in: "cpu"."""
        return "cpu"

    def set_training_mode(self, mode: bool) -> "PolicyView":
        """Takes only False, since dropout and batch statistics are on within updates alone."""
        if mode:
            raise SettingError(
                "model.policy is always in evaluation mode. Updates switch on dropout and batch "
                "statistics by themselves, so leave this call out."
            )
        return self

    def eval(self) -> "PolicyView":
        """`set_training_mode(False)`."""
        return self

    # Files and copies

    def save(self, path: Target) -> None:
        """Write the policy alone, without optimisers or environments. `rw.load` opens it."""
        checkpoint.write(path, copying.policy_alone(self._agent))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PolicyView":
        return copying.of_policy(self._agent).open().policy

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (copying.pickled_policy(self._agent),)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(sb3_attributes.of_policy(name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise SettingError(
            f"model.policy is a view, so {name} cannot be assigned. {sb3_attributes.advice(name)}"
        )

    def __repr__(self) -> str:
        name = getattr(self._agent.get_learner(), "policy", "Policy")
        return f"{name} of {self._agent!r}:\n{self._agent.networks!r}"


def _lacks(spaces: Spaces, observation: Any) -> bool:
    """Whether some part of the space is missing."""
    try:
        spaces.observation.split(observation)
    except SpaceError:
        return True
    return False


def _unpickled(data: bytes) -> PolicyView:
    return copying.unpickled(data).policy
