"""Rewards with a trained state, for `reward_fn=`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.errors import SettingError, unknown
from rollwright.learners import Optimizer, Reward
from rollwright.networks import MLP, Initializer, build_encoder
from rollwright.settings import checks
from rollwright.settings.declaration import Settings, setting
from rollwright.settings.schedules import scheduled
from rollwright.transition import Transition

__all__ = ["RND", "Reward"]

_SMALLEST_IMAGE = 36  # pixels a side, for the CNN
_width = checks.count(1, 4096)


class _Moments(NamedTuple):
    """Of all the samples `seen`, which is their count."""

    mean: Array
    variance: Array
    seen: Array

    @classmethod
    def unit(cls, shape: tuple[int, ...]) -> "_Moments":
        return cls._make(np.float32(each) for each in (np.zeros(shape), np.ones(shape), 0))

    def including(self, samples: Float[Array, "batch *shape"]) -> "_Moments":
        seen, shift = self.seen + len(samples), samples.mean(0) - self.mean
        share = len(samples) / seen
        variance = (1 - share) * (self.variance + share * shift**2) + share * samples.var(0)
        return _Moments(self.mean + share * shift, variance, seen)


class _Network(eqx.Module):
    encoder: Any
    head: MLP

    def __call__(self, inputs: tuple[Array, ...]) -> Float[Array, "batch features"]:
        return self.head(self.encoder(inputs))


class RNDState(NamedTuple):
    target: _Network
    predictor: _Network
    optimizer: Any
    observations: tuple[_Moments | None, ...]
    """For each part of an observation that is not discrete."""
    errors: _Moments


class RND(Reward):
    """Random network distillation (Burda et al. 2019): a bonus for observations that are new.

    A predictor learns to match a fixed random network on the observations that the agent meets.
    The bonus is its error on the next observation, over the root mean square of all errors so far.
    """

    coef: float = setting(0.1, scheduled(0), "weight of the bonus")
    extrinsic_coef: float = setting(1.0, scheduled(), "weight of the environment's reward")
    learning_rate: float = setting(1e-3, scheduled(0), "the predictor's step size")
    batch_size: int = setting(64, checks.compiled_count(), "most rows in a step of the predictor")
    width: int = setting(64, _width, "of the hidden layers")
    features: int = setting(32, _width, "outputs that the predictor must match")

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> RNDState:
        initializer = Initializer.from_key(key, orthogonal=True)
        inputs = spaces.Tuple(map(_input_space, jax.tree.leaves(_nested(observation_space))))
        options = {"normalize_images": False, "features_extractor_kwargs": {"cnn_output_dim": 0}}

        def network(layers: int) -> _Network:
            encoder = build_encoder(inputs, initializer, "MultiInputPolicy", options)
            head = MLP(encoder.size, [self.width] * layers, self.features, "relu", initializer)
            return _Network(encoder, head)

        target, predictor = network(layers=1), network(layers=2)
        optimizer = Optimizer(predictor, learning_rate=self.learning_rate).initial_state()
        moments = tuple(
            _Moments.unit(part.shape) if isinstance(part, spaces.Box) else None for part in inputs
        )
        return RNDState(target, predictor, optimizer, moments, _Moments.unit(()))

    def observe(self, state: RNDState, rollout: Transition) -> tuple[RNDState, dict[str, Array]]:
        rows = _met(jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), rollout))
        observations = tuple(
            moments and moments.including(_as_input(part, moments))
            for moments, part in zip(state.observations, jax.tree.leaves(rows), strict=True)
        )
        state = state._replace(observations=observations)
        errors = self._errors(state, state.predictor, rows)
        state = state._replace(errors=state.errors.including(errors))
        return state, {"bonus": self._bonus(state, errors).mean()}

    def reward(self, state: RNDState, transition: Transition) -> Array:
        return self._rewards(state, jax.tree.map(lambda each: each[None], transition))[0]

    def rewards(self, state: RNDState, batch: Transition) -> Array:
        if type(self).reward is not RND.reward:  # a subclass's is written for one transition
            return super().rewards(state, batch)
        return self._rewards(state, batch)

    def _rewards(self, state: RNDState, batch: Transition) -> Array:
        errors = self._errors(state, state.predictor, batch.next_observation)
        return self.extrinsic_coef * batch.reward + self._bonus(state, errors)

    def update(
        self, state: RNDState, batch: Transition, key: PRNGKeyArray
    ) -> tuple[RNDState, dict[str, Array]]:
        def loss(predictor: _Network, observation: Any) -> tuple[Array, dict[str, Array]]:
            error = self._errors(state, predictor, observation).mean()
            return error, {"loss": error}

        optimizer = Optimizer(state.predictor, learning_rate=self.learning_rate)
        predictor, after, metrics = optimizer.epochs(
            loss,
            state.optimizer,
            _met(batch),
            key,
            n_epochs=1,
            batch_size=self.batch_size,
        )
        return state._replace(predictor=predictor, optimizer=after), {"loss": metrics["loss"]}

    def _errors(self, state: RNDState, predictor: _Network, observation: Any) -> Array:
        inputs = tuple(
            part if moments is None else _standardised(_as_input(part, moments), moments)
            for moments, part in zip(state.observations, jax.tree.leaves(observation), strict=True)
        )
        return jnp.square(predictor(inputs) - state.target(inputs)).mean(-1)

    def _bonus(self, state: RNDState, errors: Array) -> Array:
        return self.coef * errors / jnp.sqrt(state.errors.mean**2 + state.errors.variance + 1e-20)

    def describe(self) -> dict[str, Any] | None:
        return {"name": "rnd", **self.values()} if type(self) is RND else None


def _met(rows: Transition) -> Any:
    """The next observations, with those of present players repeated in place of absent ones'."""
    if (present := rows.is_present) is None:
        return rows.next_observation
    order = jnp.argsort(~present)[jnp.arange(len(present)) % jnp.maximum(present.sum(), 1)]
    return jax.tree.map(lambda each: each[order], rows.next_observation)


def _nested(space: Space[Any]) -> Any:
    """The space's parts, in dictionaries and tuples like its observations."""
    if isinstance(space, spaces.Dict):
        return {name: _nested(part) for name, part in space.items()}
    return tuple(map(_nested, space)) if isinstance(space, spaces.Tuple) else space


def _input_space(part: Space[Any]) -> Space[Any]:
    """What the networks see of it. Only an image that suits the CNN keeps three axes."""
    if not isinstance(part, spaces.Box):
        return part
    shape = part.shape
    if len(shape) == 3 and not (part.dtype == np.uint8 and sorted(shape)[1] >= _SMALLEST_IMAGE):
        shape = (math.prod(shape),)
    return spaces.Box(-5, 5, shape)


def _as_input(part: Array, moments: _Moments) -> Array:
    return part.astype(jnp.float32).reshape(-1, *moments.mean.shape)


def _standardised(inputs: Array, moments: _Moments) -> Array:
    return jnp.clip((inputs - moments.mean) / jnp.sqrt(moments.variance + 1e-8), -5, 5)


def coerce(value: Any) -> Any:
    """A value of `reward_fn`, with a part in place of a name or of `{name: ..., ...}`."""
    if isinstance(value, str | Mapping):
        options: dict[str, Any] = {"name": value} if isinstance(value, str) else dict(value)
        if (name := str(options.pop("name", None))).lower() != "rnd":
            raise SettingError(unknown("reward_fn", name, ["rnd"]))
        return RND(**options)
    if isinstance(value, type) and issubclass(value, Reward):
        raise SettingError(f"reward_fn takes an instance: write {value.__name__}().")
    if isinstance(value, Settings) and not isinstance(value, Reward):
        raise SettingError(
            f"reward_fn must be a function or a rw.rewards.Reward, not a {type(value).__name__}."
        )
    return value
