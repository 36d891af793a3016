"""Policy names and `policy_kwargs`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rollwright.errors import SettingError, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected, Settings, setting


class PolicyKind(NamedTuple):
    """What a policy's name stands for."""

    encoder: str
    core: str | None


POLICIES = {
    f"{encoder}{core}Policy": PolicyKind(encoder, core.lower() or None)
    for core in ("", "Lstm", "Gru")
    for encoder in ("Mlp", "Cnn", "MultiInput")
}
ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "leaky_relu", "selu", "silu", "sigmoid", "softplus")
OPTIMIZERS = ("adam", "adamw", "rmsprop", "rmsprop_tf_like", "sgd")

_RECURRENT = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm")
_STATE_DEPENDENT = ("full_std", "use_expln")


def _named_or_custom(kind: str, known: Sequence[str]) -> Check:
    """A known name, JAX's or PyTorch's thing of that name, or the user's own function."""
    by_folded = {name.replace("_", ""): name for name in known}

    def check(value: Any) -> Any:
        library = (getattr(value, "__module__", None) or "").partition(".")[0]
        foreign = library in ("torch", "stable_baselines3")
        name = value if isinstance(value, str) else getattr(value, "__name__", "")
        match = by_folded.get(name.lower().replace("_", ""))
        if isinstance(value, str) or foreign:
            if match is None:
                raise SettingError(unknown(kind, name, known))
            return match
        return match if match and library == "jax" else checks.function(value)

    return check


def _architecture(value: Any) -> dict[str, tuple[int, ...]]:
    """Widths for both networks; a dictionary of them; or shared widths, then a dictionary."""
    wanted = "a list of widths, or a dictionary of them under shared, pi and vf"
    if isinstance(value, list | tuple):
        if value and isinstance(value[-1], Mapping):
            value = {"shared": value[:-1], **value[-1]}
        else:
            value = {"pi": value, "vf": value}
    if not isinstance(value, Mapping) or not set(value) <= {"shared", "pi", "vf"}:
        raise Expected(wanted)
    try:
        return {
            part: tuple(map(checks.count(), value.get(part, ()))) for part in ("shared", "pi", "vf")
        }
    except (Expected, TypeError):
        raise Expected(wanted) from None


class NetworkSettings(Settings):
    """The `policy_kwargs` of an actor-critic, under SB3's and sb3-contrib's names."""

    kind = "policy_kwargs key"

    net_arch: dict[str, tuple[int, ...]] | None = setting(
        None, checks.optional(_architecture), "hidden widths: [64, 64], or none after CnnPolicy"
    )
    activation_fn: str | Callable[..., Any] = setting(
        "tanh", _named_or_custom("activation", ACTIVATIONS), "a name, or a JAX function"
    )
    ortho_init: bool = setting(True, checks.flag, "orthogonal initial weights")
    log_std_init: float = setting(0.0, checks.number(), "initial log standard deviation")
    full_std: bool = setting(True, checks.flag, "gSDE: a deviation for each feature and action")
    use_expln: bool = setting(False, checks.flag, "gSDE: deviations above 1 grow slowly")
    features_extractor_class: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "f(observation_space, key=) giving an encoder"
    )
    features_extractor_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for the encoder"
    )
    share_features_extractor: bool = setting(True, checks.flag, "one encoder for actor and critic")
    normalize_images: bool = setting(True, checks.flag, "divide images by 255")
    optimizer_class: str | Callable[..., Any] | None = setting(
        None,
        checks.optional(_named_or_custom("optimizer", OPTIMIZERS)),
        "a name, or f(learning_rate) giving an Optax optimiser",
    )
    optimizer_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "keyword arguments for the optimiser"
    )
    lstm_hidden_size: int = setting(256, checks.count(), "width of the LSTM or GRU")
    n_lstm_layers: int = setting(1, checks.count(), "stacked recurrent layers")
    shared_lstm: bool = setting(False, checks.flag, "the critic reads the actor's memory")
    enable_critic_lstm: bool = setting(True, checks.flag, "the critic has a memory of its own")

    def validate(self) -> None:
        if self.shared_lstm and self.enable_critic_lstm:
            raise SettingError("shared_lstm=True needs enable_critic_lstm=False.")
        separate_cores = self.enable_critic_lstm or not self.shared_lstm
        if not self.share_features_extractor and (self.shared_layers or not separate_cores):
            raise SettingError("Shared layers and shared_lstm need share_features_extractor=True.")

    @property
    def shared_layers(self) -> tuple[int, ...]:
        """Widths of the layers that actor and critic have in common."""
        return self.net_arch["shared"] if self.net_arch else ()

    def refuse_unused(self, policy: str, *, use_sde: bool) -> None:
        """Refuse keys that this policy would ignore."""
        for name in self.changed():
            if name in _RECURRENT and POLICIES[policy].core is None:
                raise SettingError(f"{name} needs a recurrent policy, such as MlpLstmPolicy.")
            if name in _STATE_DEPENDENT and not use_sde:
                raise SettingError(f"{name} needs use_sde=True.")
