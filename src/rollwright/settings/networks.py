"""Policy names and `policy_kwargs`."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from rollwright.errors import SettingError, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected, Settings, checked, redeclared, setting
from rollwright.settings.hyperparameters import Fixed


class PolicyKind(NamedTuple):
    """What a policy's name stands for."""

    encoder: str
    core: str | None


POLICIES = {
    f"{encoder}{core}Policy": PolicyKind(encoder, core.lower() or None)
    for core in ("", "Lstm", "Gru")
    for encoder in ("Mlp", "Cnn", "MultiInput")
}
_FEED_FORWARD = [name for name, kind in POLICIES.items() if kind.core is None]
ACTIVATIONS = (
    *("tanh", "relu", "elu", "gelu", "leaky_relu", "selu", "silu", "sigmoid", "softplus", "mish"),
    *("celu", "relu6", "hard_tanh", "hard_swish", "hard_sigmoid", "soft_sign", "log_sigmoid"),
    "identity",
)
"""Under their names in `jax.nn`. Each equals the class in `torch.nn` with its default arguments."""
OPTIMIZERS = ("adam", "adamw", "rmsprop", "rmsprop_tf_like", "sgd")
EXTRACTORS = {"FlattenExtractor": "Mlp", "NatureCNN": "Cnn", "CombinedExtractor": "MultiInput"}
"""SB3's standard features extractors, and the kind of our own encoder that stands for each."""

_RECURRENT = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm")
_STATE_DEPENDENT = ("full_std", "use_expln")
_LIBRARIES = ("torch", "stable_baselines3")
_OF_EXTRACTORS = ("stable_baselines3.", "rollwright.interop.torch.")
_NOT_SHARED = (
    "With critic_only the critic reads more than the actor, so they share no encoder or layers. "
    "Leave out share_features_extractor=True, and any shared layers."
)
_dropout = checks.number(0, 0.999)
_networks = checks.count(most=1024)  # each is built and traced in turn


def feed_forward(value: Any) -> str:
    """The check for the `policy` of an agent that can have no memory."""
    if isinstance(value, str) and value in POLICIES and value not in _FEED_FORWARD:
        raise SettingError(
            f"{value} has a memory, which this agent does not learn. Use "
            f"{POLICIES[value].encoder}Policy; or PPO, A2C, SAC, TQC, TD3, DQN or QRDQN."
        )
    return checks.choice("policy", _FEED_FORWARD)(value)


def _named_or_custom(kind: str, known: Sequence[str]) -> Check:
    """A known name, JAX's or PyTorch's thing of that name, or the user's own function."""
    by_folded = {name.replace("_", ""): name for name in known}

    def check(value: Any) -> Any:
        name = value if isinstance(value, str) else getattr(value, "__name__", "")
        match = by_folded.get(name.lower().replace("_", "").replace("-", ""))
        if isinstance(value, str) or (name and _library(value) in _LIBRARIES):
            if match is None:
                raise SettingError(unknown(kind, name, known))
            return match
        inner = getattr(value, "func", value)  # of a functools.partial
        if "torch" in map(_library, [inner, *getattr(inner, "__mro__", type(inner).__mro__)]):
            raise Expected("one of PyTorch's own classes, without arguments, or a JAX function")
        return match if match and _library(value) == "jax" else checks.function(value)

    return check


def _library(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _extractor(value: Any) -> Any:
    """One of SB3's standard classes becomes its name."""
    name = value if isinstance(value, str) else getattr(value, "__name__", "")
    module = getattr(value, "__module__", None) or ""
    if name in EXTRACTORS and (isinstance(value, str) or module.startswith(_OF_EXTRACTORS)):
        return name
    if "torch" in map(_library, type(value).__mro__):
        raise Expected("a class, not an instance of one")
    return checks.function(value)


def is_pytorch(extractor: Any) -> bool:
    """Whether this is a PyTorch module's class; or a function that, unlike ours, takes no key."""
    inner = getattr(extractor, "func", extractor)  # of a functools.partial
    if inspect.isfunction(inner):
        takes = inspect.signature(inner).parameters.values()
        takes_key = any(each.name == "key" or each.kind is each.VAR_KEYWORD for each in takes)
        return "torch" in sys.modules and not takes_key
    return "torch" in map(_library, getattr(inner, "__mro__", ()))


def _betas(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise Expected("two numbers")
    return tuple(map(checks.number(0, 1), value))


_OPTIMIZER_OPTIONS: dict[str, Check] = {
    **dict.fromkeys(("eps", "weight_decay", "momentum", "alpha"), checks.number(0)),
    "betas": _betas,
    "nesterov": checks.flag,
}


def hidden_widths(value: Any) -> tuple[int, ...]:
    """The check for a plain `net_arch`."""
    try:
        if isinstance(value, list | tuple):
            return tuple(map(checks.count(), value))
    except Expected:
        pass
    raise Expected("a list of widths")


def _architecture(*parts: str) -> Check:
    """Widths for both networks; a dictionary of them; or shared widths, then a dictionary."""
    wanted = f"a list of widths, or a dictionary of them under {', '.join(parts)}"

    def check(value: Any) -> dict[str, tuple[int, ...]]:
        if isinstance(value, list | tuple):
            if value and isinstance(value[-1], Mapping):
                value = {"shared": value[:-1], **value[-1]}
            else:
                value = dict.fromkeys(parts[-2:], value)
        if not isinstance(value, Mapping) or not set(value) <= set(parts):
            raise Expected(wanted)
        try:
            return {part: hidden_widths(value.get(part, ())) for part in parts}
        except Expected:
            raise Expected(wanted) from None

    return check


class EncoderSettings(Settings):
    """The `policy_kwargs` that every agent takes, under SB3's names."""

    kind = "policy_kwargs key"

    activation_fn: str | Callable[..., Any] = setting(
        "relu", _named_or_custom("activation", ACTIVATIONS), "a name, or a JAX function"
    )
    features_extractor_class: str | Callable[..., Any] | None = setting(
        None,
        checks.optional(_extractor),
        "a PyTorch module's class, or f(observation_space, key=) giving an Equinox module",
    )
    features_extractor_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for the encoder"
    )
    normalize_images: bool = setting(True, checks.flag, "divide images by 255")
    optimizer_class: str | Callable[..., Any] | None = setting(
        None,
        checks.optional(_named_or_custom("optimizer", OPTIMIZERS)),
        "a name, or f(learning_rate) giving an Optax optimiser",
    )
    optimizer_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for the optimiser"
    )
    layer_norm: bool = setting(False, checks.flag, "layer normalisation in each hidden layer")
    critic_only: tuple[str, ...] = setting(
        (), checks.names, "keys of a Dict observation that only critics see"
    )

    def validate(self) -> None:
        if callable(self.optimizer_class):
            return
        for name, value in self.optimizer_kwargs.items():
            if name not in _OPTIMIZER_OPTIONS:
                raise SettingError(unknown("optimizer_kwargs key", name, _OPTIMIZER_OPTIONS))
            checked(name, value, _OPTIMIZER_OPTIONS[name])

    def require_hidden_layers(self, widths: Sequence[int]) -> None:
        """Refuse options of hidden layers, for networks that have none."""
        if not widths and (asked := {"layer_norm", "dropout_rate"} & self.changed().keys()):
            raise SettingError(f"{min(asked)} needs hidden layers. Give their widths in net_arch.")

    def uses_nature_cnn(self, policy: str) -> bool:
        """Whether the encoder is `CnnPolicy`'s own, which changes the default widths."""
        return self.standard_encoder(policy) == "Cnn"

    def standard_encoder(self, policy: str) -> str | None:
        """The kind of the encoder, unless it is the user's own."""
        chosen = self.features_extractor_class
        if isinstance(chosen, str):
            return EXTRACTORS[chosen]
        return POLICIES[policy].encoder if chosen is None else None

    def refuse_unused(self, policy: str, *, use_sde: bool) -> None:
        """Refuse keys that this policy would ignore."""
        for name in self.changed():
            if name in _RECURRENT and POLICIES[policy].core is None:
                raise SettingError(f"{name} needs a recurrent policy, such as MlpLstmPolicy.")
            if name in _STATE_DEPENDENT and not use_sde:
                raise SettingError(f"{name} needs use_sde=True.")


class MemorySettings(EncoderSettings):
    """The `policy_kwargs` of a memory that is learned from replay, which stores it at each step."""

    lstm_hidden_size: int = setting(64, checks.count(), "width of the LSTM or GRU")
    n_lstm_layers: int = setting(1, _networks, "stacked recurrent layers")


class QNetworkSettings(MemorySettings):
    """The `policy_kwargs` of DQN."""

    lacks: ClassVar = {"critic_only": "it acts by its Q-values, so it needs all that those read"}

    net_arch: tuple[int, ...] | None = setting(
        None, checks.optional(hidden_widths), "hidden widths: [64, 64], or none after CnnPolicy"
    )
    dropout_rate: Fixed = setting(0.0, _dropout, "dropout in each hidden layer, while it trains")


class CriticNetworkSettings(MemorySettings):
    """The `policy_kwargs` of an actor with action-value critics."""

    net_arch: dict[str, tuple[int, ...]] | None = setting(
        None, checks.optional(_architecture("pi", "qf")), "hidden widths"
    )
    n_critics: int | None = setting(None, checks.optional(_networks), "2, but 1 for DDPG")
    share_features_extractor: bool = setting(
        False, checks.flag, "the critics read the actor's encoder, and do not train it"
    )
    layer_norm: bool = redeclared(
        EncoderSettings, "layer_norm", False, summary="layer normalisation in the critics"
    )
    dropout_rate: Fixed = setting(0.0, _dropout, "dropout in the critics, during updates")

    def validate(self) -> None:
        super().validate()
        if self.critic_only and self.share_features_extractor:
            raise SettingError(_NOT_SHARED)


class SquashedNetworkSettings(CriticNetworkSettings):
    """The `policy_kwargs` of SAC."""

    log_std_init: float = setting(-3.0, checks.number(), "gSDE: initial log standard deviation")
    use_expln: bool = setting(False, checks.flag, "gSDE: deviations above 1 grow slowly")
    clip_mean: float = setting(2.0, checks.number(0), "gSDE: bound on the mean, or 0 for none")


class NetworkSettings(EncoderSettings):
    """The `policy_kwargs` of PPO and A2C, with sb3-contrib's for recurrent policies."""

    net_arch: dict[str, tuple[int, ...]] | None = setting(
        None,
        checks.optional(_architecture("shared", "pi", "vf")),
        "hidden widths: [64, 64], or none after CnnPolicy",
    )
    activation_fn: str | Callable[..., Any] = redeclared(EncoderSettings, "activation_fn", "tanh")
    ortho_init: bool = setting(True, checks.flag, "orthogonal initial weights")
    log_std_init: float = setting(0.0, checks.number(), "initial log standard deviation")
    full_std: bool = setting(True, checks.flag, "gSDE: a deviation for each feature and action")
    use_expln: bool = setting(False, checks.flag, "gSDE: deviations above 1 grow slowly")
    share_features_extractor: bool = setting(True, checks.flag, "one encoder for actor and critic")
    lstm_hidden_size: int = setting(256, checks.count(), "width of the LSTM or GRU")
    n_lstm_layers: int = setting(1, _networks, "stacked recurrent layers")
    shared_lstm: bool = setting(False, checks.flag, "the critic reads the actor's memory")
    enable_critic_lstm: bool = setting(True, checks.flag, "the critic has a memory of its own")

    def __init__(self, **values: Any) -> None:
        if "dropout_rate" in values:
            raise SettingError(
                "dropout_rate is for agents that learn from a replay or a dataset. This agent's "
                "update must see the very policy that acted. Use layer_norm=True."
            )
        if self.check_field("critic_only", values.get("critic_only", ())):
            values.setdefault("share_features_extractor", False)
        super().__init__(**values)

    def validate(self) -> None:
        super().validate()
        if self.critic_only and (self.share_features_extractor or self.shared_layers):
            raise SettingError(_NOT_SHARED)
        if self.shared_lstm and self.enable_critic_lstm:
            raise SettingError("shared_lstm=True needs enable_critic_lstm=False.")
        separate_cores = self.enable_critic_lstm or not self.shared_lstm
        if not self.share_features_extractor and (self.shared_layers or not separate_cores):
            raise SettingError("Shared layers and shared_lstm need share_features_extractor=True.")

    @property
    def shared_layers(self) -> tuple[int, ...]:
        """Widths of the layers that actor and critic have in common."""
        return self.net_arch["shared"] if self.net_arch else ()
