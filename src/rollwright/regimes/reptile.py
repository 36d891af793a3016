"""Reptile (Nichol, Achiam and Schulman 2018): parameters from which a task is quickly learned."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from rollwright.agents.agent import Agent
from rollwright.agents.regime import Regime
from rollwright.envs.host.base import EnvSpec, HostEnvs
from rollwright.envs.opening import is_recipe, open_envs
from rollwright.envs.trials import Family
from rollwright.errors import SettingError, spell_checked
from rollwright.evaluation.collect import collect
from rollwright.evaluation.evaluate import evaluate
from rollwright.evaluation.playing import LONGEST
from rollwright.learners.base import Phase
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import checked
from rollwright.settings.regimes import ReptileSettings
from rollwright.settings.schedules import Schedule
from rollwright.storage import manifests
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import from_named, to_named
from rollwright.training import trainer
from rollwright.training.callbacks import NEVER, PeriodicCallback
from rollwright.training.engine import Engine
from rollwright.training.frozen import Frozen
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


class Within(PeriodicCallback):
    """Stops training once a budget is spent."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def _left(self) -> int:
        model = self.model
        return self._budget.due_in(model.num_timesteps, model.num_episodes, model.n_envs)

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
    train: Buffer
    """The transitions that they were learned from."""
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
    _settings_class = ReptileSettings
    _regime: ReptileSettings
    tasks_done = 0
    """How many tasks it has trained on."""

    def __init__(self, policy: str, tasks: Any, **settings: Any) -> None:
        super().__init__(policy, tasks, **settings)
        self._engine.published = self._engine.state.policy
        self._change = jax.tree.map(np.zeros_like, self._engine.policy.networks)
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
        seed = checked("seed", self._seed if seed is None else seed, checks.count(0))
        envs = open_envs(env, self.n_envs if is_recipe(env) else None)
        agent = self._ordinary(self._engine.policy, envs, seed)
        if parameters is not None:
            agent.set_parameters(parameters)
        engine = agent._engine
        engine.put(engine.state._replace(policy=_synchronised(engine, engine.policy)))
        if steps != 0:
            agent.learn(budget.steps or _ENDLESS, [Within(budget), callback])
            engine.run.total_timesteps = engine.run.num_timesteps
            _learn_from_warm_up(engine, agent.num_episodes)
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
        assert train is not None
        played = collect(agent, episodes=1, deterministic=True, seed=agent._engine.seed, n_envs=1)
        test = train.fresh(len(played))
        test.extend(played)
        return Adaptation(agent.get_parameters(), train, test, played.episodes.mean)

    def _stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> EnvSpec:
        """Its own is a task that it never trains on."""
        if env is not None:
            return EnvSpec(env, dict(env_kwargs))
        seed = derived_seed(self._seed, Stream.EVALUATE)
        return EnvSpec(_task_maker(Family(*self._asked(None, env_kwargs)), seed), {})

    # Meta-training

    @property
    def _budget(self) -> Budget:
        return Budget(self._regime.inner_steps, self._regime.inner_episodes)

    def _check_budget(self) -> None:
        budget = self._budget
        if budget.steps is not None and budget.steps <= self.learning_starts:
            raise SettingError(
                f"inner_steps ({budget.steps}) must be above learning_starts "
                f"({self.learning_starts}), since each task has its own warm-up."
            )

    def _open_wrapped(self, source: EnvSpec, n_envs: int | None, backend: str) -> HostEnvs:
        self._family = Family(*source)
        return self._open_task(n_envs, backend)

    def _open_task(self, n_envs: int | None, backend: str) -> HostEnvs:
        seed = derived_seed(self._seed, Stream.REGIME, self.tasks_done)
        self._task = _task_maker(self._family, seed)
        return open_envs(self._task, n_envs, backend)

    def _start_over(self) -> None:
        super()._start_over()
        self._begin_task()

    def _move_to(self, env: Any, asked: AgentSettings) -> None:
        """The task under way is dropped."""
        super()._move_to(env, asked)
        self._engine.settings = self._engine.settings.replace(backend=asked.backend)
        self._begin_task()

    def _begin_task(self) -> None:
        self._engine.begin_anew(self._engine.policy)
        self._episodes_before = self.num_episodes

    def _due_in(self) -> int:
        steps = self.num_timesteps - self._engine.run.warm_up_from
        return self._budget.due_in(steps, self.num_episodes - self._episodes_before, self.n_envs)

    def _conduct(self) -> None:
        engine = self._engine
        is_only_task = engine.finished and not engine.run.warm_up_from  # or θ would never move
        if self._due_in() and not is_only_task:
            return
        _learn_from_warm_up(engine, self.num_episodes - self._episodes_before)
        start, adapted = engine.policy, engine.state.policy
        seed = derived_seed(self._seed, Stream.EVALUATE, self.tasks_done)
        test = evaluate(Frozen(engine, adapted), self._task, 1, seed=seed)
        self._change = jax.tree.map(
            lambda total, new, old: total + (np.asarray(new) - np.asarray(old)),
            self._change,
            adapted.networks,
            start.networks,
        )
        self.tasks_done += 1
        networks, rate = start.networks, self._rate()
        if self.tasks_done % self._regime.meta_batch_size == 0:
            share = np.float32(rate / self._regime.meta_batch_size)
            networks = jax.tree.map(
                lambda old, change: (np.asarray(old) + share * change).astype(old.dtype),
                networks,
                self._change,
            )
            self._change = jax.tree.map(np.zeros_like, self._change)
        engine.published = _synchronised(engine, Policy(networks, adapted.normalizer))
        self.logger.record_row(
            {"meta/test_return": test.mean, "meta/tasks": self.tasks_done, "meta/rate": rate}
        )
        earlier, envs = engine.attached.envs, self._open_task(self.n_envs, engine.settings.backend)
        envs.recipe = self._source
        engine.attach(envs)
        earlier.close()
        self._begin_task()

    def _rate(self) -> float:
        rate, run = self._regime.meta_learning_rate, self._engine.run
        remaining = float(run.remaining_at(run.warm_up_from))
        return rate(remaining) if isinstance(rate, Schedule) else rate

    # Files

    def _state(self, saved: Checkpoint) -> dict[str, Any]:
        saved.parts["task"] = to_named((self._engine.state.policy, self._change))
        return {"tasks_done": self.tasks_done, "episodes_before": self._episodes_before}

    def _restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        engine = self._engine
        engine.published = engine.state.policy
        template = (engine.policy, engine.policy.networks)
        adapted, self._change = from_named(template, saved.parts["task"])
        engine.put(engine.state._replace(policy=adapted))
        self.tasks_done = manifests.count(state["tasks_done"], "count of tasks")
        self._episodes_before = manifests.count(state["episodes_before"], "count of episodes")
        self._check_budget()
        if given.keys() & {"inner_steps", "inner_episodes"}:
            engine.run.warm_up_from, self._episodes_before = self.num_timesteps, self.num_episodes


def _learn_from_warm_up(engine: Engine, episodes: int) -> None:
    """If a task ended within `learning_starts`, take the gradient steps that its steps earn."""
    learner: Any = engine.learner
    steps = engine.run.num_timesteps - engine.run.warm_up_from
    if not 0 < steps <= learner.learning_starts:
        return
    if isinstance(learner.train_freq, int):
        rounds = math.ceil(steps / (learner.train_freq * engine.attached.envs.n_envs))
    else:
        rounds = episodes // learner.train_freq[0]
    phase = Phase("task", steps if learner.gradient_steps < 0 else rounds * learner.gradient_steps)
    engine.flush()
    while engine.run.pretrained.setdefault(phase.name, 0) < phase.steps:
        trainer.advance(engine, phase)
    del engine.run.pretrained[phase.name]


def _task_maker(family: Family, seed: int) -> Any:
    return functools.partial(family.task, seed)


def _synchronised(engine: Engine, policy: Policy) -> Policy:
    """With the targets equal to the networks that they follow."""
    learner: Any = engine.learner
    networks = learner.follow(engine.program.networks(jax.device_get(policy)), 1.0)
    return jax.device_put(
        policy._replace(networks=eqx.filter(networks, eqx.is_array)), engine.device
    )
