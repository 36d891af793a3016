"""What a replay keeps and how it samples, as parts that can be replaced."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollwright.experience.replay import draws
from rollwright.maths import sum_tree
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import Linear, Tunable, scheduled


class Part(Tunable):
    """One job of a replay. Ours have a `name`, by which files hold them."""

    name: ClassVar[str]

    def describe(self) -> dict[str, Any] | None:
        is_ours = type(self).__module__.startswith("rollwright.")
        return {"name": self.name, **self.values()} if is_ours else None


class Offer(NamedTuple):
    """One transition from each environment, offered to a store that is full."""

    transition: Any
    """A `Transition`, with a row for each environment."""
    number: Float[Array, " envs"]
    """How many transitions have ever been offered, counting this one, to seven digits."""
    oldest: Int[Array, " envs"]
    """The slot that taking turns would overwrite."""
    capacity: int
    """How many slots there are."""


class Keeper(Part, abc.ABC):
    """Decides what a full store forgets. Subclass it and write `slots`, in JAX.

    Declare hyperparameters as annotated attributes. Each `float` takes a schedule.
    """

    @abc.abstractmethod
    def slots(self, offer: Offer, key: PRNGKeyArray) -> Int[Array, " envs"]:
        """The slot that each transition of the `offer` overwrites, or −1 to turn it away."""


class OldestFirst(Keeper):
    """Keep the newest transitions."""

    name = "oldest_first"

    def slots(self, offer: Offer, key: PRNGKeyArray) -> Array:
        return offer.oldest


class Reservoir(Keeper):
    """Keep a uniform sample of everything ever offered (Vitter 1985)."""

    name = "reservoir"

    def slots(self, offer: Offer, key: PRNGKeyArray) -> Array:
        # Two draws in place of one from 1…n, which 32 bits could not hold.
        for_keeping, for_slot = draws.words(key, 2, 2, len(offer.number))
        is_kept = draws.fraction(for_keeping) < offer.capacity / offer.number
        return jnp.where(is_kept, draws.below(offer.capacity, for_slot), -1)


class Sampler(Part, abc.ABC):
    """Decides which slots are learned from. Subclass it and write `draw`, in JAX.

    For a state, which is any pytree of arrays, write the other three too. Declare hyperparameters
    as annotated attributes. Each `float` takes a schedule.
    """

    def init(self, capacity: int) -> Any:
        """The state of an empty store with `capacity` slots."""
        return None

    def added(self, state: Any, slots: Int[Array, " envs"], transition: Any) -> Any:
        """The state once `slots` hold the rows of `transition`. −1 marks one turned away."""
        return state

    @abc.abstractmethod
    def draw(
        self, state: Any, size: Int[Array, ""], batch_size: int, key: PRNGKeyArray
    ) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
        """`batch_size` slots below `size`, and the weight of each in the loss."""

    def learned(self, state: Any, slots: Int[Array, " batch"], errors: Array) -> Any:
        """The state once a learner has reported its `errors` on these `slots`. Skip any −1."""
        return state


class Uniform(Sampler):
    """Every stored transition is as likely as any other, with replacement."""

    name = "uniform"

    def draw(self, state: None, size: Array, batch_size: int, key: Array) -> tuple[Array, Array]:
        slots = draws.below(size, draws.words(key, 2, batch_size))
        return slots, jnp.ones(batch_size, jnp.float32)


class Priorities(NamedTuple):
    tree: sum_tree.Tree
    highest: Float[Array, ""]
    """Of all so far. New transitions get it."""


class Prioritized(Sampler):
    """Sample in proportion to (|error| + ε)^α, and weigh by probability^−β (Schaul et al. 2016)."""

    name = "prioritized"

    alpha: float = setting(0.6, scheduled(0), "0 samples uniformly")
    beta: float = setting(Linear(0.4, 1.0), scheduled(0, 1), "1 undoes the sampling's bias")
    epsilon: float = setting(1e-6, checks.number(1e-30), "keeps every transition possible")

    def init(self, capacity: int) -> Priorities:
        return Priorities(sum_tree.empty(capacity), jnp.float32(1))

    def added(self, state: Priorities, slots: Array, transition: Any) -> Priorities:
        priority = jnp.full(len(slots), state.highest)
        return Priorities(sum_tree.assigned(state.tree, slots, priority), state.highest)

    def draw(
        self, state: Priorities, size: Array, batch_size: int, key: Array
    ) -> tuple[Array, Array]:
        slots, priority = draws.stratified(state.tree, batch_size, key)
        return slots, (priority.min() / priority) ** self.beta

    def learned(self, state: Priorities, slots: Array, errors: Array) -> Priorities:
        priority = (jnp.abs(errors).astype(jnp.float32) + self.epsilon) ** self.alpha
        tree = sum_tree.assigned(state.tree, slots, priority)
        return Priorities(tree, jnp.maximum(state.highest, priority.max()))
