"""The weights of a user's own features extractor in SB3's file, given its class."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright import registry
from rollwright.errors import SettingError
from rollwright.maths.layout import Layout
from rollwright.networks.layers import Initializer
from rollwright.settings.networks import EncoderSettings, is_pytorch
from rollwright.storage.checkpoint import Arrays
from rollwright.storage.trees import by_name


class OwnExtractor:
    """Knows which of SB3's tensors each array of the translated encoder is."""

    def __init__(self, layout: Layout, policy_kwargs: Mapping[str, Any]) -> None:
        settings = EncoderSettings(**EncoderSettings.taken_from(policy_kwargs)[0])
        if not is_pytorch(settings.features_extractor_class):
            raise SettingError(
                "SB3's weights are those of a PyTorch module, so features_extractor_class must be "
                f"its class, got {settings.features_extractor_class!r:.60}."
            )
        translator = pkgutil.resolve_name(registry.TRANSLATOR)
        unused = Initializer(np.random.default_rng(0), orthogonal=False)
        module, encoder, self._origins = translator.translate(layout, settings, unused)
        self._name, self._fresh, self.size = type(module).__name__, by_name(encoder), encoder.size
        self._shapes = {name: tuple(each.shape) for name, each in module.state_dict().items()}
        self._parameters = dict(module.named_parameters()).keys()

    def arrays(self, tensors: Arrays, prefix: str) -> Arrays:
        """Ours, by their paths in the encoder, from the tensors whose names have this prefix."""
        held = {n.removeprefix(prefix): a for n, a in tensors.items() if n.startswith(prefix)}
        for name in sorted(held.keys() | self._shapes.keys()):
            theirs, ours = held[name].shape if name in held else None, self._shapes.get(name)
            if theirs != ours:
                raise SettingError(
                    f"{self._name} does not fit SB3's weights: {name} is {_told(theirs)} in the "
                    f"file, but {_told(ours)} in the class. Check it and its "
                    "features_extractor_kwargs."
                )
        return {  # constants, and buffers that are not persistent, are not in the file
            path: origin.taken_from(held[origin.name], self._fresh[path].dtype)
            if origin.name in held
            else self._fresh[path]
            for path, origin in self._origins.items()
        }

    def is_optimized(self, name: str) -> bool:
        """False for its buffers, and for the second name of a weight that it shares."""
        _, within, own = name.partition("features_extractor.")
        return not within or own in self._parameters


def _told(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else f"of shape {shape}"
