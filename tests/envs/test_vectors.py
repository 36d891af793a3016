"""Every kind of batch gives the same transitions."""

import contextlib
import functools
import threading

import envpool
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import rollwright as rw
from rollwright.envs.host.processes import ProcessEnvs
from tests.instruments import Recorder, logged, recorded, samples, small, small_ppo
from tests.probes import Counter, FewLegal, FewLegalByMethod, Reusing, Tenth

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
COUNTERS = [functools.partial(Counter, 3), functools.partial(Counter, 5, timeout=True)]


def wrapped(makers, **options):
    return gym.vector.VectorWrapper(SyncVectorEnv(makers, **options))


BATCHES = {
    f"{name}-{mode.value}": functools.partial(kind, autoreset_mode=mode)
    for mode in AutoresetMode
    for name, kind in {"sync": SyncVectorEnv, "wrapped": wrapped, "async": AsyncVectorEnv}.items()
} | {
    "async-unshared": functools.partial(AsyncVectorEnv, shared_memory=False),
    "uncopied": functools.partial(wrapped, copy=False),
    "dummy": vec_env.DummyVecEnv,
    "monitored": lambda makers: vec_env.VecMonitor(vec_env.DummyVecEnv(makers)),
    "subproc": functools.partial(vec_env.SubprocVecEnv, start_method="fork"),
}


@pytest.fixture(params=BATCHES)
def batch_of(request):
    made = []
    yield lambda makers: made.append(BATCHES[request.param](makers)) or made[-1]
    for env in made:
        env.close()


def test_training_sees_the_real_transitions_and_none_crosses_a_reset(batch_of):
    model = rw.Agent(Recorder(n_steps=15), batch_of(COUNTERS), record_info=["cost"])
    log, rollout = logged(model, 1), samples(model)
    counts = np.arange(15)[:, None] % [3, 5]
    np.testing.assert_array_equal(rollout["observation"][..., 0], counts)
    np.testing.assert_array_equal(rollout["next_observation"][..., 0], counts + 1)
    np.testing.assert_array_equal(rollout["terminated"], counts == [2, -1])
    np.testing.assert_array_equal(rollout["truncated"], counts == [-1, 4])
    np.testing.assert_array_equal(rollout["cost"], 10 * (counts + 1))
    assert (rollout["reward"] == 1).all()
    assert {(e.env, e.reward, e.length) for e in log.episodes} == {(0, 3, 3), (1, 5, 5)}

    later = samples(model.learn(100, reset_num_timesteps=False))
    np.testing.assert_array_equal(later["next_observation"], later["observation"] + 1)


def test_forced_resets_give_the_same_segments(batch_of):
    envs = batch_of(COUNTERS)
    rollout = recorded(envs, 9, horizon=3)
    np.testing.assert_array_equal(rollout["next_observation"], rollout["observation"] + 1)
    if not getattr(envs, "shared_memory", True):  # it spends a segment's first step on a reset
        assert rollout["observation"].max() == 2
        return
    np.testing.assert_array_equal(rollout["observation"][..., 0].T, [[0, 1, 2] * 3] * 2)
    assert rollout["truncated"][:, 1].tolist() == [False, False, True] * 3


def test_an_episode_that_was_ended_by_hand_leaves_no_false_step(batch_of):
    envs = batch_of([functools.partial(Counter, 1)] * 2)
    envs.reset()
    envs.step(np.zeros(2, int))
    assert rw.collect("random", envs, steps=2).next_observations.ravel().tolist() == [1, 1]


def test_collect_and_evaluate_agree(batch_of):
    envs = batch_of(COUNTERS)
    data = rw.collect("random", envs, episodes=4)
    assert data.observations.ravel().tolist() == [0, 1, 2] * 2 + [0, 1, 2, 3, 4] * 2
    result = rw.evaluate("random", envs, episodes=4)
    assert (result.returns.tolist(), result.success_rate) == ([3, 3, 5, 5], 0.5)


@pytest.mark.parametrize("kind", [FewLegal, FewLegalByMethod])
def test_masks_follow_their_observations(batch_of, kind):
    envs = batch_of([functools.partial(kind, 3), functools.partial(kind, 5)])
    data = rw.collect("random", envs, steps=40)
    assert data.extras["action_mask"][np.arange(40), data.actions].all()
    assert data.extras["action_mask"].sum(1).max() == 3


def test_a_reused_array_does_not_lose_the_last_observation(batch_of):
    rollout = recorded(batch_of([Reusing] * 2), 6)
    assert rollout["next_observation"][:, 0, 0].tolist() == [1, 2, 3] * 2


def test_a_native_vector_environment_is_never_reset_in_part():
    envs = gym.make_vec("CartPole-v1", 3)
    assert type(envs).__name__ == "CartPoleVectorEnv"
    rollout = recorded(envs, 60)
    before, after, ended = (
        rollout["observation"],
        rollout["next_observation"],
        rollout["terminated"],
    )
    np.testing.assert_allclose(after[..., 0], before[..., 0] + 0.02 * before[..., 1], atol=1e-6)
    np.testing.assert_array_equal(before[1:][~ended[:-1]], after[:-1][~ended[:-1]])
    assert ended.sum() > 10
    assert (np.abs(before[1:][ended[:-1]]) <= 0.05).all()


def test_frame_stacks_end_on_the_true_last_frame():
    rollout = recorded(vec_env.VecFrameStack(vec_env.DummyVecEnv(COUNTERS), 2), 4)
    assert rollout["observation"][:, 0].tolist() == [[0, 0], [0, 1], [1, 2], [0, 0]]
    assert rollout["next_observation"][:, 0].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]


def test_vec_normalize_trains_on_its_scale_logs_raw_returns_and_is_frozen_in_evaluation():
    train, test = (vec_env.VecNormalize(vec_env.DummyVecEnv(COUNTERS)) for _ in range(2))
    model = rw.Agent(Recorder(n_steps=30), train)
    log = logged(model, 1)
    assert {episode.reward for episode in log.episodes} == {3, 5}
    rollout = samples(model)
    assert rollout["observation"].min() < 0
    last = (3 - train.obs_rms.mean) / np.sqrt(train.obs_rms.var)
    assert rollout["next_observation"][-1, 0] == pytest.approx(last, 1e-3)

    assert rw.evaluate(model, test, episodes=2).returns.tolist() == [3, 5]
    assert (train.obs_rms.count, test.obs_rms.count) == pytest.approx((62.0001, 0.0001))
    assert test.training
    assert model.get_env() is train


def test_a_monitor_reports_returns_from_beneath_reward_wrappers():
    env = gym.wrappers.TransformReward(Monitor(Counter()), lambda reward: reward / 100)
    assert rw.evaluate("random", env, episodes=2).returns.tolist() == [3, 3]


@pytest.mark.parametrize("given", ["id", "pool"])
def test_envpool_gives_true_successors_and_timeouts(given):
    limit = {"max_episode_steps": 9}
    if given == "id":
        rollout = recorded("CartPole-v1", 60, n_envs=3, backend="envpool", env_kwargs=limit)
    else:
        rollout = recorded(envpool.make_gymnasium("CartPole-v1", num_envs=3, **limit), 60)
    before, after = rollout["observation"], rollout["next_observation"]
    ended = rollout["terminated"] | rollout["truncated"]
    np.testing.assert_allclose(after[..., 0], before[..., 0] + 0.02 * before[..., 1], atol=1e-6)
    np.testing.assert_array_equal(before[1:][~ended[:-1]], after[:-1][~ended[:-1]])
    assert (np.abs(before[1:][ended[:-1]]) <= 0.05).all()
    assert rollout["truncated"].any()
    assert rollout["terminated"].any()
    assert (rollout["reward"] == 1).all()


def test_envpool_is_seeded_by_the_agent_unless_it_has_a_seed_of_its_own():
    def starts(seed, /, **own):
        return rw.collect(
            "random", "CartPole-v1", steps=1, backend="envpool", seed=seed, env_kwargs=own
        ).observations

    np.testing.assert_array_equal(starts(1), starts(1))
    assert (starts(1) != starts(2)).all()
    np.testing.assert_array_equal(starts(2, seed=1), starts(1))


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: SyncVectorEnv(COUNTERS), {"n_envs": 3}, "n_envs=3, but env holds 2"),
        (Counter, {"backend": "subprocess"}, "used as it is"),
        (
            lambda: functools.cache(functools.partial(Counter)),
            {"n_envs": 2},
            "same environment twice",
        ),
        (
            lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2),
            {},
            "asynchronous",
        ),
    ],
)
def test_settings_that_an_object_cannot_honour_are_refused(make, settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        small_ppo(make(), **settings)


class Numbered(Counter):
    """Observes its length and how many steps it has ever taken."""

    observation_space = gym.spaces.Box(0, 1000, (2,))

    def observe(self):
        return np.array([self.length, self.total], np.float32)


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("learner", ["rollouts", "replay"])
def test_every_real_step_is_learnt_from_once_however_unevenly_they_reset(learner, horizon):
    envs = wrapped([functools.partial(Numbered, length) for length in (1, 2, 7, 900)])
    if learner == "replay":
        model = small("DQN", envs, buffer_size=2000, learning_starts=2000, horizon=horizon)
        rows = model.learn(1200).replay_buffer.transitions()._asdict()
    else:
        model = rw.Agent(Recorder(n_steps=12), envs, horizon=horizon)
        rollouts = [samples(model.learn(1, reset_num_timesteps=False)) for _ in range(25)]
        rows = {name: np.concatenate([each[name] for each in rollouts]) for name in rollouts[0]}
    before, after = (rows[name].reshape(300, 4, 2) for name in ("observation", "next_observation"))
    taken = {(env.length, total) for env in envs.unwrapped.envs for total in range(env.total)}
    learnt = set(map(tuple, before.reshape(-1, 2).tolist()))
    assert len(learnt) == model.num_timesteps == 1200
    assert learnt <= taken
    assert len(taken - learnt) < 4  # those of the last step, which fill no row
    np.testing.assert_array_equal(after - before, np.broadcast_to([0, 1], after.shape))
    goes_on = ~(rows["terminated"] | rows["truncated"]).reshape(300, 4)[:-1]
    np.testing.assert_array_equal(before[1:][goes_on], after[:-1][goes_on])
    assert goes_on.mean() > 0.4


class Shrinking(Counter):
    def action_masks(self):
        return np.array([True, self.count < self.length])


class ShrinkingInfo(Counter):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": np.ones(2, np.int8)}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"action_mask": np.array([1, self.count < self.length], np.int8)}


@pytest.mark.parametrize("kind", [Shrinking, ShrinkingInfo])
def test_a_timeout_keeps_the_mask_that_it_ended_in(batch_of, kind):
    envs = batch_of([functools.partial(kind, length, True) for length in (2, 3)])
    rows = small("DQN", envs).learn(16).replay_buffer.transitions()
    timeouts = rows.next_observation[:, 0] == np.tile([2, 3], 8)
    assert timeouts.sum() >= 5
    assert not rows.extras["next_action_mask"][timeouts, 1].any()
    assert rows.extras["next_action_mask"][rows.next_observation[:, 0] == 1].all()


def test_a_vector_may_give_the_masks_itself():
    envs = wrapped([functools.partial(Counter, 2, True)])
    envs.action_masks = lambda: np.array([[True, envs.unwrapped.envs[0].count < 2]])
    masks = rw.collect("random", envs, steps=4).extras["next_action_mask"]
    assert masks[:, 1].tolist() == [True, False] * 2


class Handwritten(vec_env.VecEnv):
    """Times out every third step, and tells nothing else."""

    def __init__(self):
        super().__init__(2, Counter.observation_space, Counter.action_space)

    def reset(self):
        self.count = 0
        return np.zeros((2, 1), np.float32)

    def step_wait(self):
        self.count = (self.count + 1) % 3
        infos = [{"TimeLimit.truncated": not self.count}] * 2
        return np.full((2, 1), self.count), np.ones(2), np.full(2, not self.count), infos

    def get_attr(self, name, indices=None):
        return [None] * 2

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *_, **__: None


def test_an_ending_without_its_observation_bootstraps_from_nothing():
    model = rw.Agent(Recorder(n_steps=6), Handwritten())
    assert logged(model, 1).column("rollout/ep_rew_mean") == [3]
    assert samples(model)["terminated"][:, 0].tolist() == [False, False, True] * 2
    assert not samples(model)["truncated"].any()


def test_a_vector_that_holds_wrapped_environments_is_scored_beneath_them(batch_of, request):
    envs = batch_of([lambda: Tenth(Counter(3)), lambda: Tenth(Counter(5, timeout=True))])
    is_monitored = "monitored" in request.node.name
    expected = [0.3, 0.5] if is_monitored else [3, 5]
    assert rw.evaluate("random", envs, episodes=4).returns[1:3] == pytest.approx(expected)


def test_a_worker_takes_a_function_and_outlives_what_cannot_be_sent():
    class Applying(Counter):
        def apply(self, function):
            return function(self.length)

    with contextlib.closing(ProcessEnvs(Applying, 1)) as envs:
        with pytest.raises(rw.RollwrightError, match="cannot be sent"):
            envs.call("apply", [0], threading.Lock())
        assert envs.call("apply", [0], lambda length: 2 * length) == [6]
