"""A memory for any network that learns from replay.

It is an encoder, so actors, critics and losses stay as they are. What changes is the observation
that they are given: a `Recalled` one while acting, and a `History` in a batch.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rollwright.errors import SettingError
from rollwright.networks.action_scale import ActionScale
from rollwright.networks.encoders import Encoder
from rollwright.networks.layers import HiddenLayers, Initializer
from rollwright.networks.normalization import layers_of
from rollwright.networks.recurrent import RecurrentCore
from rollwright.settings.networks import POLICIES, MemorySettings


class Recalled(NamedTuple):
    """An observation, with the memory from before it."""

    current: Any
    """The observation itself."""
    memory: Float[Array, "*batch memory"]
    """The previous unit action, and then the state of each core."""


class History(eqx.Module):
    """The observations of a batch's rows, within the stretches of episodes that they came from."""

    observations: Any
    """Their axes are time and sequences. There is one more of them than of `actions`."""
    actions: Any
    is_real: Bool[Array, "time sequences"]
    """False for padding, before an episode's start or after its last stored step."""
    memory: Float[Array, "sequences memory"]
    """What was stored with each first step."""
    time: Int[Array, " batch"]
    """Where each row lies, counted from the end of the burn-in. It is never in padding."""
    sequence: Int[Array, " batch"]
    burn_in: int = eqx.field(static=True)

    @property
    def current(self) -> Any:
        """Each row's own observation."""
        index = self.burn_in + self.time, self.sequence
        return jax.tree.map(lambda array: array[index], self.observations)


class RecurrentEncoder(eqx.Module):
    """Features of an observation, after those of the episode's observations and actions so far.

    The state of its core lies in the memory from `start` on. A target network shares that.
    """

    inner: Encoder
    embedding: HiddenLayers
    core: RecurrentCore
    scale: ActionScale = eqx.field(static=True)
    start: int = eqx.field(static=True)

    def __init__(
        self,
        inner: Encoder,
        scale: ActionScale,
        start: int,
        policy: str,
        settings: MemorySettings,
        initializer: Initializer,
    ) -> None:
        kind, size = POLICIES[policy].core, settings.lstm_hidden_size
        assert kind is not None
        inputs = inner.size + scale.size
        self.embedding = HiddenLayers(inputs, [size], settings.activation_fn, initializer)
        self.core = RecurrentCore(kind, size, size, settings.n_lstm_layers, initializer)
        self.inner, self.scale, self.start = inner, scale, start

    @property
    def size(self) -> int:
        """Of its features."""
        return self.core.size + self.inner.size

    @property
    def stop(self) -> int:
        """Where its part of the memory ends."""
        return self.start + self.core.memory_size

    def __call__(self, observation: Recalled | History) -> Float[Array, "*batch size"]:
        if isinstance(observation, History):
            return self._unrolled(observation)
        if not isinstance(observation, Recalled):
            raise SettingError(
                "A network with a memory needs more than one observation. Give it "
                "situation.observation, batch.observation or batch.next_observation, unchanged."
            )
        return self.step(observation)[0]

    def step(self, observation: Recalled) -> tuple[Array, Array]:
        """The features, and the next state of its core."""
        features, memory = self.inner(observation.current), observation.memory
        inputs = self.embedding(jnp.concatenate([features, memory[..., : self.scale.size]], -1))
        output, state = self.core.step(inputs, memory[..., self.start : self.stop])
        return jnp.concatenate([output, features], -1), state

    def _unrolled(self, history: History) -> Float[Array, "batch size"]:
        memory = jnp.where(history.is_real[0, :, None], history.memory, 0.0)
        actions = jnp.where(history.is_real[..., None], self.scale.to_unit(history.actions), 0.0)
        actions = jnp.concatenate([memory[None, :, : self.scale.size], actions])
        forgets = jnp.pad(~history.is_real, ((0, 1), (0, 0)))

        def read(steps: slice) -> tuple[Array, Array]:
            features = self.inner(jax.tree.map(lambda each: each[steps], history.observations))
            return features, self.embedding(jnp.concatenate([features, actions[steps]], -1))

        def burn(state: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(step[1][:, None], 0.0, core.step(step[0], state)[1]), None

        state, early = memory[:, self.start : self.stop], slice(history.burn_in)
        if history.burn_in:
            core, inputs = jax.lax.stop_gradient((self.core, read(early)[1]))
            state, _ = jax.lax.scan(burn, state, (inputs, forgets[early]))
        features, inputs = read(late := slice(history.burn_in, None))
        outputs = self.core.unroll(inputs, state, forgets[late])
        return jnp.concatenate([outputs, features], -1)[history.time, history.sequence]


AnyEncoder = Encoder | RecurrentEncoder


def recurrent_encoders(networks: Any) -> list[RecurrentEncoder]:
    """One for each part of the memory, in order: the first that reads it, and so not a target."""
    by_start = {each.start: each for each in reversed(layers_of(RecurrentEncoder, networks))}
    return [by_start[start] for start in sorted(by_start)]


def memory_size(networks: Any) -> int:
    """The length of the memory that these networks' encoders need; 0 if they have none."""
    return max((each.stop for each in recurrent_encoders(networks)), default=0)


def next_memory(networks: Any, observation: Recalled, action: Any) -> Float[Array, " memory"]:
    """The memory after taking this action, which is one of the space."""
    encoders = recurrent_encoders(networks)
    states = (each.step(observation)[1] for each in encoders)
    return jnp.concatenate([encoders[0].scale.to_unit(action), *states], -1)
