"""Images too small for the Nature CNN, such as MiniGrid's."""

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollwright.networks import Initializer, build_encoder


@pytest.mark.parametrize(
    ("shape", "channels_first", "windows"),
    [
        ((7, 7, 3), False, [(2, 1)] * 3),
        ((3, 19, 19), True, [(2, 2), (2, 1), (2, 1)]),
        ((3, 3, 20), False, [(2, 1), (2, 1), (1, 1)]),
    ],
)
def test_a_small_grid_gets_small_convolutions(shape, channels_first, windows):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8, seed=0))
    encoder = build_encoder(space, Initializer(np.random.default_rng(0), False), "MultiInputPolicy")
    (cnn,), grid = encoder.cnns, space["image"].sample()
    assert [(layer.kernel, layer.stride) for layer in cnn.convolutions] == windows

    wanted = torch.tensor(grid if channels_first else grid.transpose(2, 0, 1)) / 255
    for layer in cnn.convolutions:
        weight, bias = (
            torch.tensor(layer.weight).permute(3, 2, 0, 1),
            torch.tensor(layer.patch.bias),
        )
        wanted = torch.conv2d(wanted, weight, bias, layer.stride).relu()
    wanted = wanted.permute(1, 2, 0).numpy().ravel() @ cnn.output.weight + cnn.output.bias
    features = jax.jit(lambda grid: encoder({"image": grid}))(grid)
    np.testing.assert_allclose(features, wanted.clip(0), atol=1e-5)
