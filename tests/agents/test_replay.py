"""An agent's replay: when rows arrive, when they are learned from, and how they are saved."""

import re
import zipfile

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rollwright as rw
from tests.instruments import CompiledCounter, logged, program_text, same_bits, samples, small
from tests.probes import Counter, Faulty


class Tally(rw.ReplayLearner):
    """Counts its updates, takes action 1 in the warm-up only, and reports its batch."""

    def init(self, observation_space, action_space, key):
        return jnp.zeros(()), None

    def act(self, networks, situation, key):
        return rw.Decision(situation.warming_up)

    def update(self, networks, state, batch, key, progress):
        return rw.Update(networks + 1, state, {"seen": batch.observation, "paid": batch.reward})


def tally(env, normalize=False, **changes):
    learner = Tally(**{"buffer_size": 100, "learning_starts": 0, "batch_size": 64, **changes})
    return rw.Agent(learner, env, n_envs=2, normalize=normalize, seed=0)


@pytest.mark.parametrize("env", [CompiledCounter(), Counter], ids=["compiled", "host"])
@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"train_freq": 4, "learning_starts": 11, "gradient_steps": 3}, 3 * 5),
        ({"train_freq": 4, "learning_starts": 16, "gradient_steps": 3}, 3 * 4),
        ({"train_freq": (3, "episode"), "gradient_steps": -1, "learning_starts": 13}, 36),
    ],
)
def test_warm_up_and_frequency(env, settings, updates):
    model = tally(env, **settings)
    log = logged(model, 48)
    assert model.networks == log.column("train/n_updates")[-1] == updates
    warm = 2 * -(-settings["learning_starts"] // 2)
    assert model.replay_buffer.transitions().action.tolist() == [1] * warm + [0] * (48 - warm)
    assert log.column("time/episodes") == [4, 8, 12, 16]  # a row every four episodes, as in SB3
    assert model.predict([0])[0] == 0


def test_rows_are_stored_raw_and_sampled_under_the_current_statistics():
    model = tally(CompiledCounter(), normalize=True).learn(600)
    assert set(model.replay_buffer.transitions().observation.ravel()) == {0, 1, 2}
    np.testing.assert_allclose(
        np.unique(samples(model)["seen"]), np.sqrt(1.5) * np.r_[-1:2], 0, 1e-3
    )
    np.testing.assert_allclose(samples(model)["paid"], 1 / np.std([1, 1.99, 2.9701]), 1e-3)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_no_row_crosses_a_reset_or_is_dropped(mode):
    makers = [lambda: Counter(3), lambda: Counter(5, timeout=True)]
    envs = gym.wrappers.vector.TransformReward(
        gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), lambda reward: reward
    )
    rows = tally(envs, train_freq=4).learn(48).replay_buffer.transitions()
    assert len(rows.reward) == 48
    assert (rows.next_observation == rows.observation + 1).all()
    # An environment that resets less often runs ahead, and its last row joins the other's column.
    in_order = 23 if mode == gym.vector.AutoresetMode.NEXT_STEP else 24
    for env, (length, flag) in enumerate([(3, rows.terminated), (5, rows.truncated)]):
        steps = np.arange(in_order) % length
        assert (rows.observation[env::2, 0][:in_order] == steps).all()
        assert (flag[env::2][:in_order] == (steps == length - 1)).all()


@pytest.mark.parametrize(
    "env", [CompiledCounter(99), lambda: Counter(99)], ids=["compiled", "host"]
)
def test_a_stop_keeps_its_last_row_and_a_restart_truncates(env):
    model = tally(env, train_freq=4)
    model.learn(99, lambda scope, _: scope["new_obs"][0, 0] < 3)
    assert len(model.replay_buffer) == model.num_timesteps == 6
    rows = model.learn(8).replay_buffer.transitions()
    assert rows.observation[::2, 0].tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert rows.truncated[::2].tolist() == [0, 0, 1, 0, 0, 0, 0]
    model.set_env(env, n_envs=3)
    rows = model.learn(12, reset_num_timesteps=False).replay_buffer.transitions()
    assert (len(rows.reward), rows.truncated.sum(), rows.terminated.sum()) == (26, 4, 0)


def test_the_target_follows_a_global_counter():
    def is_copied():
        arrays = model.get_parameters()
        return (
            arrays["networks.q.stream.layers.0.bias"]
            == arrays["networks.target.stream.layers.0.bias"]
        ).all()

    settings = {"learning_starts": 0, "target_update_interval": 20, "learning_rate": 0.01}
    model = small("DQN", "CartPole-v1", **settings).learn(12)
    model.learning_rate = 0.0
    assert [model.learn(4) and is_copied() for _ in range(3)] == [False, True, True]


RESUMED = {
    "sac": ("SAC", "Pendulum-v1", {"use_sde": True, "train_freq": 8, "replay": "reservoir"}),
    "frames": ("DQN", "rollwright/Catch-v0", {"n_steps": 2}),
}


@pytest.mark.parametrize(("algorithm", "env", "settings"), RESUMED.values(), ids=RESUMED)
def test_resume_has_the_bits_of_an_unbroken_run(algorithm, env, settings):
    def make():
        return small(algorithm, env, learning_rate=lambda left: 1e-3 * left, **settings)

    whole, broken = make(), make()
    log = logged(whole, 480)
    checkpoints = rw.callbacks.CheckpointCallback(every=261, save_path=".")
    broken.learn(480, [checkpoints, rw.callbacks.StopAtStep(300)])
    own = broken.replay_buffer  # a diagnostic buffer comes and goes
    broken.replay_buffer = own.fresh()
    rw.collect(broken, steps=10, into=broken.replay_buffer)
    broken.replay_buffer = own
    for model in (broken.resume(), rw.load("rl_model_261_steps").resume()):
        assert same_bits(model, whole)
        assert model._engine.run.n_updates == log.column("train/n_updates")[-1]
        np.testing.assert_equal(
            model.replay_buffer.transitions(), whole.replay_buffer.transitions()
        )
    np.testing.assert_equal(model.replay_buffer.sample(64), whole.replay_buffer.sample(64))


def test_epsilon_falls_as_in_sb3_and_both_drivers_draw_the_same():
    settings = {"exploration_fraction": 0.5, "exploration_final_eps": 0.2, "gradient_steps": 0}
    models = [small("DQN", env, **settings) for env in (CompiledCounter(4), lambda: Counter(4))]
    for model in models:
        rates = logged(model, 160, log_interval=10).column("rollout/exploration_rate")
        assert [*rates, model.exploration_rate] == pytest.approx([0.6, 0.2, 0.2, 0.2, 0.2])
    first, second = (model.replay_buffer.transitions().action for model in models)
    assert (first == second).all()
    assert set(first[80:]) == {0, 1}


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
@pytest.mark.parametrize(("learning_starts", "refill"), [(12, 12), (0, 7)])
def test_a_lost_replay_is_refilled_by_the_policy_before_it_is_learned_from(
    backend, learning_starts, refill
):
    learner = Tally(learning_starts=learning_starts, batch_size=8, buffer_size=99, train_freq=1)
    model = rw.Agent(learner, CompiledCounter, backend=backend)
    model.learn(60, rw.callbacks.StopAtStep(30)).save("bare")
    model.save("full", replay=True)

    def loaded(path="bare", **settings):
        return rw.load(path, CompiledCounter, learner=Tally, backend=backend, **settings)

    def gradient_steps(model):
        return model.networks - (30 - learning_starts)

    loaded().resume(rw.callbacks.StopAtStep(33)).save("refilling", replay=True)
    for model in (
        loaded().resume(),
        loaded().learn(30),
        loaded().learn(30, reset_num_timesteps=False),
        loaded("full", with_replay=False).resume(),
        loaded("refilling").resume(),
    ):
        assert gradient_steps(model) == 30 - refill
        assert model.replay_buffer.transitions().action.tolist() == [0] * 30
    (model := loaded()).load_replay_buffer("full")
    assert gradient_steps(model.resume()) == gradient_steps(loaded("full").resume()) == 30


def test_replay_is_saved_only_when_asked_and_loads_under_other_settings():
    model = small("DQN", "CartPole-v1").learn(400, rw.callbacks.StopAtStep(301))
    rows = model.replay_buffer.transitions()
    model.save("bare")
    model.save("full", replay=True)
    model.save_replay_buffer("replay")
    assert not any("shards" in name for name in zipfile.ZipFile("bare.zip").namelist())
    assert len(rw.load("full", with_replay=False).replay_buffer) == 0

    other = small("DQN", "CartPole-v1", buffer_size=50, prioritized=True)
    other.load_replay_buffer("replay")
    assert (other.replay_buffer.transitions().observation == rows.observation[-50:]).all()
    assert len(set(other.replay_buffer.sample(500).slot)) == 50
    for buffer in (rw.replay.Buffer.load("full"), rw.load("full", buffer_size=999).replay_buffer):
        assert (buffer.transitions().observation == rows.observation).all()

    for attempt, message in [
        (lambda: other.load_replay_buffer("bare"), "holds no replay"),
        (lambda: rw.load("replay"), "holds only a replay"),
        (lambda: small("DQN", Counter).load_replay_buffer("replay"), "saved replay's observation"),
        (lambda: rw.PPO("MlpPolicy", Counter).save_replay_buffer("none"), "on-policy"),
    ]:
        with pytest.raises(rw.RollwrightError, match=message):
            attempt()


def test_a_damaged_replay_leaves_the_agents_own(tmp_path):
    model = small("DQN", "CartPole-v1").learn(100)
    model.save_replay_buffer("replay")
    data = bytearray((tmp_path / "replay.zip").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "replay.zip").write_bytes(data)
    with pytest.raises(rw.RollwrightError, match="damaged"):
        model.load_replay_buffer("replay")
    assert len(model.replay_buffer) == 100


def test_a_bad_reward_never_reaches_the_replay():
    model = small("DQN", Faulty(lambda seen, _, *rest: (seen, np.nan, *rest), at=23))
    with pytest.raises(rw.RollwrightError, match="reward is NaN in environment 0 at step 23"):
        model.learn(100)
    assert model.replay_buffer.transitions().reward.tolist() == [1] * 22


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_bad_gradient_leaves_the_last_good_weights_and_no_row_twice(backend):
    def kink(networks, batch):  # finite, but its gradient is not
        return jnp.sqrt(0 * networks.q(batch.observation).sum()), {}

    model = small("DQN", "CartPole-v1", backend=backend, extra_loss=kink)
    for _ in range(2):
        with pytest.raises(
            rw.RollwrightError, match="gradient_norm is NaN in the update at step 24"
        ):
            model.resume() if model.num_timesteps else model.learn(100)
    assert same_bits(model, small("DQN", "CartPole-v1"))
    assert len(model.replay_buffer) == 24


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"prioritized": True, "n_steps": 3, "optimize_memory_usage": True}),
        ("rollwright/BitFlipping-v0", {"replay": "hindsight", "n_envs": 2}),
    ],
)
def test_the_compiled_program_never_copies_the_store(env, settings):
    with program_text("advance") as programs:
        small("DQN", env, buffer_size=96_000, **settings).learn(4)
    assert re.search(r"\[9600\d[,\]]", programs[0])
    assert not re.findall(r"\[(?:9600\d|3000)[,\]].* copy\(", programs[0])


def test_settings_can_change_on_load_and_code_is_needed_only_to_train_on():
    class Mine(rw.replay.Uniform):
        pass

    small("DQN", "CartPole-v1", replay=Mine()).save("own")
    assert rw.load("own").predict(np.zeros(4))[0] in (0, 1)
    with pytest.raises(rw.RollwrightError, match=r"pass these to load.*Mine"):
        rw.load("own").learn(1)
    for saved in (False, True):
        small("DQN", "CartPole-v1", prioritized=saved).save("switch")
        sampler = rw.load("switch", prioritized=not saved).replay.sampler
        assert isinstance(sampler, rw.replay.Uniform if saved else rw.replay.Prioritized)

    noisy = small("TD3", "Pendulum-v1", action_noise="ornstein-uhlenbeck", train_freq=2)
    noisy.learn(30).save("noisy", replay=True)
    quiet = rw.load("noisy", action_noise=None).learn(2, reset_num_timesteps=False)
    assert not quiet.replay_buffer.transitions().truncated.any()  # the episode went on


def test_loading_to_predict_allocates_no_replay():
    small("DQN", Counter).learn(8, rw.callbacks.StopAtStep(3)).save("model")
    assert rw.load("model", Counter)._engine.strategy.buffer.nbytes == 0


def test_a_long_schedule_is_tabulated_alike_after_a_stop():
    model = small("DQN", "CartPole-v1", learning_rate=lambda left: 1e-3 * left**3)
    before = model.learn(300_000, rw.callbacks.StopAtStep(44)).learning_rate.points
    model.resume(rw.callbacks.StopAtStep(48))
    assert 30_000 < len(before) < 70_000
    assert np.array_equal(model.learning_rate.points, before)


class Showing(rw.learners.DQN):
    """Reports the batch that it is given."""

    def update(self, networks, state, batch, key, progress):
        seen = {"seen": batch.observation, "next": batch.next_observation, "paid": batch.reward}
        return rw.Update(networks, state, seen)


def test_under_vec_normalize_raw_rows_are_stored_and_drawn_with_the_latest_statistics():
    envs = VecNormalize(DummyVecEnv([lambda: Counter(timeout=True)]), clip_obs=2)
    model = rw.Agent(Showing(learning_starts=0, buffer_size=200, batch_size=16), envs).learn(12)
    rows, batch = model.replay_buffer.transitions(), model.last_samples()
    assert rows.observation.ravel().tolist() == [0, 1, 2] * 4
    assert rows.next_observation.ravel().tolist() == [1, 2, 3] * 4
    assert rows.reward.tolist() == [1] * 12
    steps = envs.normalize_obs(np.arange(4.0)[:, None])
    drawn = np.abs(batch["seen"] - steps.T).argmin(1)
    np.testing.assert_allclose(batch["seen"], steps[drawn], atol=1e-5)
    np.testing.assert_allclose(batch["next"], steps[drawn + 1], atol=1e-4)
    np.testing.assert_allclose(batch["paid"], envs.normalize_reward(np.ones(16)), rtol=1e-5)


def test_a_wrapper_that_hides_vec_normalizes_raw_rows_is_refused():
    with pytest.raises(rw.RollwrightError, match="Put VecNormalize outermost"):
        small("DQN", VecFrameStack(VecNormalize(DummyVecEnv([Counter])), 2))


def test_a_large_state_is_updated_in_place_without_spoiling_networks_that_were_taken():
    model = small("DQN", Counter, policy_kwargs={"net_arch": [800, 800]}, learning_starts=0)
    earlier, seen = model.networks, np.ones(1, np.float32)
    values = np.array(earlier.q.stream.layers[-1].bias)
    assert (model.learn(16).networks.q.stream.layers[-1].bias != values).any()
    assert (earlier.q.stream.layers[-1].bias == values).all()
    assert model.predict(seen)[0] in (0, 1)
