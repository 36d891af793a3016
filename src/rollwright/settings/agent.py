"""The settings that every agent has, whatever it learns with."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, setting

BACKENDS = ("auto", "compiled", "gymnasium", "subprocess", "envpool")


class Normalization(Settings):
    """What `normalize=` covers, under the names of SB3's `VecNormalize`."""

    kind = "normalize key"

    norm_obs: bool = setting(True, checks.flag, "standardise Box observations, images apart")
    norm_reward: bool = setting(True, checks.flag, "divide rewards by the spread of returns")
    clip_obs: float = setting(10.0, checks.bound, "bound on observations")
    clip_reward: float = setting(10.0, checks.bound, "bound on rewards")


def _normalization(value: Any) -> bool | Normalization:
    if isinstance(value, Mapping | Normalization):
        return Normalization.coerce(value)
    try:
        return checks.flag(value)
    except Expected:
        raise Expected("True, False or a dictionary") from None


def _logged_names(value: Any) -> tuple[str, ...]:
    names = checks.names(value)
    if set(names) & {"r", "l", "rew", "len"}:
        raise Expected("other names than r, l, rew and len, which are the return and the length")
    return names


def _verbosity(value: Any) -> int:
    return checks.count(0)(int(value) if isinstance(value, bool) else value)


def _reward(value: Any) -> Any:
    """A name or a dictionary becomes a part once JAX is there."""
    if not (callable(value) or isinstance(value, Settings | str | Mapping)):
        raise Expected('a function, an instance of rw.rewards.Reward, or "rnd"')
    return value


class AgentSettings(Settings):
    """How experience is gathered, prepared and reported."""

    n_envs: int | None = setting(
        None, checks.optional(checks.count()), "copies of an environment id or factory"
    )
    backend: str = setting(
        "auto", checks.choice("backend", BACKENDS), "what runs the copies: " + ", ".join(BACKENDS)
    )
    env_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for the environment id or factory"
    )
    normalize: bool | Normalization = setting(
        False, _normalization, "running normalisation of observations and rewards"
    )
    freeze_normalization: bool = setting(
        False, checks.flag, "keep the statistics of normalize as they are, as for fine-tuning"
    )
    action_masks: bool = setting(True, checks.flag, "obey any masks that the environment gives")
    horizon: int | None = setting(
        None, checks.optional(checks.count()), "reset every environment after this many steps"
    )
    continuing: bool = setting(False, checks.flag, "bootstrap at terminations too")
    record_info: tuple[str, ...] = setting(
        (), checks.names, "info keys to keep with every transition, in extras"
    )
    log_info: tuple[str, ...] = setting(
        (), _logged_names, "info keys to log from the last step of every episode"
    )
    reward_fn: Callable[..., Any] | Any = setting(
        None, checks.optional(_reward), "the reward to learn from: f(transition), a Reward, or rnd"
    )
    stats_window_size: int = setting(100, checks.count(), "episodes in the logged means")
    tensorboard_log: str | None = setting(
        None, checks.optional(checks.text), "folder for TensorBoard runs"
    )
    verbose: int = setting(0, _verbosity, "1 prints the log to the console")
    seed: int | None = setting(None, checks.optional(checks.count(0)), "seed of every random draw")
    device: str = setting("auto", str, "auto, cpu, cuda, cuda:1, tpu, ...")
    n_devices: int = setting(1, checks.count(), "devices that share the environments and gradients")

    def validate(self) -> None:
        if self.freeze_normalization and not self.normalize:
            raise SettingError(
                "freeze_normalization needs normalize=True. To freeze a VecNormalize wrapper, set "
                "its training to False."
            )

    @property
    def normalization(self) -> Normalization:
        """`normalize`, spelt out."""
        if isinstance(self.normalize, Normalization):
            return self.normalize
        return Normalization(norm_obs=self.normalize, norm_reward=self.normalize)
