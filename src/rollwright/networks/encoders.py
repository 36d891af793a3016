"""Encoders: from an observation of any space, with any leading axes, to a feature vector."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Float

from rollwright import registry
from rollwright.compilation.sharing import hook
from rollwright.errors import SettingError, SpaceError, unknown
from rollwright.maths.layout import Layout, Leaf, flattened
from rollwright.networks.convolution import NatureCNN
from rollwright.networks.layers import Initializer, holds_weights
from rollwright.networks.normalization import layers_of, map_rows
from rollwright.networks.translated.encoder import SavedExtractor, TranslatedEncoder
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.networks import POLICIES, EncoderSettings, is_pytorch

_CNN_WIDTH = {"Cnn": ("features_dim", 512), "MultiInput": ("cnn_output_dim", 256)}


def _as_floats(leaf: Leaf, array: Array, *, scale_images: bool) -> Array:
    if leaf.discrete:
        return array
    return array.astype(jnp.float32) / 255 if scale_images and leaf.is_image else array * 1.0


class StandardEncoder(eqx.Module):
    """Encode each leaf, by a CNN or by flattening it, and concatenate."""

    cnns: tuple[NatureCNN | None, ...]
    layout: Layout = eqx.field(static=True)
    scale_images: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, layout: Layout, kind: str, settings: EncoderSettings, initializer: Initializer
    ) -> None:
        options = dict(settings.features_extractor_kwargs)
        width_name, width = _CNN_WIDTH.get(kind, ("", 0))
        are_scaled = not settings.normalize_images
        if width_name:
            are_scaled |= checked(
                "normalized_image", options.pop("normalized_image", False), checks.flag
            )
            width = checked(width_name, options.pop(width_name, width), checks.count(0))
        if options:
            known = [width_name, "normalized_image"] if width_name else []
            raise SettingError(unknown("features_extractor_kwargs key", min(options), known))

        def is_picture(leaf: Leaf) -> bool:
            prescaled = len(leaf.shape) == 3 and are_scaled and not leaf.discrete
            return bool(width_name) and (leaf.is_image or prescaled)

        if kind == "Cnn" and not any(map(is_picture, layout.leaves)):
            raise SpaceError(
                f"A CNN policy needs images (three axes of uint8, 0 to 255), not {layout.space}. "
                "Use MlpPolicy, or normalize_images=False for images that are already scaled."
            )
        self.cnns = tuple(
            NatureCNN(leaf, width, initializer) if is_picture(leaf) else None
            for leaf in layout.leaves
        )
        self.layout, self.scale_images = layout, settings.normalize_images
        self.size = sum(
            cnn.size if cnn else int(leaf.options.sum()) if leaf.discrete else leaf.size
            for cnn, leaf in zip(self.cnns, layout.leaves, strict=True)
        )

    def __call__(self, observation: Any) -> Float[Array, "*batch size"]:
        features = []
        for cnn, (leaf, array) in zip(self.cnns, self.layout.pairs(observation), strict=True):
            if cnn is None:
                floats = _as_floats(leaf, array, scale_images=self.scale_images)
                features.append(flattened(leaf, floats))
            else:
                features.append(cnn(array, 255.0 if self.scale_images else 1.0))
        return jnp.concatenate(features, -1)


class CustomEncoder(eqx.Module):
    """A user's Equinox module for one observation, mapped over the leading axes."""

    module: Callable[[Any], Array]
    layout: Layout = eqx.field(static=True)
    scale_images: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: EncoderSettings, initializer: Initializer) -> None:
        build = settings.features_extractor_class
        assert callable(build)
        key = jax.random.key(initializer.generator.integers(2**31))
        self.module = build(layout.space, key=key, **settings.features_extractor_kwargs)
        is_opaque = jax.tree_util.all_leaves([self.module])
        if is_opaque and holds_weights(getattr(self.module, "__dict__", None)):
            raise SettingError(
                f"The encoder {type(self.module).__name__} must subclass equinox.Module, or its "
                "layers would be neither trained nor saved."
            )
        self.layout, self.scale_images = layout, settings.normalize_images
        example = layout.join(
            np.zeros(leaf.shape, np.int32 if leaf.discrete else np.float32)
            for leaf in layout.leaves
        )
        try:
            output = eqx.filter_eval_shape(self.module, example)
        except (RuntimeError, TypeError) as error:
            stateful: list[type] = [eqx.nn.Dropout, eqx.nn.BatchNorm]
            if any(layers_of(kind, self.module) for kind in stateful):
                raise SettingError(
                    "An encoder is called with no key or state, which Equinox's Dropout and "
                    "BatchNorm need. Use rw.networks.Dropout and rw.networks.BatchNorm."
                ) from error
            raise
        if getattr(output, "ndim", None) != 1:
            raise SettingError(f"An encoder must map one observation to a vector, not to {output}.")
        self.size = output.shape[0]

    def __call__(self, observation: Any) -> Float[Array, "*batch size"]:
        rows = self.layout.join(
            _as_floats(leaf, array, scale_images=self.scale_images).reshape(-1, *leaf.shape)
            for leaf, array in self.layout.pairs(observation)
        )
        features = map_rows(self.module, rows, functools.partial(hook, type(self.module)))
        return features.reshape(*self.layout.batch_shape(observation), self.size)


Encoder = StandardEncoder | CustomEncoder | TranslatedEncoder


def build_encoder(
    observation_space: Space[Any],
    initializer: Initializer,
    policy: str = "MlpPolicy",
    policy_kwargs: Any = None,
) -> Encoder:
    """The `features_extractor_class` in `policy_kwargs`, or else the encoder that `policy` names.

    It takes observations with any leading axes, and gives `size` features for each.
    """
    layout = Layout(observation_space, "observation")
    settings = EncoderSettings.coerce(policy_kwargs)
    if kind := settings.standard_encoder(checks.choice("policy", list(POLICIES))(policy)):
        return StandardEncoder(layout, kind, settings, initializer)
    if isinstance(chosen := settings.features_extractor_class, SavedExtractor):
        return chosen(layout, settings)
    if is_pytorch(chosen):
        translator = pkgutil.resolve_name(registry.TRANSLATOR)
        return translator.translate(layout, settings, initializer).encoder
    return CustomEncoder(layout, settings, initializer)
