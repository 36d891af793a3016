"""Tasks whose answers are known."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import rollwright as rw
from tests.instruments import CompiledCounter, logged, same_bits, samples, small_ppo
from tests.probes import Counter


def values_along(env, algorithm=rw.PPO, policy="MlpPolicy", steps=4000, **settings):
    model = algorithm(
        policy, env, n_steps=40, gamma=0.9, learning_rate="lin_1e-2", seed=0, **settings
    )
    return samples(model.learn(steps))["values"][:5, 0]


class Blind(CompiledCounter):
    """Always looks the same, so that the state after the last step is one that is trained on."""

    def observe(self, state):
        return jnp.ones(1)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_with_timeouts_the_value_approaches_ten(backend):
    np.testing.assert_allclose(values_along(Blind(5, timeout=True), backend=backend), 10, atol=0.05)


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_with_terminations_the_value_is_what_is_left(counter):
    np.testing.assert_allclose(values_along(counter(5)), [4.0951, 3.439, 2.71, 1.9, 1], atol=0.05)


def test_a_continuing_task_bootstraps_at_terminations():
    np.testing.assert_allclose(values_along(Blind(5), continuing=True), 10, atol=0.05)


def test_a2c_finds_the_value_too():
    found = values_along(Blind(5, timeout=True), rw.A2C, steps=80_000)
    np.testing.assert_allclose(found, 10, atol=0.3)


@pytest.mark.parametrize(("algorithm", "steps"), [(rw.PPO, 40_000), (rw.A2C, 400_000)])
@pytest.mark.long
def test_cartpole_is_learned(algorithm, steps):
    name = algorithm.__name__
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, **rw.preset(name, "CartPole-v1"))
    assert rw.evaluate(model.learn(steps), "CartPole-v1").mean > 300


class Courier(rw.envs.CompiledEnv):
    """Remember a door from the first step; then open it, by the legal gate, with the dial set.

    The gate shows only in the mask. Guessing the door, or the gate, scores ¼ at best.
    """

    observation_space = spaces.Dict(cue=spaces.Discrete(5), level=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Dict(
        dial=spaces.Box(-1, 1, (1,)), door=spaces.Discrete(4), gate=spaces.Discrete(4)
    )

    def __init__(self, masked=True):
        self.masked = masked

    def initial(self, key):
        door, gate, level = jax.random.uniform(key, (3,))
        return {
            "time": 0,
            "door": jnp.int32(4 * door),
            "gate": jnp.int32(4 * gate),
            "level": 2 * level - 1,
        }

    def observe(self, state):
        return {"cue": jnp.where(state["time"] == 0, state["door"], 4), "level": state["level"]}

    def legal_actions(self, state):
        return jnp.append(jnp.ones(4), jnp.arange(4) == state["gate"]) if self.masked else None

    def advance(self, state, action, key):
        last = state["time"] == 3
        opened = last & (action["door"] == state["door"]) & (action["gate"] == state["gate"])
        reward = opened * jnp.maximum(1 - jnp.abs(action["dial"][0] - state["level"]), 0)
        return rw.envs.Outcome({**state, "time": state["time"] + 1}, reward, last)


@pytest.mark.parametrize(
    ("policy", "masked", "least", "most"),
    [
        ("MlpLstmPolicy", True, 0.9, 1),
        ("MultiInputGruPolicy", True, 0.9, 1),
        ("MlpPolicy", True, 0, 0.32),
        ("MlpLstmPolicy", False, 0, 0.32),
    ],
)
@pytest.mark.long
def test_memory_masks_hybrid_actions_and_truly_ppo_work_together(policy, masked, least, most):
    core = {} if policy == "MlpPolicy" else {"lstm_hidden_size": 16}
    model = rw.PPO(
        policy,
        Courier(masked),
        objective="kl_klrollback_constant_withratio",
        n_envs=64,
        n_steps=14,  # so that episodes straddle rollouts
        batch_size=224,
        n_epochs=4,
        learning_rate="lin_5e-3",
        policy_kwargs={"net_arch": [32], **core},
        seed=0,
    )
    assert least < rw.evaluate(model.learn(60_000), episodes=500).mean <= most


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
@pytest.mark.parametrize(
    ("policy", "batch_size", "core"),
    [
        ("MlpLstmPolicy", 32, {"n_lstm_layers": 2}),
        ("MlpGruPolicy", 4, {"shared_lstm": True, "enable_critic_lstm": False}),
    ],
)
def test_replayed_sequences_reproduce_the_policy_that_acted(backend, policy, batch_size, core):
    """With no learning, any slip in the memory at a reset or a cut would show as a ratio."""

    def surprise(networks, batch):
        policy, _ = networks.evaluate(batch)
        gap = networks.log_prob(policy, batch.action) - batch.extras["log_prob"]
        return 0.0, {"surprise": jnp.abs(gap).max()}

    model = small_ppo(
        policy=policy,
        backend=backend,
        batch_size=batch_size,
        learning_rate=0,
        extra_loss=surprise,
        policy_kwargs={"lstm_hidden_size": 8, **core},
    )
    model.set_parameters({name: 4 * array for name, array in model.get_parameters().items()})
    assert max(logged(model, 256).column("train/surprise")) < 1e-5
    rollout = model._engine.attached.last_rollout()
    assert rollout.ended[:-1].any()
    np.testing.assert_array_equal((rollout.extras["memory"][1:] == 0).all(-1), rollout.ended[:-1])


def test_a_recurrent_timeout_bootstraps_with_the_memory_from_before_the_reset():
    def agent(env):
        settings = {"gamma": 1, "gae_lambda": 0, "policy_kwargs": {"lstm_hidden_size": 8}}
        return rw.A2C("MlpGruPolicy", env, n_steps=4, seed=0, **settings).learn(4)

    cut, whole = (
        samples(agent(CompiledCounter(3, timeout=True))),
        samples(agent(CompiledCounter(9))),
    )
    assert cut["returns"][2] == pytest.approx(1 + whole["values"][3])
    assert cut["values"][3] == pytest.approx(cut["values"][0])


class Still(Blind):
    action_space = spaces.Box(-0.1, 0.1, (2,))

    def advance(self, state, action, key):
        return super().advance(state, action, key)._replace(info={"sent": action})


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
@pytest.mark.parametrize(("frequency", "redraws"), [(-1, [8]), (3, [3, 6, 8, 11, 14])])
def test_gsde_noise_is_held_between_draws_and_clipped_only_for_the_environment(
    backend, frequency, redraws
):
    model = rw.A2C(
        "MlpPolicy",
        Still(),
        n_envs=2,
        backend=backend,
        n_steps=8,
        learning_rate=0,
        use_sde=True,
        sde_sample_freq=frequency,
        record_info=["sent"],
        seed=0,
    )
    steps = []
    model.learn(32, lambda locals_, _: steps.append(locals_["transition"]))
    actions = np.array([step.action for step in steps])
    assert (np.flatnonzero(np.diff(actions[:, 0, 0])) + 1).tolist() == redraws
    assert (actions[:, 0] != actions[:, 1]).all()
    assert np.abs(actions).max() > 1
    np.testing.assert_array_equal([step.extras["sent"] for step in steps], actions.clip(-0.1, 0.1))


@pytest.mark.parametrize(
    "options", [{}, {"full_std": False, "use_expln": True, "log_std_init": 0.5}]
)
def test_gsde_actions_have_the_spread_that_the_likelihood_assumes(options):
    model = rw.PPO(
        "MlpPolicy",
        Still(),
        n_envs=4000,
        n_steps=1,
        n_epochs=1,
        batch_size=4000,
        use_sde=True,
        policy_kwargs=options,
        seed=0,
    )
    (std,) = logged(model, 1).column("train/std")
    np.testing.assert_allclose(model._engine.attached.last_rollout().action.std(1), std, rtol=0.04)


def test_every_row_is_used_once_an_epoch_even_in_a_short_last_minibatch():
    def count(networks, batch):
        return 0.0, {"rows": len(batch.reward), "sum": batch.extras["cost"].sum()}

    model = small_ppo(
        CompiledCounter(99), n_steps=10, batch_size=4, record_info=["cost"], extra_loss=count
    )
    (row,) = logged(model, 1).rows
    assert (3 * row["train/rows"], 3 * row["train/sum"]) == pytest.approx((10, 550))


def test_an_extra_loss_trains_the_networks():
    def prefer_left(networks, batch):
        return 10 * networks.distribution(batch.observation).discrete.probs[..., 1].mean(), {}

    model = small_ppo(extra_loss=prefer_left, learning_rate=1e-2).learn(1000)
    assert rw.collect(model, steps=200, seed=0).actions.mean() < 0.05


def test_the_pessimistic_value_loss_and_the_rollout_scope():
    """After one epoch the clipped values barely move, so only the larger error stays as it was."""
    settings = {"clip_range_vf": 1e-6, "batch_size": 64, "learning_rate": 0.3}
    settings["backend"] = "gymnasium"
    (plain,), (pessimistic,) = (
        logged(small_ppo(pessimistic_value_clip=choice, **settings), 1).column("train/value_loss")
        for choice in (False, True)
    )
    assert pessimistic > plain

    def spread(scope):
        objective = lambda sample: 0 * sample.ratio + sample.advantage.mean() ** 2  # noqa: E731
        log = logged(small_ppo(objective=objective, advantage_scope=scope, backend="gymnasium"), 1)
        return -log.column("train/policy_gradient_loss")[0]

    assert spread("minibatch") < 1e-10 < 1e-4 < spread("rollout")


def test_an_optax_optimizer_matches_the_named_one():
    named, custom = (
        small_ppo(
            policy_kwargs={"optimizer_class": each, "optimizer_kwargs": {"momentum": 0.5}}
        ).learn(128)
        for each in ("sgd", optax.sgd)
    )
    for name, array in named.get_parameters().items():
        np.testing.assert_allclose(custom.get_parameters()[name], array, atol=1e-6)
    assert not same_bits(named, small_ppo())


def test_shared_layers_feed_both_heads():
    model = small_ppo(policy_kwargs={"net_arch": [10, {"pi": [6], "vf": []}]}).learn(64)
    shapes = {k: v.shape for k, v in model.get_parameters().items() if k.endswith("weight")}
    assert shapes == {
        "networks.shared.layers.0.weight": (4, 10),
        "networks.actor.layers.0.weight": (10, 6),
        "networks.head.logits.weight": (6, 2),
        "networks.value_head.weight": (10, 1),
    }


class BrightSide(gym.Env):
    """Say which half of a picture is lit."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape, nested):
        picture = spaces.Box(0, 255, shape, np.uint8)
        self.shape, self.nested = shape, nested
        self.observation_space = (
            spaces.Dict(eye=picture, ear=spaces.Discrete(2)) if nested else picture
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, picture = self.np_random.integers(2), np.zeros(self.shape, np.uint8)
        picture[:, 18 * self.side : 18 * self.side + 18] = 255
        return {"eye": picture, "ear": 0} if self.nested else picture, {}

    def step(self, action):
        reward = action == self.side
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize(
    ("policy", "shape", "options"),
    [
        ("CnnPolicy", (36, 36, 1), {"share_features_extractor": False}),
        ("CnnLstmPolicy", (3, 36, 38), {"lstm_hidden_size": 16, "enable_critic_lstm": False}),
        ("MultiInputGruPolicy", (36, 36, 3), {"lstm_hidden_size": 16}),
    ],
)
@pytest.mark.long
def test_convolutional_policies_see(policy, shape, options):
    env = BrightSide(shape, nested=policy.startswith("Multi"))
    model = small_ppo(
        env, policy=policy, n_steps=64, batch_size=16, policy_kwargs=options, normalize=True
    )
    assert any("convolutions" in name for name in model.get_parameters())
    assert rw.evaluate(model.learn(640), env, episodes=20).mean == 1
    assert model._engine.state.policy.normalizer.observations.count(None) == 1 + env.nested
