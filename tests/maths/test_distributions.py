import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rollwright.maths.distributions import Categorical, FlatAction, Gaussian, Joint


def gaussian(mean, std):
    return Gaussian(jnp.float32(mean), jnp.log(jnp.float32(std)))


def categorical(*probs):
    return Categorical.of(jnp.log(jnp.array(probs)))


OLD = Joint(gaussian([0, 1], [1, 2]), categorical([0.2, 0.8], [0.5, 0.5]))
NEW = Joint(gaussian([1, 1], [2, 1]), categorical([0.6, 0.4], [0.4, 0.6]))


def test_a_joint_sums_its_parts():
    action = FlatAction(jnp.array([0.5, -1.0]), jnp.array([1, 0]))
    normal = stats.norm([0, 1], [1, 2])
    assert OLD.log_prob(action) == pytest.approx(normal.logpdf([0.5, -1]).sum() + np.log(0.4))
    entropy = normal.entropy().sum() + stats.entropy([0.2, 0.8]) + np.log(2)
    assert OLD.entropy() == pytest.approx(entropy)
    assert jax.tree.map(lambda part: part.tolist(), NEW.mode()) == ([1, 1], [0, 1])


def test_kl_is_exact_and_from_old_to_new():
    grid = np.linspace(-20, 20, 40_001)
    pairs = [((0, 1), (1, 2)), ((1, 2), (1, 1))]
    reals = sum(stats.entropy(stats.norm(*p).pdf(grid), stats.norm(*q).pdf(grid)) for p, q in pairs)
    choices = stats.entropy([0.2, 0.8], [0.6, 0.4]) + stats.entropy([0.5, 0.5], [0.4, 0.6])
    assert OLD.kl(NEW) == pytest.approx(reals + choices, rel=1e-5)


def test_other_distances():
    assert OLD.continuous.wasserstein(NEW.continuous) == pytest.approx(3)
    assert OLD.discrete.total_variation(NEW.discrete) == pytest.approx(0.5)


def test_samples_follow_the_distribution_and_parts_are_independent():
    reals, choices = jax.vmap(OLD.sample)(jax.random.split(jax.random.key(0), 20_000))
    np.testing.assert_allclose(reals.std(0), [1, 2], rtol=0.03)
    np.testing.assert_allclose(choices.mean(0), [0.8, 0.5], atol=0.015)
    correlation = np.corrcoef(np.concatenate([reals, choices], 1).T)
    np.testing.assert_allclose(correlation, np.eye(4), atol=0.03)


def test_illegal_options_have_no_probability_and_no_gradient():
    legal = jnp.array([[True, False, True]])

    def score(logits):
        policy = Categorical.of(logits, legal)
        return policy.entropy() + Categorical.of(jnp.zeros((1, 3)), legal).kl(policy)

    logits = jnp.array([[0.0, 50.0, 0.0]])
    assert Categorical.of(logits, legal).probs.tolist() == [[0.5, 0, 0.5]]
    assert score(logits) == pytest.approx(np.log(2))
    gradient = jax.grad(score)(logits.at[0, 0].set(1))
    assert np.isfinite(gradient).all()
    assert gradient[0, 1] == 0
