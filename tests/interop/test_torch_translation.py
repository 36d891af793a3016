"""Translated features extractors, against PyTorch running the same module on SB3's inputs."""

import copy
import inspect

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn
from torch.nn import functional

from rollwright.errors import SettingError
from rollwright.interop.torch.translation import translate
from rollwright.maths.layout import Layout
from rollwright.networks import Initializer, with_batch_statistics, with_dropout
from rollwright.settings.networks import EncoderSettings
from rollwright.storage.trees import by_name
from tests.interop.extractors import STYLES, Regularized, Transformer, box


def translated(kind, space, *, orthogonal=False, **keywords):
    settings = EncoderSettings(features_extractor_class=kind, features_extractor_kwargs=keywords)
    initializer = Initializer(np.random.default_rng(0), orthogonal)
    return translate(Layout(space, "observation"), settings, initializer)


def sampled(space, rows=5):
    batch = batch_space(copy.deepcopy(space), rows)
    batch.seed(0)
    return batch.sample()


def as_sb3_gives(observations, space):
    def tensor(array):
        is_last = array.ndim == 4 and array.dtype == np.uint8 and array.shape[3] < array.shape[1]
        return torch.tensor(array.transpose(0, 3, 1, 2) if is_last else array).contiguous()

    return preprocess_obs(jax.tree.map(tensor, observations), space)


def largest_errors(kind, space, **options):
    """In the features when acting and when training, the gradients, and the statistics."""
    module, encoder, origins = translated(kind, space, **options)
    observations = sampled(space)
    slopes = np.random.default_rng(0).normal(size=(5, encoder.size)).astype(np.float32)

    def loss(encoder):
        features, after = with_batch_statistics(lambda each: each(observations), encoder)
        return (features * slopes).sum(), (features, after)

    def ours(encoder):
        gradients, (features, after) = eqx.filter_grad(loss, has_aux=True)(encoder)
        return features, after(observations), gradients, after

    training, acting, gradients, after = eqx.filter_jit(ours)(encoder)
    features = module.train()(as_sb3_gives(observations, space))
    if features.requires_grad:
        (features * torch.tensor(slopes)).sum().backward()
    later = module.eval()(as_sb3_gives(observations, space))
    errors = {
        "features": [training - features.detach().numpy(), acting - later.detach().numpy()],
        "gradients": [],
        "statistics": [],
    }
    for name, parameter in module.named_parameters():
        if parameter.grad is not None or name in encoder.weights:
            wanted = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
            wanted = origins[f"weights.{name}"].taken_from(wanted, np.float32)
            errors["gradients"].append(gradients.weights[name] - wanted)
    for path, array in by_name(after).items():
        if path.startswith("norms"):
            errors["statistics"].append(array - module.get_buffer(origins[path].name).numpy())
    return {name: np.max([0, *(abs(e).max() for e in each)]) for name, each in errors.items()}


@pytest.mark.parametrize("kind", STYLES, ids=lambda kind: kind.__name__)
def test_features_gradients_and_statistics_are_pytorchs(kind):
    errors = largest_errors(kind, STYLES[kind])
    assert all(error < 1e-4 for error in errors.values()), errors


def applying(*functions):
    """An extractor that gives each function of a trained multiple of the observation."""

    class Applying(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(space.shape) + 0.5)

        def forward(self, x):
            return torch.cat([f(x * self.scale).float().reshape(len(x), -1) for f in functions], 1)

    return Applying


def through_views(x):
    row = x[:, 0]
    x[:, :, ::2] *= 2
    x.transpose(1, 2)[:, 1].add_(1)
    x[x > 1] = 0.5
    result = torch.zeros(len(x), 2, 4)
    result[:, :1] = row.unsqueeze_(1)
    result[:, 1] += x[:, 2]
    return result


def without_gradient(x):
    with torch.no_grad():
        level = x.mean(1, keepdim=True)
    return x - level + x.data * x.detach()


def test_changes_in_place_stopped_gradients_and_kinks():
    kind = applying(
        through_views,
        without_gradient,
        lambda x: (x - x.detach()).clamp(0, 1) + (x - x.detach()).abs(),
        lambda x: (x - x.detach()).norm(dim=1),
        lambda x: x[torch.arange(len(x)), x.sum(2).argmax(1)],
        lambda x: functional.cosine_similarity(x, x * x),
        lambda x: x.topk(2, dim=2).values.std(1),
        lambda x: functional.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
        lambda x: functional.pad(x, (1, 2), mode="reflect"),
    )
    errors = largest_errors(kind, box(3, 4))
    assert all(error < 1e-4 for error in errors.values()), errors


def test_a_blank_image_under_a_zero_bias_still_trains_that_bias():
    def build(space):
        return nn.Sequential(nn.Threshold(9, 0), nn.Conv2d(1, 2, 2), nn.Flatten())

    assert largest_errors(build, box(1, 3, 3), orthogonal=True)["gradients"] < 1e-4


def test_dropout_is_on_only_in_training_at_pytorchs_rate():
    encoder = translated(lambda space: nn.Dropout(0.25), box(1000)).encoder
    ones = np.ones((4, 1000), np.float32)
    acting, training = jax.jit(lambda k: (encoder(ones), with_dropout(encoder, k)(ones)))(
        jax.random.key(0)
    )
    np.testing.assert_array_equal(acting, ones)
    np.testing.assert_allclose(np.unique(training), [0, 4 / 3])
    assert 0.22 < np.mean(np.asarray(training) == 0) < 0.28
    layers = translated(Transformer, box(4, 3), dropout=0.1).encoder.dropouts
    assert [layer.rate for layer in layers.values()] == [0.1] * 4  # one is within the attention


def test_only_parameters_that_pytorch_would_train_are_weights():
    encoder = translated(Regularized, box(4)).encoder
    assert set(encoder.weights) == {"norm.weight", "norm.bias", "layer.weight", "layer.bias"}
    assert set(encoder.frozen.arrays) == {"fixed.weight", "fixed.bias"}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1


REFUSED = [
    (lambda x: torch.fft.rfft(x).real, "fft_rfft"),
    (lambda x: x if x.sum() > 0 else -x, "value in Python"),
    (lambda x: torch.tensor(x.detach().numpy()), "value in Python"),
    (lambda x: x + torch.randn_like(x), "random numbers"),
    (lambda x: x[x > 0], "mask"),
    (lambda x: functional.dropout(x, 0.5), "stays on in eval mode"),
    (lambda x: torch.stack([row * 2 for row in x]), "size of the batch"),
    (lambda x: x * np.random.default_rng().random(), "random numbers"),
    (lambda x: x @ torch.ones(5, 5), "fails on a batch of shape"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED)
def test_anything_else_is_refused_with_its_line(function, cause):
    with pytest.raises(SettingError, match=cause) as caught:
        translated(applying(function), box(4))
    assert f"{__file__}, line {inspect.getsourcelines(function)[1]}" in str(caught.value)


def test_state_and_other_uses_of_the_mode_are_refused():
    class Stateful(nn.Module):
        def __init__(self, space, step):
            super().__init__()
            self.register_buffer("seen", torch.zeros(4))
            self.step = step

        def forward(self, x):
            return self.step(self, x)

    for step, cause in [
        (lambda self, x: x + self.seen.add_(1), "a change to a parameter or a buffer"),
        (lambda self, x: setattr(self, "seen", x[0]) or x, "assigns its buffer seen"),
        (lambda self, x: x * 2 if self.training else x, "self.training"),
        (lambda self, x: Reversed.apply(x), "autograd.Function"),
        (lambda self, x: x.sum(), "a row for each"),
    ]:
        with pytest.raises(SettingError, match=cause):
            translated(Stateful, box(4), step=step)
