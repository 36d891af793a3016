"""The names of algorithms and regimes, for the command line, configs, sweeps and checkpoints.

Importing this imports no JAX: a class that is registered as "module:object" loads on first use.
Only `register` takes such text, so no name in a file can cause an import.
"""

import contextlib
import pkgutil
import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from rollwright.errors import SettingError, unknown

if TYPE_CHECKING:
    from rollwright.learners.base import Learner
    from rollwright.settings.declaration import Settings

__all__ = ["names", "register", "register_regime"]

_LEARNER, _REGIME = "rollwright.learners.base:Learner", "rollwright.agents.regime:Regime"
_ALIASES = {"recurrentppo": "ppo_lstm"}

MODELS = {
    "chain": "rollwright.skills.chain:Chain",
    "cmaes": "rollwright.skills.learning.evolution:CMAES",
    "tracker": "rollwright.skills.vision.tracker:Tracker",
}
"""What `rw.load` opens besides agents, by the name in its checkpoint."""
IMPORTER = "rollwright.interop.sb3.importing"
"""The module that `rw.load` hands SB3's zips to."""
TRANSLATOR = "rollwright.interop.torch.translation"
"""The module that `build_encoder` hands a PyTorch features extractor to."""


class _Entry(NamedTuple):
    target: type | str
    settings: type | str | None
    base: str


_entries: dict[str, _Entry] = {}


def register(
    name: str, learner: "type[Learner] | str", *, settings: "type[Settings] | str | None" = None
) -> None:
    """Give a learner a name, for `rw.train`, configs, sweeps and a regime's `learner=`.

    Its checkpoints then open with `rw.load` alone, in any process that has registered it.

    Args:
        name: Such as "median_sac". Case, "_" and "-" make no difference when it is looked up.
        learner: A subclass of `rw.Learner`; or "module:object", to import it on first use.
        settings: The base class that declares its hyperparameters, if that imports no JAX. Then
            neither does `--help`.
    """
    _add(name, _Entry(learner, settings, _LEARNER))


def register_regime(name: str, regime: type | str, *, settings: "type[Settings] | str") -> None:
    """The same for a subclass of `rw.Regime`, whose `algorithm` is this name."""
    _add(name, _Entry(regime, settings, _REGIME))


def _add(name: str, entry: _Entry) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise SettingError(f'name must be a word such as "median_sac", got {name!r:.60}.')
    if not isinstance(entry.target, str):
        _checked(entry.target, entry.base)
    elif not re.fullmatch(r"[\w.]+:[\w.]+", entry.target):
        raise SettingError(f'Register a class, or "module:object"; got {entry.target!r:.60}.')
    if (known := canonical(name)) in MODELS:
        raise SettingError(f"The name {name!r} is taken by rw.skills. Choose another.")
    if known in _entries:  # a notebook's cell may be run again, which defines its class anew
        taken = _reference(_entries[known].target)
        if taken != _reference(entry.target):
            raise SettingError(f"The name {name!r} is taken by {taken}. Choose another.")
        name = known
    _entries[name] = entry


def _reference(target: type | str) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def algorithms() -> list[str]:
    """The names of the learners."""
    return [name for name, entry in _entries.items() if entry.base == _LEARNER]


def regimes() -> list[str]:
    """The names of the regimes."""
    return [name for name, entry in _entries.items() if entry.base == _REGIME]


def names() -> list[str]:
    """Those of the learners, and then of the regimes."""
    return [*algorithms(), *regimes()]


def canonical(name: str) -> str:
    """A name as files have it, however it was typed: `RiskSAC` is `risk_sac`."""
    spellings = {_folded(known): known for known in _entries} | _ALIASES
    return spellings.get(_folded(name), _folded(name))


def _folded(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "").replace("²", "2")


def is_regime(algorithm: object) -> bool:
    """Whether this is the name of a regime."""
    return isinstance(algorithm, str) and canonical(algorithm) in regimes()


def learner_class(learner: Any) -> "type[Learner]":
    """The class of a learner that is given by its name, its class, or an instance."""
    if not isinstance(learner, str):
        return _checked(learner if isinstance(learner, type) else type(learner), _LEARNER)
    if canonical(learner) not in algorithms():
        raise SettingError(unknown("learner", learner, algorithms()))
    return _class_of(learner)


def regime_class(name: str) -> Any:
    """The regime with this name."""
    if not is_regime(name):
        raise SettingError(unknown("regime", name, regimes()))
    return _class_of(name)


def settings_class(algorithm: Any) -> "type[Settings]":
    """The class that declares the hyperparameters of a learner, or of a regime's name."""
    if not isinstance(algorithm, str):
        return learner_class(algorithm)
    if (entry := _entries.get(canonical(algorithm))) is None:
        raise SettingError(unknown("algorithm", algorithm, names()))
    return _class_of(algorithm) if entry.settings is None else _imported(entry.settings)


def name_of(learner: "Learner | type[Learner]") -> str | None:
    """The name of exactly this class, which a subclass does not inherit; None if it has none."""
    kind = learner if isinstance(learner, type) else type(learner)
    for name, entry in _entries.items():
        if isinstance(entry.target, type) or entry.target.partition(":")[0] in sys.modules:
            with contextlib.suppress(SettingError):  # another name's fault is not this class's
                if _imported(entry.target) is kind:
                    return name
    return None


def _class_of(name: str) -> Any:
    entry = _entries[canonical(name)]
    return _checked(_imported(entry.target), entry.base)


def _imported(target: type | str) -> Any:
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError) as error:
        raise SettingError(f"Cannot import {target}, which was registered: {error}.") from error


def _checked(kind: Any, base: str) -> Any:
    if isinstance(kind, type) and issubclass(kind, _imported(base)):
        return kind
    hint = ""
    if isinstance(algorithm := getattr(kind, "algorithm", None), str) and algorithm in algorithms():
        hint = f" It is an agent: subclass rw.learners.{_class_of(algorithm).__name__} instead."
    name = getattr(kind, "__name__", None) or f"{kind!r:.60}"
    raise SettingError(f"{name} is not a subclass of rw.{base.partition(':')[2]}.{hint}")


def _shipped(name: str, module: str, kind: str) -> None:
    settings = f"rollwright.settings.{module}:{kind}Settings"
    register(name, f"rollwright.learners.{module}:{kind}", settings=settings)


def _shipped_regime(name: str, module: str, kind: str) -> None:
    settings = f"rollwright.settings.regimes:{kind}Settings"
    register_regime(name, f"rollwright.regimes.{module}:{kind}", settings=settings)


_shipped("ppo", "ppo", "PPO")
_shipped("a2c", "a2c", "A2C")
_shipped("ppo_lstm", "ppo", "RecurrentPPO")
_shipped("dqn", "dqn", "DQN")
_shipped("rainbow", "dqn", "Rainbow")
_shipped("sac", "sac", "SAC")
_shipped("td3", "td3", "TD3")
_shipped("ddpg", "td3", "DDPG")
_shipped("awac", "awac", "AWAC")
_shipped("risk_sac", "risk_sac", "RiskSAC")
_shipped("offpac", "offpac", "OffPAC")
_shipped("tqc", "tqc", "TQC")
_shipped("qrdqn", "qrdqn", "QRDQN")
_shipped("crossq", "crossq", "CrossQ")
_shipped("trpo", "trpo", "TRPO")
_shipped("ars", "ars", "ARS")
_shipped("bc", "bc", "BC")
_shipped("iql", "iql", "IQL")

_shipped_regime("selfplay", "self_play", "SelfPlay")
_shipped_regime("mappo", "mappo", "MAPPO")
_shipped_regime("rarl", "rarl", "RARL")
_shipped_regime("rl2", "rl2", "RL2")
_shipped_regime("reptile", "reptile", "Reptile")
