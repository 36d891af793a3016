"""An id's twin against Gymnasium's own environments, under the same calls."""

import io

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, PendulumEnv
from gymnasium.envs.registration import WrapperSpec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rollwright as rw
from rollwright.envs.classic import TWINS
from tests.envs.test_classic import STATES
from tests.instruments import CompiledCounter, Recorder, logged, samples, small

N_ENVS = 2
BACKENDS = ["auto", "gymnasium"]
CHOICES = {
    "kinematics_integrator": "semi-implicit",
    "book_or_nips": "nips",
    "AVAIL_TORQUE": [2.0, -3, 0.5],
    "steps_beyond_terminated": 1,
    "goal_velocity": 0.03,
    "torque_noise_max": 1e-6,
    "_max_episode_steps": 3,
    "_elapsed_steps": 10**4,
}
UNLIKE = {"np_random", "np_random_seed", "unwrapped", "spec"}


def public_attributes(env_id):
    env = gym.make(env_id).unwrapped
    env.reset()
    names = (name for name in dir(env) if not name.startswith("_") and name not in UNLIKE)
    return {name: getattr(env, name) for name in names if not callable(getattr(env, name))}


def other_value(name, stock, factor=0.5):
    if name in CHOICES or not isinstance(stock, int | float | np.ndarray | tuple):
        return CHOICES.get(name, stock)
    return stock * factor if isinstance(stock, int | float) else np.multiply(stock, factor)


def state_of(env_id, seen):
    if env_id == "Pendulum-v1":
        return np.array([np.arctan2(seen[1], seen[0]), seen[2]], float)
    if env_id == "Acrobot-v1":
        return np.array([*np.arctan2(seen[1:4:2], seen[:4:2]), *seen[4:]], float)
    return np.array(seen, float)


class Mirror:
    """Gymnasium's environments, which get every call that a vector gets, and its starts."""

    def __init__(self, env_id, vector):
        self.id, self.vector = env_id, vector
        as_in_sb3 = {"render_mode": "rgb_array", "disable_env_checker": True}
        self.envs = [gym.make(env_id, **as_in_sb3) for _ in range(vector.num_envs)]

    def start(self, index, seen):
        self.envs[index].reset()
        self.envs[index].unwrapped.state = state_of(self.id, seen)

    def call(self, kind, name, value, indices):
        chosen = self.envs if indices is None else [self.envs[index] for index in indices]
        if kind == "get":
            for ours, env in zip(self.vector.get_attr(name, indices), chosen, strict=True):
                theirs = env.get_wrapper_attr(name)
                is_numeric = np.asarray(theirs).dtype.kind in "if"
                assert ours == (pytest.approx(theirs, abs=2e-3) if is_numeric else theirs), name
        elif kind == "unwrapped":
            for env in (*self.vector.get_attr("unwrapped", indices), *chosen):
                setattr(env.unwrapped, name, value)
        elif kind == "reset":
            ours = self.vector.env_method("reset", seed=value, indices=indices)
            np.testing.assert_equal(ours, [env.reset(seed=value) for env in chosen])
        else:
            self.vector.set_attr(name, value, indices)
            for env in chosen:
                env.set_wrapper_attr(name, value)

    def check(self, actions, observations, rewards, dones, infos):
        for index, (env, info) in enumerate(zip(self.envs, infos, strict=True)):
            seen, reward, terminated, truncated, _ = env.step(actions[index])
            ours = info.get("terminal_observation", observations[index])
            np.testing.assert_allclose(ours, seen, atol=1e-3)
            assert rewards[index] == pytest.approx(reward, abs=1e-3)
            assert dones[index] == (terminated or truncated)
            assert info["TimeLimit.truncated"] == (truncated and not terminated)
            if dones[index]:
                self.start(index, observations[index])

    def step(self):
        actions = np.array([self.vector.action_space.sample() for _ in self.envs])
        self.check(actions, *self.vector.step(actions))


def mirrored(env_id):
    mirror = Mirror(env_id, rw.make_vec_env(env_id, N_ENVS, seed=0))
    mirror.vector.action_space.seed(0)
    for index, seen in enumerate(mirror.vector.reset()):
        mirror.start(index, seen)
    return mirror


def scripts(env_id, steps):
    """For each step, the calls that follow it."""
    stock = public_attributes(env_id)
    names, indices = (
        st.sampled_from(sorted(stock)),
        st.sampled_from([None, None, [0], [-1], [1, 0]]),
    )
    settable = [name for name in stock if name != "render_mode"] + list(CHOICES)[-2:]

    @st.composite
    def change(draw):
        name, factor = draw(st.sampled_from(settable)), draw(st.sampled_from([0.5, 0.8, 2]))
        kind = draw(st.sampled_from(["set", "set", "unwrapped"]))
        return kind, name, other_value(name, stock.get(name), factor), draw(indices)

    reading = st.tuples(st.just("get"), names, st.none(), indices)
    resetting = st.tuples(st.just("reset"), st.none(), st.integers(0, 9), indices)
    calls = st.one_of(*[change(), reading] * 4, resetting)
    return st.lists(st.lists(calls, max_size=3), min_size=steps, max_size=steps)


GENERATED = settings(max_examples=12, suppress_health_check=list(HealthCheck))


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
@pytest.mark.parametrize("env_id", TWINS)
@GENERATED
@given(data=st.data())
def test_any_calls_between_steps_by_hand(env_id, data):
    mirror = mirrored(env_id)
    for calls in data.draw(scripts(env_id, 6)):
        for call in calls:
            mirror.call(*call)
        mirror.step()


@pytest.mark.parametrize("env_id", TWINS)
@GENERATED
@given(data=st.data())
def test_any_calls_from_a_callback(env_id, data):
    script = iter(data.draw(scripts(env_id, 6)))
    model = rw.Agent(Recorder(n_steps=6), env_id, n_envs=N_ENVS, seed=0)
    mirror, shown, cuts = Mirror(env_id, model.get_env()), [], [True]

    def callback(values, _):
        for index, seen in enumerate(values["transition"].observation if cuts[-1] else ()):
            mirror.start(index, seen)
        names = ("clipped_actions", "new_obs", "rewards", "dones", "infos")
        mirror.check(*(values[name] for name in names))
        shown.append(jax.tree.map(np.array, values["transition"]))
        for call in (calls := next(script)):
            mirror.call(*call)
        cuts.append(any(kind == "reset" for kind, *_ in calls))  # which starts all copies anew
        shown[-1].truncated[:] |= cuts[-1] & ~shown[-1].terminated

    learnt = samples(model.learn(6 * N_ENVS, callback))
    for name in ("observation", "next_observation", "reward", "terminated", "truncated"):
        np.testing.assert_array_equal(learnt[name][:-1], [getattr(row, name) for row in shown[:-1]])


@pytest.mark.parametrize("env_id", TWINS)
def test_every_attribute_acts_as_in_gymnasium_and_the_physics_stay_compiled(env_id):
    generator = np.random.default_rng(0)
    for name, stock in public_attributes(env_id).items():
        mirror = mirrored(env_id)
        if name != "render_mode":
            mirror.call("set", name, other_value(name, stock), None)
        mirror.call("get", name, None, None)
        for _ in range(6):
            for index in range(N_ENVS):
                mirror.call("set", "state", 0.8 * generator.uniform(*STATES[env_id]), [index])
            mirror.step()
        mirror.call("get", name, None, [1])
        if name in (*TWINS[env_id].constants, "state"):
            assert mirror.vector._batch.backend == "compiled", name


def test_copies_that_come_to_differ_finish_their_episodes_in_gymnasium():
    def weaken_one(values, _):
        rewards.append(values["rewards"].copy())
        if len(rewards) == 50:
            model.get_env().set_attr("g", 2.0, indices=1)

    model, rewards = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, seed=0), []
    episodes = logged(model, 2 * 204, callback=weaken_one).episodes
    assert [episode.length for episode in episodes] == [200, 200]
    assert [episode.reward for episode in episodes] == pytest.approx(sum(rewards[:200]), rel=1e-4)
    assert (model.backend, model.get_env().get_attr("g")) == ("gymnasium", [10, 2])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reset", [lambda env: env.reset(), lambda env: env.env_method("reset")])
def test_a_reset_by_hand_cuts_the_agents_episodes(backend, reset):
    def callback(*_):
        if model.num_timesteps == 2 * N_ENVS:
            reset(model.get_env())

    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, backend=backend, seed=0)
    rows = samples(model.learn(12, callback))
    follows = (rows["next_observation"][:-1] == rows["observation"][1:]).all((1, 2))
    assert (follows.tolist(), rows["truncated"].sum(1).tolist()) == (
        [1, 0, 1, 1, 1],
        [0, 2, 0, 0, 0, 0],
    )
    assert (model.backend == "compiled") == (backend == "auto")


@pytest.mark.parametrize("backend", BACKENDS)
def test_seeding_the_training_environments_gives_the_starts_of_that_seed(backend):
    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, backend=backend, seed=0)
    model.get_env().seed(3)
    starts = rw.make_vec_env("Pendulum-v1", N_ENVS, seed=3, backend=backend).reset()
    np.testing.assert_array_equal(samples(model.learn(12))["observation"][0], starts)


def test_a_replays_episodes_run_on_across_a_hand_over():
    def change(*_):
        if model.num_timesteps == 6:
            model.get_env().set_attr("gravity", 5.0, indices=0)

    model = small("DQN", "CartPole-v1", n_envs=N_ENVS, learning_starts=100)
    rows = model.learn(16, change).replay_buffer.transitions()
    np.testing.assert_array_equal(rows.observation[N_ENVS:], rows.next_observation[:-N_ENVS])
    assert (model.backend, len(rows.reward), rows.ended.any()) == ("gymnasium", 16, False)


def test_a_seed_fixes_the_episodes_after_a_hand_over():
    def run():
        model = rw.Agent(Recorder(n_steps=6), "CartPole-v1", n_envs=N_ENVS, seed=0).learn(12)
        model.get_env().set_attr("gravity", 20.0, indices=0)
        return samples(model.learn(60, reset_num_timesteps=False))["observation"]

    np.testing.assert_array_equal(run(), run())


def spin_gained(rows):
    """From gravity alone, over the sine of the angle: 0.075 g."""
    before, after = rows["observation"], rows["next_observation"]
    return np.median((after[..., 2] - before[..., 2]) / before[..., 1], axis=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("indices", "expected"), [(None, [2, 2]), (1, [10, 2])])
def test_changed_attributes_are_saved_and_evaluated(backend, indices, expected):
    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, backend=backend, seed=0)
    model.learn(12).get_env().set_attr("g", 2, indices)
    model.get_env().set_attr("note", (np.arange(2), "a"))
    model.save(file := io.BytesIO())
    loaded = rw.load(io.BytesIO(file.getvalue()), learner=Recorder)
    np.testing.assert_equal(loaded.get_env().get_attr("note", 0), [(np.arange(2), "a")])
    loaded.learn(12, reset_num_timesteps=False)
    assert spin_gained(samples(loaded)) / 0.075 == pytest.approx(expected, rel=1e-2)
    stock, light = (
        rw.evaluate(model, "Pendulum-v1", 2, env_kwargs={"g": g}).returns for g in (10, 2)
    )
    wanted = np.where(np.equal(expected, 2), light, stock)
    for agent in (model, loaded):
        assert rw.evaluate(agent, episodes=2).returns == pytest.approx(wanted)


def test_an_object_that_a_checkpoint_cannot_hold_is_named():
    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS)
    model.get_env().set_attr("wind", lambda: 1)
    model.save("model")
    with pytest.raises(rw.RollwrightError, match="wind"):
        rw.load("model", "Pendulum-v1", learner=Recorder)


def test_a_curriculum_stays_compiled_and_compiles_nothing(caplog):
    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, seed=0).learn(12)
    with jax.log_compiles():
        for g in [1, *np.linspace(2, 9, 20)]:
            model.get_env().set_attr("g", g)
            model.learn(12, reset_num_timesteps=False)
            assert spin_gained(samples(model)) / 0.075 == pytest.approx([g, g], rel=2e-2)
    assert model.backend == "compiled"
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_callback_renders_what_gymnasium_draws():
    def draw(values, _):
        frames.append(model.get_env().get_images()[1])
        original.state = state_of("Pendulum-v1", values["new_obs"][1])
        original.last_u = values["clipped_actions"][1, 0]
        assert np.mean(frames[-1] != original.render()) < 1e-3
        assert model.get_env().render().shape == (N_ENVS * 500, 500, 3)

    original, frames = PendulumEnv("rgb_array"), []
    model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, seed=0)
    model.learn(12, draw)
    assert np.mean(frames[0] != frames[-1]) > 1e-2
    assert model.backend == "compiled"


@pytest.fixture
def registered(monkeypatch):
    """Changes a registration for one test."""

    def change(env_id, **fields):
        spec = gym.envs.registration.EnvSpec(**{**fields_of(gym.spec(env_id)), **fields})
        monkeypatch.setitem(gym.registry, env_id, spec)

    def fields_of(spec):
        return {k: v for k, v in vars(spec).items() if k not in ("namespace", "name", "version")}

    return change


UNSIGNED = WrapperSpec("TransformReward", "gymnasium.wrappers:TransformReward", {"func": abs})


def test_a_registration_holds(registered):
    def rollout():
        model = rw.Agent(Recorder(n_steps=6), "Pendulum-v1", n_envs=N_ENVS, seed=0)
        return model.backend, samples(model.learn(12))

    registered("Pendulum-v1", max_episode_steps=3)
    backend, rows = rollout()
    assert (backend, rows["truncated"][:, 0].tolist()) == ("compiled", [0, 0, 1, 0, 0, 1])
    registered("Pendulum-v1", kwargs={"g": 2.0})
    assert spin_gained(rollout()[1]) == pytest.approx([0.15, 0.15], rel=1e-2)
    registered("Pendulum-v1", kwargs={}, additional_wrappers=(UNSIGNED,))
    assert (rollout()[1]["reward"] > 0).all()
    registered("CartPole-v1", entry_point=gym.spec("Acrobot-v1").entry_point)
    assert rw.make_vec_env("CartPole-v1").observation_space.shape == (6,)


def test_changes_to_gymnasiums_classes_hold(monkeypatch):
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_2", 3.0)
    mirror = mirrored("Acrobot-v1")
    for _ in range(5):
        mirror.step()
    monkeypatch.setattr(PendulumEnv, "step", lambda self, _: (self._get_obs(), 7, False, False, {}))
    env = rw.make_vec_env("Pendulum-v1")
    env.reset()
    assert env.step(np.zeros((1, 1)))[1] == 7


def test_wrappers_from_an_entry_point_stay_on_a_compiled_environment(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Paid-v0", lambda: gym.wrappers.TransformReward(CompiledCounter(), lambda r: 5 * r)
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env = rw.make_vec_env(spec.id)
    env.reset()
    assert env.step([0])[1] == 5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("limit", "ends"), [(-1, []), (2**31, []), (203, [203])])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "PendulumNoVel-v1"])
def test_a_given_time_limit_replaces_the_usual_one(env_id, limit, ends, backend):
    env = rw.make_vec_env(env_id, env_kwargs={"max_episode_steps": limit}, backend=backend)
    env.reset()
    dones = [env.step(np.zeros((1, 1)))[2][0] for _ in range(204)]
    assert (np.flatnonzero(dones) + 1).tolist() == ends


def test_the_twins_own_classes_keep_their_attributes_and_take_gymnasiums():
    pendulum, cart = rw.envs.Pendulum(), rw.envs.CartPole()
    pendulum.gravity, pendulum.l, cart.masspole = 2.0, 3.0, 0.5
    assert (pendulum.g, pendulum.length) == (2, 3)
    assert (cart.total_mass, cart.polemass_length) == (1.5, 0.25)
    env = rw.make_vec_env(lambda: pendulum, N_ENVS)
    env.reset()
    env.set_attr("state", [np.pi / 2, 0.0])
    assert env.step(np.zeros((N_ENVS, 1)))[0][:, 2] == pytest.approx([0.05, 0.05])  # 3g / 2l × dt
