"""A PyTorch features extractor in a checkpoint, which holds its graph in place of its class."""

from collections.abc import Mapping
from typing import Any

import jax
import msgspec

from rollwright.errors import SettingError
from rollwright.maths.layout import Layout
from rollwright.networks.normalization import layers_of
from rollwright.networks.translated.encoder import SavedExtractor, TranslatedEncoder
from rollwright.networks.translated.graph import from_data, to_data
from rollwright.settings.declaration import Missing
from rollwright.settings.networks import is_pytorch
from rollwright.settings.plain import to_plain
from rollwright.storage.checkpoint import Arrays
from rollwright.storage.trees import by_name
from rollwright.training.engine import Engine

_CLASS, _KEYWORDS = "features_extractor_class", "features_extractor_kwargs"


class ExtractorRecord(msgspec.Struct):
    """What makes the encoder again, with no class."""

    graph: Any
    path: str
    """Of one such encoder, among the policy's arrays."""


def described(engine: Engine, learner: dict[str, Any]) -> ExtractorRecord | None:
    """The record, if one graph serves for every copy. `learner` has the settings as plain data."""
    chosen = getattr(getattr(engine.learner, "policy_kwargs", None), _CLASS, None)
    if isinstance(chosen, SavedExtractor):
        learner["policy_kwargs"][_KEYWORDS] = chosen.keywords
    elif not is_pytorch(chosen):
        return None
    encoders = layers_of(TranslatedEncoder, engine.policy)
    kinds = {(each.graph, each.layout) for each in encoders}
    if not encoders or kinds != {(encoders[0].graph, engine.spaces.observation)}:
        return None
    marked = jax.tree.map(
        lambda node: "here" if node is encoders[0] else None,
        engine.policy,
        is_leaf=lambda node: isinstance(node, TranslatedEncoder),
    )
    return ExtractorRecord(to_data(encoders[0].graph), next(iter(by_name(marked))))


def restored(
    record: ExtractorRecord,
    options: Mapping[str, Any],
    saved: Mapping[str, Any],
    policy: Arrays,
    layout: Layout,
) -> Mapping[str, Any]:
    """The `policy_kwargs`, with the graph in place of a class that `load` was not given."""
    if isinstance(options.get(_CLASS), SavedExtractor):  # a loaded agent is being copied
        return {**options, _KEYWORDS: {}}
    if options.get(_CLASS) is None:  # as among the settings of a run that starts from this file
        options = {
            **options,
            _CLASS: saved[_CLASS],
            _KEYWORDS: options[_KEYWORDS] or saved[_KEYWORDS],
        }
    if not isinstance(missing := options[_CLASS], Missing):
        return options
    keywords = to_plain(saved[_KEYWORDS], {})
    if to_plain(options[_KEYWORDS], {}) != keywords:
        raise SettingError(
            f"Other {_KEYWORDS} would not change the saved graph of {missing.name}. Pass that "
            f"class too, as {_CLASS}."
        )
    prefix = f"{record.path}."
    arrays = {name.removeprefix(prefix): a for name, a in policy.items() if name.startswith(prefix)}
    try:
        encoder = TranslatedEncoder(from_data(record.graph), arrays, layout, scale_images=True)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(f"in the graph of its features extractor, {error}") from error
    return {**options, _CLASS: SavedExtractor(missing.name, keywords, encoder), _KEYWORDS: {}}
