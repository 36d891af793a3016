"""Asking a policy about a batch of observations: for its values, and its distribution."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollwright.agents.policy import outside_training, read_inputs, require_state
from rollwright.compilation import sharing
from rollwright.envs import values
from rollwright.envs.precision import narrowing
from rollwright.errors import EnvError, SettingError, SpaceError
from rollwright.learners import recall
from rollwright.learners.prediction import Prediction
from rollwright.maths.distributions import FlatAction, Joint, SquashedGaussian
from rollwright.maths.layout import Layout
from rollwright.maths.randomness import as_key
from rollwright.maths.trees import where_rows
from rollwright.networks.action_scale import ActionScale
from rollwright.settings.hyperparameters import PROGRESS, with_row
from rollwright.training.engine import Engine
from rollwright.training.functions import AgentFunctions, Policy
from rollwright.transition import Situation

_PARTS = {"policy": "distribution of actions", "value": "state values", "q": "Q-values"}
_METHODS = {"policy": "get_distribution", "value": "predict_values", "q": "q_values"}
_NO_PREDICTION = "Use predict. A learner of your own gives these in its method `prediction`."


class NumPyArray(np.ndarray[Any, Any]):
    """A NumPy array that also takes the calls with which scripts get one out of PyTorch."""

    def detach(self, *args: Any, **kwargs: Any) -> Self:
        return self

    cpu = to = detach

    def numpy(self) -> values.Array:
        return np.asarray(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"model.policy gives NumPy arrays, which have no {name!r} and no gradients. For "
            "PyTorch's methods, use torch.as_tensor; to train on a loss, pass extra_loss=."
        )

    def __repr__(self) -> str:
        return repr(self.numpy())


def tensors(tree: Any) -> Any:
    """A copy of each array, as a `NumPyArray`."""
    return jax.tree.map(lambda array: np.array(array).view(NumPyArray), tree)


def refuse_tracing() -> None:
    """PyTorch's exporters would fail obscurely, or record the results as constants."""
    torch = sys.modules.get("torch")
    if torch is not None and (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        raise SettingError(
            "model.policy is not a PyTorch module, so PyTorch cannot trace it. For an ONNX file, "
            'call rw.export(model, "policy.onnx").'
        )


class Query:
    """Some observations, and the policy to ask about them."""

    def __init__(
        self,
        engine: Engine,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        masks: Any = None,
        *,
        asks_critic: bool = True,
    ) -> None:
        refuse_tracing()
        if engine.team is not None:
            raise SettingError("A team has networks for each group: ask those in model.networks.")
        self.spaces, policy = engine.spaces, engine.policy
        self._functions, (row,) = outside_training(engine)
        hidden = () if asks_critic else engine.learner.critic_only
        seen, starts, _ = read_inputs(self.spaces, observation, episode_start, masks, hidden)
        if state is not None:
            require_state(state, self._functions.blank_memory(row, policy, len(starts)))
        narrow = narrowing(self.spaces.observation, keep_low_bits=bool(policy.normalizer.low_bits))
        observed = narrow(seen.observation), seen.action_mask
        self._given: tuple[Any, ...] = row, policy, *observed, state, starts
        self._count = len(starts)

    def lasting(self) -> Self:
        """With its own copy of the weights, since an update may overwrite the agent's in place."""
        row, policy, *rest = self._given
        self._given = row, jax.tree.map(jnp.copy, policy), *rest
        return self

    def ask(self, question: str, action: Any = None, key: Any = None) -> Any:
        """The answers of one of the functions in `_QUESTIONS`, for each observation."""
        action = None if action is None else self._read(action)
        key = np.zeros(2, np.uint32) if key is None else key
        return tensors(_answers(self._functions, question, *self._given, action, key))

    def _read(self, action: Any) -> Any:
        layout = self.spaces.action
        if self._count == 1 and not layout.is_nested and np.shape(action) == layout.leaves[0].shape:
            action = np.asarray(action)[None]
        try:
            action = values.read_observation(layout, action, (self._count,))
            values.check_observation(layout, action)
        except (SpaceError, EnvError) as error:
            problem = error.problem if isinstance(error, EnvError) else error
            raise SpaceError(f"Cannot evaluate these actions: {problem}.") from None
        return narrowing(layout, keep_low_bits=False)(action)


@sharing.shared(2)
def _answers(
    functions: AgentFunctions, question: str, row: Any, policy: Policy, *given: Any
) -> Any:
    observation, mask, memory, starts, action, key = given
    learner, networks = with_row(functions.learner, row), functions.networks(policy)
    blank = functions.blank_memory(row, policy, len(starts))
    part, answer = _QUESTIONS[question]

    def one(observation: Any, mask: Any, memory: Any, action: Any, key: Any) -> Any:
        timing = jnp.int32(0), row[PROGRESS], jnp.bool_(False)
        situation = Situation(observation, mask, memory, True, key, *timing)
        said = recall.prediction(learner, networks, situation)
        _require(type(learner).__name__, said, part)
        return answer(getattr(said, part), functions.spaces.action, action, key)

    return jax.vmap(one)(
        policy.normalizer.observation(observation),
        mask,
        blank if memory is None else where_rows(starts, blank, memory),
        action,
        jax.random.split(as_key(key), len(starts)),
    )


def _require(who: str, said: Prediction, part: str) -> None:
    if part in _PARTS and getattr(said, part) is None:
        others = [method for name, method in _METHODS.items() if getattr(said, name) is not None]
        advice = f"Use {' or '.join(others)}." if others else _NO_PREDICTION
        raise SettingError(f"{who} has no {_PARTS[part]}. {advice}")


# Each of these takes one part of a prediction, the actions' layout, an action and a key.


def _itself(part: Any, *_: Any) -> Any:
    return part


def _q(q: Any, layout: Layout, action: Any, _: Any) -> Any:
    if not callable(q):
        return q if action is None else q[action - layout.leaves[0].low]
    if action is None:
        raise SettingError("These actions are continuous, so write q_values(obs, actions).")
    return q(action)


def _mode(policy: Any, layout: Layout, *_: Any) -> Any:
    mode = policy.mode()
    return mode.nested(layout) if isinstance(policy, Joint) else ActionScale(layout).from_unit(mode)


def _sample(policy: Any, layout: Layout, _: Any, key: Any) -> Any:
    if isinstance(policy, Joint):
        return policy.sample(key).nested(layout)
    return ActionScale(layout).from_unit(policy.sample(key)[0])


def _log_prob(policy: Any, layout: Layout, action: Any, _: Any) -> Any:
    if isinstance(policy, Joint):
        return policy.log_prob(FlatAction.of(layout, action))
    halves = np.concatenate([(leaf.high / 2 - leaf.low / 2).ravel() for leaf in layout.leaves])
    stretch = np.log(halves[halves > 0]).sum(dtype=np.float32)  # from ±1 to the space's bounds
    return policy.log_prob(ActionScale(layout).to_unit(action)) - stretch


def _entropy(policy: Any, *_: Any) -> Any:
    return policy.entropy() if isinstance(policy, Joint) else None


_QUESTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "value": ("value", _itself),
    "memory": ("memory", _itself),
    "q": ("q", _q),
    "parameters": ("policy", _itself),
    "mode": ("policy", _mode),
    "sample": ("policy", _sample),
    "log_prob": ("policy", _log_prob),
    "entropy": ("policy", _entropy),
}


class _NotPyTorchs:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This distribution has no attribute {name!r}. What get_distribution gives has "
            "log_prob, entropy, sample and mode; and its `distribution` has probs and logits, or "
            "mean and stddev."
        )


@dataclasses.dataclass(frozen=True)
class Normal(_NotPyTorchs):
    """The parameters of independent normal variables, under PyTorch's names."""

    loc: Any
    scale: Any
    mean = property(lambda self: self.loc)
    stddev = property(lambda self: self.scale)
    variance = property(lambda self: self.scale**2)


@dataclasses.dataclass(frozen=True)
class Choice(_NotPyTorchs):
    """The parameters of a discrete choice, under PyTorch's names."""

    probs: Any
    logits: Any


class Distribution(_NotPyTorchs):
    """The policy's distribution at each of some observations, over the environment's actions."""

    def __init__(self, query: Query, next_key: Callable[[], Any]) -> None:
        self._query, self._next_key = query, next_key
        self.distribution = _parameters(query.ask("parameters"), query.spaces.action)
        """Its parameters, as in SB3: `probs` and `logits`, or `mean` and `stddev` from before any
        squashing. If an action has several choices or kinds, this is a list, with reals first."""

    def log_prob(self, actions: Any) -> Any:
        """The log-probability, or log-density, of one action for each observation."""
        return self._query.ask("log_prob", actions)

    def entropy(self) -> Any:
        """In nats; None for a squashed Gaussian, whose entropy has no closed form."""
        return self._query.ask("entropy")

    def mode(self) -> Any:
        """The likeliest actions, not clipped to their bounds."""
        return self._query.ask("mode")

    def sample(self) -> Any:
        """Actions drawn at random, not clipped to their bounds."""
        return self._query.ask("sample", key=self._next_key())

    def get_actions(self, deterministic: bool = False) -> Any:
        """`mode` or `sample`."""
        return self.mode() if deterministic else self.sample()


def _parameters(policy: Joint | SquashedGaussian, layout: Layout) -> Any:
    gaussian, categorical = policy if isinstance(policy, Joint) else (policy.gaussian, None)
    parts: list[Any] = [] if gaussian is None else [Normal(gaussian.mean, np.exp(gaussian.log_std))]
    if categorical is not None:
        logits: Any = categorical.log_probs
        if isinstance(layout.space, spaces.MultiBinary):
            return Choice(np.exp(logits[..., 1]), logits[..., 1] - logits[..., 0])
        each = (logits[:, index, :count] for index, count in enumerate(layout.options))
        parts += [Choice(np.exp(own), own) for own in each]
    is_alone = len(parts) == 1 and not isinstance(layout.space, spaces.MultiDiscrete)
    return parts[0] if is_alone else parts
