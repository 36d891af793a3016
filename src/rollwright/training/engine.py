"""A learner with its state, its environments and its counters."""

import dataclasses
from typing import Any

import jax
import numpy as np

from rollwright.compilation import sharing
from rollwright.compilation.cache import enabled_cache
from rollwright.envs.host.base import HostEnvs
from rollwright.envs.host.compiled_vec_env import CompiledVecEnv
from rollwright.errors import DivergenceError, RollwrightError, SettingError
from rollwright.learners.base import Learner, Phase, ReplayLearner
from rollwright.logging.logger import Logger
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.settings.agent import AgentSettings
from rollwright.settings.hyperparameters import (
    IDLE,
    STORED,
    WARM_UP,
    Hyperparameters,
    Static,
    with_numbers,
)
from rollwright.training import executors
from rollwright.training.compiled.driver import CompiledDriver
from rollwright.training.compiling import Size, size_for
from rollwright.training.driver import Chunk, Driver, Report, Snapshot
from rollwright.training.executors import Devices, Runner
from rollwright.training.feed import Feed
from rollwright.training.functions import AgentFunctions, Policy, State, split_arrays
from rollwright.training.host.actor import LearnerActor
from rollwright.training.host.driver import HostDriver
from rollwright.training.inputs import Inputs
from rollwright.training.normalizer import Normalizer
from rollwright.training.progress import Progress
from rollwright.training.replay_updates import Backlog
from rollwright.training.rollout import RolloutSpec
from rollwright.training.step_locals import StepLocals
from rollwright.transition import Episode

_MOST_TABULATED = 2**16  # beyond this many updates, Python schedules are interpolated


class Engine:
    """What an agent is made of, and what a checkpoint holds."""

    state: State

    def __init__(
        self, learner: Learner, settings: AgentSettings, spaces: Spaces, seed: int
    ) -> None:
        if settings.horizon is not None and learner.rollout_length % settings.horizon:
            name = "train_freq" if isinstance(learner, ReplayLearner) else "n_steps"
            raise SettingError(
                f"{name} ({learner.rollout_length}) must be a whole number of segments of "
                f"horizon={settings.horizon} steps."
            )
        enabled_cache()
        sharing.renew()
        self.settings, self.spaces, self.seed = settings, spaces, seed
        self.device = executors.find_device(settings.device)
        self.run, self.logger, self.inputs = Progress(), Logger(), Inputs()
        self.learning = False
        self.runner = Runner()
        self.published: Policy | None = None
        """The policy that the world sees, if not the one in training."""
        self.driver: Driver | None = None
        self.detached = Snapshot(0, None, {})
        """The driver's state while there are no environments."""
        self._locals: StepLocals | None = None
        self._sizes: dict[int, Size] = {}

        (networks, learner_state), self._skeleton = self._initial(learner)
        policy = Policy(networks, Normalizer.of(spaces.observation, settings.normalization))
        self.feed, backlog = None, None
        if isinstance(learner, ReplayLearner):
            self.feed = Feed(learner, spaces, seed, self.device)
            masks = ("action_mask",) * settings.action_masks
            self.feed.buffer._infos = (*settings.record_info, *masks)
            backlog = Backlog._make(np.zeros(2, np.int32))
        returns, rounding = np.zeros(1, np.float32), policy.normalizer.no_rounding()
        self.put(State._make((policy, learner_state, returns, backlog, rounding)))
        self.use(learner)

    def _initial(self, learner: Learner) -> tuple[tuple[Any, Any], Static[tuple[Any, Any]]]:
        key = keys_at(base_keys(self.seed, Stream.INITIALISE)[0], step_count_at(0))
        at_start, (observation, action) = Hyperparameters(learner), self.spaces
        starter = with_numbers(at_start.structure, at_start.at(np.ones(1))[0].tolist())
        return split_arrays(starter.init(observation.space, action.space, key))

    def reset_optimizer(self) -> None:
        """Keep the networks, and start the rest of the learner's state anew."""
        (_, fresh), _ = self._initial(self.learner)
        self.put(self.state._replace(learner=fresh))

    def begin_anew(self, policy: Policy) -> None:
        """Go on as a new replay agent with this policy would, but for the counters."""
        assert self.feed is not None
        self.attached.restore(Snapshot(self.snapshot().clock, None, {}))
        self.feed.buffer.reset()
        self.feed.stored = 0
        self.run.warm_up_again()
        self.state = State(policy, None, *jax.tree.map(np.zeros_like, self.state[2:]))
        self.reset_optimizer()

    @property
    def policy(self) -> Policy:
        """What acts outside training."""
        return self.state.policy if self.published is None else self.published

    def put(self, state: State) -> None:
        """Take on a state, wherever its arrays are."""
        self.state = jax.device_put(state, self.device)

    def use(self, learner: Learner) -> None:
        """Go on with other hyperparameters."""
        if self.feed is not None:
            assert isinstance(learner, ReplayLearner)
            self.flush()
            self.feed.use(learner)
        self.learner, self.hyperparameters = learner, Hyperparameters(learner)
        self._playing = Hyperparameters(learner.outside_training())
        self.program = AgentFunctions(
            self.hyperparameters.structure,
            self._skeleton,
            self.spaces,
            Static(self.settings.reward_fn),
            self.settings.continuing,
        )

    def attach(self, envs: HostEnvs, *, same_task: bool = False) -> None:
        """Go on in these environments. Unless they are the `same_task`, episodes start anew."""
        self.spaces.require(envs.spaces)
        self.close_step()
        if not self.run.total_timesteps:  # a trained agent opens on any machine, if only to act
            self.devices(envs.n_envs)
        if self.feed is not None:
            self.flush()
            self.feed.attach(envs)
        self.inputs.attach(envs)
        snapshot, settings = self.snapshot(), self.settings
        if len(self.state.returns) != envs.n_envs:
            snapshot = Snapshot(snapshot.clock, None, {})
            self.put(self.state._replace(returns=np.zeros(envs.n_envs, np.float32)))  # type: ignore[arg-type]
        length = self.learner.rollout_length
        kept = settings.record_info, settings.log_info
        plan = RolloutSpec(length, settings.horizon, *kept, masks=settings.action_masks)
        if isinstance(envs, CompiledVecEnv):
            if settings.seed is not None:  # as in SB3, it replaces one that the environments have
                envs.next_seed = None
            self.driver = CompiledDriver(envs, plan, self.seed, self.device)
        else:
            self.driver = self._host_driver(envs, plan)
        self.driver.restore(snapshot if same_task else snapshot._replace(episodes={}))

    def _host_driver(self, envs: HostEnvs, plan: RolloutSpec) -> HostDriver:
        seeded = self.settings.seed is not None or envs.given is None
        return HostDriver(envs, plan, self.seed, self.device, seeded=seeded)

    def devices(self, n_envs: int) -> Devices | None:
        """Those that would share this many environments, if the settings ask for several."""
        count = self.settings.n_devices
        return None if count == 1 else Devices(self.device, count, self.learner, n_envs)

    def start_over(self) -> None:
        """Count from zero, with new episodes and a new rollout."""
        self.devices(self.attached.envs.n_envs)  # refuses before the counters are lost
        self.flush()
        self.run = self.run.anew()
        self.attached.restore(Snapshot(self.snapshot().clock, None, {}))

    def flush(self) -> None:
        """Bring any replay up to the latest closed step, once its layout is known."""
        if self.feed is not None and (self.driver or self.feed.shelf.contents):
            closed = self.cursor - (self._locals is not None)
            rollout = self.snapshot().rollout if closed else None
            self.feed.flush(jax.tree.map(lambda rows: rows[:closed], rollout))

    def open_step(self, episodes: list[Episode]) -> dict[str, Any]:
        """The latest step, as callbacks' `locals`. They may write to it until it is closed."""
        self._locals = StepLocals(
            *self.attached.last_step(), self.spaces, episodes, self.run.seconds
        )
        return self._locals.values

    def close_step(self) -> None:
        """Keep the latest step as the callbacks have left it."""
        self._take_writes()
        self._locals = None

    def _take_writes(self) -> None:
        if self._locals is not None:
            self._locals.write_back()
            self.attached.take_writes()

    def snapshot(self) -> Snapshot:
        """The state of collection."""
        self._take_writes()
        return self.detached if self.driver is None else self.driver.snapshot()

    @property
    def attached(self) -> Driver:
        """The driver, once there are environments."""
        assert self.driver is not None
        return self.driver

    @property
    def steps_left(self) -> int:
        """Steps of each environment until the run is over."""
        driver = self.attached
        return self.run.steps_left(driver.envs.n_envs, driver.plan.n_steps, driver.cursor)

    @property
    def warm_up(self) -> int:
        """The steps of random warm-up in the current run."""
        learner, total = self.learner, self.run.total_timesteps
        return learner.warm_up_in(total) if isinstance(learner, ReplayLearner) else 0

    @property
    def warm_up_left(self) -> int:
        """Steps of each environment that are still sure to have no gradient steps."""
        _, idle = self.run.waits_at(self.run.num_timesteps, self.warm_up)
        return int(idle) // self.attached.envs.n_envs

    @property
    def cursor(self) -> int:
        """Steps of each environment since the last update."""
        return self.detached.cursor if self.driver is None else self.driver.cursor

    @property
    def phase(self) -> Phase | None:
        """The first phase of pretraining that is not over."""
        phases = self.learner.phases if isinstance(self.learner, ReplayLearner) else ()
        done = self.run.pretrained
        return next((phase for phase in phases if done.get(phase.name, 0) < phase.steps), None)

    @property
    def finished(self) -> bool:
        """Whether the latest `learn` has taken every step and every update."""
        has_stepped = self.run.num_timesteps >= self.run.total_timesteps and self.cursor == 0
        return has_stepped and self.phase is None

    def numbers_now(self) -> Any:
        """The row of hyperparameters at the current step."""
        return self.hyperparameters.at(self.run.remaining_at([self.run.num_timesteps]))[0]

    def update_steps(self, steps: int) -> range:
        """The step count at the end of each rollout that the next `steps` steps touch."""
        n_envs, n_steps = self.attached.envs.n_envs, self.attached.plan.n_steps
        start = self.run.num_timesteps - self.attached.cursor * n_envs
        rollouts = max(-(-(self.attached.cursor + steps) // n_steps), 1)
        stride = n_steps * n_envs
        return range(start + stride, start + (rollouts + 1) * stride, stride)

    def tabulate(self) -> None:
        """Evaluate Python schedules at the run's updates: the same ones, wherever it stands."""
        points = self.update_steps(self.steps_left)
        points = range(points.start % points.step, points.stop, points.step)
        count = -((points.start - points.stop) // points.step)  # `len` fails from 2**63
        points = points[:: count // _MOST_TABULATED + 1]
        for table in self.hyperparameters.tables:
            table.cover(self.run.remaining_at(points))

    @property
    def training_program(self) -> AgentFunctions:
        """The program, with what it needs to know of the replay and of the size of its batches."""
        n_envs, learner = self.attached.envs.n_envs, self.learner
        rows = max(n_envs, getattr(learner, "batch_size", n_envs * learner.rollout_length))
        if rows not in self._sizes:  # walking the networks would slow a run that stops at each step
            has_images = any(leaf.is_image for leaf in self.spaces.observation.leaves)
            networks = self.state.policy.networks
            self._sizes[rows] = "large" if has_images else size_for(networks, rows)
        store, goals = (self.feed.shelf.store, self.feed.goals) if self.feed else (None, None)
        goals = goals and goals.current()
        return dataclasses.replace(self.program, store=store, goals=goals, size=self._sizes[rows])

    def advance(self, steps: int, *, hold_last_update: bool = False) -> tuple[Report, range]:
        """Run one chunk. Also returns the step counts at which its updates fall."""
        points = self.update_steps(steps)
        numbers = self.hyperparameters.at(self.run.remaining_at(points))
        if isinstance(driver := self.attached, CompiledDriver) and not driver.settle():
            host = self._host_driver(driver.envs, driver.plan)
            driver.hand_over(host, self.training_program, self.state, numbers[0])
            self.driver = host
        means = self.feed, self.runner, self.devices(self.attached.envs.n_envs), self.steps_left
        chunk = Chunk(self.run.num_timesteps, steps, numbers, hold_last_update, *means)
        if self.feed is None:
            report = self.attached.advance(self.training_program, self.state, chunk)
        else:
            report = self._advance_with_replay(self.feed, chunk, points)
        self.state = report.state
        self.run.num_timesteps += report.steps * self.attached.envs.n_envs
        if report.steps:
            self.inputs.note_steps(self.attached)
        return report, points

    def _advance_with_replay(self, feed: Feed, chunk: Chunk, points: range) -> Report:
        assert isinstance(self.learner, ReplayLearner)
        if not self.attached.running:
            self.flush()
            feed.writer = object()
        feed.before_steps()
        starts = np.asarray(points, np.float64) - points.step
        waits = self.run.waits_at(starts, self.warm_up)
        chunk.numbers[:, WARM_UP], chunk.numbers[:, IDLE] = waits
        chunk.numbers[0, STORED] = feed.stored
        report = self.attached.advance(self.training_program, self.state, chunk)
        if report.updates:
            feed.stored = 0
        if isinstance(report.error, DivergenceError):
            feed.stored = self.learner.rollout_length  # the update is discarded, but not its rows
            try:
                if feed.goals is not None:
                    feed.goals.check()
            except RollwrightError as cause:
                report.error = cause
        return report

    def outside_training(self, remaining: Any) -> tuple[AgentFunctions, Any]:
        """The program that acts outside training, and a table of its one row of numbers."""
        program = dataclasses.replace(self.program, learner=self._playing.structure)
        return program, self._playing.at(np.array([remaining], float))

    def actor(self, n_envs: int, seed: int, *, deterministic: bool) -> LearnerActor:
        """The current policy, with random draws of its own, to act outside training."""
        period = self.learner.rollout_length
        actor = LearnerActor(n_envs, seed, self.device, deterministic=deterministic, period=period)
        program, numbers = self.outside_training(self.run.remaining_at(self.run.num_timesteps))
        actor.use(program, self.policy, numbers)
        return actor
