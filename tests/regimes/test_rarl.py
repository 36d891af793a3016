from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright import disturbances
from rollwright.cli.main import main
from rollwright.disturbances import DisturbedCompiledEnv, DisturbedEnv
from tests.instruments import logged, same_bits


class Lever(rw.envs.CompiledEnv):
    """Pays the action that arrives, times the mass, for five steps. It shows the step."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Box(-4, 4, (1,))
    max_episode_steps, mass, physics = 5, 1.0, {"mass": ["mass"]}

    def initial(self, key):
        return 0

    def advance(self, state, action, key):
        return rw.envs.Outcome(state + 1, self.mass * action[0])

    def observe(self, state):
        return jnp.array([state])


SMALL = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 0.03, "gamma": 0.0}
LINEAR = {"policy_kwargs": {"net_arch": []}}


def rarl(env=None, **changes):
    settings = {"n_envs": 4, "seed": 0, "adversary_kwargs": LINEAR, **LINEAR, **SMALL, **changes}
    return rw.RARL("MlpPolicy", env or Lever(), **settings)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_the_players_take_turns_and_pull_opposite_ways(backend):
    model = rarl(backend=backend, protagonist_updates=2, adversary_updates=3)
    log = logged(model, 1280)
    assert model.adversary.num_timesteps == 1920
    assert log.column("adversary/n_updates") == list(range(12, 121, 12))
    assert model.predict([2], deterministic=True)[0] > 2
    assert model.adversary.predict([2], deterministic=True)[0] < -0.8
    assert {episode.length for episode in log.episodes} == {5}
    own = model.predict(np.c_[0:5], deterministic=True)[0].sum()
    assert rw.evaluate(model).mean == pytest.approx(own, 1e-4)  # with no adversary


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_share_of_the_protagonists_episodes_is_undisturbed(backend):
    model, steps = rarl(backend=backend, undisturbed_share=0.25, learning_rate=0), []
    model.learn(640, lambda scope, _: steps.append(scope["transition"]))
    is_calm = np.array([row.reward == row.action[:, 0] for row in steps]).reshape(-1, 5, 4)
    assert (is_calm.all(1) == is_calm.any(1)).all()
    assert is_calm.mean() == pytest.approx(0.25, abs=0.1)


def test_the_adversary_has_turns_in_a_run_shorter_than_its_rollout():
    sizes = {**LINEAR, "n_steps": 16, "batch_size": 64, "n_epochs": 4}
    settings = {"learner": "a2c", "n_steps": 2, "n_envs": 4, "adversary_kwargs": sizes, **LINEAR}
    model = rw.RARL("MlpPolicy", Lever(), seed=0, **settings)
    log = logged(model, 40, log_interval=1)
    assert log.steps_with("adversary/n_updates") == [8, 16, 24, 32, 40]


def test_the_adversary_and_the_sweep_meet_what_was_set_in_the_training_environments():
    model = rarl(backend="gymnasium")
    model.get_env().set_attr("mass", 3.0)
    model.learn(64)
    assert model.adversary.get_env().get_attr("mass") == [3] * 4
    own = model.predict(np.c_[0:5], deterministic=True)[0].sum()
    result = rw.robustness(model, episodes=2, factors={"mass": [2]}, attack_steps=0)
    assert (result.nominal, result.mean) == pytest.approx((3 * own, 6 * own), 1e-4)


def test_the_environment_can_change_in_training_and_a_refused_one_leaves_no_trace():
    model, heavy = rarl(), Lever()
    heavy.mass = 2.0
    with pytest.raises(rw.RollwrightError, match="observation space"):
        model.set_env("Pendulum-v1")
    sequence = rw.callbacks.TaskSequence([Lever(), heavy], 64)
    assert model.learn(128, sequence).adversary.num_timesteps == 128
    assert sequence.scores[1, 1] == pytest.approx(2 * sequence.scores[1, 0])


def test_one_object_is_shared_without_stale_observations():
    class Checking(gym.Wrapper):
        def step(self, action):
            self.last = super().step(action)
            return self.last

    env = Checking(Lever())

    def follows(scope, _):
        row = scope["transition"]
        assert row.next_observation == row.observation + 1 == env.last[0]

    model = rarl(env, n_envs=None, batch_size=16).learn(64, follows)
    assert model.adversary.num_timesteps == 64
    assert rw.evaluate(model, episodes=2).lengths.tolist() == [5, 5]


def test_the_protagonist_trains_with_no_adversary_as_plain_ppo_does():
    alone = rarl(disturbance=None, adversary_kwargs={}).learn(128)
    plain = rw.PPO("MlpPolicy", Lever(), n_envs=4, seed=0, **LINEAR, **SMALL).learn(128)
    assert alone.adversary is None
    assert same_bits(alone, plain)


def test_a_disturbance_of_ones_own_is_asked_for_again():
    class Lighten(rw.disturbances.Disturbance):
        def size(self, env):
            return 1

        def apply(self, env, action, push):
            env.mass = 1 + push[0]
            return action

    model = rarl(disturbance=Lighten()).learn(640)
    assert model.adversary.predict([2], deterministic=True)[0] < -0.5
    model.save("agent")
    with pytest.raises(rw.RollwrightError, match=r"disturbance \(Lighten\)"):
        rw.load("agent", Lever()).learn(1)
    assert rw.load("agent", Lever(), disturbance=Lighten()).learn(64).num_timesteps == 64


@pytest.mark.parametrize(
    ("env", "action", "change"),
    [
        # Upright and at rest: (1.1 ẍ + 0.05 θ̈, 0.05 ẍ + θ̈ / 30) = (0.1, 0.1 × 0.5), over 0.02 s.
        (
            rw.envs.CartPole,
            0,
            np.r_[0, 1, 0, 0] * 0.02 * 0.1 / 4.1 + np.r_[0, 0, 0, 0.02 * 6 / 4.1],
        ),
        (rw.envs.Pendulum, [0.0], np.r_[0.05, 1] * 3 * 0.5 * 0.05),
    ],
)
def test_the_force_follows_newton(env, action, change):
    joint = DisturbedCompiledEnv(env(), rw.disturbances.Force())
    advance = jax.jit(lambda push: joint.advance(0 * change, (jnp.array(action), push), None).state)
    np.testing.assert_allclose(advance(np.ones(1)) - advance(np.zeros(1)), change, atol=1e-6)


def test_forces_reach_the_named_bodies_and_physics_is_scaled_and_put_back():
    env = gym.make("Hopper-v5")
    joint = DisturbedEnv(env, rw.disturbances.Bodies(["foot", "torso"], max_force=10))
    joint.reset(seed=0)
    joint.step((np.zeros(3), np.float32([1, -0.5, 0, 0.25])))
    expected = np.zeros((5, 6))
    expected[4, [0, 2]], expected[1, 2] = (10, -5), 2.5
    np.testing.assert_array_equal(env.unwrapped.data.xfrc_applied, expected)

    model = env.unwrapped.model
    mass, friction = model.body_subtreemass[0], model.geom_friction.copy()
    with disturbances.scaled(env, {"mass": 2, "friction": 0.5}):
        assert model.body_subtreemass[0] == pytest.approx(2 * mass)
        np.testing.assert_allclose(model.geom_friction, friction / 2)
    assert model.body_subtreemass[0] == pytest.approx(mass)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_twins_and_originals_scale_alike(env_id):
    twin, original = getattr(rw.envs, env_id[:-3])(), gym.make(env_id)
    original.reset(seed=0)
    original.action_space.seed(0)
    state, action = np.array(original.unwrapped.state), original.action_space.sample()
    with (
        disturbances.scaled(twin, factors := {"mass": 3, "length": 0.5}),
        disturbances.scaled(original, factors),
    ):
        original.step(action)
        after = jax.jit(twin.advance)(state, action, None).state
    np.testing.assert_allclose(after, original.unwrapped.state, 1e-4)


def test_robustness_sweeps_and_attacks_any_policy():
    result = rw.robustness(
        lambda seen: 0 * seen + 2,
        Lever(),
        2,
        factors={"mass": [0.5, 3]},
        disturbance={"name": "action", "scale": 0.25},
        attack_steps=2000,
        adversary_kwargs={"n_envs": 4, "normalize": False, **LINEAR, **SMALL},
    )
    assert (result.nominal, result.scores.tolist(), result.mean) == (10, [5, 30], 17.5)
    assert result.learned_attack == pytest.approx(5, abs=0.3)
    assert (result.attacked, result.constant_attack, result.constant_push) == (5, 5, (-1,))


class Lottery(Lever):
    """It also pays a number that each episode draws."""

    def initial(self, key):
        return 100 * jax.random.uniform(key)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, self.mass * action[0] + state)

    def observe(self, state):
        return jnp.zeros(1)


@pytest.mark.parametrize("env", [Lottery(), gym.Wrapper(Lottery())], ids=["compiled", "host"])
def test_the_worse_attack_counts_and_every_score_has_the_same_starts(env):
    untrained = {"normalize": False, **LINEAR, **SMALL, "learning_rate": 0}
    options = {"factors": {"mass": [2]}, "attack_steps": 1, "adversary_kwargs": untrained}
    result = rw.robustness(lambda seen: 0 * seen + 2, env, 3, **options)
    assert result.learned_attack == pytest.approx(result.nominal, abs=1e-3)
    assert result.attacked == pytest.approx(result.nominal - 5 * 0.8, abs=1e-3)
    assert result.mean == pytest.approx(result.nominal + 5 * 2, abs=1e-3)
    with pytest.raises(rw.RollwrightError, match="need an attack"):
        rw.robustness("random", env, disturbance="action", attack_steps=0)


def test_the_command_line_trains_and_plots_on_mujoco(capsys):
    flags = "--steps 128 --n-envs 2 --n-steps 32 --batch-size 64 --eval-every 0 --out run"
    main(["train", "rarl", "InvertedPendulum-v5", *flags.split()])
    main(["robustness", "run", "--episodes", "1", "--attack-steps", "0"])
    assert "over the sweep" in capsys.readouterr().out
    assert Path("run/robustness.png").exists()


@pytest.mark.parametrize(
    ("env", "disturbance", "message"),
    [
        ("Hopper-v5", {"bodies": ["torsoo"]}, "Unknown body 'torsoo'. Did you mean 'torso'"),
        ("Hopper-v5", "force", "use rw.disturbances.Bodies"),
        ("Pendulum-v1", {"bodies": "pole"}, "need a MuJoCo environment"),
        ("CartPole-v1", "action", "needs Box actions"),
        ("Acrobot-v1", "auto", "No disturbance is made for"),
    ],
)
def test_a_disturbance_that_does_not_fit_is_refused(env, disturbance, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rarl(env, disturbance=disturbance)


def test_a_plain_value_in_a_disturbances_subclass_is_its_default():
    class Strong(rw.disturbances.Force):
        max_force = 3.0

    assert Strong().max_force == 3.0
    with pytest.raises(rw.RollwrightError, match="max_force must be"):
        Strong(max_force=-1)
