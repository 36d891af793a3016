"""The statistics of a `VecNormalize`, which SB3 keeps outside its zip, as our normaliser's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.errors import SettingError
from rollwright.interop.sb3.spaces import Parts
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.agent import Normalization
from rollwright.settings.declaration import checked, setting
from rollwright.storage.checkpoint import Arrays
from rollwright.training.normalizer import SMALLEST

_FORMS = 'a VecNormalize, or {"obs_rms": {"mean": ..., "var": ..., "count": ...}}'


class _Statistics(Normalization):
    """What is read of a `VecNormalize`."""

    obs_rms: Any = None
    ret_rms: Any = None
    epsilon: float = setting(1e-8, checks.number(0), "added to each variance")


def check_provenance(
    data: Mapping[str, Any], path: object, given: Any, env: Any, seen: Parts
) -> None:
    """Refuse to feed raw observations to an agent that learned from normalised ones."""
    wrapper, is_off_policy = find_vec_normalize(env), "buffer_size" in data
    if wrapper is not None and (given or is_off_policy):
        raise SettingError(
            "The agent will normalise for itself: pass the VecNormalize as normalize=, and the "
            "environment inside it as env=."
        )
    if given is not None or wrapper is not None or data.get("_last_original_obs") is None:
        return
    if not is_off_policy:
        raise SettingError(
            f"{path} was trained under VecNormalize, whose statistics are not in the file. "
            f"Pass them to load() as normalize=: {_FORMS}."
        )
    # These agents fill in _last_original_obs with or without the wrapper. But it takes only
    # Boxes, and would have turned an image's space into one of floats.
    if not all(
        part.kind != "Box" or (part.is_bytes and len(part.sizes) == 3) for part in seen.values()
    ):
        raise SettingError(
            f"{path} does not show whether it was trained under VecNormalize. If not, pass "
            "normalize=False to load(), or --no-normalize to the command. If so, pass the "
            f"statistics to load() as normalize=: {_FORMS}."
        )


def read(given: Any, layout: Layout) -> tuple[Normalization | bool, Arrays]:
    """Our `normalize` setting, and the normaliser's arrays by name."""
    if given is None or given is False:
        return False, {}
    if isinstance(given, Mapping):
        defaults = {"norm_obs": "obs_rms" in given, "norm_reward": "ret_rms" in given}
        source = _Statistics.coerce(defaults | dict(given))
    elif (wrapper := find_vec_normalize(given)) is not None:
        known = _Statistics.defaults()
        source = _Statistics(
            **{name: each for name, each in vars(wrapper).items() if name in known}
        )
    else:
        raise SettingError(f"normalize must be False, {_FORMS}, got {given!r:.60}.")
    arrays = (
        _moments(source.ret_rms, "ret_rms", "returns", (), source) if source.norm_reward else {}
    )
    for index, leaf in enumerate(layout.leaves if source.norm_obs else ()):
        moments = source.obs_rms
        if leaf.path:
            moments = moments.get(leaf.path[0]) if isinstance(moments, Mapping) else None
        if not (leaf.discrete or leaf.is_image):
            name = leaf.label.replace("observation", "obs_rms", 1)
            arrays |= _moments(moments, name, f"observations.{index}", leaf.shape, source)
            if leaf.is_wide:
                mean = arrays[f"observations.{index}.mean"]
                arrays[f"low_bits.{index}"] = mean - mean.astype(np.float32)
        elif moments is not None:
            raise SettingError(f"There are statistics for {leaf.label}, which we never normalise.")
    return Normalization(
        **{name: getattr(source, name) for name in Normalization.defaults()}
    ), arrays


def _moments(
    moments: Any, name: str, ours: str, shape: tuple[int, ...], source: _Statistics
) -> Arrays:
    fields = moments if isinstance(moments, Mapping) else getattr(moments, "__dict__", {})
    try:
        mean, variance = (np.asarray(fields[key], float) for key in ("mean", "var"))
        count = checked(f"{name}'s count", fields["count"], checks.number(0))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise SettingError(f"{name} needs numbers under mean, var and count.") from None
    if mean.shape != shape or variance.shape != shape:
        raise SettingError(f"{name}'s mean and var must have the shape {shape}.")
    largest = np.max(np.abs([mean, variance]), initial=max(count, source.epsilon))
    if not (largest < np.finfo(np.float32).max / 2 and (variance >= 0).all()):
        raise SettingError(f"{name}'s mean and var must be finite, and var not negative.")
    variance = np.maximum(variance + source.epsilon - SMALLEST, 0)
    return {f"{ours}.mean": mean, f"{ours}.variance": variance, f"{ours}.seen": np.array(count)}
