"""Probes whose right values are known, and tasks that must be learned."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

import rollwright as rw
from tests.instruments import CompiledCounter, logged, small, stepped
from tests.probes import Counter, FewLegal, Strict

STILL = np.zeros(1, np.float32)
QUICK = {"learning_rate": "lin_0.01", "gamma": 0.9, "train_freq": 4, "gradient_steps": 4}


class Blind(CompiledCounter):
    """Pays 1 a step, and always looks the same."""

    def __init__(self, continuous=False, **options):
        super().__init__(5, **options)
        if continuous:
            self.action_space = spaces.Box(3, 7, (1,))

    def observe(self, state):
        return jnp.zeros(1)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("DQN", {"target_update_interval": 8, "optimize_memory_usage": True, "n_steps": 2}),
        ("Rainbow", {"target_update_interval": 8, "min_v": 0, "max_v": 20}),
        ("TD3", {"tau": 0.2, "n_steps": 3}),
        ("SAC", {"tau": 0.2, "ent_coef": 0.0, "replay": "prioritized"}),
    ],
)
def test_timeouts_bootstrap(algorithm, settings):
    continuous = algorithm in ("TD3", "SAC")
    model = small(algorithm, Blind(continuous, timeout=True), **QUICK, **settings).learn(2000)
    unit = model.networks.scale.to_unit(model.predict(STILL)[0]) if continuous else None
    values = model.networks.q(STILL, unit) if continuous else model.networks.q(STILL)
    np.testing.assert_allclose(values, 10, atol=0.25)


def test_terminations_do_not_bootstrap_and_reward_fn_shapes_only_what_is_learned():
    settings = {"target_update_interval": 8, "reward_fn": lambda step: step.extras["cost"] / 10}
    model = small("DQN", CompiledCounter(2), record_info="cost", **QUICK, **settings)
    log = logged(model, 2000)
    np.testing.assert_allclose(model.networks.q(np.float32([[0], [1]])), [[2.8] * 2, [2] * 2], 0.02)
    assert set(log.column("rollout/ep_rew_mean")) == {2}
    assert set(model.replay_buffer.transitions().reward) == {1}


class Tempting(rw.envs.CompiledEnv):
    """Action 1 pays 10 more than action 0, but is legal in the first of two states only."""

    observation_space, action_space, max_episode_steps = spaces.Discrete(2), spaces.Discrete(2), 3

    def initial(self, key):
        return 0

    def advance(self, state, action, key):
        return rw.envs.Outcome(1, 10.0 * action + state)

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return jnp.array([True, state == 0])


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_targets_look_at_legal_actions_only(backend):
    linear = {"policy_kwargs": {"net_arch": []}, "gamma": 0.5, "learning_rate": "lin_0.1"}
    model = small("DQN", Tempting(), backend=backend, target_update_interval=8, **QUICK | linear)
    values = model.learn(1500).networks.q(np.arange(2))
    assert values[1, 1] > values[1, 0]  # never trained, and it would spoil the rest
    np.testing.assert_allclose([*values[0], values[1, 0]], [1, 11, 2], atol=0.05)


def test_only_legal_actions_are_taken_in_warm_up_exploration_and_evaluation():
    model = small("DQN", FewLegal, exploration_final_eps=0.5).learn(100)
    rows = model.replay_buffer.transitions()
    assert rows.extras["action_mask"][np.arange(100), rows.action].all()
    assert rw.evaluate(model, episodes=3).mean == 4


def batch_of(**fields):
    one = np.ones(1, np.float32)
    usual = (one[None], np.int32([0]), 0 * one, one[None], one < 0, one < 0, {}, one, one, 0 * one)
    return rw.Batch._make(usual)._replace(**fields)


@pytest.mark.parametrize(("double", "target"), [(False, 7), (True, 5)])
def test_double_q_lets_the_online_network_choose(double, target):
    model = small("DQN", Counter, double=double, policy_kwargs={"net_arch": []})
    zeros = {name: 0 * array for name, array in model.get_parameters().items()}
    biases = {
        "networks.q.stream.layers.0.bias": [2, 1],
        "networks.target.stream.layers.0.bias": [5, 7],
    }
    model.set_parameters(zeros | biases)
    metrics = stepped(model, batch_of(weight=np.float32([0.5]))).metrics
    assert (metrics["errors"], metrics["loss"]) == (2 - target, 0.5 * (target - 2 - 0.5))


@pytest.mark.parametrize("priority", ["kl", "cross_entropy"])
def test_the_categorical_loss_sums_over_atoms(priority):
    atoms = {"support_dim": 3, "min_v": 0, "max_v": 2, "categorical_priority": priority}
    model = small("DQN", Counter, categorical=True, policy_kwargs={"net_arch": []}, **atoms)
    model.set_parameters({name: 0 * array for name, array in model.get_parameters().items()})
    metrics = stepped(model, batch_of(reward=np.float32([0.5]), discount=STILL)).metrics
    assert metrics["loss"] == pytest.approx(np.log(3))  # from uniform, to halves on 0 and 1
    assert metrics["errors"] == pytest.approx(np.log(3 / 2 if priority == "kl" else 3))


class Prizes(Blind):
    """One step, in which each action pays its prize."""

    def __init__(self, *prizes):
        super().__init__()
        self.prizes = jnp.array(prizes, float)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, self.prizes[action], True)


@pytest.mark.parametrize(
    ("prizes", "backend"),
    [((20, 100), "gymnasium"), *((each, "compiled") for each in [(-100, -20), (2e-4, 1e-3)])],
)
def test_the_support_follows_the_returns(prizes, backend):
    decaying = {"optimizer_kwargs": {"weight_decay": 1e-4}}  # which must leave the ends alone
    settings = {"backend": backend, "policy_kwargs": decaying, **QUICK | {"learning_rate": 0.03}}
    small("Rainbow", Prizes(*prizes), **settings).learn(400).save("agent")
    model = rw.load("agent")
    support = model.networks.q.support
    assert (support.low, support.high) == pytest.approx(
        (min(0, *prizes), max(0, *prizes)), abs=2e-5
    )
    np.testing.assert_allclose(model.networks.q(STILL), prizes, atol=0.05 * np.abs(prizes).max())
    assert model.predict(STILL, deterministic=True)[0] == 1


def test_a_given_end_of_the_support_is_kept():
    model = small("DQN", Counter, categorical=True, support_dim=3, max_v=2)
    batch = jax.tree.map(lambda rows: np.repeat(rows, 2, 0), batch_of(discount=STILL))
    after = stepped(model, batch._replace(reward=np.float32([-6, 9]))).networks
    np.testing.assert_allclose(after.q.support.atoms, [-6, -2, 2])


def test_dueling_centres_advantages_and_noise_is_factorised():
    model = small("DQN", Counter, dueling=True, noisy=True, policy_kwargs={"net_arch": []})
    q, seen = model.networks.q, np.float32([3])
    assert q(seen).mean() == pytest.approx(q.value_stream(seen, None)[0])
    keys = jax.random.split(jax.random.key(0), 4000)
    draws = jax.jit(jax.vmap(lambda key: q(seen, key).mean()))(keys)
    spread = np.sqrt(2 / np.pi)  # the variance of sign(ε)·√|ε|
    assert draws.var() == pytest.approx(0.25 * (9 * spread + 1) * spread, rel=0.1)
    assert model.exploration_rate == 0


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("SAC", {}),
        (
            "SAC",
            {"use_sde": True, "use_sde_at_warmup": True, "policy_kwargs": {"log_std_init": -1}},
        ),
        (
            "DDPG",
            {
                "action_noise": {"name": "ornstein-uhlenbeck", "sigma": 2},
                # A deterministic actor finds the critic's peak, which under ReLU is a kink.
                "policy_kwargs": {"activation_fn": "silu"},
            },
        ),
    ],
)
def test_actions_are_learned_in_the_environments_units(algorithm, settings):
    class Aim(Blind):
        def advance(self, state, action, key):
            return rw.envs.Outcome(state, -((action[0] - 6) ** 2), True)

    model = small(algorithm, Aim(continuous=True), **QUICK | {"learning_rate": 0.005}, **settings)
    log = logged(model, 4000)
    assert model.predict(STILL, deterministic=True)[0] == pytest.approx(6, abs=0.15)
    own, fresh = model.replay_buffer, model.replay_buffer.fresh()
    rw.collect(model, steps=20, deterministic=True, into=fresh)
    assert fresh.transitions().action.mean() == pytest.approx(6, abs=0.15)
    assert own.transitions().action.mean() == pytest.approx(6, abs=0.15)
    if algorithm == "SAC":
        assert np.mean(log.column("train/entropy")[-50:]) == pytest.approx(-1, abs=0.3)


def test_noise_starts_anew_with_each_environments_episode_and_stays_out_of_predict():
    noise = rw.noise.OrnsteinUhlenbeckActionNoise(0.4, 0, theta=0.5, dt=1, initial_noise=-0.4)

    def env(length):
        box = spaces.Box(-1, 1, (1,))
        return lambda: gym.wrappers.TransformAction(Counter(length), lambda _: 0, box)

    envs = gym.vector.SyncVectorEnv([env(2), env(3)])
    model = small("TD3", envs, action_noise=noise, learning_starts=0, gradient_steps=0)
    model.set_parameters({name: 0 * array for name, array in model.get_parameters().items()})
    actions = model.learn(12).replay_buffer.transitions().action.reshape(6, 2).T
    np.testing.assert_allclose(actions, [[0, 0.2] * 3, [0, 0.2, 0.3] * 2], atol=1e-6)
    assert model.predict(STILL) == (0, None)


def test_extra_loss_reaches_actor_and_critics():
    def shrink(networks, batch):
        size = sum((a**2).sum() for a in jax.tree.leaves((networks.actor, networks.critics)))
        return 100 * size, {"cost": batch.extras["cost"].max()}

    env = Blind(continuous=True)
    model = small("DDPG", env, extra_loss=shrink, record_info="cost", **QUICK)
    assert max(logged(model, 600).column("train/cost")) == 50
    trained = [a for name, a in model.get_parameters().items() if "target" not in name]
    assert max(np.abs(array).max() for array in trained) < 0.02


@pytest.mark.parametrize("backend", ["compiled", "sb3"])
@pytest.mark.long
def test_hindsight_solves_bit_flipping(backend):
    env = (
        rw.envs.BitFlipping(8) if backend == "compiled" else lambda: BitFlippingEnv(5, max_steps=5)
    )
    settings = rw.preset("dqn", "rollwright/BitFlipping-v0") | {"target_update_interval": 100}
    model = rw.DQN("MultiInputPolicy", env, seed=0, **settings | {"learning_rate": 3e-3})
    assert (
        rw.evaluate(model.learn(8000 if backend == "compiled" else 4000), None, 50).success_rate
        > 0.9
    )


def test_a_failing_compute_reward_is_named_and_loses_nothing():
    def broken(achieved, desired, info):
        raise KeyError("radius")

    model = small("DQN", rw.envs.BitFlipping(3), replay=rw.replay.Hindsight(compute_reward=broken))
    with pytest.raises(rw.RollwrightError, match=r"compute_reward failed.*KeyError: 'radius'"):
        model.learn(100)
    assert len(model.replay_buffer) == model.num_timesteps == 24


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        ("DQN", spaces.Discrete(3, start=-1)),
        ("SAC", spaces.Dict(a=spaces.Box(-0.1, 0.3, (2, 2), np.float64), b=spaces.Box(2, 2, ()))),
    ],
)
def test_any_observation_space(algorithm, actions):
    inner = spaces.Tuple([spaces.Discrete(19, start=2), spaces.MultiBinary([2, 3])])
    image = spaces.Box(0, 255, (36, 36, 2), np.uint8)
    seen = spaces.Dict(z=inner, free=spaces.Box(999, 1001, (2,), np.float64), image=image)
    env = Strict(seen, actions)
    shared = {"share_features_extractor": True} if algorithm == "SAC" else {}
    policy = "MlpPolicy" if shared else "MultiInputPolicy"
    options = {"normalize": True, "policy": policy, "policy_kwargs": shared}
    if shared:  # DQN covers the frames that are stored once, which compile anew as they grow
        options["optimize_memory_usage"] = False
    model = small(algorithm, env, **options).learn(40)
    assert algorithm == "SAC" or set(env.actions) == {-1, 0, 1}
    stored = model.replay_buffer.transitions().observation
    assert stored["image"].dtype == np.uint8
    assert stored["free"].min() > 998  # raw
    model.save("model")
    observation = seen.sample()
    np.testing.assert_equal(
        *(each.predict(observation, deterministic=True) for each in (model, rw.load("model")))
    )


@pytest.mark.parametrize(
    ("algorithm", "actions", "settings", "message"),
    [
        ("TD3", spaces.Discrete(2), {}, "TD3 needs Box actions.*Use SAC, DQN, Rainbow, PPO or A2C"),
        ("DQN", spaces.Box(0, 1), {}, "DQN needs Discrete actions.*Use SAC, TD3, DDPG"),
        ("TD3", spaces.Box(-np.inf, 1), {}, "unbounded. Give the Box finite bounds"),
        ("SAC", spaces.Box(-3.4e38, 3.4e38), {}, "unbounded"),
        ("SAC", spaces.Discrete(2), {"target_entropy": -1}, "between 0 and 0.693"),
        ("SAC", spaces.Box(0, 1), {"target_entropy_scale": 0.1}, "needs Discrete actions"),
        ("SAC", spaces.Box(0, 1), {"ent_coeff": 1}, "Did you mean 'ent_coef'"),
        ("SAC", spaces.Box(0, 1), {"ent_coef": "auto_x"}, "auto_0.1"),
        ("SAC", spaces.Box(0, 1), {"use_sde_at_warmup": True}, "needs use_sde=True"),
        ("SAC", spaces.Box(0, 1), {"ent_coef": 0.1, "target_entropy": 1}, "needs ent_coef"),
        ("TD3", spaces.Box(0, 1), {"action_noise": {"sigma": [1, 2]}}, "2 entries, for 1 actions"),
        ("TD3", spaces.Box(0, 1), {"train_freq": (1, "day")}, "train_freq must be"),
        ("DQN", spaces.Discrete(2), {"max_v": 5}, "needs categorical=True"),
        ("OffPAC", spaces.Discrete(2), {"policy": "MlpLstmPolicy"}, "has a memory"),
        ("DQN", spaces.Discrete(2), {"buffer_size": 10**12}, r"needs [\d,.]+ GB"),
        ("DQN", spaces.Discrete(2), {"replay_buffer_kwargs": {"x": 1}}, "HerReplayBuffer alone"),
        ("Rainbow", spaces.Discrete(2), {"replay": "uniform"}, "pass prioritized=False"),
    ],
)
def test_what_cannot_be_honoured_is_refused(algorithm, actions, settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        small(algorithm, Strict(spaces.Box(0, 1), actions), **settings)
