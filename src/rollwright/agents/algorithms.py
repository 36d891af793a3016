"""Agents by name: SB3's constructors, and making or opening any agent that is registered."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from rollwright import registry
from rollwright.agents import loading, overrides
from rollwright.agents.agent import Agent
from rollwright.agents.keywords import build_learner, setting_groups
from rollwright.errors import SettingError, StorageError, unknown
from rollwright.replay.hindsight import Hindsight
from rollwright.settings.declaration import Settings
from rollwright.storage.checkpoint import Checkpoint, Target, interpreting
from rollwright.training.callbacks import NEVER, PeriodicCallback

_CLASSES: dict[str, type["NamedAgent"]] = {}


class NamedAgent(Agent):
    """SB3's constructor, `(policy, env, **settings)`, for a registered learner.

    Subclass it, and set `algorithm` to the learner's name.
    """

    algorithm: ClassVar[str]

    def __init__(self, policy: str | type | None, env: Any, *unnamed: Any, **settings: Any) -> None:
        if unnamed:
            raise SettingError("Give every argument after policy and env by its name.")
        learner, rest = build_learner(type(self).__name__, self.algorithm, policy, settings)
        super().__init__(learner, env, **rest)

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):
            if not isinstance(cls.algorithm, str):
                raise SettingError(f"{cls.__name__}.algorithm must be a name from rw.register.")
            cls.algorithm = registry.canonical(cls.algorithm)
            if cls.algorithm not in registry.algorithms():
                raise SettingError(unknown("learner", cls.algorithm, registry.algorithms()))
            if repr(_CLASSES.get(cls.algorithm, cls)) == repr(cls):  # a cell may be run again
                _CLASSES[cls.algorithm] = cls
        super().__init_subclass__()

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        if cls.algorithm is None:
            return super()._groups()
        return setting_groups(registry.learner_class(cls.algorithm))


def make_agent(algorithm: Any, env: Any, **settings: Any) -> Agent:
    """Make the agent or the regime for an algorithm, however that is given.

    Args:
        algorithm: A registered name, such as "sac" or "selfplay"; a subclass of `rw.Learner` or
            an instance of one; or a class such as `rw.SAC`.
        env: What that agent's constructor takes.
        **settings: Those of the learner, `policy` among them, of the agent and of any regime.
    """
    if isinstance(algorithm, type) and issubclass(algorithm, Agent) and algorithm is not Agent:
        kind: Any = algorithm
    elif isinstance(algorithm, str):
        kind = agent_class(algorithm)
    else:
        name = registry.name_of(registry.learner_class(algorithm))
        kind = agent_class(name) if name and isinstance(algorithm, type) else Agent
    policy = settings.pop("policy", None)
    if kind is not Agent:
        return kind(policy, env, **settings)
    who = registry.learner_class(algorithm).__name__
    learner, rest = build_learner(who, algorithm, policy, settings)
    return Agent(learner, env, **rest)


def agent_class(name: str) -> type[Agent]:
    """The class of the agents with this registered name: `rw.Agent`, unless it has its own."""
    if registry.is_regime(name):
        return registry.regime_class(name)
    if registry.canonical(name) not in registry.algorithms():
        raise SettingError(unknown("algorithm", name, registry.names()))
    return _CLASSES.get(registry.canonical(name), Agent)


def load(path: Target, env: Any = None, **settings: Any) -> Agent | Any:
    """Open the checkpoint of any agent, regime or chain, or SB3's zip. No code in it ever runs.

    Checkpoints hold no code, so a custom encoder must be passed again, and so must a `learner=`
    of your own, unless `rw.register` has named it. A custom objective, loss or reward is needed
    only to train on. The error names what is missing.

    Args:
        path: A file's name, with or without `.zip`; or an open binary file.
        env: Where to go on. An environment that was given by id is rebuilt when it is needed.
        **settings: These replace the saved ones, as do those in SB3's `custom_objects=`.
            `with_replay=False` leaves any replay in the file.

    Returns:
        An instance of the class that was saved: an `Agent`, unless it is from `rw.skills`.
    """
    with loading.opened(path) as saved:
        return from_checkpoint(saved, path, env, settings)


def from_checkpoint(saved: Checkpoint, path: Target, env: Any, settings: Mapping[str, Any]) -> Any:
    """`load`, for a checkpoint that is open already, or that lies within another."""
    settings = overrides.flattened(settings)
    with interpreting(path):
        name = saved.manifest.get("algorithm")
        if name not in (None, *registry.MODELS, *registry.names()):
            raise StorageError(
                f"{path} holds a {name} agent. Upgrade rollwright to open it; or if it is your "
                "own, register it first."
            )
    if name in registry.MODELS:
        settings.pop("with_replay", None)  # these keep no replay
        return pkgutil.resolve_name(registry.MODELS[name]).from_checkpoint(
            saved, path, env, settings
        )
    kind = Agent if name is None else agent_class(name)
    if name in registry.algorithms() and settings.get("learner") is not None:
        is_own = registry.name_of(registry.learner_class(settings["learner"])) == name
        kind = kind if is_own else Agent
    return kind.from_checkpoint(saved, path, env, settings)


class PPO(NamedAgent):
    """Proximal policy optimisation (Schulman et al. 2017), with any surrogate `objective`.

    It takes any space, and action masks. A policy such as `MlpLstmPolicy` gives it a memory.
    """

    algorithm = "ppo"


class MaskablePPO(PPO):
    """`PPO`, which finds an environment's action masks by itself, under sb3-contrib's name.

    Unlike `PPO`, it refuses to learn in an environment that has none.
    """

    def learn(self, *args: Any, use_masking: bool | None = None, **kwargs: Any) -> Self:
        """`Agent.learn`. `use_masking` sets `action_masks`, from now on."""
        if use_masking not in (None, self.action_masks):
            with self._turns.taken():
                self._engine.settings = self._engine.settings.replace(action_masks=use_masking)
                self.use_envs(self.require_envs())
        return super().learn(*args, **kwargs)

    def _regime_callback(self) -> PeriodicCallback | None:
        return _RequireMasks() if self.action_masks and not self.inputs.masks else None


class _RequireMasks(PeriodicCallback):
    """Masks may come in an `info`, so only a step can tell."""

    def due_in(self) -> int:
        return NEVER if self.model.inputs.masks else 1

    def on_step(self) -> bool:
        if self.model.inputs.masks is False:
            raise SettingError(
                "This environment gives no action masks. Give it a method action_masks(), or wrap "
                "it in ActionMasker; or else pass use_masking=False to learn()."
            )
        return True


class RecurrentPPO(NamedAgent):
    """`PPO` for recurrent policies, with sb3-contrib's defaults."""

    algorithm = "ppo_lstm"


class A2C(NamedAgent):
    """Advantage actor-critic (Mnih et al. 2016), for the spaces and policies that `PPO` takes."""

    algorithm = "a2c"


class DQN(NamedAgent):
    """Deep Q-learning (Mnih et al. 2015), with each of Rainbow's improvements as a switch."""

    algorithm = "dqn"


class Rainbow(DQN):
    """`DQN` with every switch on, and three-step returns (Hessel et al. 2018)."""

    algorithm = "rainbow"


class SAC(NamedAgent):
    """Soft actor-critic (Haarnoja et al. 2018), for bounded Box actions or Discrete ones."""

    algorithm = "sac"


class TD3(NamedAgent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded Box actions."""

    algorithm = "td3"


class DDPG(NamedAgent):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), for bounded Box actions."""

    algorithm = "ddpg"


class RiskSAC(NamedAgent):
    """SAC that maximises the CVaR of returns, less `cmv_beta` times their chaotic variance."""

    algorithm = "risk_sac"


class OffPAC(NamedAgent):
    """Off-policy actor-critic on trajectories, with Retrace and a choice of `policy_loss`."""

    algorithm = "offpac"


class TQC(NamedAgent):
    """Truncated quantile critics (Kuznetsov et al. 2020), for bounded Box actions."""

    algorithm = "tqc"


class CrossQ(NamedAgent):
    """SAC with batch renormalisation and no target networks (Bhatt et al. 2024)."""

    algorithm = "crossq"


class QRDQN(NamedAgent):
    """Quantile regression DQN (Dabney et al. 2018), for Discrete actions."""

    algorithm = "qrdqn"


class TRPO(NamedAgent):
    """Trust region policy optimisation (Schulman et al. 2015), for any space, and action masks."""

    algorithm = "trpo"


class ARS(NamedAgent):
    """Augmented random search (Mania, Guy and Recht 2018), for Box or Discrete actions.

    Its policy is `MlpPolicy` or `LinearPolicy`. Its environments share out the candidates.
    """

    algorithm = "ars"


class _OfflineAgent(NamedAgent):
    def __init__(
        self, policy: str | type | None, env: Any, demonstrations: Any = None, **settings: Any
    ) -> None:
        super().__init__(policy, env, demonstrations=demonstrations, **settings)


class AWAC(_OfflineAgent):
    """Advantage-weighted actor-critic (Nair et al. 2020): cloning, offline, then online learning.

    `demonstrations` is anything that `rw.replay.Buffer.extend` takes. The first two phases run
    once, at the start of the first `learn`; `learn(0)` runs them alone.
    """

    algorithm = "awac"


class IQL(_OfflineAgent):
    """Implicit Q-learning (Kostrikov, Nair and Levine 2022), for bounded Box actions.

    It takes `demonstrations` as `AWAC` does. `learn(0)` learns from those alone.
    """

    algorithm = "iql"


class BC(_OfflineAgent):
    """Behaviour cloning, for any space, and action masks.

    It takes `demonstrations` as `AWAC` does, and `learn(0)` clones them.
    """

    algorithm = "bc"


HerReplayBuffer = Hindsight
"""For SB3's `replay_buffer_class=HerReplayBuffer`."""
