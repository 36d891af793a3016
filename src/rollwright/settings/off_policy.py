"""The hyperparameters that agents with a replay share, with SB3's names and defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, redeclared, setting
from rollwright.settings.hyperparameters import Adjustable
from rollwright.settings.networks import (
    POLICIES,
    CriticNetworkSettings,
    MemorySettings,
    feed_forward,
)
from rollwright.settings.noise import ActionNoise, action_noise
from rollwright.settings.schedules import scheduled


def _frequency(value: Any) -> int | tuple[int, str]:
    """A count of steps, or `(count, "episode")`."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    count, unit = value if is_pair else (value, "step")
    try:
        count = checks.compiled_count()(count)
    except Expected:
        unit = None
    if unit not in ("step", "episode"):
        raise Expected('a count of steps, or (count, "step"), or (count, "episode")')
    return count if unit == "step" else (count, unit)


def _parts(value: Any) -> Any:
    if not isinstance(value, str | Mapping | list | tuple | Settings):
        raise Expected("a part from rw.replay, its name, or a list of them")
    return value


def refuse_empty_support(low: float | None, high: float | None) -> None:
    """Refuse bounds on returns that are out of order."""
    if low is not None and high is not None and low >= high:
        raise SettingError(f"min_v ({low:g}) must be below max_v ({high:g}).")


class MetaReplay(Settings):
    """The constants of meta-experience replay (Riemer et al. 2019)."""

    kind = "mer key"

    meta_rate: float = setting(0.3, scheduled(0, 1), "the share of a round's change that is kept")
    newest_boost: float = setting(5.0, scheduled(0), "multiplies the newest transition's step")


def _meta_replay(value: Any) -> MetaReplay | None:
    if value is None or isinstance(value, bool):
        return MetaReplay() if value else None
    if not isinstance(value, Mapping | MetaReplay):
        raise Expected("True, False, or a dictionary such as {meta_rate: 0.3, newest_boost: 5}")
    return MetaReplay.coerce(value)


class ReplaySettings(Settings):
    """What is remembered, and how often it is learned from."""

    buffer_size: int = setting(
        1_000_000, checks.count(1, 2**63), "transitions that the replay holds"
    )
    learning_starts: Adjustable = setting(100, checks.count(0), "steps of random warm-up")
    batch_size: Adjustable = setting(256, checks.compiled_count(), "transitions in a gradient step")
    gamma: float = setting(0.99, checks.number(0, 1), "discount")
    train_freq: int | tuple[int, str] = setting(
        1, _frequency, "steps of each environment between updates, or [count, episode]"
    )
    gradient_steps: Adjustable = setting(
        1,
        checks.compiled_count(-1),
        "gradient steps in an update; -1 for one for each new transition",
    )
    n_steps: int = setting(
        1, checks.compiled_count(), "rewards summed before the target bootstraps"
    )
    replay: Any = setting(
        None, checks.optional(_parts), "uniform, prioritized, reservoir, hindsight, or a list"
    )
    optimize_memory_usage: bool | None = setting(
        None, checks.optional(checks.flag), "store observations once; by default, images only"
    )
    include_newest: bool = setting(
        False, checks.flag, "every batch holds each environment's newest transition"
    )
    demonstrations: Any = setting(
        None,
        lambda data: data,
        "to start the replay with: a Minari id or folder, a saved replay, or an .npz",
    )


class ReplayClassSettings(Settings):
    """SB3's way to ask for hindsight."""

    replay_buffer_class: Any = setting(
        None, lambda value: value, "HerReplayBuffer, as in SB3, in place of replay"
    )
    replay_buffer_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for HerReplayBuffer"
    )

    def as_part(self) -> dict[str, Any] | None:
        """The same as a value of `replay`; None for SB3's ordinary buffers."""
        kind, options = self.replay_buffer_class or "ReplayBuffer", dict(self.replay_buffer_kwargs)
        if not options.pop("handle_timeout_termination", True):
            raise SettingError(
                "Leave handle_timeout_termination out: timeouts bootstrap with "
                "optimize_memory_usage too."
            )
        if options.pop("copy_info_dict", False):
            raise SettingError("In place of copy_info_dict, name the keys in record_info.")
        name = getattr(kind, "__name__", kind)
        if name in ("HerReplayBuffer", "Hindsight"):
            return {**options, "name": "hindsight"}
        if name not in ("ReplayBuffer", "DictReplayBuffer") or options:
            raise SettingError(
                "replay_buffer_class and replay_buffer_kwargs are for HerReplayBuffer alone. "
                "For anything else, pass parts from rw.replay as replay=."
            )
        return None


class OffPolicySettings(ReplaySettings):
    """What the shipped agents have in common besides."""

    policy: str = setting("MlpPolicy", feed_forward, "MlpPolicy, CnnPolicy or MultiInputPolicy")
    learning_rate: float = setting(3e-4, scheduled(0), "step size, or a schedule: lin_0.001")
    tau: float = setting(0.005, checks.number(0, 1), "how far target networks move in one update")
    max_grad_norm: float | None = setting(
        None, checks.optional(checks.bound), "bound on the norm of each network's gradient"
    )
    extra_loss: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "f(networks, batch) giving a loss and metrics"
    )
    mer: MetaReplay | None = setting(
        None, _meta_replay, "meta-experience replay: true, or {meta_rate: 0.3, newest_boost: 5}"
    )

    def validate(self) -> None:
        if self.mer is not None and self.gradient_steps < 2:
            raise SettingError(
                "mer gives one gradient step of each round to the newest transition, and the "
                "rest to the replay, so gradient_steps must be at least 2."
            )


class SequenceSettings(OffPolicySettings):
    """For the agents whose policy may have a memory."""

    policy_kwargs: MemorySettings = setting(None, MemorySettings.coerce, "networks and optimiser")
    policy: str = setting(
        "MlpPolicy",
        checks.choice("policy", list(POLICIES)),
        "MlpPolicy, CnnPolicy, MultiInputPolicy; with a memory, MlpLstmPolicy, CnnGruPolicy, ...",
    )
    sequence_length: int = setting(
        8, checks.compiled_count(), "memory: consecutive transitions that a batch keeps together"
    )
    burn_in: int = setting(
        4, checks.compiled_count(0), "memory: earlier steps that refresh it, without a gradient"
    )

    def validate(self) -> None:
        super().validate()
        self.policy_kwargs.refuse_unused(self.policy, use_sde=True)
        for name in NO_MEMORY.keys() & self.defaults().keys():
            if self.sequences is None and getattr(self, name) != self.defaults()[name]:
                raise SettingError(f"{name} needs a recurrent policy, such as MlpLstmPolicy.")
        if self.sequences and (self.mer or self.include_newest):
            raise SettingError(
                "mer and include_newest need single transitions, but a memory is learned from "
                "sequences."
            )

    @property
    def sequences(self) -> tuple[int, int] | None:
        """Their length and burn-in, if the policy has a memory."""
        return (self.sequence_length, self.burn_in) if POLICIES[self.policy].core else None


NO_MEMORY = dict.fromkeys(("sequence_length", "burn_in"), "its policy has no memory")
"""What a variant `lacks` that takes no recurrent policy."""


def without_memory() -> Any:
    """Declares the `policy` of such a variant."""
    return redeclared(OffPolicySettings, "policy", "MlpPolicy")


class ContinuousSettings(SequenceSettings):
    """What the agents for continuous actions have in common."""

    policy_kwargs: CriticNetworkSettings = setting(
        None, CriticNetworkSettings.coerce, "networks and optimiser, as in {net_arch: [256, 256]}"
    )
    action_noise: ActionNoise | None = setting(
        None, checks.optional(action_noise), "added in training, as in {name: normal, sigma: 0.1}"
    )
