import numpy as np
import pytest

import rollwright as rw
from tests.instruments import small, stepped


def still_batch():
    seen, zero = np.zeros((16, 3), np.float32), np.zeros(16, np.float32)
    return rw.Batch(seen, seen[:, :1], zero, seen, zero > 0, zero > 0, {}, zero, zero + 1, None)


def test_the_temperature_steps_with_adam_whatever_the_networks_use():
    optimizer = {"optimizer_class": "sgd", "optimizer_kwargs": {"weight_decay": 100.0}}
    model = small("SAC", "Pendulum-v1", ent_coef="auto_0.1", policy_kwargs=optimizer)
    moved = stepped(model, still_batch()).networks.log_ent_coef - np.log(0.1)
    assert moved == pytest.approx(-model.learning_rate, rel=0.01)  # Adam's first step
