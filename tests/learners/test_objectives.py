"""Each objective's value and gradients in every region, worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright.maths.distributions import Categorical, FlatAction, Gaussian, Joint
from rollwright.objectives import Sample
from tests.instruments import logged, same_bits, samples, small_ppo

NEAR, FAR = 0.005, 0.1  # inside and outside every default KL range
RATIOS, ADVANTAGES = (0.5, 0.9, 1.1, 1.5), (2.0, -2.0)

# (ratio, advantage) → (J, ∂J/∂r, ∂J/∂K), wherever that is not plain rA.
CLIPPED = {(1.5, 2): (2.4, 0, 0), (0.5, -2): (-1.6, 0, 0)}
ROLLED_BACK = {(1.5, 2): (2.22, -0.6, 0), (0.5, -2): (-1.78, 0.6, 0)}
BY_RATIO = {
    "a2c": {},
    "ratio": CLIPPED,
    "kl2clip": CLIPPED,
    "ratio_strict": {**CLIPPED, (0.5, 2): (1.6, 0, 0), (1.5, -2): (-2.4, 0, 0)},
    "ratio_rollback": ROLLED_BACK,
    "kl2clip_rollback": ROLLED_BACK,
    "ratio_rollback_constant": {(1.5, 2): (-0.45, -0.3, 0), (0.5, -2): (0.15, 0.3, 0)},
}
BETTER_OFF = [(1.1, 2), (1.5, 2), (0.9, -2), (0.5, -2)]
WHEN_FAR = {
    "kl": {(r, a): (r * a, 0, 0) for r, a in BETTER_OFF},
    "kl_strict": {(r, a): (r * a, 0, 0) for r in RATIOS for a in ADVANTAGES},
    "kl_ratiorollback": {(r, a): (r * a, -0.05 * a, 0) for r, a in BETTER_OFF},
    "kl_klrollback": dict.fromkeys(BETTER_OFF, (-0.02, 0, -0.2)),
    "kl_klrollback_constant": dict.fromkeys(BETTER_OFF, (-0.04, 0, -0.4)),
    "kl_klrollback_constant_withratio": {(r, a): (r * a - 0.5, a, -5) for r, a in BETTER_OFF},
}


def expected(name, ratio, advantage, kl):
    if name == "adaptivekl":
        return ratio * advantage - 4 * kl, advantage, -4
    special = BY_RATIO[name] if name in BY_RATIO else WHEN_FAR[name] if kl == FAR else {}
    return special.get((ratio, advantage), (ratio * advantage, advantage, 0))


def test_there_are_fourteen():
    assert set(rw.objectives.NAMED) == {*BY_RATIO, *WHEN_FAR, "adaptivekl"}
    assert len(rw.objectives.NAMED) == 14


@pytest.mark.parametrize("name", rw.objectives.NAMED)
def test_value_gradients_and_event_in_every_region(name):
    objective = rw.objectives.get(name)
    cases = [(r, a, k) for r in RATIOS for a in ADVANTAGES for k in (NEAR, FAR)]
    ratio, advantage, kl = jnp.array(cases).T
    value, gradients = jax.vmap(
        jax.value_and_grad(lambda r, a, k: objective(Sample(r, a, k, penalty=4.0)), (0, 2))
    )(ratio, advantage, kl)
    wanted = [expected(name, *case) for case in cases]
    np.testing.assert_allclose(np.stack([value, *gradients], 1), wanted, atol=1e-6)

    if name.startswith("ratio"):
        events = [r in (0.5, 1.5) for r, _, _ in cases]
    else:
        changed = [found != (r * a, a, 0) for (r, a, _), found in zip(cases, wanted, strict=True)]
        events = [each and name != "adaptivekl" for each in changed]
    assert objective.triggered(Sample(ratio, advantage, kl)).tolist() == events


def test_default_ranges():
    limits = {name: rw.objectives.get(name).limit for name in (*WHEN_FAR, "adaptivekl")}
    assert limits == {
        **dict.fromkeys(WHEN_FAR, 0.03),
        "kl": 0.035,
        "kl_strict": 0.025,
        "adaptivekl": 0.01,
    }
    assert rw.objectives.KLClip(distance="wasserstein").limit == 0.05
    assert rw.objectives.KLClip(distance="total_variation").limit == 0.02


@pytest.mark.parametrize(("kl", "penalty"), [(0.006, 2), (0.007, 4), (0.0149, 4), (0.016, 8)])
def test_the_penalty_adapts(kl, penalty):
    sample = Sample(jnp.ones(2), jnp.ones(2), jnp.array([0, 2 * kl]), penalty=4.0)
    assert rw.objectives.AdaptiveKL().next_penalty(sample) == penalty


NORMAL = Gaussian(jnp.zeros(1), jnp.zeros(1))
CHOICES = Categorical.of(jnp.log(jnp.array([[0.1, 0.9], [0.5, 0.5]])))


def test_guided_bounds_split_the_range_and_multiply():
    action = FlatAction(jnp.ones(1), jnp.array([0, 1]))
    objective = rw.objectives.GuidedClip(kl_range=0.09)
    bounds = jax.jit(lambda old: objective.bounds(old, action, 0.2))(Joint(NORMAL, CHOICES))
    np.testing.assert_allclose(bounds, [0.7457 * 0.4238 * 0.7587, 1.2542 * 1.8890 * 1.2413], 3e-4)


@pytest.mark.parametrize(
    ("parameters", "z", "high"),
    [
        ({}, 0, 1.1),
        ({"kl_range": 0.03}, 2, 1.7655),
        ({"kl_range": 0.03, "width": 0.5}, 2, 1.38275),
        ({"kl_range": 0.03, "blend": 0.5}, 2, 1.43275),
        ({"blend": 1, "blend_to": "mean_action"}, 2, 1.1),
    ],
)
def test_guided_bounds_for_a_gaussian(parameters, z, high):
    objective, action = rw.objectives.GuidedClip(**parameters), FlatAction(jnp.float32([z]), None)
    assert objective.bounds(Joint(NORMAL, None), action, 0.1)[1] == pytest.approx(high, abs=1e-4)


def bold(objective, env="CartPole-v1"):
    """On the host, where each objective compiles only its update."""
    settings = {"learning_rate": 3e-3, "n_epochs": 20, "backend": "gymnasium"}
    return small_ppo(env, objective=objective, **settings)


@pytest.mark.parametrize("name", sorted(set(rw.objectives.NAMED) - {"a2c"}))
@pytest.mark.long
def test_in_training_each_objective_moves_less_than_no_trust_region(name):
    (held,), (free,) = (logged(bold(each), 1).column("train/kl") for each in (name, "a2c"))
    assert 0 < held < 0.7 * free


@pytest.mark.parametrize(
    ("distance", "env"), [("wasserstein", "Pendulum-v1"), ("total_variation", "CartPole-v1")]
)
def test_other_distances_hold_the_policy_too(distance, env):
    objective = {"name": "kl_klrollback_constant", "distance": distance, "kl_range": 0.005}
    (held,), (free,) = (
        logged(bold(each, env), 1).column("train/kl") for each in (objective, "a2c")
    )
    assert 0 < held < 0.3 * free


def test_the_adapted_penalty_reaches_the_loss():
    log = logged(bold(rw.objectives.AdaptiveKL(kl_range=1e-7)), 64 * 8)
    assert log.column("train/kl_penalty") == [2, 4, 8, 16, 32, 64, 128, 256]
    assert log.column("train/kl")[-1] < log.column("train/kl")[0] / 50


def test_guided_bounds_are_solved_for_each_sample_under_a_schedule():
    model = small_ppo(objective={"name": "kl2clip", "kl_range": lambda left: 0.06 * left})
    first = samples(model.learn(128, rw.callbacks.StopAtStep(64)))
    np.testing.assert_allclose(first["clip_highs"], 1.2413, atol=0.01)  # every p is near ½
    assert len(np.unique(first["clip_highs"])) > 32
    np.testing.assert_allclose(samples(model.resume())["clip_highs"], 1, atol=1e-3)


def test_a_function_is_an_objective():
    def clipped(sample):
        bounded = jnp.clip(sample.ratio, sample.low, sample.high)
        return jnp.minimum(sample.ratio * sample.advantage, bounded * sample.advantage)

    assert same_bits(bold(clipped).learn(128), bold("ratio").learn(128))
    log = logged(small_ppo(objective=lambda sample: 0 * sample.kl + sample.progress), 256)
    assert log.column("train/policy_gradient_loss") == [-0.25, -0.5, -0.75, -1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": lambda sample: sample.ratio.mean()}, "one value for each sample"),
        (
            {"objective": lambda sample: np.asarray(sample.ratio)},
            "objective raised .* use jax.numpy",
        ),
        ({"extra_loss": lambda networks, batch: 0.0}, "a scalar and a dictionary"),
        ({"extra_loss": lambda networks, batch: (batch.reward, {})}, "must give scalars"),
        ({"reward_fn": lambda step: step.extras["cost"]}, "reward_fn raised KeyError: 'cost'"),
        ({"reward_fn": lambda step: step.observation}, "reward_fn must give one number"),
    ],
)
def test_a_wrong_hook_is_named(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        small_ppo(**settings).learn(1)
