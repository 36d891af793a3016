"""Multi-agent PPO (Yu et al. 2022): players that all learn, each from its own steps."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.agents.policy import batch_shape, completed
from rollwright.agents.regime import Regime
from rollwright.envs.base import EnvBatch
from rollwright.envs.games.opening import joined
from rollwright.envs.games.parallel import is_pettingzoo
from rollwright.envs.games.team import TeamGame, TeamParallelEnv
from rollwright.envs.opening import EnvSpec, open_envs
from rollwright.envs.values import read_mask
from rollwright.errors import EnvError, SettingError, SpaceError, spell_checked, unknown
from rollwright.learners.base import Learner
from rollwright.learners.ppo import PPO
from rollwright.maths.layout import Spaces
from rollwright.settings.agent import AgentSettings
from rollwright.settings.regimes import MAPPOSettings
from rollwright.storage.checkpoint import Checkpoint
from rollwright.team import STATUS, Team, team_of

_FIXED = {"central_critic", "groups", "player_ids"}


class MAPPO(Regime):
    """Train every player of a game with PPO. Those with equal spaces share their weights.

    A step of the game counts as one timestep, and `batch_size` counts players' steps. The return
    of an episode is the sum of all the players'. It also takes the settings of its `learner`.

    Args:
        policy: Such as "MlpPolicy".
        game: A `rw.envs.CompiledGame`, a JaxMARL environment or a PettingZoo parallel game; or its
            id, or its factory.
    """

    algorithm = "mappo"
    settings_class = MAPPOSettings
    regime_settings: MAPPOSettings

    def __init__(self, policy: str | None, game: Any, **settings: Any) -> None:
        self._recorded = AgentSettings.check_field("record_info", settings.get("record_info", ()))
        super().__init__(policy, game, **settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise SettingError(f"The networks are made for {name}={getattr(self, name)!r}.")
        super().__setattr__(name, value)

    def require_learner(self, learner: Learner) -> None:
        if not isinstance(learner, PPO):
            raise SettingError(
                "MAPPO needs PPO's learner or a subclass of it, which leaves absent players out "
                f"of its losses, but got {type(learner).__name__}."
            )

    @property
    def _team(self) -> Team:
        return self.observation_space.team

    @functools.cached_property
    def _of_players(self) -> dict[str, Spaces]:
        seen, actions = self.observation_space, self.action_space
        return {player: Spaces.of(seen[player], actions[player]) for player in self._team.players}

    @property
    def members(self) -> dict[str, tuple[str, ...]]:
        """The players of each group, by the name that it has in the log and in `networks`."""
        return dict(self._team.groups)

    # Environments

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        if is_pettingzoo(source.env) and (n_envs or 1) == 1 and backend != "subprocess":
            alone = TeamParallelEnv(source.env, self.regime_settings, self._recorded)
            return open_envs(alone, n_envs, backend, source.env_kwargs)
        return open_envs(self._as_team(source, None), n_envs, backend)

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        return EnvSpec(self._as_team(self.source_for(env, env_kwargs), render_mode), {})

    def _as_team(self, source: EnvSpec, render_mode: str | None) -> Any:
        if team_of(getattr(source.env, "observation_space", None)):  # from `get_env()`
            if source.env_kwargs:
                raise SettingError("env_kwargs needs the id of a game, or a factory.")
            return source.env
        compiled = functools.partial(TeamGame, settings=self.regime_settings)
        parallel = functools.partial(
            TeamParallelEnv, settings=self.regime_settings, recorded=self._recorded
        )
        return joined(source.env, source.env_kwargs, render_mode, compiled, parallel)

    def restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        self._recorded = self.get_settings().record_info
        before = saved.manifest["regime"]["settings"]
        for name in given.keys() & _FIXED:
            if self.settings_class.check_field(name, before[name]) != getattr(self, name):
                raise SettingError(f"The networks are made for {name}={before[name]!r}.")

    # Acting

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """An action for each player that has an observation, as PettingZoo's `step` takes them.

        Args:
            observation: A dictionary by player, of one observation each or of batches.
            state: What the last call returned, or None for blank memories.
            episode_start: Whether the game has just begun, which clears the memories.
            deterministic: Take the likeliest actions.
            action_masks: A dictionary by player, unless the observations hold an `action_mask`.
        """
        if not isinstance(observation, Mapping):
            listing = ", ".join(self._team.players)
            raise SpaceError(f"Cannot predict: it takes a dictionary by player: {listing}.")
        if STATUS in observation:  # from `get_env()`
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        asked = {str(player): player for player in observation if player != "world_state"}
        for name in asked.keys() - {*self._team.players}:
            raise SpaceError(unknown("player", name, self._team.players))
        if not asked:
            return {}, state
        try:
            seen, masks = self._of_team({n: observation[asked[n]] for n in asked}, action_masks)
        except (SpaceError, EnvError) as error:
            raise SpaceError(f"Cannot predict: {getattr(error, 'problem', error)}.") from None
        actions, state = super().predict(seen, state, episode_start, deterministic, masks)
        return {player: actions[name] for name, player in asked.items()}, state

    def _of_team(self, views: Mapping[str, Any], masks: Any) -> tuple[Any, Any]:
        """The team's observation and mask, with stand-ins for the players that are absent."""
        players, each, hidden = self._team.players, self._of_players, self.get_learner().critic_only
        first = next(iter(views))
        batch = batch_shape(each[first].observation, views[first], hidden)
        layout = self.spaces.observation
        seen = layout.join(leaf.stand_in(batch) for leaf in layout.leaves)
        seen |= {p: completed(each[p].observation, views[p], hidden) for p in views}
        absent = np.array([player not in views for player in players], np.float32)
        seen[STATUS]["absent"] = np.broadcast_to(absent, (*batch, len(players)))
        if masks is None:
            held = (p for p, view in views.items() if isinstance(view, Mapping))
            masks = {p: views[p]["action_mask"] for p in held if "action_mask" in views[p]}
            masks = masks if self.get_settings().action_masks else {}
        elif not isinstance(masks, Mapping):
            raise SpaceError("action_masks must be a dictionary by player")
        if not (masks := {str(player): mask for player, mask in masks.items()}):
            return seen, None
        for name in masks.keys() - {*players}:
            raise SpaceError(unknown("player", name, players).rstrip("."))
        parts = [
            read_mask(actions, masks[p], batch)
            if p in masks and p in views
            else np.ones((*batch, sum(actions.options)), bool)
            for p, (_, actions) in each.items()
        ]
        return seen, np.concatenate([mask | ~mask.any(-1, keepdims=True) for mask in parts], -1)
