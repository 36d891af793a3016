"""What a replay keeps and how it samples, as parts that can be replaced."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from rollwright.errors import SettingError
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
        for_keeping, for_slot = words(key, 2, 2, len(offer.number))
        is_kept = fraction(for_keeping) < offer.capacity / offer.number
        return jnp.where(is_kept, below(offer.capacity, for_slot), -1)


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

    def is_held(self, transition: Any) -> Bool[Array, " batch"] | None:
        """For each row: whether its action goes on in the next step, with no new choice.

        A batch sums over such steps as one of its `n_steps`. None means that no action is held.
        """
        return None


class Uniform(Sampler):
    """Every stored transition is as likely as any other, with replacement."""

    name = "uniform"

    def draw(self, state: None, size: Array, batch_size: int, key: Array) -> tuple[Array, Array]:
        slots = below(size, words(key, 2, batch_size))
        return slots, jnp.ones(batch_size, jnp.float32)


# Prioritised sampling

_FAN = 32
_BEFORE = np.triu(np.ones((_FAN, _FAN), np.float32), 1)  # x @ this sums the entries before each
_FINE_LEVELS = 4  # of a sum tree: float32 leaves each of their 2²⁰ leaves at least 8 points

Tree = tuple[Float[Array, "nodes 32"], ...]
"""A sum tree's levels, from the leaves up to a single row.

Each node has 32 children, so a million leaves take four levels. A parent is always summed
afresh from its children, so rounding errors never accumulate.
"""


def empty(leaves: int) -> Tree:
    """A tree whose priorities are all zero."""
    rows = -(-leaves // _FAN)
    return (jnp.zeros((rows, _FAN), jnp.float32), *(empty(rows) if rows > 1 else ()))


def total(tree: Tree) -> Float[Array, ""]:
    """The sum of all priorities."""
    return tree[-1].sum()


def assigned(tree: Tree, index: Int[Array, " n"], priority: Float[Array, " n"]) -> Tree:
    """The tree with these leaves set. Negative indices are skipped."""
    levels, skipped = [], index < 0
    for level in tree:
        index, column = index // _FAN, index % _FAN
        rows = jnp.where(skipped, len(level), index)
        levels.append(level.at[rows, column].set(priority, mode="drop"))
        priority = levels[-1][index].sum(-1)
    return tuple(levels)


def find(tree: Tree, mass: Float[Array, " n"]) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The leaves at these points of the cumulative priority, and their priorities.

    Whatever the rounding, a leaf of zero priority is never found.
    """
    index, columns = jnp.zeros(len(mass), jnp.int32), np.arange(_FAN, dtype=np.int32)
    for level in reversed(tree):
        children = level[index]
        starts = jnp.matmul(children, _BEFORE, precision="highest")
        column = jnp.where((starts <= mass[:, None]) & (children > 0), columns, 0).max(-1)
        chosen = columns == column[:, None]
        mass = mass - jnp.where(chosen, starts, 0.0).sum(-1)
        index = index * _FAN + column
    return index, jnp.where(chosen, children, 0.0).sum(-1)


def stratified(
    tree: Tree, count: int, key: PRNGKeyArray
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """One leaf from each equal share of the total priority, and its priority."""
    is_fine = len(tree) <= _FINE_LEVELS
    shares = jax.random.uniform(key, (count,) if is_fine else (2 * count,), jnp.float32)
    mass = (jnp.arange(count) + shares[:count]) / count * total(tree)
    if is_fine:
        return find(tree, mass)

    def within(children: Array, share: Array) -> tuple[Array, Array]:
        return find((children[None],), share[None] * children.sum())

    rows, _ = find(tree[1:], mass)
    columns, priority = jax.vmap(within)(tree[0][rows], shares[count:])
    return rows * tree[0].shape[1] + columns[:, 0], priority[:, 0]


class Priorities(NamedTuple):
    tree: Tree
    highest: Float[Array, ""]
    """Of all so far. New transitions get it."""


class Prioritized(Sampler):
    """Sample in proportion to (|error| + ε)^α, and weigh by probability^−β (Schaul et al. 2016)."""

    name = "prioritized"

    alpha: float = setting(0.6, scheduled(0), "0 samples uniformly")
    beta: float = setting(Linear(0.4, 1.0), scheduled(0, 1), "1 undoes the sampling's bias")
    epsilon: float = setting(1e-6, checks.number(1e-30), "keeps every transition possible")

    def init(self, capacity: int) -> Priorities:
        return Priorities(empty(capacity), jnp.float32(1))

    def added(self, state: Priorities, slots: Array, transition: Any) -> Priorities:
        priority = jnp.full(len(slots), state.highest)
        return Priorities(assigned(state.tree, slots, priority), state.highest)

    def draw(
        self, state: Priorities, size: Array, batch_size: int, key: Array
    ) -> tuple[Array, Array]:
        slots, priority = stratified(state.tree, batch_size, key)
        return slots, (priority.min() / priority) ** self.beta

    def learned(self, state: Priorities, slots: Array, errors: Array) -> Priorities:
        priority = (jnp.abs(errors).astype(jnp.float32) + self.epsilon) ** self.alpha
        tree = assigned(state.tree, slots, priority)
        return Priorities(tree, jnp.maximum(state.highest, priority.max()))


class Decisions(Sampler):
    """An option that is held for k steps is one row, with reward Σγⁱrᵢ and discount γᵏ.

    A step with a single legal action only holds the choice before it, and is never drawn itself.
    """

    name = "decisions"

    def init(self, capacity: int) -> Tree:
        return empty(capacity)

    def added(self, state: Tree, slots: Array, transition: Any) -> Tree:
        if "action_mask" not in transition.extras:
            raise SettingError(
                "Decisions needs action masks, by which an environment shows a held action."
            )
        is_choice = transition.extras["action_mask"].sum(-1) > 1
        # With no choice in the store at all, the trace of weight on the others makes it uniform.
        return assigned(state, slots, jnp.where(is_choice, 1.0, 1e-12))

    def draw(self, state: Tree, size: Array, batch_size: int, key: Array) -> tuple[Array, Array]:
        return stratified(state, batch_size, key)[0], jnp.ones(batch_size, jnp.float32)

    def is_held(self, transition: Any) -> Array:
        return transition.extras["next_action_mask"].sum(-1) == 1


# Random slots and chances, without the bias of 32 bits


def words(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "*shape"]:
    """Random bits. Each call costs a loop on a CPU, whatever its size, so draw all at once."""
    return jax.random.bits(key, shape, jnp.uint32)


def below(bound: ArrayLike, random: UInt32[Array, "2 n"]) -> Int[Array, " n"]:
    """Whole numbers from 0 up to a bound.

    A word from the last, partial run of `bound` numbers gives way to the second. Without that,
    as in `jax.random.randint`, some of 10⁸ slots would be 2% likelier than others.
    """
    span = jnp.maximum(jnp.asarray(bound, jnp.uint32), 1)
    first, second = random % span
    return jnp.where(random[0] - first <= -span, first, second).astype(jnp.int32)


def fraction(random: UInt32[Array, "2 n"]) -> Float[Array, " n"]:
    """Numbers from 0 to 1, as fine near 0 as floats are, to compare with tiny chances."""
    return (random[0] + random[1] / 2.0**32) / 2.0**32
