"""SB3's `VecNormalize`, whose file holds no code."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.values import Array
from rollwright.envs.vec_base import Step
from rollwright.errors import SettingError, SpaceError, StorageError
from rollwright.interop.sb3.vec_envs import VecEnvWrapper
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import checkpoint
from rollwright.storage.atomic import PathLike, replacing

_KIND = "vec_normalize"
_SETTINGS = (
    *("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward"),
    *("gamma", "epsilon", "norm_obs_keys"),
)
_MOMENTS = ("mean", "var", "count")
_PICKLE = b"\x80"


class RunningMeanStd:
    """The mean and variance of all samples so far. `epsilon` is the weight of the first guess."""

    def __init__(self, epsilon: float = 1e-4, shape: tuple[int, ...] = ()) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), epsilon

    def copy(self) -> Self:
        """One that moves apart from this."""
        return copy.deepcopy(self)

    def update(self, arr: Array) -> None:
        """Take in a batch."""
        self.update_from_moments(np.mean(arr, 0), np.var(arr, 0), len(arr))

    def combine(self, other: "RunningMeanStd") -> None:
        """Take in another's samples."""
        self.update_from_moments(other.mean, other.var, other.count)

    def update_from_moments(self, batch_mean: Array, batch_var: Array, batch_count: float) -> None:
        """Take in a batch by its moments (Chan, Golub and LeVeque 1979)."""
        self.count += batch_count
        share, shift = batch_count / self.count, batch_mean - self.mean
        self.mean = self.mean + share * shift
        self.var = self.var + share * (batch_var - self.var + (1 - share) * shift**2)


class VecNormalize(VecEnvWrapper):
    """Standardises observations, and divides rewards by the spread of discounted returns.

    Args:
        venv: The `VecEnv` to wrap.
        training: Whether the statistics move. This and the next two may be assigned.
        norm_obs: Standardise the observations.
        norm_reward: Scale the rewards.
        clip_obs: The bound on standardised observations.
        clip_reward: The bound on scaled rewards.
        gamma: The discount of those returns.
        epsilon: Added to each variance.
        norm_obs_keys: The keys of a Dict observation to standardise; by default, all.
    """

    obs_rms: Any
    """A `RunningMeanStd`, or for a Dict one for each key."""

    def __init__(
        self,
        venv: Any,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(venv)
        self.training: bool = checked("training", training, checks.flag)
        self.norm_obs: bool = checked("norm_obs", norm_obs, checks.flag)
        self.norm_reward: bool = checked("norm_reward", norm_reward, checks.flag)
        self.clip_obs: float = checked("clip_obs", clip_obs, checks.bound)
        self.clip_reward: float = checked("clip_reward", clip_reward, checks.bound)
        self.gamma: float = checked("gamma", gamma, checks.number(0, 1))
        self.epsilon: float = checked("epsilon", epsilon, checks.number(0))
        keys = checked("norm_obs_keys", norm_obs_keys, checks.optional(checks.names))
        self.norm_obs_keys = None if keys is None else list(keys)
        self.ret_rms, self.returns = RunningMeanStd(), np.zeros(self.num_envs)
        self.old_obs: Any = None
        self.old_reward: Array = np.array([])
        if self.norm_obs:
            self._begin_with_observations(self.observation_space)

    def _begin_with_observations(self, space: Space[Any]) -> None:
        if not isinstance(space, spaces.Dict):
            if self.norm_obs_keys is not None:
                raise SettingError(f"norm_obs_keys needs Dict observations, not {space}.")
            self.observation_space = self._standardised(space, "The observation")
            self.obs_rms = RunningMeanStd(shape=space.shape or ())
            return
        keys = self.norm_obs_keys = (
            list(space) if self.norm_obs_keys is None else self.norm_obs_keys
        )
        changed = {key: self._standardised(space.spaces.get(key), f"Key {key!r}") for key in keys}
        self.observation_space = spaces.Dict(list({**space.spaces, **changed}.items()))
        self.obs_rms = {key: RunningMeanStd(shape=space[key].shape or ()) for key in keys}

    def _standardised(self, space: Any, label: str) -> Space[Any]:
        """Only a space of bytes changes, as an image's does in SB3."""
        if not isinstance(space, spaces.Box):
            raise SpaceError(
                f"{label} is {space or 'missing'}, but VecNormalize standardises only Boxes. Pass "
                "norm_obs=False, or name a Dict's Boxes in norm_obs_keys."
            )
        if space.dtype != np.uint8:
            return space
        return spaces.Box(-self.clip_obs, self.clip_obs, space.shape, np.float32)

    # Stepping

    def reset(self) -> Any:
        observations = self._observed(self.venv.reset())
        self.returns = np.zeros(self.num_envs)
        return observations

    def step_wait(self) -> Step:
        raw, self.old_reward, dones, infos = self.venv.step_wait()
        observations = self._observed(raw)
        if self.training:
            self.returns = self.gamma * self.returns + self.old_reward
            self.ret_rms.update(self.returns)
        for index in np.flatnonzero(dones).tolist():
            self.returns[index] = 0
            if (last := infos[index].get("terminal_observation")) is not None:
                infos[index]["terminal_observation"] = self.normalize_obs(last)
        return observations, self.normalize_reward(self.old_reward), dones, infos

    def _observed(self, raw: Any) -> Any:
        self.old_obs = raw
        if self.training and self.norm_obs:
            for key, moments in self._moments().items():
                moments.update(raw if key is None else raw[key])
        return self.normalize_obs(raw)

    def _moments(self) -> Mapping[str | None, Any]:
        if (moments := vars(self).get("obs_rms")) is None:
            raise SettingError("This VecNormalize was made with norm_obs=False. Make a new one.")
        return moments if isinstance(moments, Mapping) else {None: moments}

    def _mapped(self, function: Callable[[Array, Array, Array], Array], obs: Any) -> Any:
        """`function(array, mean, deviation)` in place of each part that is standardised."""
        if not self.norm_obs:
            return copy.deepcopy(obs)
        parts = {
            key: function(obs if key is None else obs[key], of.mean, np.sqrt(of.var + self.epsilon))
            for key, of in self._moments().items()
        }
        return parts[None] if None in parts else {**copy.deepcopy(obs), **parts}

    def normalize_obs(self, obs: Any) -> Any:
        """Raw observations as an agent is shown them. The statistics do not move."""

        def standardised(array: Array, mean: Array, deviation: Array) -> Array:
            scaled = np.maximum((array - mean) / deviation, -self.clip_obs)
            return np.minimum(scaled, self.clip_obs).astype(np.float32)

        return self._mapped(standardised, obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        """Undo that, except for the clipping."""
        return self._mapped(lambda array, mean, deviation: array * deviation + mean, obs)

    def normalize_reward(self, reward: Any) -> Array:
        """Raw rewards as an agent is given them."""
        if self.norm_reward:
            reward = np.clip(reward / self._spread, -self.clip_reward, self.clip_reward)
        return np.array(reward, np.float32)

    def unnormalize_reward(self, reward: Any) -> Any:
        """Undo that, except for the clipping."""
        return reward * self._spread if self.norm_reward else reward

    @property
    def _spread(self) -> Any:
        return np.sqrt(self.ret_rms.var + self.epsilon)

    def get_original_obs(self) -> Any:
        """The raw observations of the latest step or reset."""
        return copy.deepcopy(self.old_obs)

    def get_original_reward(self) -> Array:
        """The raw rewards of the latest step."""
        return self.old_reward.copy()

    # Files

    def save(self, save_path: PathLike) -> None:
        """Write the settings and the statistics under this very name, in a checkpoint's format."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings |= {name: repr(float(settings[name])) for name in ("clip_obs", "clip_reward")}
        held = _named(self)
        parts = {
            f"moments-{index}": {name: np.asarray(getattr(each, name), float) for name in _MOMENTS}
            for index, each in enumerate(held.values())
        }
        manifest = {"kind": _KIND, "settings": settings, "moments": list(held)}
        with replacing(Path(save_path)) as file:
            checkpoint.write(file, checkpoint.Checkpoint(manifest, parts))

    @classmethod
    def load(cls, load_path: PathLike, venv: Any) -> Self:
        """Wrap `venv` as the one that was saved. SB3's pickle is refused: see `from_sb3`."""
        _refuse_pickle(load_path)
        saved = checkpoint.read(load_path)
        if saved.manifest["kind"] != _KIND:
            raise StorageError(f"{load_path} is a checkpoint, not a file of VecNormalize.save.")
        with checkpoint.interpreting(load_path):
            settings = {name: saved.manifest["settings"][name] for name in _SETTINGS}
            settings |= {name: float(settings[name]) for name in ("clip_obs", "clip_reward")}
            held = {
                label: [saved.parts[f"moments-{index}"][name] for name in _MOMENTS]
                for index, label in enumerate(saved.manifest["moments"])
            }
            return cls._holding(venv, settings, held)

    @classmethod
    def from_sb3(cls, wrapper: Any, venv: Any = None) -> Self:
        """Ours with the settings and statistics of SB3's, around `venv` or else what that wraps."""
        if (source := find_vec_normalize(wrapper)) is None:
            raise SettingError(f"from_sb3 needs a VecNormalize, got {wrapper!r:.60}.")
        settings = {name: getattr(source, name) for name in _SETTINGS}
        held = {
            label: [getattr(each, name) for name in _MOMENTS]
            for label, each in _named(source).items()
        }
        return cls._holding(venv or source.venv, settings, held)

    @classmethod
    def _holding(cls, venv: Any, settings: dict[str, Any], held: Mapping[str, Any]) -> Self:
        wrapper = cls.__new__(cls)  # a subclass's constructor may take other arguments
        norm_obs, settings["norm_obs"] = settings["norm_obs"], len(held) > 1
        VecNormalize.__init__(wrapper, venv, **settings)
        wrapper.norm_obs = checked("norm_obs", norm_obs, checks.flag)
        for label, moments in _named(wrapper).items():
            mean, var, count = (np.array(array, float) for array in held[label])
            if not mean.shape == var.shape == moments.mean.shape:
                raise SpaceError(
                    f"The statistics in {label} have shape {mean.shape}, but this environment's "
                    f"observations have {moments.mean.shape}."
                )
            if not (np.isfinite([mean, var]).all() and (var >= 0).all() and 0 <= count < np.inf):
                raise SettingError(f"The statistics in {label} are not means and variances.")
            moments.mean, moments.var, moments.count = mean, var, float(count)
        return wrapper


def _named(wrapper: Any) -> dict[str, Any]:
    """All the statistics of a wrapper, ours or SB3's."""
    moments = vars(wrapper).get("obs_rms", {})
    if not isinstance(moments, Mapping):
        return {"ret_rms": wrapper.ret_rms, "obs_rms": moments}
    return {"ret_rms": wrapper.ret_rms} | {f"obs_rms[{key!r}]": moments[key] for key in moments}


def _refuse_pickle(path: PathLike) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 - never raises
        raise StorageError(f"There is no file at {path}.")
    with checkpoint.interpreting(path), Path(path).open("rb") as file:
        if file.read(1) == _PICKLE:
            raise StorageError(
                f"{path} is a pickle, as SB3 writes, and opening one can run code. If you trust "
                "it, open it once with SB3's own VecNormalize.load, and convert the result: "
                "VecNormalize.from_sb3(theirs).save(path)."
            )


def unwrap_vec_normalize(env: Any) -> Any:
    """The `VecNormalize` among a `VecEnv`'s wrappers, ours or SB3's; or None."""
    return find_vec_normalize(env)


def sync_envs_normalization(env: Any, eval_env: Any) -> None:
    """Give each `VecNormalize` of `eval_env` a copy of the statistics of `env`'s."""
    while (source := find_vec_normalize(env)) is not None:
        if (target := find_vec_normalize(eval_env)) is None:
            raise SettingError("env lies in a VecNormalize, so eval_env must lie in one too.")
        for name in vars(source).keys() & {"obs_rms", "ret_rms"}:
            setattr(target, name, copy.deepcopy(getattr(source, name)))
        env, eval_env = source.venv, target.venv
