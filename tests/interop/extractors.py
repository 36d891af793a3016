"""Features extractors in the styles that people write, each with a space that suits it."""

import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn
from torch.nn import functional


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def box(*shape):
    return spaces.Box(-2, 2, shape)


class Plain(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=8, activation=nn.ReLU):
        super().__init__(observation_space, features_dim)
        inputs = observation_space.shape[0]
        self.net = nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, features_dim))

    def forward(self, observations):
        return torch.tanh(self.net(observations))


class Grid(BaseFeaturesExtractor):
    """As for MiniGrid."""

    def __init__(self, observation_space, features_dim=16):
        super().__init__(observation_space, features_dim)
        widths = [observation_space.shape[0], 16, 32, 64]
        pairs = ((nn.Conv2d(*widths[i : i + 2], (2, 2)), nn.ReLU()) for i in range(3))
        self.cnn = nn.Sequential(*(layer for pair in pairs for layer in pair), nn.Flatten())
        with torch.no_grad():
            width = self.cnn(torch.as_tensor(observation_space.sample()[None]).float()).shape[1]
        self.linear = nn.Sequential(nn.Linear(width, features_dim), nn.ReLU())

    def forward(self, observations):
        return self.linear(self.cnn(observations))


class ByKey(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=1)
        parts, self._features_dim = {}, 0
        for key, space in observation_space.spaces.items():
            if key == "camera":
                parts[key], width = NatureCNN(space, 8), 8
            elif key == "map":
                parts[key], width = nn.Sequential(nn.MaxPool2d(4), nn.Flatten()), 4
            else:
                size = space.n if key == "switches" else spaces.flatdim(space)
                parts[key], width = nn.Sequential(nn.Flatten(), nn.Linear(size, 3)), 3
            self._features_dim += width
        self.extractors = nn.ModuleDict(parts)

    def forward(self, observations):
        return torch.cat([part(observations[key]) for key, part in self.extractors.items()], dim=1)


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.second(functional.relu(self.first(functional.relu(x))))


class Impala(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(i, o, 3, padding="same"), nn.MaxPool2d(3, 2, 1), _Block(o))
            for i, o in [(observation_space.shape[0], 4), (4, 6)]
        )
        self.head = nn.LazyLinear(8)

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(x.relu().reshape(x.size(0), -1)).relu()


class Residual(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.stem = nn.Conv2d(observation_space.shape[0], 8, 3, 2, 1, bias=False)
        self.norm, self.relu = nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())

    def forward(self, x):
        x = self.relu(self.norm(self.stem(x)))
        out = self.depthwise(x)
        out = out * self.gate(out)
        out += x
        return functional.avg_pool2d(self.relu(out), 2).mean((2, 3))


class Transformer(BaseFeaturesExtractor):
    def __init__(self, observation_space, dropout=0.0):
        super().__init__(observation_space, 8)
        length, width = observation_space.shape
        self.embed, self.token = nn.Linear(width, 8), nn.Parameter(torch.randn(1, 1, 8))
        self.register_buffer("places", torch.arange((length + 1) * 8.0).sin().view(-1, 8))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length + 1))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        x = torch.cat([self.embed(x), self.token.expand(x.shape[0], -1, -1)], 1) + self.places
        return self.encoder(x, self.mask)[:, -1]


class EgoAttention(BaseFeaturesExtractor):
    """As for highway-env: one vehicle attends to those that are present."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.embed = nn.Linear(observation_space.shape[1], 8)
        self.query, self.key, self.value = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        batch, count, _ = x.shape
        ego, everyone, absent = self.embed(x[:, 0:1]), self.embed(x), x[:, :, 0:1] < 0.5
        query = self.query(ego).view(batch, 1, 2, 4).permute(0, 2, 1, 3)
        key, value = (f(everyone).view(batch, count, 2, 4).transpose(1, 2) for f in self.pair())
        scores = torch.matmul(query, key.transpose(-2, -1)) / np.sqrt(4)
        scores = scores.masked_fill(absent.view(batch, 1, 1, count).repeat(1, 2, 1, 1), -1e9)
        return ((scores.softmax(-1) @ value).reshape(batch, 8) + ego.squeeze(1)) / 2

    def pair(self):
        return self.key, self.value


class Entities(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 16)
        self.embed = nn.Sequential(nn.Linear(observation_space.shape[1], 8), nn.LayerNorm(8))
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        padding = x[..., 0] < 0
        padding[:, 0] = False
        tokens = self.embed(x).transpose(0, 1)
        mixed, _ = self.attention(tokens, tokens, tokens, key_padding_mask=padding)
        mixed = mixed.permute(1, 0, 2)
        again = functional.scaled_dot_product_attention(mixed, mixed, mixed, is_causal=True)
        return torch.cat(
            [mixed.max(dim=1).values, torch.einsum("bnd,bn->bd", again, x[..., 1])], -1
        )


class Embedded(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 7)
        self.cells, self.words = nn.Embedding(256, 4), nn.Embedding(10, 3, padding_idx=0)

    def forward(self, observations):
        cells = self.cells((observations["grid"] * 255).long()).flatten(1, 3).mean(1)
        return torch.hstack([cells, self.words(observations["mission"].long()).sum(1)])


class Lidar(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 20)
        self.scan = nn.Sequential(
            *(nn.Conv1d(1, 4, 5, 2, 2, padding_mode="circular"), nn.LeakyReLU(0.2)),
            *(nn.Conv1d(4, 4, 3, dilation=2), nn.BatchNorm1d(4), nn.ELU()),
            *(nn.AdaptiveMaxPool1d(3), nn.Flatten()),
        )
        self.frequencies = nn.Parameter(torch.randn(2, 4), requires_grad=False)

    def forward(self, x):
        rays, goal = x.split([x.shape[1] - 2, 2], dim=1)
        angles = 2 * math.pi * goal @ self.frequencies
        return torch.cat((self.scan(rays.unsqueeze(1)), angles.sin(), angles.cos()), 1)


class Window(BaseFeaturesExtractor):
    """An LSTM over a window of past steps."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.lstm = nn.LSTM(observation_space.shape[1], 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Regularized(BaseFeaturesExtractor):
    """With shared weights, a frozen layer, a layer that is never used, and both modes."""

    def __init__(self, observation_space, dropout=0.0):
        super().__init__(observation_space, 4)
        self.norm = nn.BatchNorm1d(observation_space.shape[0])
        self.fixed = nn.Linear(observation_space.shape[0], 4).requires_grad_(False)
        self.unused, self.layer = nn.Linear(1, 1), nn.Linear(4, 4)
        self.again, self.dropout = self.layer, nn.Dropout(dropout)

    def forward(self, x):
        return self.again(self.dropout(self.layer(self.fixed(self.norm(x))).tanh()))


MIXED = spaces.Dict(
    camera=image(36, 36, 3),
    map=image(1, 8, 8),
    vector=box(2, 2),
    cell=spaces.Discrete(3),
    cells=spaces.MultiDiscrete([2, 3]),
    switches=spaces.MultiBinary(2),
)
STYLES = {
    Plain: box(4),
    Grid: image(7, 7, 3),
    ByKey: MIXED,
    Impala: image(10, 10, 3),
    Residual: image(2, 9, 9),
    Transformer: box(4, 3),
    EgoAttention: box(4, 3),
    Entities: box(4, 3),
    Embedded: spaces.Dict(grid=image(3, 7, 7), mission=spaces.Box(0, 9, (5,), np.int64)),
    Lidar: box(24),
    Window: box(3, 2),
    Regularized: box(4),
}
