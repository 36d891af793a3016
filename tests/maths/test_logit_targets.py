import jax
import numpy as np
import pytest
from scipy.special import softmax

from rollwright.learners.offpac import distance, logit_targets

LOGITS = np.log(np.float32([[0.5, 0.45, 0.05]] * 3))
ALL = np.ones((3, 3), bool)


@pytest.mark.parametrize(
    ("rule", "steps"),
    [("inverse", [2 * 0.5 + 0.1, 0, -10 * 0.95 - 0.1]), ("log", [0.7931, 0, -3.0957])],
)
def test_a_target_follows_the_advantages_sign_and_keeps_the_logits_sum(rule, steps):
    compiled = jax.jit(logit_targets, static_argnames="rule")
    moved = compiled(LOGITS, np.eye(3) > 0, ALL, np.float32([7, 0, -0.01]), rule=rule) - LOGITS
    np.testing.assert_allclose(moved, np.c_[steps] * (np.eye(3) - 1 / 3), atol=1e-4)


def test_distances_are_for_each_row_and_over_legal_actions():
    targets = np.float32([[0, 0, 9], [1, 0, 9], [0, 3, 9]])
    policy, wanted = softmax(LOGITS[:, :2], 1), softmax(targets[:, :2], 1)
    expected = {
        "kl": (policy * np.log(policy / wanted)).sum(1),
        "earth_mover": np.abs(policy - wanted)[:, 0] / 2,
        "mse": ((LOGITS - targets)[:, :2] ** 2).mean(1),
    }
    for name, values in expected.items():
        found = jax.jit(distance, static_argnums=0)(
            name, LOGITS, targets, ALL & [True, True, False]
        )
        np.testing.assert_allclose(found, values, atol=1e-5)
