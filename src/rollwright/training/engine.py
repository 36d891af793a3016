"""A learner with its state, its environments and its counters."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from rollwright import rewards
from rollwright.compilation import devices, sharing
from rollwright.compilation.programs import Size, size_for
from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.values import Array
from rollwright.errors import SettingError, StorageError
from rollwright.learners.base import Learner, Phase, Reward
from rollwright.learners.hooks import call_named
from rollwright.logging.logger import Logger
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.memory import at_most_weights, require_memory
from rollwright.networks.memory import memory_size
from rollwright.replay.allocation import size_of
from rollwright.replay.buffer import Buffer
from rollwright.replay.files import saved_layout, saved_spaces
from rollwright.settings.agent import AgentSettings
from rollwright.settings.hyperparameters import Hyperparameters, with_row
from rollwright.settings.plain import missing_code
from rollwright.storage import manifests, trees
from rollwright.storage.checkpoint import Arrays, Target, interpreting, opened
from rollwright.team import CENTRAL, team_of
from rollwright.training import teams
from rollwright.training.compiled.driver import CompiledDriver
from rollwright.training.driver import ChunkInput, ChunkOutput, Driver, Snapshot, Stretch
from rollwright.training.executors import Executor, ShardedExecutor
from rollwright.training.functions import (
    AgentFunctions,
    LearnerArrays,
    Policy,
    Shaping,
    Skeleton,
    State,
    divergence,
)
from rollwright.training.host.actor import LearnerActor
from rollwright.training.host.driver import HostDriver
from rollwright.training.inputs import Inputs
from rollwright.training.normalizer import Normalizer
from rollwright.training.progress import Progress
from rollwright.training.rollout import RolloutSpec
from rollwright.training.step_locals import StepLocals
from rollwright.training.strategies import Layout, strategy_for
from rollwright.transition import Episode, Transition

_MOST_TABULATED = 2**16  # beyond this many updates, Python schedules are interpolated


class Engine:
    """What an agent is made of, and what a checkpoint holds."""

    _state: State
    _stretch: Stretch | None = None

    def __init__(
        self, learner: Learner, settings: AgentSettings, spaces: Spaces, seed: int
    ) -> None:
        sharing.renew()
        self.settings = settings.replace(reward_fn=rewards.coerce(settings.reward_fn))
        self.spaces, self.seed = spaces, seed
        self.team = team_of(spaces.observation.space)
        self.device = devices.find_device(settings.device)
        self.strategy = strategy_for(learner, settings, spaces, seed, self.device)
        if settings.horizon is not None and learner.rollout_length % settings.horizon:
            raise SettingError(
                f"{self.strategy.rollout_setting} ({learner.rollout_length}) must be a whole "
                f"number of segments of horizon={settings.horizon} steps."
            )
        self.run, self.logger, self.inputs = Progress(), Logger(), Inputs()
        self.learning = False
        self.executor = Executor()
        self.eval_policy: Policy | None = None
        """The policy that acts outside training, if not the one in training."""
        self.driver: Driver | None = None
        self.detached = Snapshot(0, None, {})
        """The driver's state while there are no environments."""
        self._locals: StepLocals | None = None
        self._sizes: dict[int, Size] = {}
        self._unopened_reward: Arrays = {}
        """The saved state of a `Reward` whose code was not passed to `load`."""

        (networks, learner_state), self._skeleton = self._initial_learner()
        self.strategy.keep_memory(memory_size(self._skeleton.combine((networks, learner_state))[0]))
        reward, self._reward_skeleton = self._initial_reward()
        if self.team is None:
            normalizer = Normalizer.of(spaces.observation, settings.normalization)
        else:
            normalizer = teams.TeamNormalizer.for_team(spaces, settings.normalization)
        carried = self.no_returns(1), self.strategy.backlog, normalizer.no_rounding(), reward
        self.put(State(Policy(networks, normalizer), learner_state, *carried))
        self.use(self.learner)

    @classmethod
    def new(cls, learner: Learner, settings: AgentSettings, envs: EnvBatch, seed: int) -> Self:
        """For a new agent. Only here are the `demonstrations` that a learner names opened."""
        learner = learner.with_critic_only(
            [k for k in envs.critic_only if k not in learner.critic_only]
        )
        engine = cls(learner, settings, envs.spaces, seed)
        engine.attach(envs)
        engine.strategy.replay_bytes(envs.n_envs)  # refuses a capacity that cannot fit
        if engine.strategy.off_policy and (data := learner.values()["demonstrations"]) is not None:
            engine.take_demonstrations(data)
        elif engine.strategy.needs_demonstrations:
            raise SettingError(
                f"{type(learner).__name__} needs demonstrations: a Minari dataset or its id, the "
                "result of rw.collect, a replay or its file, an .npz, or a dictionary of arrays."
            )
        engine.take_datasets(learner.values())
        return engine

    # The state

    @property
    def state(self) -> State:
        stretch = self._stretch
        return self._state if stretch is None else stretch.state()

    @property
    def learner(self) -> Learner:
        return self.strategy.learner

    @property
    def policy(self) -> Policy:
        """What acts outside training."""
        return self.state.policy if self.eval_policy is None else self.eval_policy

    def put(self, state: State) -> None:
        """Take on a state, wherever its arrays are."""
        self.end_stretch()
        self._state = jax.device_put(state, self.device)

    def _initialised(self, part: Learner | Reward, index: int) -> Any:
        """What its `init` gives, under the hyperparameters of the start."""
        table, (observation, action) = Hyperparameters(part), self.spaces
        starter = with_row(table.structure, table.row(0.0).tolist())
        with devices.computing_on(self.device):
            key = keys_at(base_keys(self.seed, Stream.INITIALISE, 2)[index], step_count_at(0))
            if self.team is not None:
                return teams.initialised(self.spaces, starter.init, key)
            return starter.init(observation.space, action.space, key)

    def no_returns(self, n_envs: int) -> Any:
        """The state's `returns` before any step."""
        return np.zeros((n_envs, len(self.team.players)) if self.team else n_envs, np.float32)

    def _initial_learner(self) -> tuple[LearnerArrays, Skeleton]:
        if self.team is not None:
            central = [CENTRAL] * self.team.central_critic
            pairs = self._initialised(self.learner.with_critic_only(central), 0).items()
            return Skeleton.split(tuple({name: pair[i] for name, pair in pairs} for i in (0, 1)))
        match self._initialised(self.learner, 0):
            case (networks, state):
                return Skeleton.split((networks, state))
        raise SettingError(f"{type(self.learner).__name__}.init must return networks and a state.")

    def _initial_reward(self) -> tuple[Any, Skeleton]:
        if not isinstance(part := self.settings.reward_fn, Reward):
            return Skeleton.split(None)
        # A checkpoint's size is no limit, since `load` may add a part. Ours bound their widths.
        with at_most_weights(math.inf):
            state = call_named(f"{type(part).__name__}.init", self._initialised, part, 1)
        return Skeleton.split(state)

    def reset_optimizer(self) -> None:
        """Keep the networks, and start the rest of the learner's state anew."""
        (_, fresh), _ = self._initial_learner()
        self.put(self.state._replace(learner=fresh))

    def restart(self, policy: Policy) -> None:
        """Go on as a new agent with this policy would, except for the counters."""
        if self.strategy.needs_demonstrations:
            name = type(self.learner).__name__
            raise SettingError(f"{name} cannot start again: it would lose its demonstrations.")
        self._drop_rollout()
        self.strategy.reset()
        self.run.warm_up_again()
        (_, learner_state), _ = self._initial_learner()
        reward, _ = self._initial_reward()
        returns, rounding = jax.tree.map(np.zeros_like, (self.state.returns, self.state.rounding))
        self.put(State(policy, learner_state, returns, self.strategy.backlog, rounding, reward))

    def synchronized(self, policy: Policy) -> Policy:
        """The policy, with its target networks equal to those that they follow."""
        networks = self.learner.sync_targets(self.functions.networks(jax.device_get(policy)))
        _, state = self._skeleton.combine(self.state.arrays)
        name = f"{type(self.learner).__name__}.sync_targets"
        arrays, _ = self._skeleton.arrays_of(name, (networks, state), self.state.arrays)
        return jax.device_put(policy._replace(networks=arrays), self.device)

    def use(self, learner: Learner) -> None:
        """Go on with other hyperparameters."""
        self.flush()
        self.strategy.use(learner)
        self.hyperparameters = Hyperparameters(learner)
        self._outside_training = Hyperparameters(learner.outside_training())
        reward_fn: Any = self.hyperparameters.include(self.settings.reward_fn)
        shaping = Shaping(reward_fn, self._reward_skeleton, self.settings.continuing)
        self.functions = AgentFunctions(
            self.hyperparameters.structure,
            self._skeleton,
            self.spaces,
            shaping,
            is_normalizer_frozen=self.settings.freeze_normalization,
        )
        if self.team is not None:
            self.functions = teams.TeamFunctions(**vars(self.functions), team=self.team)

    def adjust(self, learner: Learner) -> None:
        """`use`, for a hyperparameter that the user has assigned."""
        if self.driver is not None:
            learner.require_envs(self.driver.envs.n_envs)
        self.use(learner)
        if self.learning:
            self.tabulate()

    def reseed(self, seed: int) -> None:
        """Take every later draw from this seed, starting with new episodes."""
        self.settings = self.settings.replace(seed=seed)
        self.seed = int(seed)
        if self.driver is None:
            self.detached = self.detached._replace(episodes={})
        else:
            self.attach(self.driver.envs)

    # Environments

    def attach(self, envs: EnvBatch, *, same_task: bool = False) -> None:
        """Go on in these environments. Unless they are the `same_task`, episodes start anew."""
        self.spaces.require(envs.spaces)
        self.learner.require_envs(envs.n_envs)
        self.close_step()
        if not self.run.total_timesteps:  # a trained agent opens on any machine, if only to act
            self._executor_for(envs.n_envs)
        self.flush()
        self.strategy.attach(envs)
        self.inputs.attach(envs)
        snapshot, settings = self.snapshot(), self.settings
        if len(self.state.returns) != envs.n_envs:
            snapshot = snapshot._replace(rollout=None, episodes={})
            self.put(self.state._replace(returns=self.no_returns(envs.n_envs)))
        length = self.learner.rollout_length
        kept = settings.record_info, settings.log_info
        spec = RolloutSpec(length, settings.horizon, *kept, masks=settings.action_masks)
        if isinstance(envs, CompiledVecEnv):
            if settings.seed is not None:  # as in SB3, it replaces one that the environments have
                envs.next_seed = None
            self.driver = CompiledDriver(envs, spec, self.seed, self.device)
        else:
            self.driver = self._host_driver(envs, spec)
        self.driver.restore(snapshot if same_task else snapshot._replace(episodes={}))

    def _host_driver(self, envs: EnvBatch, spec: RolloutSpec) -> HostDriver:
        seeded = self.settings.seed is not None or envs.given is None
        return HostDriver(envs, spec, self.seed, self.device, seeded=seeded)

    def _executor_for(self, n_envs: int) -> Executor:
        """Refuses `n_devices` that cannot share this many environments."""
        if (count := self.settings.n_devices) == 1:
            return self.executor
        return ShardedExecutor(self.device, count, self.learner, n_envs)

    def start_over(self) -> None:
        """Count from zero, with new episodes and a new rollout."""
        self._executor_for(self.attached.envs.n_envs)  # refuses before the counters are lost
        self.flush()
        self.run = self.run.anew()
        self._drop_rollout()

    def _drop_rollout(self) -> None:
        self.attached.restore(self.snapshot()._replace(rollout=None, episodes={}))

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
        self.end_stretch()
        return self.detached if self.driver is None else self.driver.snapshot()

    @property
    def attached(self) -> Driver:
        """The driver, once there are environments."""
        assert self.driver is not None
        return self.driver

    # Where the run stands

    @property
    def steps_left(self) -> int:
        """Steps of each environment until the run is over."""
        driver = self.attached
        return self.run.steps_left(driver.envs.n_envs, driver.spec.n_steps, driver.cursor)

    @property
    def warm_up_left(self) -> int:
        """Steps of each environment that are still sure to have no gradient steps."""
        warm_up = self.strategy.warm_up_in(self.run.total_timesteps)
        _, idle = self.run.waits_at(self.run.num_timesteps, warm_up)
        return int(idle) // self.attached.envs.n_envs

    @property
    def cursor(self) -> int:
        """Steps of each environment since the last update."""
        return self.detached.cursor if self.driver is None else self.driver.cursor

    @property
    def phase(self) -> Phase | None:
        """The first phase of pretraining that is not over."""
        phases, done = self.strategy.phases, self.run.pretrained
        return next((phase for phase in phases if done.get(phase.name, 0) < phase.steps), None)

    @property
    def finished(self) -> bool:
        """Whether the latest `learn` has taken every step and every update."""
        has_stepped = self.run.num_timesteps >= self.run.total_timesteps and self.cursor == 0
        return has_stepped and self.phase is None

    @property
    def _remaining(self) -> float:
        return float(self.run.remaining_at(self.run.num_timesteps))

    def _row_now(self) -> Array:
        return self.hyperparameters.at(np.array([self._remaining]))[0]

    def update_steps(self, steps: int) -> range:
        """The step count at the end of each rollout that the next `steps` steps touch."""
        n_envs, n_steps = self.attached.envs.n_envs, self.attached.spec.n_steps
        start = self.run.num_timesteps - self.attached.cursor * n_envs
        rollouts = max(-(-(self.attached.cursor + steps) // n_steps), 1)
        stride = n_steps * n_envs
        return range(start + stride, start + (rollouts + 1) * stride, stride)

    def tabulate(self) -> None:
        """Evaluate Python schedules at the run's updates: the same ones, wherever it stands."""
        self.end_stretch()
        points = self.update_steps(self.steps_left)
        points = range(points.start % points.step, points.stop, points.step)
        count = -((points.start - points.stop) // points.step)  # `len` fails from 2**63
        points = points[:: count // _MOST_TABULATED + 1]
        for table in self.hyperparameters.tables:
            table.cover(self.run.remaining_at(points))

    # Training

    def require_ready(self) -> None:
        """Refuse to train without the memory or the demonstrations that it takes."""
        self._require_memory()
        if not (self.strategy.needs_demonstrations and (self.run.replay_is_lost or self.phase)):
            return
        if not (replay := self.strategy.with_replay()).holds_earlier_steps(len(self.state.returns)):
            name = replay.learner.demonstrations
            raise SettingError(
                f"{type(self.learner).__name__} learns from its demonstrations, but its replay is "
                f"empty. Pass demonstrations={'...' if name is None else repr(name)} to load(), or "
                "save with replay=True."
            )

    def _require_memory(self) -> None:
        """Only the transitions are counted, so whatever is refused could never have run."""
        for name, rows in self.strategy.transitions_held(self.attached.envs.n_envs).items():
            what = f"{name} is {rows:,} transitions, which"
            require_memory(rows * self._transition_bytes, what, "Lower it.", device=self.device)

    @property
    def _transition_bytes(self) -> int:
        observation, action = self.spaces
        leaves = (*observation.leaves, *observation.leaves, *action.leaves)
        return sum(leaf.size * leaf.stored_dtype.itemsize for leaf in leaves) + 6

    @property
    def nbytes(self) -> int:
        """The memory that the state, a rollout and a full replay take."""
        n_envs = len(self.state.returns)
        rollout = self.learner.rollout_length * n_envs * self._transition_bytes
        return size_of(self.state) + rollout + self.strategy.replay_bytes(n_envs)

    @property
    def _has_images(self) -> bool:
        return any(leaf.is_image for leaf in self.spaces.observation.leaves)

    @property
    def _sized_functions(self) -> AgentFunctions:
        n_envs = len(self.state.returns)
        rows = max(n_envs, self.strategy.batch_rows(n_envs))
        if rows not in self._sizes:  # walking the networks would slow a run that stops at each step
            networks = self.state.policy.networks, self.state.reward
            self._sizes[rows] = "large" if self._has_images else size_for(networks, rows)
        return dataclasses.replace(self.functions, size=self._sizes[rows])

    def advance(self, steps: int, *, hold_last_update: bool = False) -> tuple[ChunkOutput, range]:
        """Run one chunk. Also returns the step counts at which its updates fall."""
        update_steps = self.update_steps(steps)
        functions, chunk = self._chunk(steps, update_steps, hold_last_update=hold_last_update)
        self._state, output = self.attached.advance(functions, self._state, chunk)
        return self.count(output), update_steps

    def start_stretch(self, steps: int) -> Stretch | None:
        """Begin a chunk that is taken one step at a time, if the driver can. `count` each step."""
        steps = min(steps, self.attached.max_steps)
        functions, chunk = self._chunk(steps, self.update_steps(steps), hold_last_update=True)
        self._stretch = self.attached.stretch(functions, self._state, chunk)
        return self._stretch

    def end_stretch(self) -> None:
        """Before anything that a stretch has taken for granted is changed, or it has put off."""
        if (stretch := self._stretch) is not None:
            stretch.close()
            self._state = stretch.state()
            self._stretch = None

    def _chunk(
        self, steps: int, update_steps: range, *, hold_last_update: bool
    ) -> tuple[AgentFunctions, ChunkInput]:
        self.end_stretch()
        strategy, rows = self.strategy, self.hyperparameters.at(self.run.remaining_at(update_steps))
        if isinstance(driver := self.attached, CompiledDriver) and not driver.settle():
            host = self._host_driver(driver.envs, driver.spec)
            driver.hand_over(host, strategy.functions(self._sized_functions), self.state, rows[0])
            self.driver = driver = host
        if not driver.running:
            self.flush()
            strategy.new_episodes()
        strategy.before_chunk(rows, update_steps, self.run)
        executor, start = self._executor_for(driver.envs.n_envs), self.run.num_timesteps
        chunk = ChunkInput(
            start, steps, rows, hold_last_update, strategy, executor, self.steps_left
        )
        return strategy.functions(self._sized_functions), chunk

    def count(self, output: ChunkOutput) -> ChunkOutput:
        """Take note of what the driver has just done."""
        driver = self.attached
        output.error = self.strategy.after_chunk(len(output.updates), output.error)
        if output.steps:
            self.run.num_timesteps += output.steps * driver.envs.n_envs
            self.inputs.note_steps(driver)
        if output.episodes and (files := driver.envs.monitor_files) is not None:
            files.write((each.env, each.reward, each.length) for each in output.episodes)
        return output

    def last_rollout(self) -> Transition:
        """The raw rollout of the latest update. Valid until the next step."""
        self.end_stretch()
        return self.attached.last_rollout()

    def last_samples(self) -> Arrays:
        """The per-sample metrics of the latest update."""
        if (stretch := self._stretch) is not None:
            stretch.state()  # which takes back any later updates
        return {} if self.driver is None else jax.device_get(self.driver.samples)

    def pretrain(self, phase: Phase) -> dict[str, float]:
        """Take the next block of a phase's gradient steps, and return its mean metrics.

        Blocks have a fixed size, so that results are identical wherever a run was stopped.
        """
        done = self.run.pretrained.get(phase.name, 0)
        count = min(self._block_steps, phase.steps - done)
        replay = self.strategy.with_replay()
        scalars = self._train_offline(phase.method, count, replay.buffer_for(phase))
        self.run.pretrained[phase.name] = done + count
        for name in replay.datasets.keys() - self._datasets_needed:
            del replay.datasets[name]
        return scalars

    def train_on_replay(self, gradient_steps: int) -> None:
        """Call the learner's `update` this many times, with no step of an environment."""
        buffer = self.require_buffer()
        for done in range(0, gradient_steps, self._block_steps):
            self._train_offline("update", min(self._block_steps, gradient_steps - done), buffer)

    @property
    def _block_steps(self) -> int:
        return 10 if self._has_images else 100

    def _train_offline(self, method: str, count: int, buffer: Buffer) -> dict[str, float]:
        self.end_stretch()
        run, replay = self.run, self.strategy.with_replay()
        buffer._require_rows()
        self.inputs.require_wrapper()
        scales = None if replay.raw_rows is None else replay.raw_rows.scales()
        key_words = base_keys(self.seed, Stream.PRETRAIN)[0] + step_count_at(run.n_updates)
        functions = dataclasses.replace(
            replay.functions(self._sized_functions), store=buffer._store
        )
        self._state, contents, metrics = functions.train_offline(
            method, self._row_now(), self.state, buffer._filled, count, key_words, scales
        )
        buffer._take_back(contents)
        scalars = {name: float(value) for name, value in jax.device_get(metrics.scalars).items()}
        taken = int(scalars.pop("n_updates"))
        if not metrics.finite:
            raise replay.cause_of(divergence(scalars, run.n_updates + taken))
        run.n_updates += taken
        return scalars

    # Replay

    @property
    def buffer(self) -> Buffer | None:
        """Any replay, up to the latest closed step."""
        self.flush()
        return self.strategy.buffer

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        self.flush()
        self.strategy.with_replay().swap(buffer)

    def require_buffer(self) -> Buffer:
        """`buffer`, or an error if there is none."""
        self.flush()
        return self.strategy.with_replay().buffer

    def flush(self) -> None:
        """Bring any replay up to the latest closed step."""
        self.end_stretch()
        self.strategy.flush(self._closed_steps, attached=self.driver is not None)

    def _closed_steps(self) -> Transition | None:
        closed = self.cursor - (self._locals is not None)
        rollout = self.snapshot().rollout if closed else None
        return jax.tree.map(lambda rows: rows[:closed], rollout)

    def take_demonstrations(self, demonstrations: object) -> None:
        """Start the replay with these transitions, and any normaliser's statistics too."""
        replay = self.strategy.with_replay()
        if replay.holds_earlier_steps(len(self.state.returns)):
            raise SettingError(
                "This checkpoint holds its replay, so it needs no demonstrations. To replace the "
                "replay, pass with_replay=False too; to add to it, use replay_buffer.extend."
            )
        blocks = replay.start_with(demonstrations)
        if self.settings.normalize and not self.run.n_updates:
            state = self.state._replace(returns=self.no_returns(1))
            for rows in blocks:
                rollout = jax.tree.map(lambda column: column[:, None], rows)
                state = self.functions.absorb(self._row_now(), state, rollout)
            self.put(self.state._replace(policy=state.policy))

    @property
    def _datasets_needed(self) -> set[str]:
        """The settings that may hold the data of a phase that is not over."""
        phases, done = self.strategy.phases, self.run.pretrained
        return {each.data for each in phases if each.data and done.get(each.name, 0) < each.steps}

    def take_datasets(self, given: Mapping[str, Any]) -> None:
        """Open those that phases have for themselves, from among these settings."""
        for phase in self.strategy.phases:
            if (name := phase.data) is None or given.get(name) is None:
                continue
            if name not in self._datasets_needed:
                raise SettingError(
                    f"The {phase.name} phase is over, so {name} would go unused. Leave it out, or "
                    "give that phase more steps."
                )
            replay = self.strategy.with_replay()
            replay.datasets[name] = replay.buffer_of(name, given[name])

    def refill(self) -> None:
        """If the replay was lost, have the policy refill it before any more gradient steps."""
        if (
            self.run.replay_is_lost
            and (learner := self.strategy.with_replay().learner).stores_steps
        ):
            # Gradient steps follow the first row after these.
            rows = max(learner.warm_up_in(self.run.total_timesteps), learner.batch_size - 1)
            self.run.refill(rows - self.require_buffer().offered)

    # Files

    def pack_replay(self) -> tuple[Layout | None, Iterable[Arrays]]:
        """Any replay, for a checkpoint."""
        self.flush()
        return self.strategy.pack()

    def unpack_replay(
        self, layout: Layout | None, shards: Iterable[Arrays], *, keep_rollout: bool
    ) -> None:
        """Undo `pack_replay`, once the counters are restored. A replay with no layout is lost."""
        is_lost = layout is None or self.run.replay_is_lost
        self.run.replay_is_lost = self.strategy.off_policy and is_lost
        if layout is not None:
            self.strategy.with_replay().unpack(layout, shards, resumed=True)
            if keep_rollout:
                manifests.count(layout["stored"], "stored steps", most=self.learner.rollout_length)

    def load_replay(self, path: Target) -> None:
        """Replace the replay with the one in a file."""
        self.require_buffer()
        with opened(path) as saved, interpreting(path):
            layout = saved_layout(saved, path)
            self.spaces.require(saved_spaces(saved), "saved replay")
            self.strategy.with_replay().unpack(layout, saved.shards, resumed=False)

    def pack_reward(self) -> Arrays:
        """The state of any `Reward`, under the name of its class."""
        name = type(self.settings.reward_fn).__name__
        return self._unopened_reward or trees.to_named({name: trees.portable(self.state.reward)})

    def unpack_reward(self, arrays: Arrays) -> None:
        """Undo `pack_reward`. A part of another class than the saved one starts anew."""
        name, fresh = type(self.settings.reward_fn).__name__, self.state.reward
        if any(missing_code(self.settings.reward_fn)):
            self._unopened_reward = dict(arrays)
        elif any(saved.partition(".")[0] == name for saved in arrays):
            try:
                held = trees.from_named({name: trees.portable(fresh)}, arrays)[name]
            except StorageError as error:
                raise SettingError(f"The saved state of {name} does not fit it. {error}") from error
            self.put(self.state._replace(reward=trees.laid_out_as(fresh, held)))

    # Acting outside training

    def outside_training(self, remaining: float) -> tuple[AgentFunctions, Array]:
        """The functions that act outside training, and a table of their one row."""
        table = self._outside_training
        functions = dataclasses.replace(self.functions, learner=table.structure)
        return functions, table.at(np.array([remaining]))

    def actor(self, n_envs: int, seed: int, *, deterministic: bool) -> LearnerActor:
        """The current policy, with random draws of its own, to act outside training."""
        period = self.learner.rollout_length
        actor = LearnerActor(n_envs, seed, self.device, deterministic=deterministic, period=period)
        functions, rows = self.outside_training(self._remaining)
        actor.use(functions, self.policy, rows)
        return actor
