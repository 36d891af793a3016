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
from rollwright.envs.host.vector import GymnasiumVector
from rollwright.experience.aligner import Aligner
from rollwright.experience.host_collector import HostCollector
from rollwright.experience.plan import Plan
from tests.instruments import Recorder, logged, recorded, samples, small_ppo
from tests.probes import Counter, FewLegal, FewLegalByMethod, Reusing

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
    rollout = recorded(batch_of(COUNTERS), 9, horizon=3)
    np.testing.assert_array_equal(rollout["observation"][..., 0].T, [[0, 1, 2] * 3] * 2)
    np.testing.assert_array_equal(rollout["next_observation"], rollout["observation"] + 1)
    assert rollout["truncated"][:, 1].tolist() == [False, False, True] * 3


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


@pytest.mark.parametrize("name", ["sync-SameStep", "sync-NextStep", "wrapped-NextStep", "dummy"])
def test_a_reused_array_does_not_lose_the_last_observation(name):
    rollout = recorded(BATCHES[name]([Reusing] * 2), 6)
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
    assert (test.obs_rms.count, test.obs_rms.mean) == (train.obs_rms.count, train.obs_rms.mean)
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


def test_envpool_is_seeded_by_the_agent():
    def starts(seed):
        return rw.collect(
            "random", "CartPole-v1", steps=1, backend="envpool", seed=seed
        ).observations

    np.testing.assert_array_equal(starts(1), starts(1))
    assert (starts(1) != starts(2)).all()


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


def test_an_environment_that_resets_seldom_does_not_run_ahead_for_ever():
    envs = GymnasiumVector(wrapped([functools.partial(Counter, n) for n in (1, 20)]))
    collector, aligner, seen = HostCollector(envs, Plan()), Aligner(2), []
    collector.restart(0)
    for step in range(3000):
        aligner.add(collector.step(lambda *_: (np.zeros(2, int), {}), step))
        if (row := aligner.pop()) is not None:
            seen.append(row.transition.observation[1, 0])
    assert seen == [step % 20 for step in range(1500)]  # only whole episodes are left out
    assert len(aligner._queues[1]) < 300


class Shrinking(Counter):
    def action_masks(self):
        return np.array([True, self.count < self.length])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_timeout_keeps_the_mask_from_a_method(mode):
    envs = GymnasiumVector(SyncVectorEnv([lambda: Shrinking(1, True)], autoreset_mode=mode))
    collector = HostCollector(envs, Plan())
    collector.restart(0)
    row = collector.step(lambda *_: (np.zeros(1, int), {}), 1).transition
    assert row.extras["next_action_mask"].tolist() == [[True, False]]


def test_a_worker_takes_a_function_and_outlives_what_cannot_be_sent():
    class Applying(Counter):
        def apply(self, function):
            return function(self.length)

    with contextlib.closing(ProcessEnvs(Applying, 1)) as envs:
        with pytest.raises(rw.RollwrightError, match="cannot be sent"):
            envs.call("apply", [0], threading.Lock())
        assert envs.call("apply", [0], lambda length: 2 * length) == [6]
