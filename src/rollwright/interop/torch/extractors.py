"""SB3's features extractors, to build on without SB3. Importing this imports PyTorch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from rollwright.errors import SpaceError, import_extra
from rollwright.interop.torch.preprocessing import get_flattened_obs_dim, is_image_space
from rollwright.networks.convolution import LAYERS
from rollwright.settings import checks
from rollwright.settings.declaration import checked

if TYPE_CHECKING:
    import torch
    from torch import nn
else:
    torch = import_extra("torch", "A PyTorch features extractor", "sb3")
    nn = torch.nn

__all__ = [
    "BaseFeaturesExtractor",
    "CombinedExtractor",
    "FlattenExtractor",
    "NatureCNN",
    "create_mlp",
]


class BaseFeaturesExtractor(nn.Module):
    """A module whose `forward` maps a batch of observations to `features_dim` numbers for each."""

    def __init__(self, observation_space: spaces.Space[Any], features_dim: int = 0) -> None:
        super().__init__()
        self._observation_space = observation_space
        self._features_dim = checked("features_dim", features_dim, checks.count())

    @property
    def features_dim(self) -> int:
        """How many features it gives."""
        return self._features_dim


class FlattenExtractor(BaseFeaturesExtractor):
    """The observation itself, as a vector."""

    def __init__(self, observation_space: spaces.Space[Any]) -> None:
        super().__init__(observation_space, get_flattened_obs_dim(observation_space))
        self.flatten = nn.Flatten()

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.flatten(observations)


class NatureCNN(BaseFeaturesExtractor):
    """The encoder of Mnih et al. (2015), for images with their channels first."""

    def __init__(
        self, observation_space: spaces.Box, features_dim: int = 512, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space, features_dim)
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise SpaceError(
                f"NatureCNN needs images (three axes of uint8, 0 to 255), not {observation_space}. "
                "Pass normalized_image=True for images that are already scaled."
            )
        (channels, height, width), self.cnn = observation_space.shape, nn.Sequential()
        for outputs, kernel, stride in LAYERS:
            self.cnn.append(nn.Conv2d(channels, outputs, kernel, stride)).append(nn.ReLU())
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
            channels = outputs
        if min(height, width) < 1:
            raise SpaceError(f"NatureCNN needs at least 36×36, not {observation_space.shape}.")
        self.cnn.append(nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * height * width, features_dim), nn.ReLU())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.linear(self.cnn(observations))


class CombinedExtractor(BaseFeaturesExtractor):
    """For a Dict: a `NatureCNN` of each image and every other entry flattened, side by side."""

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
    ) -> None:
        parts = {
            key: NatureCNN(space, cnn_output_dim, normalized_image)  # type: ignore[arg-type]
            if is_image_space(space, normalized_image=normalized_image)
            else FlattenExtractor(space)
            for key, space in observation_space.items()
        }
        super().__init__(observation_space, sum(part.features_dim for part in parts.values()))
        self.extractors = nn.ModuleDict(parts)

    def forward(self, observations: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([part(observations[key]) for key, part in self.extractors.items()], 1)


def create_mlp(
    input_dim: int,
    output_dim: int,
    net_arch: Sequence[int],
    activation_fn: Callable[[], nn.Module] = nn.ReLU,
    squash_output: bool = False,
    with_bias: bool = True,
    pre_linear_modules: Sequence[Callable[[int], nn.Module]] | None = None,
    post_linear_modules: Sequence[Callable[[int], nn.Module]] | None = None,
) -> list[nn.Module]:
    """The layers of an MLP, for `nn.Sequential`. An `output_dim` below 1 leaves the last one out.

    Each of the `pre_linear_modules` and `post_linear_modules` is made from a width. The first go
    before every linear layer, and the second after every hidden one.
    """
    sizes = [input_dim, *net_arch, *[output_dim] * (output_dim > 0)]
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        layers += [make(inputs) for make in pre_linear_modules or ()]
        layers.append(nn.Linear(inputs, outputs, bias=with_bias))
        if index < len(net_arch):
            layers += [*(make(outputs) for make in post_linear_modules or ()), activation_fn()]
    return [*layers, nn.Tanh()] if squash_output else layers
