"""CMA-ES (Hansen 2016) over a small policy's weights, with the population played as one batch."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.agents.loading import require_kind
from rollwright.agents.policy import read_inputs
from rollwright.compilation.sharing import shared
from rollwright.envs import values
from rollwright.envs.opening import can_copy, open_envs
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError, SpaceError, import_extra
from rollwright.evaluation.collect import collect
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.networks.encoders import StandardEncoder
from rollwright.networks.layers import Initializer
from rollwright.replay.files import saved_spaces
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.hyperparameters import Static
from rollwright.settings.networks import EncoderSettings
from rollwright.settings.skills import EvolutionSettings
from rollwright.storage import checkpoint
from rollwright.storage import spaces as stored_spaces
from rollwright.training.callbacks import stops
from rollwright.training.frozen import Player

_MOST_FULL_COVARIANCE = 300  # weights; beyond that it is diagonal


class _Evolved(Player):
    """A tanh network whose weights are one vector. It takes its best action, or samples one."""

    def __init__(self, spaces_: Spaces, net_arch: tuple[int, ...], *, samples: bool) -> None:
        self.spaces, self.samples = spaces_, samples
        unused = Initializer(np.random.default_rng(0), orthogonal=False)
        self.encoder = StandardEncoder(spaces_.observation, "Mlp", EncoderSettings(), unused)
        (leaf,) = spaces_.action.leaves
        sizes = (self.encoder.size, *net_arch, sum(leaf.options) if leaf.discrete else leaf.size)
        self.shapes = tuple((inputs + 1, outputs) for inputs, outputs in itertools.pairwise(sizes))
        self.size, self.weights = sum(map(math.prod, self.shapes)), jnp.zeros(0)  # until `given`

    def act(self, observation: Any, mask: Any, memory: None, key: PRNGKeyArray) -> tuple[Any, None]:
        outputs, (leaf,) = self.encoder(observation), self.spaces.action.leaves
        layers = jnp.split(self.weights, np.cumsum([*map(math.prod, self.shapes)])[:-1])
        for depth, (layer, shape) in enumerate(zip(layers, self.shapes, strict=True)):
            outputs = jnp.append(jnp.tanh(outputs) if depth else outputs, 1) @ layer.reshape(shape)
        if not leaf.discrete:
            return outputs.reshape(leaf.shape), None
        outputs += jax.random.gumbel(key, outputs.shape) * self.samples
        outputs = outputs if mask is None else jnp.where(mask, outputs, -jnp.inf)
        return outputs.argmax() + int(leaf.low), None


@shared()
def _act(
    rules: Static[_Evolved], weights: Float[Array, "envs weights"], seen: Any, call: Array
) -> Array:
    def act(own: Array, seen: Any, key: PRNGKeyArray) -> Array:
        return rules.value._given({"weights": own}).act(seen[0], seen[1], None, key)[0]

    keys = jax.random.split(jax.random.fold_in(jax.random.key(call[0]), call[1]), len(weights))
    return jax.vmap(act)(weights, seen, keys)


class _Population:
    """Each environment's observation goes to its own weights; or all go to one vector."""

    def __init__(self, player: _Evolved, weights: Any, seed: int) -> None:
        self._rules, self._weights = player._frozen(), np.asarray(weights, np.float32)
        self._seed, self._calls = seed, 0

    def predict(
        self,
        observation: Any,
        state: None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        layouts = self._rules.value.spaces
        seen, starts, is_batch = read_inputs(layouts, observation, episode_start, action_masks)
        weights = np.broadcast_to(self._weights, (len(starts), self._weights.shape[-1]))
        self._calls += 1
        raw = _act(self._rules, weights, seen, np.array([self._seed, self._calls], np.uint32))
        action = values.action_for_environment(layouts.action, np.asarray(raw))
        return action if is_batch else values.take(layouts.action, action, 0), None


class _Plan(NamedTuple):
    """How each candidate of a generation is tested."""

    frames: int
    retests: int
    is_whole: bool
    """Whether it plays one episode, which is cut at those frames."""


class _Search(NamedTuple):
    """One `learn`. Telling a new search the same fitnesses gives the same covariance again."""

    total: int
    start: int
    """The agent's frames before it."""
    weights: Any
    told: list[Any]
    """The fitnesses of each generation's candidates."""
    spent: list[int]
    """Each generation's frames."""


class CMAES:
    """A gradient-free agent for Discrete or Box actions. A candidate's fitness is its total reward.

    Args:
        env: Any environment. An id, a factory or a compiled one gets a copy for each candidate.
        **settings: `net_arch=()`, the hidden widths of a tanh policy; `population=10`, the
            candidates in a generation; `sigma=1`, the first step size; `rollout_frames=(100, 200,
            300)`, that a candidate plays, each for an equal part of training; `retests=1`, the runs
            that its fitness is the mean of, and one more every `retest_every=None` generations;
            `episodes_after=None`, the share of training after which a run is a whole episode; and
            `seed=0`.
    """

    algorithm = "cmaes"
    num_timesteps: int
    """The frames that all candidates have played."""
    fitnesses: list[float]
    """The mean reward of a frame, in each generation."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self._settings = EvolutionSettings(**settings)
        envs = self._open(env)
        self._begin(envs._batch.spaces)
        self._envs: VecEnv | None = envs

    def __setattr__(self, name: str, value: Any) -> None:
        if name in EvolutionSettings.defaults():
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )
        super().__setattr__(name, value)

    def _begin(self, spaces_: Spaces, saved: Any = None) -> None:
        """From zero weights, or from `saved` ones."""
        if not isinstance(spaces_.action.space, spaces.Discrete | spaces.Box):
            raise SpaceError(f"CMA-ES needs Discrete or Box actions, not {spaces_.action.space}.")
        self.spaces, self.num_timesteps, self.fitnesses = spaces_, 0, []
        self._search: _Search | None = None
        size = _Evolved(spaces_, self._settings.net_arch, samples=False).size
        if saved is not None and not (
            saved.shape == (size,) and saved.dtype == np.float32 and np.isfinite(saved).all()
        ):
            raise ValueError(f"its policy needs {size:,} finite weights")
        self._take(np.zeros(size) if saved is None else saved)

    def _take(self, weights: Any) -> None:
        self._weights = np.asarray(weights, np.float32)
        seed = derived_seed(self._settings.seed, Stream.PREDICT)
        self._predictors = [
            _Population(self.player(samples=s), weights, seed) for s in (True, False)
        ]

    def player(self, *, samples: bool) -> _Evolved:
        player = _Evolved(self.spaces, self._settings.net_arch, samples=samples)
        return player._given({"weights": jnp.asarray(self._weights)})

    def _open(self, env: Any) -> VecEnv:
        envs = open_envs(env, self._settings.population if can_copy(env) else None)
        if self._settings.population % envs.n_envs:
            raise SettingError(f"population must be a multiple of the {envs.n_envs} environments.")
        return VecEnv(envs)

    def set_env(self, env: Any) -> None:
        """Go on in another environment with the same spaces."""
        envs = self._open(env)
        self.spaces.require(envs._batch.spaces)
        self._envs = envs

    def learn(self, total_timesteps: int, callback: Callable[[Self], Any] | None = None) -> Self:
        """Search from the present weights, for as many whole generations as these frames allow.

        Args:
            total_timesteps: The most frames that all candidates may play.
            callback: Is given the agent after each generation. It may save it, or return False to
                stop; `resume` then goes on.
        """
        total, settings = (
            checked("total_timesteps", total_timesteps, checks.count()),
            self._settings,
        )
        if total < (least := settings.population * settings.retests * settings.rollout_frames[0]):
            raise SettingError(f"One generation takes {least:,} frames, not {total:,}.")
        self._search = _Search(total, self.num_timesteps, self._weights, [], [])
        return self.resume(callback)

    def resume(self, callback: Callable[[Self], Any] | None = None) -> Self:
        """Finish a `learn` that was stopped or loaded, as if it had not been."""
        if (past := self._search) is None:
            return self
        if self._envs is None:
            raise SettingError("This agent has no environment. Pass env= to load(), or set_env.")
        settings, random = self._settings, np.random.default_rng([self._settings.seed, past.start])
        options = {
            "popsize": settings.population,
            "verbose": -9,
            "seed": np.nan,  # leaves NumPy's own seed alone
            "randn": lambda *shape: random.standard_normal(shape),
            "CMA_diagonal": len(self._weights) > _MOST_FULL_COVARIANCE,
        }
        cma = import_extra("cma", "CMA-ES", "skills")
        search = cma.CMAEvolutionStrategy(past.weights.astype(float), settings.sigma, options)
        for generation in itertools.count():
            plan = self._plan(generation, sum(past.spent[:generation]), past.total)
            if plan is None:
                break
            candidates = search.ask()
            batches = np.reshape(candidates, (-1, self._envs.num_envs, len(self._weights)))
            seeds = random.integers(2**30, size=(plan.retests, len(batches)))
            is_new = generation == len(past.told)  # the others are only told again
            if is_new:
                self._test(batches, seeds, plan, past)
            search.tell(candidates, (-past.told[generation]).tolist())
            if is_new and callback is not None:
                self._take(search.mean)
                if stops(callback(self)):
                    return self
        self._take(search.mean)
        self._search = None
        return self

    def _plan(self, generation: int, used: int, total: int) -> _Plan | None:
        """None if too few frames are left."""
        settings, lengths = self._settings, self._settings.rollout_frames
        retests = settings.retests + generation // (settings.retest_every or generation + 1)
        room = (total - used) // (settings.population * retests)
        frames = lengths[min(used * len(lengths) // total, len(lengths) - 1)]
        is_whole = settings.episodes_after is not None and used >= settings.episodes_after * total
        return _Plan(room if is_whole else frames, retests, is_whole) if room >= frames else None

    def _test(self, batches: Any, seeds: Any, plan: _Plan, search: _Search) -> None:
        """Play a generation, and record it."""
        fitness, rewards, played, spent = np.zeros(batches.shape[:2]), 0.0, 0, 0
        for (_, index), seed in np.ndenumerate(seeds):
            count = batches.shape[1]
            length: dict[str, Any] = {"steps": count * plan.frames}
            if plan.is_whole:
                length = {"episodes": count, "horizon": plan.frames}
            policy = _Population(self.player(samples=False), batches[index], 0)
            run = collect(policy, self._envs, seed=int(seed), **length)
            totals = np.bincount(run.env_indices, run.rewards)
            fitness[index] += totals / plan.retests / (1 if plan.is_whole else plan.frames)
            rewards, played = rewards + totals.sum(), played + len(run)
            spent += count * int(np.bincount(run.env_indices).max())  # all step until the last ends
        search.told.append(fitness.ravel())
        search.spent.append(spent)
        self.fitnesses.append(float(rewards / played))
        self.num_timesteps += spent

    def predict(
        self,
        observation: Any,
        state: None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        """The action for an observation, or a batch, and None: it has no memory.

        Unless `deterministic`, Discrete actions are drawn from a softmax over the legal ones.
        """
        predictor = self._predictors[bool(deterministic)]
        return predictor.predict(observation, None, episode_start, True, action_masks)

    def get_parameters(self) -> dict[str, Any]:
        """A copy of the policy's weights, as one vector."""
        return {"weights": self._weights.copy()}

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Take on what `get_parameters` gave. The next `learn` searches from there."""
        if (
            parameters.keys() != {"weights"}
            or np.shape(parameters["weights"]) != self._weights.shape
        ):
            raise SettingError(f"The parameters must be {len(self._weights):,} weights of CMA-ES.")
        self._take(parameters["weights"])
        self._search = None

    def close(self) -> None:
        """Close its environments."""
        if self._envs is not None:
            self._envs.close()

    def save(self, path: checkpoint.Target) -> None:
        """Write the search's mean, for `rw.load`; and if it is unfinished, all that it needs."""
        checkpoint.write(path, self.to_checkpoint(replay=False))

    def to_checkpoint(self, *, replay: bool) -> checkpoint.Checkpoint:
        bounds: checkpoint.Arrays = {}
        manifest = {
            "kind": "agent",
            "algorithm": self.algorithm,
            "settings": self._settings.values(),
            "spaces": [stored_spaces.describe(layout.space, bounds) for layout in self.spaces],
            "num_timesteps": self.num_timesteps,
            "fitnesses": self.fitnesses,
        }
        parts = {"policy": {"weights": self._weights}, "spaces": bounds}
        if self._search is not None:
            parts["search"] = {
                name: np.array(each) for name, each in self._search._asdict().items()
            }
        return checkpoint.Checkpoint(manifest, parts)

    @classmethod
    def load(cls, path: checkpoint.Target, env: Any = None, **settings: Any) -> Self:
        """Open what `save` wrote, as `rw.load` does. It needs an `env` only to learn on."""
        with checkpoint.opened(path) as saved:
            require_kind(saved, path, cls.algorithm)
            return cls.from_checkpoint(saved, path, env, settings)

    @classmethod
    def from_checkpoint(
        cls, saved: checkpoint.Checkpoint, path: Any, env: Any, settings: dict[str, Any]
    ) -> Self:
        agent = cls.__new__(cls)
        agent._envs = None
        with checkpoint.interpreting(path):
            agent._settings = EvolutionSettings(**{**saved.manifest["settings"], **settings})
            agent._begin(saved_spaces(saved), saved.parts["policy"]["weights"])
            agent.num_timesteps = int(saved.manifest["num_timesteps"])
            agent.fitnesses = [float(each) for each in saved.manifest["fitnesses"]]
            if held := saved.parts.get("search"):
                spent = held["spent"].astype(int).tolist()
                told = held["told"].reshape(len(spent), agent._settings.population)
                weights = held["weights"].reshape(agent._weights.shape)
                agent._search = _Search(
                    int(held["total"]), int(held["start"]), weights, [*told], spent
                )
        if env is not None:
            agent.set_env(env)
        return agent
