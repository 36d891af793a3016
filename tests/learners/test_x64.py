import jax
import numpy as np
import pytest

from tests.contract.subjects import STEPS, Subject


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("DQN", "compiled"),
        ("Rainbow", "gymnasium"),
        ("OffPAC", "compiled"),
        ("SAC", "gymnasium"),
        ("RiskSAC", "compiled"),
        ("Reptile", "compiled"),
        ("SelfPlay", "compiled"),
    ],
)
def test_agents_train_their_32_bit_networks_under_x64(name, backend):
    form = {"actions": "discrete" if name in ("DQN", "Rainbow", "OffPAC") else "box"}
    with jax.enable_x64(True):
        model = Subject(name).make(env_kwargs=form, backend=backend)
        start = model.get_parameters()
        end = model.learn(STEPS).get_parameters()
    assert {array.dtype for array in end.values()} == {np.dtype(np.float32)}
    assert max(abs(end[key] - start[key]).max() for key in start if "weight" in key) > 1e-4
