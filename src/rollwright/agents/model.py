"""What an agent is apart from its environments: a policy, its counters and its settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.agents.prediction import Predictor
from rollwright.errors import SettingError, StorageError, spell_checked
from rollwright.settings import checks
from rollwright.settings.declaration import Settings, checked
from rollwright.settings.hyperparameters import is_adjustable
from rollwright.storage import checkpoint, sb3
from rollwright.storage.checkpoint import Arrays, Target
from rollwright.storage.trees import from_named, to_named
from rollwright.training.engine import Engine
from rollwright.training.logs.logger import Logger
from rollwright.training.threads import Turns, refuse_fork

_ADJUSTABLE = ("verbose", "tensorboard_log", "stats_window_size")


class Model:
    """Acts, and can be read. The rest of the library reaches its inside through `_engine`."""

    _unknown: frozenset[str] = frozenset()
    """Settings that SB3's file held only as pickles. They have stand-ins, which never train."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._predictor, self._turns = engine, Predictor(engine), Turns()

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Choose an action. This has random draws of its own, so it never changes training.

        Args:
            observation: One, as the environment gave it; or a batch, with one more leading axis.
            state: What the last call returned, or None for a blank memory.
            episode_start: Whether each observation is its episode's first, which clears memory.
            deterministic: Take the likeliest action, and don't explore.
            action_masks: For each observation, a flag for each option: whether it is legal. An
                agent that was trained under masks needs them.

        Returns:
            The action, or a batch of them; and the policy's memory, which is None if it has none.
        """
        refuse_fork()
        self._engine.inputs.require_masks(action_masks, "pass action_masks= to predict")
        return self._predictor(observation, state, episode_start, deterministic, action_masks)

    def get_parameters(self) -> Arrays:
        """Copies of the networks' arrays and the normaliser's, by name."""
        return to_named(self._engine.policy)

    @spell_checked
    def set_parameters(
        self, load_path_or_dict: Mapping[str, Any] | Target, exact_match: bool = True
    ) -> None:
        """Take on other parameters. If they do not fit, nothing changes.

        Args:
            load_path_or_dict: What `get_parameters` gave, or a checkpoint.
            exact_match: Refuse a dictionary that holds only some of the names.
        """
        engine, parameters = self._engine, _parameters_in(load_path_or_dict)
        if not checked("exact_match", exact_match, checks.flag):
            parameters = {**self.get_parameters(), **parameters}
        try:
            policy = from_named(engine.state.policy, parameters)
        except StorageError as error:
            raise SettingError(f"The parameters do not fit this agent. {error}") from None
        for name in (name for name, array in parameters.items() if not np.isfinite(array).all()):
            raise SettingError(f"The parameter {name!r} is not finite.")
        with self._turns.taken():
            engine.put(engine.state._replace(policy=policy))
            if engine.published is not None:
                engine.published = engine.state.policy

    @property
    def networks(self) -> Any:
        """The learner's networks. They take normalised observations."""
        return self._engine.program.networks(self._engine.policy)

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._engine.spaces.observation.space

    @property
    def action_space(self) -> Any:
        """The Gymnasium space of one environment."""
        return self._engine.spaces.action.space

    @property
    def device(self) -> Any:
        """The JAX device that holds the parameters."""
        return self._engine.device

    @property
    def num_timesteps(self) -> int:
        """Steps taken, summed over the environments."""
        return self._engine.run.num_timesteps

    @property
    def num_episodes(self) -> int:
        """Training episodes finished."""
        return self._engine.run.episodes

    @property
    def ep_info_buffer(self) -> Sequence[dict[str, float]]:
        """The latest `stats_window_size` episodes, with their return `r` and length `l`."""
        return self._engine.run.recent

    @property
    def logger(self) -> Logger:
        """Records values of your own in the log."""
        return self._engine.logger

    # Settings as attributes

    def _settings(self) -> list[Settings]:
        """None until there is an engine."""
        engine = vars(self).get("_engine")
        return [] if engine is None else [engine.learner, engine.settings]

    def _group_with(self, name: str) -> Settings | None:
        groups = [] if name.startswith("_") else self._settings()
        return next((group for group in groups if name in group.values()), None)

    def __getattr__(self, name: str) -> Any:
        if name in self._unknown:
            raise AttributeError(f"SB3's file held {name} only as a pickle.")
        if (group := self._group_with(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        value = getattr(group, name)
        return value.changed() if name == "policy_kwargs" and isinstance(value, Settings) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if (group := self._group_with(name)) is None:
            super().__setattr__(name, value)
            return
        engine = self._engine
        if group is engine.settings and name in _ADJUSTABLE:
            engine.settings = engine.settings.replace(**{name: value})
        elif group is engine.learner and (is_adjustable(group, name) or name == "replay"):
            with self._turns.taken():
                engine.use(engine.learner.adjusted(name, value))
                self._unknown -= {name}
                if engine.learning:
                    engine.tabulate()
        else:
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )

    def __dir__(self) -> list[str]:
        settings = {name for group in self._settings() for name in group.values()}
        return sorted(settings.union(super().__dir__()) - self._unknown)


def _parameters_in(source: Mapping[str, Any] | Target) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    saved = checkpoint.read(source)
    if saved.manifest.get("kind") == sb3.KIND:
        raise SettingError(f"{source} is SB3's. Open it with load().")
    return saved.parts.get("policy", {})
