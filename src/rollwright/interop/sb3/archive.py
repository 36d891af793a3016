"""Stable-Baselines3's zip, as a manifest and arrays. Its pickled fields are never opened.

`data` is JSON, in which each pickle has readable text beside it. The rest are PyTorch's files.
"""

import io
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.errors import StorageError, import_extra
from rollwright.storage import manifests, zips
from rollwright.storage.checkpoint import SB3, Arrays, Checkpoint

_OPTIMIZERS = ("policy.optimizer", "actor.optimizer", "critic.optimizer", "ent_coef_optimizer")
MASKABLE = "sb3_contrib.common.maskable.policies"
_OF_CONTRIB = {
    **{f"sb3_contrib.{name}.policies": name for name in ("tqc", "qrdqn", "crossq", "ars")},
    "sb3_contrib.common.recurrent.policies": "ppo_lstm",
    MASKABLE: "ppo",
}
_MOST_SHARING = 4  # an encoder is stored once, but listed under up to three names
_MOST_ENVS = 2**16
_OLDER_FORMAT = (
    b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # how it starts: a pickled magic number
)


def read(archive: zipfile.ZipFile, source: object) -> Checkpoint:
    """The manifest has the readable `data`, and each of the `optimizers`' settings.

    The arrays are the `weights`, and each optimiser's state under names such as `3.exp_avg`.
    """
    members, data = archive.namelist(), manifests.parse(zips.read(archive, "data"))
    manifests.count(data["n_envs"], "n_envs", 1, _MOST_ENVS)
    data = _up_to_date({name: _without_pickle(value) for name, value in data.items()})
    manifest = {"kind": SB3, "algorithm": _algorithm(data, source), "data": data, "replay": None}
    if "system_info.txt" in members:
        manifest["system"] = zips.read(archive, "system_info.txt").decode(errors="replace")
    parts, optimizers = {"weights": {}}, {}  # type: ignore[var-annotated]
    for name in ("policy.pth", "pytorch_variables.pth", "tensors.pth"):  # the last, before SB3 0.10
        try:
            if name in members:
                content = zips.read(archive, name)
                tensors = {_renamed(k): v for k, v in (_load(content, name) or {}).items()}
                parts["weights"] |= _arrays(tensors, len(content), name)
        except pickle.UnpicklingError:
            raise StorageError(
                f"{source} is refused: {name} holds something other than weights."
            ) from None
    for name in _OPTIMIZERS:
        if f"{name}.pth" not in members:
            continue
        content = zips.read(archive, f"{name}.pth")
        try:
            saved = _load(content, name)
        except pickle.UnpicklingError:
            warnings.warn(
                f"{source}: {name}.pth holds more than weights, so that optimiser starts anew.",
                stacklevel=2,
            )
            continue
        group = saved["param_groups"][0]
        state = {
            f"{index}.{key}": value
            for index, parameter in enumerate(group["params"])  # in older files, memory addresses
            for key, value in saved["state"].get(parameter, {}).items()
        }
        parts[name], optimizers[name] = _arrays(state, len(content), name), group
    return Checkpoint({**manifest, "optimizers": optimizers}, parts)


def _without_pickle(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if name != ":serialized:"}


def _up_to_date(data: dict[str, Any]) -> dict[str, Any]:
    """The settings under our names, also those of a file from before SB3 1.0."""
    data.setdefault("_total_timesteps", data["num_timesteps"])
    data["policy_kwargs"].pop("device", None)
    if data.get("n_episodes_rollout", -1) > 0 and data["train_freq"] <= 0:
        # Our gSDE counts steps, so that one is asked for, as a pickled one would be.
        data["train_freq"] = {} if data["use_sde"] else (data["n_episodes_rollout"], "episode")
    if data["policy_class"].get("__module__") == "stable_baselines3.ppo.policies":
        data["policy_class"]["__module__"] = "stable_baselines3.common.policies"
    if "delta_std_schedule" in data:
        data["delta_std"] = data["delta_std_schedule"]
    if data.get("batch_size", 0) is None and data.get("n_epochs") == 1:  # A2C was a kind of PPO
        del data["batch_size"], data["clip_range"]
    return data


def _renamed(weight: str) -> str:
    """Before SB3 0.8, the critics were `q1_net` and `q2_net`."""
    return re.sub(r"\.q([12])_net\.", lambda found: f".qf{int(found[1]) - 1}.", weight)


def _algorithm(data: Mapping[str, Any], source: object) -> str:
    """From the policy's module, and from the settings that only one algorithm has."""
    module = data["policy_class"].get("__module__")
    match module:
        case "stable_baselines3.common.policies" if "clip_range" in data and "n_epochs" in data:
            return "ppo"
        case "stable_baselines3.common.policies" if "batch_size" not in data:
            return "a2c"
        case "stable_baselines3.common.policies" if "cg_max_steps" in data:
            return "trpo"
        case str() if module in _OF_CONTRIB:
            return _OF_CONTRIB[module]
        case "stable_baselines3.dqn.policies" | "stable_baselines3.sac.policies":
            return module.split(".")[1]
        case "stable_baselines3.td3.policies":  # SB3's DDPG is its TD3 with these settings
            is_plain = (data["policy_delay"], data["target_noise_clip"]) == (1, 0)
            return "ddpg" if is_plain else "td3"
    raise StorageError(
        f"{source} is SB3's, but not of one of its or sb3-contrib's algorithms with a standard "
        f"policy. Its policy is from {module}."
    )


def _load(content: bytes, name: str) -> Any:
    torch = import_extra("torch", "Opening SB3's files", "sb3")
    if torch.__version__ < "2.6":  # this string compares as a version
        raise StorageError(
            f"The weights_only loader of PyTorch {torch.__version__} can run a file's code. "
            "Upgrade it to 2.6 or newer."
        )
    if not content.startswith(_OLDER_FORMAT):  # which was not a zip, until PyTorch 1.6
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # PyTorch compresses nothing
            if (size := sum(entry.file_size for entry in archive.infolist())) > len(content):
                raise ValueError(f"{name} claims to hold {size:,} bytes")
            zips.require_valid(archive)
    scalars = [(_float, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals([*scalars, (_Dtype, "numpy.dtype")]):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _Dtype:
    """Stands in for NumPy's, since a schedule may leave a NumPy float as an optimiser's rate."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        pass


def _float(dtype: _Dtype, content: bytes) -> float:
    return struct.unpack({"f4": "<f", "f8": "<d"}[dtype.code], content)[0]


def _arrays(tensors: Mapping[str, Any], stored: int, name: str) -> Arrays:
    """A tensor may be a vast view of a few bytes, so their sizes are checked before any copy."""
    tensors = {key: value for key, value in tensors.items() if value is not None}
    size = sum(each.nbytes for each in tensors.values() if hasattr(each, "nbytes"))
    if size > _MOST_SHARING * stored:
        raise ValueError(f"{name} claims to hold {size:,} bytes")
    arrays = {
        key: np.float32(value) if isinstance(value, int | float) else value.detach().float().numpy()
        for key, value in tensors.items()
    }
    for key, array in arrays.items():
        is_masked = np.isneginf(array) & ("features_extractor." in key)  # a buffer, for attention
        if not (np.isfinite(array) | is_masked).all():
            raise ValueError(f"{key} in {name} is not finite")
    return {key: np.asarray(array) for key, array in arrays.items()}
