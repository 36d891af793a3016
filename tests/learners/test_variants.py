"""Known answers for discrete SAC, DroQ's options, the privileged critic, BC, IQL and ARS."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright import sb3
from tests.instruments import logged, same_bits

REPLAY = {"buffer_size": 4000, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}, "seed": 0}


class Arms(rw.envs.CompiledEnv):
    """One choice, of which the last and best option is never legal."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(4, start=-1)

    def initial(self, key):
        return jnp.ones(1)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, jnp.array([0.0, 0.5, 1, 9])[action + 1], True)

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return jnp.arange(4) < 3


LEGAL = {"action_masks": [True, True, True, False]}


def test_discrete_sac_finds_the_soft_values_and_policy_among_legal_actions():
    settings = {"ent_coef": 0.5, "gamma": 0.5, "tau": 0.1, "learning_rate": "lin_2e-2", **REPLAY}
    model = rw.SAC("MlpPolicy", Arms(), continuing=True, **settings).learn(1500)
    rewards = np.array([0, 0.5, 1])
    value = 0.5 * np.log(np.exp(rewards / 0.5).sum()) / (1 - 0.5)
    np.testing.assert_allclose(model.policy.q_values([1])[0, :3], rewards + value / 2, atol=0.02)
    probs = model.policy.get_distribution([1], **LEGAL).distribution.probs[0]
    np.testing.assert_allclose(probs, [*jax.nn.softmax(rewards / 0.5), 0], atol=0.02)
    assert set(model.replay_buffer.transitions().action) == {-1, 0, 1}


def test_its_entropy_settles_at_a_share_of_that_of_the_legal_actions():
    settings = {"target_entropy_scale": 0.8, "learning_rate": "lin_2e-2", **REPLAY}
    model = rw.SAC("MlpPolicy", Arms(), **settings).learn(1500)
    entropy = model.policy.get_distribution([1], **LEGAL).entropy()
    assert entropy == pytest.approx(0.8 * np.log(3), abs=0.02)


def test_droqs_options_delay_the_actor_and_give_the_critics_their_own_rate():
    options = {"net_arch": [4], "dropout_rate": 0.01, "layer_norm": True, "optimizer_class": "sgd"}
    settings = REPLAY | {"policy_kwargs": options, "max_grad_norm": 1e-2, "learning_rate": 1.0}
    model = rw.SAC("MlpPolicy", "Pendulum-v1", policy_delay=3, qf_learning_rate=5.0, **settings)
    model.replay_buffer.extend(rw.collect("random", "Pendulum-v1", steps=32, seed=0))
    steps = []
    for _ in range(6):
        before = model.get_parameters()
        model.train(1)
        moved = {
            name: ((array - before[name]) ** 2).sum()
            for name, array in model.get_parameters().items()
        }
        parts = ("networks.actor", "networks.critics")
        steps.append([sum(v for k, v in moved.items() if k.startswith(p)) ** 0.5 for p in parts])
    np.testing.assert_allclose(steps, [[0, 0.05], [0, 0.05], [0.01, 0.05]] * 2, rtol=1e-2)
    model.save("droq")
    assert same_bits(rw.load("droq", policy_delay=1), model)


class Windy(rw.envs.CompiledEnv):
    """One step, whose reward is the wind."""

    observation_space = spaces.Dict(place=spaces.Box(-1, 1, (1,)), wind=spaces.Discrete(3, start=1))
    action_space = spaces.Box(-1, 1, (1,))

    def initial(self, key):
        return jax.random.randint(key, (), 1, 4)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, 1.0 * state, True)

    def observe(self, state):
        return {"place": jnp.ones(1), "wind": state}


def test_a_privileged_critic_learns_from_a_key_that_acting_does_without():
    options = {"net_arch": [8], "critic_only": ["wind"]}
    settings = {"n_steps": 64, "learning_rate": "lin_3e-2", "policy_kwargs": options, "seed": 0}
    model = rw.PPO("MultiInputPolicy", Windy(), **settings)
    rows = logged(model, 1280).rows
    assert rows[0]["train/gradient_norm"] > 0
    bare = {"place": np.ones((3, 1), np.float32)}
    whole = {**bare, "wind": np.arange(1, 4)}
    np.testing.assert_allclose(model.policy.predict_values(whole)[:, 0], [1, 2, 3], atol=0.05)
    actions = [model.predict(each, deterministic=True)[0] for each in (bare, whole)]
    assert len(np.unique(actions)) == 1
    assert model.predict({"place": [1.0]})[0].shape == (1,)
    np.testing.assert_array_equal(
        model.policy.get_distribution(bare).mode().clip(-1, 1), actions[0]
    )
    assert list(rw.export(model, "policy.onnx").inputs) == ["observation.place"]
    with pytest.raises(rw.RollwrightError, match=r"\['wind'\] is missing"):
        model.policy.predict_values(bare)
    with pytest.raises(rw.RollwrightError, match=r"\['place'\] is missing"):
        model.predict({"wind": 1})


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Windy(), {"critic_only": ["wnd"]}, "Did you mean 'wind'"),
        (Windy(), {"critic_only": ["wind", "place"]}, "leaves the actor nothing"),
        (Windy(), {"critic_only": "wind", "share_features_extractor": True}, "share no encoder"),
        ("Pendulum-v1", {"critic_only": ["wind"]}, "needs a Dict observation space"),
    ],
)
@pytest.mark.parametrize("algorithm", [rw.PPO, rw.SAC])
def test_keys_that_make_no_sense_are_refused(algorithm, env, options, message):
    with pytest.raises(rw.RollwrightError, match=message):
        algorithm("MlpPolicy", env, policy_kwargs=options)


def one_step_data(actions, rewards, count):
    seen = np.ones((count, 1), np.float32)
    flags = {"terminations": np.ones(count, bool), "truncations": np.zeros(count, bool)}
    return {
        "observations": seen,
        "next_observations": seen,
        "actions": actions,
        "rewards": rewards,
        **flags,
    }


class Still(Arms):
    def __init__(self, action_space):
        self.action_space = action_space

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, 0.0, True)

    def legal_actions(self, state):
        return None


def test_cloning_finds_the_demonstrated_distribution_in_any_units_and_keeps_to_it():
    space = spaces.Dict(force=spaces.Box(0, 1000, (1,)), gear=spaces.Discrete(2, start=1))
    actions = {"force": np.float32([[700], [800]] * 4), "gear": np.array([1, 2, 2, 2] * 2)}
    data = one_step_data(actions, np.zeros(8), 8)
    settings = REPLAY | {"batch_size": 512, "offline_steps": 600, "learning_rate": 0.01}
    model = rw.BC("MlpPolicy", Still(space), data, **settings).learn(0)
    model.learning_rate = "lin_1e-3"
    force, gear = model.learn(200).policy.get_distribution([1]).distribution
    np.testing.assert_allclose([force.mean[0, 0], force.stddev[0, 0]], [750, 50], atol=5)
    np.testing.assert_allclose(gear.probs[0], [0.25, 0.75], atol=0.03)
    assert (model.num_timesteps, len(model.replay_buffer)) == (200, 8)


def test_iql_finds_the_expectile_and_weights_actions_by_their_advantage():
    data = one_step_data(np.float32([[-0.5], [0.5]]), np.float32([0, 1]), 2)
    settings = REPLAY | {
        "batch_size": 256,
        "offline_steps": 1000,
        "tau": 0.1,
        "learning_rate": 4e-3,
    }
    model = rw.IQL(
        "MlpPolicy", Still(spaces.Box(-1, 1, (1,))), data, beta=2, expectile=0.8, **settings
    )
    policy = model.learn(0).policy
    assert policy.predict_values([1]) == pytest.approx(0.8, abs=0.03)
    mean = np.arctanh(0.5) * np.tanh(2 / 2)  # of ±arctanh(½), weighted e^β to 1
    assert policy.get_distribution([1]).distribution.mean == pytest.approx(mean, abs=0.04)


def test_awac_clones_its_cloning_data_also_after_a_copy_and_replays_only_its_demonstrations():
    poor, good = (one_step_data(np.float32([[a], [a + 0.1]]), np.zeros(2), 2) for a in (-0.8, 0.5))
    settings = REPLAY | {"cloning_steps": 300, "offline_steps": 0, "learning_rate": 0.01}
    env = Still(spaces.Box(-1, 1, (1,)))
    model = rw.AWAC("MlpPolicy", env, poor, cloning_data=good, **settings)
    model.save("bare")
    other = copy.deepcopy(model).learn(0)
    assert other.predict([1], deterministic=True)[0] == pytest.approx(0.55, abs=0.05)
    np.testing.assert_array_equal(other.replay_buffer.transitions().action, poor["actions"])
    with pytest.raises(rw.RollwrightError, match="Pass cloning_data= to load"):
        rw.load("bare", env, demonstrations=poor).learn(0)
    assert same_bits(rw.load("bare", env, demonstrations=poor, cloning_data=good).learn(0), other)


class Slope(rw.envs.CompiledEnv):
    """Each step pays its action. The episode is longer if that is positive."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-9, 9, ())

    def initial(self, key):
        return jnp.int32(0)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state + 1, action, state + 1 >= 2 + 3 * (action > 0))

    def observe(self, state):
        return jnp.ones(1)


@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 1), (4, 3)])
def test_ars_scores_each_candidate_by_one_whole_episode_however_they_are_shared(n_envs, n_steps):
    settings = {"n_delta": 3, "delta_std": 1.0, "n_envs": n_envs, "n_steps": n_steps, "seed": 0}
    model = rw.ARS("LinearPolicy", Slope(), normalize={"norm_obs": False}, **settings)
    deltas = np.array(model.networks.directions)[:, 0]
    returns = np.array([each * np.where(each > 0, 5, 2) for each in (deltas, -deltas)])
    wanted = 0.02 * (returns[0] - returns[1]) @ deltas / (3 * returns.std(ddof=1))
    model.learn(n_envs * n_steps)  # and the next `learn` cuts off these episodes
    model.learn(n_envs * n_steps)
    while not (found := model.predict([1])[0]):
        model.learn(1, reset_num_timesteps=False)
    assert found == pytest.approx(wanted, rel=1e-4)


def test_ars_takes_no_scaled_rewards_and_may_face_an_adversary():
    with pytest.raises(rw.RollwrightError, match="norm_reward=False"):
        rw.ARS("LinearPolicy", sb3.VecNormalize(rw.make_vec_env("Pendulum-v1")))
    model = rw.RARL("LinearPolicy", "Pendulum-v1", learner="ars", adversary_learner="ars")
    assert model.adversary.get_learner().policy == "MlpPolicy"


def test_calling_a_policy_with_a_memory_gives_its_next_state():
    options = {"net_arch": [4], "lstm_hidden_size": 2}
    model = rw.DQN("MlpGruPolicy", "CartPole-v1", policy_kwargs=options, seed=0)
    seen, state = np.ones((1, 4), np.float32), None
    for _ in range(2):
        expected = model.predict(seen, state, deterministic=True)
        action, state = model.policy(seen, state, deterministic=True)
        np.testing.assert_equal((np.asarray(action), state), expected)
    assert state.any()


def test_a_setting_that_a_variant_lacks_is_refused_wherever_it_is_given():
    message = "CrossQ takes no tau: it has no target networks"
    model = rw.CrossQ("MlpPolicy", "Pendulum-v1", **REPLAY)
    for mistake in (
        lambda: rw.CrossQ("MlpPolicy", "Pendulum-v1", tau=0.1),
        lambda: rw.learners.CrossQ(tau=0.1),
        lambda: setattr(model, "tau", 0.1),
        lambda: type("CrossQ", (rw.learners.CrossQ,), {"tau": 0.1}),
    ):
        with pytest.raises(rw.RollwrightError, match=message):
            mistake()

    class WithTargets(rw.learners.CrossQ):
        tau: float = 0.1

    assert WithTargets(tau=0.2).tau == 0.2
