import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import log_softmax

import rollwright as rw
from rollwright.maths.risk import cvar
from tests.instruments import logged, small, stepped

START = np.eye(6, dtype=np.float32)[0]
BATCH = rw.Batch(
    observation=np.stack([START, START]),
    action=np.zeros((2, 4), np.float32),
    reward=np.float32([1, -0.5]),
    next_observation=np.stack([START, START]),
    terminated=np.array([True, False]),
    truncated=np.zeros(2, bool),
    extras={},
    discount=np.float32([0, 0.5]),
    weight=np.ones(2, np.float32),
    slot=np.arange(2),
)


def linear(**values):
    """Every network is linear, and zero but for these arrays. The atoms are −2 to 2."""
    settings = {"min_v": -2, "max_v": 2, "support_dim": 5, "ent_coef": 0, "next_state_cost": True}
    network = {"net_arch": [], "n_critics": 2, "optimizer_class": "sgd"}
    model = small("RiskSAC", rw.envs.Routes(), policy_kwargs=network, **settings)
    arrays = {name: 0 * array for name, array in model.get_parameters().items()}
    for name, value in values.items():
        part, head, kind = name.rsplit("_", 2)
        arrays[f"networks.{part}.heads.{head}.output.{kind}"] += np.float32(value)
    model.set_parameters(arrays)
    return model


def test_critics_are_apart_and_the_lower_mean_gives_the_target():
    logits = np.float32([[0, 1, 2, 3, 4], [1, 0, 0, 2, 0]])
    model = linear(
        critics_0_bias=logits[0],
        critics_1_bias=logits[1],
        target_critics_0_bias=[0, 0, 0, 0, 99],
        target_critics_1_bias=[99, 0, 0, 0, 0],
    )
    metrics = stepped(model, BATCH, learning_rate=0, cvar_alpha=0.3).metrics
    targets = np.array([[0, 0, 0, 1, 0], [0.5, 0.5, 0, 0, 0]])  # 1; and −0.5 + 0.5 × −2
    losses = -log_softmax(logits, 1) @ targets.T
    assert metrics["critic_loss"] == pytest.approx(losses.mean(1).sum(), 1e-5)
    atoms, lower = np.arange(-2.0, 3), np.exp(log_softmax(logits[1]))
    assert metrics["mean_value"] == pytest.approx(lower @ atoms, 1e-5)
    assert metrics["cvar"] == pytest.approx(cvar(atoms, lower, 0.3), 1e-5)


@pytest.mark.parametrize("temperature", [0, 3])
def test_each_row_has_its_own_cost_and_the_variance_has_no_entropy(temperature):
    model = linear(model_0_bias=[0.5, 3, 0, 0, 0, 0, 0], target_variance_0_bias=20)
    metrics = stepped(model, BATCH, learning_rate=0, ent_coef=temperature).metrics
    costs = np.array([0.5**2, 1.0]) + (3 - 1) ** 2
    np.testing.assert_allclose(metrics["costs"], costs)
    assert metrics["variance_loss"] == pytest.approx(
        np.mean((costs + np.r_[0, 0.5**2 * 20] - np.log(2)) ** 2)
    )
    assert (metrics["reward_model_loss"], metrics["next_state_model_loss"]) == (0.625, 4)


def test_beta_steers_the_actor_away_from_variance():
    model = linear(
        variance_0_weight=np.eye(10)[:, [6]], variance_1_bias=-9
    )  # U is the first action
    with_beta, without = (
        stepped(model, BATCH, learning_rate=0.01, cmv_beta=beta).networks.actor.layers.output.bias
        for beta in (5, 0)
    )
    assert with_beta[0] < without[0] - 0.005
    np.testing.assert_allclose(with_beta[1:4], without[1:4], atol=1e-6)


def test_every_network_follows_the_learning_rate():
    model = linear()
    for rate in (0, 0.1):
        after = stepped(model, BATCH, learning_rate=rate).networks
        for part in ("critics", "model", "variance", "target_variance"):
            assert any(map(np.any, jax.tree.leaves(getattr(after, part)))) == bool(rate)


def routes(**changes):
    settings = rw.preset("risk_sac", "rollwright/Routes-v0") | {"seed": 0, **changes}
    return rw.RiskSAC("MlpPolicy", "rollwright/Routes-v0", **settings)


@pytest.mark.optimised
@pytest.mark.long
def test_it_learns_the_variances_and_its_attitude_can_change_after_loading():
    model = routes(cvar_alpha=1, cmv_beta=1)
    log = logged(model, 80_000, log_every=10_000)
    assert rw.envs.Routes.names[model.predict(START, deterministic=True)[0].argmax()] == "fork"
    assert {"train/cvar", "train/mean_value", "train/reward_model_loss"} <= log.rows[-1].keys()
    model.save("agent", replay=True)
    model = rw.load("agent", cmv_beta=0, cvar_alpha=0.3)
    assert (model.cvar_alpha, model.cmv_beta) == (0.3, 0)
    actions = 1.6 * np.eye(4, dtype=np.float32) - 0.8
    variances = model.networks.chaos(np.stack([START] * 4), actions)
    assert variances[0] > 20 > 5 > variances[2]  # Fork's spread is no surprise in the reward


class Toss(rw.envs.CompiledEnv):
    """One step, in which a positive action pays −200 or 600, evenly, and any other 100."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def initial(self, key):
        return jnp.zeros(1)

    def advance(self, state, action, key):
        tossed = jnp.where(jax.random.bernoulli(key), 600.0, -200.0)
        return rw.envs.Outcome(state, jnp.where(action[0] > 0, tossed, 100.0), True)

    def observe(self, state):
        return state


@pytest.mark.parametrize(("alpha", "tosses"), [(1, True), (0.3, False)])
def test_the_support_follows_the_returns(alpha, tosses):
    settings = {"learning_rate": "lin_0.02", "learning_starts": 200, "ent_coef": 1.0}
    model = small("RiskSAC", Toss(), cvar_alpha=alpha, cmv_beta=0, support_dim=9, **settings)
    log = logged(model, 800)
    ends = log.column("train/min_v")[-1], log.column("train/max_v")[-1]
    assert ends == pytest.approx((-200, 600))
    assert (model.predict([0], deterministic=True)[0] > 0) == tosses


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"cvar_alpha": 0}, "cvar_alpha"), ({"n_steps": 3}, "must be 1"), ({"min_v": 30}, "below")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        routes(**settings)


@pytest.mark.parametrize(("route", "mean", "tail"), [(0, 4, -2), (1, 2.5, 2), (2, 3, 0), (3, 1, 1)])
def test_the_routes_pay_what_they_should(route, mean, tail):
    result = rw.evaluate(lambda _: np.eye(4)[route], rw.envs.Routes(), 4096)
    assert (result.mean, result.cvar(0.3)) == pytest.approx((mean, tail), abs=0.25)


def test_the_shortcuts_exact_returns_are_those_played():
    env = rw.envs.Shortcuts()
    result = rw.evaluate(lambda place: [place[:6].sum() - 0.5], env, 4096)
    returns, probs = env.returns(2)
    np.testing.assert_allclose(
        [(result.returns == each).mean() for each in returns], probs, 0, 0.01
    )
    with pytest.raises(rw.RollwrightError, match="picture format"):
        result.plot("returns.txt")
