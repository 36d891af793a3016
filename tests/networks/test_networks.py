import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollwright as rw
from rollwright.networks import ActorCritic
from rollwright.networks.layers import Initializer
from rollwright.networks.recurrent import RecurrentCore
from tests.instruments import small_ppo


def normal(*shape):
    return jnp.float32(np.random.default_rng(shape).normal(size=shape))


@pytest.mark.parametrize(("kind", "module"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)])
def test_a_core_matches_pytorch_in_outputs_and_gradients_across_a_reset(kind, module):
    core = jax.device_put(RecurrentCore(kind, 3, 4, 2, Initializer(np.random.default_rng(0), True)))
    theirs = module(3, 4, 2)
    for level, layer in enumerate(core.layers):
        arrays = {
            "weight_ih": layer.input.weight,
            "bias_ih": layer.input.bias,
            "weight_hh": layer.weight,
            "bias_hh": 0 * layer.input.bias,
        }
        for name, array in arrays.items():
            getattr(theirs, f"{name}_l{level}").data = torch.tensor(np.array(array).T.copy())
    inputs, ended = normal(7, 2, 3), jnp.zeros((7, 2), bool).at[3].set(True)

    @eqx.filter_jit
    def outputs(core):
        return core.unroll(inputs, jnp.zeros((2, core.memory_size)), ended)

    wanted = torch.cat([theirs(part)[0] for part in torch.tensor(np.array(inputs)).split(4)])
    np.testing.assert_allclose(outputs(core), wanted.detach(), atol=1e-5)
    (wanted**2).sum().backward()
    gradient = eqx.filter_jit(eqx.filter_grad(lambda core: (outputs(core) ** 2).sum()))(core)
    for level, layer in enumerate(gradient.layers):
        for name, array in {"weight_hh": layer.weight, "weight_ih": layer.input.weight}.items():
            np.testing.assert_allclose(array.T, getattr(theirs, f"{name}_l{level}").grad, atol=1e-5)


def test_each_leaf_is_encoded_with_its_offset():
    space = spaces.Tuple(
        [
            spaces.Discrete(3, start=2),
            spaces.MultiDiscrete([2, 3], start=[-1, 5]),
            spaces.Box(0, 9, (2, 1)),
        ]
    )
    networks = ActorCritic(space, spaces.Discrete(2), key=jax.random.key(0))
    features = networks.encoder((jnp.array(4), jnp.array([-1, 6]), jnp.array([[7.0], [8.0]])))
    assert features.tolist() == [0, 0, 1, 1, 0, 0, 1, 0, 7, 8]


def test_initial_weights_are_orthogonal_with_sb3s_gains():
    weights = small_ppo().get_parameters()
    for name, gain in {"actor.layers.1": 2**0.5, "head.logits": 0.01, "value_head": 1}.items():
        weight = weights[f"networks.{name}.weight"] / gain
        np.testing.assert_allclose(weight.T @ weight, np.eye(weight.shape[1]), atol=1e-5)


def test_an_encoder_must_give_a_vector():
    options = {"features_extractor_class": lambda space, key: jnp.sum}
    with pytest.raises(rw.RollwrightError, match="must map one observation to a vector"):
        small_ppo(policy_kwargs=options)
