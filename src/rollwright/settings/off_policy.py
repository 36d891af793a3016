"""The hyperparameters of the agents that learn from replay, with SB3's names and defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, redeclared, setting
from rollwright.settings.hyperparameters import Fixed
from rollwright.settings.networks import (
    FEED_FORWARD,
    POLICIES,
    CriticNetworkSettings,
    QNetworkSettings,
    SquashedNetworkSettings,
)
from rollwright.settings.noise import ActionNoise, action_noise
from rollwright.settings.schedules import scheduled

_positive, _share = checks.number(0, above=True), checks.number(0, 1)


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


def _feed_forward(value: Any) -> str:
    if isinstance(value, str) and value in POLICIES and value not in FEED_FORWARD:
        raise SettingError(
            f"{value} has a memory, which is learned from whole rollouts, not from replay. "
            f"Use {POLICIES[value].encoder}Policy; or PPO, RecurrentPPO or A2C."
        )
    return checks.choice("policy", FEED_FORWARD)(value)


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
    learning_starts: int = setting(100, checks.count(0), "steps of random warm-up")
    batch_size: int = setting(256, checks.compiled_count(), "transitions in a gradient step")
    gamma: float = setting(0.99, _share, "discount")
    train_freq: int | tuple[int, str] = setting(
        1, _frequency, "steps of each environment between updates, or [count, episode]"
    )
    gradient_steps: int = setting(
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

    policy: str = setting("MlpPolicy", _feed_forward, "MlpPolicy, CnnPolicy or MultiInputPolicy")
    learning_rate: float = setting(3e-4, scheduled(0), "step size, or a schedule: lin_0.001")
    tau: float = setting(0.005, _share, "how far target networks move in one update")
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


class DQNSettings(OffPolicySettings):
    """Deep Q-learning."""

    policy_kwargs: QNetworkSettings = setting(
        None, QNetworkSettings.coerce, "network and optimiser, as in {net_arch: [256, 256]}"
    )
    learning_rate: float = redeclared(OffPolicySettings, "learning_rate", 1e-4)
    batch_size: int = redeclared(OffPolicySettings, "batch_size", 32)
    tau: float = redeclared(OffPolicySettings, "tau", 1.0)
    train_freq: int | tuple[int, str] = redeclared(OffPolicySettings, "train_freq", 4)
    target_update_interval: int = setting(
        10_000, checks.compiled_count(), "steps between target updates"
    )
    exploration_fraction: float = setting(0.1, _share, "share of training over which ε falls")
    exploration_initial_eps: float = setting(1.0, _share, "ε at first; 0 with noisy")
    exploration_final_eps: float = setting(0.05, _share, "ε in the end; 0 with noisy")
    evaluation_eps: float | None = setting(
        None, checks.optional(_share), "ε of sampled actions outside training, if not training's"
    )
    max_grad_norm: float = setting(10.0, _positive, "bound on the gradient's norm")
    double: bool = setting(False, checks.flag, "the online network picks the target's action")
    dueling: bool = setting(False, checks.flag, "separate streams for value and advantages")
    categorical: bool = setting(False, checks.flag, "learn the distribution of returns")
    noisy: bool = setting(False, checks.flag, "explore through noisy layers")
    prioritized: bool = setting(False, checks.flag, "sample transitions by their error")
    support_dim: int = setting(
        51, checks.compiled_count(2), "categorical: atoms of the distribution"
    )
    min_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "categorical: the lowest atom; follows the returns"
    )
    max_v: Fixed | None = setting(
        None, checks.optional(checks.number()), "categorical: the highest atom; follows the returns"
    )
    categorical_priority: str = setting(
        "kl",
        checks.choice("categorical_priority", ("kl", "cross_entropy")),
        "categorical: the error that priorities follow, kl or cross_entropy",
    )
    noisy_std: Fixed = setting(0.5, checks.number(0), "noisy: the initial scale of the noise")

    def __init__(self, **values: Any) -> None:
        if values.get("noisy", self.defaults()["noisy"]):
            values = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0, **values}
        super().__init__(**values)

    def validate(self) -> None:
        super().validate()
        # Format 1's checkpoints and configs hold this pair for every DQN, categorical or not.
        ends = () if (self.min_v, self.max_v) == (-10, 10) else ("min_v", "max_v")
        needs = dict.fromkeys(("support_dim", *ends, "categorical_priority"), "categorical")
        for name, switch in {**needs, "noisy_std": "noisy"}.items():
            if getattr(self, name) != self.defaults()[name] and not getattr(self, switch):
                raise SettingError(f"{name} needs {switch}=True.")
        refuse_empty_support(self.min_v, self.max_v)


class RainbowSettings(DQNSettings):
    """Deep Q-learning with all six improvements."""

    n_steps: int = redeclared(DQNSettings, "n_steps", 3)
    double: bool = redeclared(DQNSettings, "double", True)
    dueling: bool = redeclared(DQNSettings, "dueling", True)
    categorical: bool = redeclared(DQNSettings, "categorical", True)
    noisy: bool = redeclared(DQNSettings, "noisy", True)
    prioritized: bool = redeclared(DQNSettings, "prioritized", True)


class ContinuousSettings(OffPolicySettings):
    """What the agents for continuous actions have in common."""

    policy_kwargs: CriticNetworkSettings = setting(
        None, CriticNetworkSettings.coerce, "networks and optimiser, as in {net_arch: [256, 256]}"
    )
    action_noise: ActionNoise | None = setting(
        None, checks.optional(action_noise), "added in training, as in {name: normal, sigma: 0.1}"
    )


class DDPGSettings(ContinuousSettings):
    """Deep deterministic policy gradient."""

    learning_rate: float = redeclared(ContinuousSettings, "learning_rate", 1e-3)


class TD3Settings(DDPGSettings):
    """Twin delayed deep deterministic policy gradient."""

    policy_delay: int = setting(
        2, checks.compiled_count(), "critic steps for each step of the actor"
    )
    target_policy_noise: float = setting(0.2, scheduled(0), "deviation of the target's noise")
    target_noise_clip: float = setting(0.5, scheduled(0), "bound on the target's noise")


def _temperature(value: Any) -> Any:
    try:
        if not (isinstance(value, str) and value.startswith("auto")):
            return scheduled(0)(value)
        if value != "auto":
            _positive(float(value.removeprefix("auto_")))
    except (Expected, ValueError):
        raise Expected('"auto", "auto_0.1" to start from 0.1, a number or a schedule') from None
    return value


def _entropy(value: Any) -> Any:
    try:
        return value if isinstance(value, str) and value == "auto" else scheduled()(value)
    except Expected:
        raise Expected('"auto", a number or a schedule') from None


class SACSettings(ContinuousSettings):
    """Soft actor-critic."""

    policy_kwargs: SquashedNetworkSettings = redeclared(
        ContinuousSettings, "policy_kwargs", None, check=SquashedNetworkSettings.coerce
    )
    ent_coef: float = setting("auto", _temperature, "temperature: a number, auto, or auto_0.1")
    target_entropy: float = setting("auto", _entropy, "auto is minus the number of actions")
    target_update_interval: int = setting(
        1, checks.compiled_count(), "gradient steps between target updates"
    )
    use_sde: bool = setting(False, checks.flag, "state-dependent exploration (gSDE)")
    sde_sample_freq: int = setting(
        -1,
        checks.compiled_count(-1),
        "steps between draws of gSDE's noise; -1 draws after each update",
    )
    use_sde_at_warmup: bool = setting(False, checks.flag, "warm up with gSDE, not uniformly")

    def validate(self) -> None:
        super().validate()
        asked = [*self.policy_kwargs.changed().keys() & {"log_std_init", "use_expln", "clip_mean"}]
        asked += ["sde_sample_freq"] * (self.sde_sample_freq > 0)
        asked += ["use_sde_at_warmup"] * self.use_sde_at_warmup
        if asked and not self.use_sde:
            raise SettingError(f"{asked[0]} needs use_sde=True.")
        if self.use_sde and not isinstance(self.train_freq, int):
            raise SettingError(
                "gSDE's noise lasts between updates, so train_freq must count steps."
            )
        if self.target_entropy != "auto" and not self.learns_temperature:  # type: ignore[comparison-overlap]
            raise SettingError('target_entropy needs ent_coef="auto".')

    @property
    def learns_temperature(self) -> bool:
        """Whether `ent_coef` is one of the `auto` forms."""
        return isinstance(self.ent_coef, str)
