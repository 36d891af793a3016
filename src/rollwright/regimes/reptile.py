"""Reptile (Nichol, Achiam and Schulman 2018): parameters from which a task is quickly learned."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rollwright.agents.agent import Agent
from rollwright.agents.regime import Regime
from rollwright.envs.base import EnvBatch
from rollwright.envs.opening import EnvSpec, can_copy, open_envs
from rollwright.envs.trials import Family
from rollwright.errors import SettingError, spell_checked
from rollwright.evaluation.collect import collect
from rollwright.evaluation.evaluate import evaluate
from rollwright.evaluation.playing import LONGEST
from rollwright.learners.base import Learner, ReplayLearner
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.regimes import ReptileSettings
from rollwright.settings.schedules import Schedule
from rollwright.storage import manifests
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import from_named, to_named
from rollwright.training.callbacks import NEVER, PeriodicCallback
from rollwright.training.functions import Policy


@dataclasses.dataclass(frozen=True)
class Budget:
    """Steps and episodes on one task. Whichever ends first ends it."""

    steps: int | None
    episodes: int | None

    def due_in(self, steps: int, episodes: int, n_envs: int) -> int:
        """Steps of each environment that are sure not to pass it; 0 once it is spent."""
        most = self.steps or (self.episodes or 0) * LONGEST  # in case an episode never ends
        pairs = ((most, steps), (self.episodes, episodes))
        return min(max(-((used - limit) // n_envs), 0) for limit, used in pairs if limit)

    def left_for(self, agent: Agent, steps: int, episodes: int) -> int:
        """The same, but an agent with no replay finishes its rollout, or those steps were lost."""
        unfinished = 0 if agent.has_replay else -agent.rollout_step % agent.rollout_length
        return self.due_in(steps, episodes, agent.n_envs) or unfinished


class Within(PeriodicCallback):
    """Stops training once a budget is spent."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def _left(self) -> int:
        model = self.model
        return self._budget.left_for(model, model.num_timesteps, model.num_episodes)

    def due_in(self) -> int:
        return self._left() or NEVER

    def _on_step(self) -> bool:
        return self._left() > 0


_ENDLESS = 10**12  # steps, for a budget of episodes alone


@dataclasses.dataclass(frozen=True, eq=False)
class Adaptation:
    """What `Reptile.inner_loop` gives."""

    parameters: Arrays
    """The adapted ones, as from `get_parameters`."""
    train: Buffer | None
    """The transitions that they were learned from; None for a learner with no replay."""
    test: Buffer
    """One episode of the adapted policy's deterministic actions."""
    test_return: float
    """That episode's return."""


class Reptile(Regime):
    """Adapt from θ to one task after another, and move θ towards the results: θ += ε·mean(φ − θ).

    `predict`, evaluation and `get_parameters` see θ. `adapt` gives an agent for one task. It also
    takes the settings of its `learner`.

    Args:
        policy: Such as "MlpPolicy".
        tasks: A family of environments, as for `RL2`.
    """

    algorithm = "reptile"
    settings_class = ReptileSettings
    regime_settings: ReptileSettings
    tasks_done = 0
    """How many tasks it has trained on."""

    def __init__(self, policy: str | None, tasks: Any, **settings: Any) -> None:
        super().__init__(policy, tasks, **settings)
        self.show(self.training_policy)
        self._change = jax.tree.map(np.zeros_like, self.policy_state.networks)
        self._episodes_before = 0
        self._check_budget()

    # Adapting

    @spell_checked
    def adapt(
        self,
        env: Any,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        seed: int | None = None,
        callback: Any = None,
    ) -> Agent:
        """An ordinary agent that started from θ, or from `parameters`, and has trained on `env`.

        It starts with an empty replay and new optimisers. Without `steps` or `episodes`, the
        budget is that of meta-training.

        Args:
            env: One task.
            steps: Train for at most this many; 0 trains nothing.
            episodes: Train for at most this many.
            parameters: As from `get_parameters`, in place of θ.
            seed: By default, this agent's.
            callback: As for `learn`.
        """
        steps = checked("steps", steps, checks.optional(checks.count(0)))
        episodes = checked("episodes", episodes, checks.optional(checks.count()))
        budget = self._budget if steps is None and episodes is None else Budget(steps, episodes)
        seed = checked("seed", self.base_seed if seed is None else seed, checks.count(0))
        envs = open_envs(env, self.n_envs if can_copy(env) else None)
        agent = self.ordinary_agent(self.policy_state, envs, seed)
        if parameters is not None:
            agent.set_parameters(parameters)
        agent.set_parameters(to_named(self.synchronized(agent.policy_state)))
        if steps != 0:
            agent.learn(budget.steps or _ENDLESS, [Within(budget), callback])
            agent.total_timesteps = agent.num_timesteps
            _learn_from_warm_up(agent, agent.num_timesteps, agent.num_episodes)
        return agent

    @spell_checked
    def inner_loop(
        self,
        env: Any,
        parameters: Mapping[str, Any] | None = None,
        *,
        steps: int | None = None,
        episodes: int | None = None,
        seed: int | None = None,
    ) -> Adaptation:
        """`adapt`, and then one test episode: the pieces that other outer loops need."""
        agent = self.adapt(env, steps, episodes=episodes, parameters=parameters, seed=seed)
        train = agent.replay_buffer
        played = collect(agent, episodes=1, deterministic=True, seed=agent.base_seed, n_envs=1)
        if train is None:
            test = Buffer(self.observation_space, self.action_space, len(played))
        else:
            test = train.fresh(len(played))
        test.extend(played)
        return Adaptation(agent.get_parameters(), train, test, played.episodes.mean)

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        """Its own is a task that it never trains on."""
        if env is not None:
            return EnvSpec(env, dict(env_kwargs))
        seed = derived_seed(self.base_seed, Stream.EVALUATE)
        return EnvSpec(_task_maker(Family(*self.source_for(None, env_kwargs)), seed), {})

    # Meta-training

    @property
    def _budget(self) -> Budget:
        return Budget(self.regime_settings.inner_steps, self.regime_settings.inner_episodes)

    def require_learner(self, learner: Learner) -> None:
        if isinstance(learner, ReplayLearner) and (
            learner.needs_demonstrations or learner.demonstrations is not None
        ):
            raise SettingError(
                f"Reptile starts each task with an empty replay, so {type(learner).__name__} "
                "cannot learn from demonstrations. Choose a learner that needs none."
            )

    def _check_budget(self) -> None:
        budget = self._budget
        if self.has_replay and budget.steps is not None and budget.steps <= self.learning_starts:
            raise SettingError(
                f"inner_steps ({budget.steps}) must be above learning_starts "
                f"({self.learning_starts}), since each task has its own warm-up."
            )

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        self._family = Family(*source)
        return self._open_task(n_envs, backend)

    def _open_task(self, n_envs: int | None, backend: str) -> EnvBatch:
        seed = derived_seed(self.base_seed, Stream.REGIME, self.tasks_done)
        self._task = _task_maker(self._family, seed)
        return open_envs(self._task, n_envs, backend)

    def on_start_over(self) -> None:
        self._begin_task()

    def on_set_env(self) -> None:
        self._begin_task()  # the task under way is dropped

    def _begin_task(self) -> None:
        self.restart(self.policy_state)
        self._episodes_before = self.num_episodes

    @property
    def _spent(self) -> tuple[int, int]:
        """The steps and the episodes on the task under way."""
        return self.num_timesteps - self.restarted_at, self.num_episodes - self._episodes_before

    def due_in(self) -> int:
        return self._budget.left_for(self, *self._spent)

    def between_chunks(self) -> None:
        is_only_task = self.is_finished and not self.restarted_at  # or θ would never move
        if self.due_in() and not is_only_task:
            return
        _learn_from_warm_up(self, *self._spent)
        start, adapted = self.policy_state, self.training_policy
        seed = derived_seed(self.base_seed, Stream.EVALUATE, self.tasks_done)
        test = evaluate(self.freeze(adapted), self._task, 1, seed=seed)
        self._change = jax.tree.map(_summed, self._change, adapted.networks, start.networks)
        self.tasks_done += 1
        networks, rate = start.networks, self._rate()
        if self.tasks_done % self.regime_settings.meta_batch_size == 0:
            share = np.float32(rate / self.regime_settings.meta_batch_size)
            networks = jax.tree.map(functools.partial(_moved, share), networks, self._change)
            self._change = jax.tree.map(np.zeros_like, self._change)
        self.show(self.synchronized(Policy(networks, adapted.normalizer)))
        self.logger.record_row(
            {"meta/test_return": test.mean, "meta/tasks": self.tasks_done, "meta/rate": rate}
        )
        earlier, envs = self.envs, self._open_task(self.n_envs, self.get_settings().backend)
        envs.spec = self.env_source
        self.use_envs(envs)
        earlier.close()
        self._begin_task()

    def _rate(self) -> float:
        rate = self.regime_settings.meta_learning_rate
        remaining = max(1 - self.restarted_at / max(self.total_timesteps, 1), 0.0)
        return rate(remaining) if isinstance(rate, Schedule) else rate

    # Files

    def state(self, saved: Checkpoint, *, replay: bool) -> dict[str, Any]:
        saved.parts["task"] = to_named((self.training_policy, self._change))
        return {"tasks_done": self.tasks_done, "episodes_before": self._episodes_before}

    def restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        self.show(start := self.training_policy)
        self.training_policy, self._change = from_named(
            (start, start.networks), saved.parts["task"]
        )
        self.tasks_done = manifests.count(state["tasks_done"], "count of tasks")
        self._episodes_before = manifests.count(state["episodes_before"], "count of episodes")
        self._check_budget()
        if given.keys() & {"inner_steps", "inner_episodes"}:
            self.restarted_at, self._episodes_before = self.num_timesteps, self.num_episodes


def _is_real(array: Any) -> bool:
    """A user's networks may also hold counts and flags, which have no mean."""
    return bool(jax.numpy.issubdtype(array.dtype, np.inexact))


def _summed(total: Any, new: Any, old: Any) -> Any:
    return total + (np.asarray(new) - np.asarray(old)) if _is_real(old) else total


def _moved(share: Any, old: Any, change: Any) -> Any:
    return (np.asarray(old) + share * change).astype(old.dtype) if _is_real(old) else old


def _learn_from_warm_up(agent: Agent, steps: int, episodes: int) -> None:
    """If a task ended within `learning_starts`, take the gradient steps that its steps earn."""
    if not (agent.has_replay and 0 < steps <= agent.learning_starts):
        return
    if isinstance(agent.train_freq, int):
        rounds = math.ceil(steps / (agent.train_freq * agent.n_envs))
    else:
        rounds = episodes // agent.train_freq[0]
    agent.train(steps if agent.gradient_steps < 0 else rounds * agent.gradient_steps)


def _task_maker(family: Family, seed: int) -> Any:
    return functools.partial(family.task, seed)
