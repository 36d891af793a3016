"""The settings of the regimes. Each also takes those of its `learner`."""

from collections.abc import Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.checks import or_auto
from rollwright.settings.declaration import Check, Expected, Settings, redeclared, setting
from rollwright.settings.schedules import Linear, scheduled

_learner = checks.learner()


class RegimeSettings(Settings):
    """What every regime has."""

    learner: Any = setting("ppo", _learner, "what learns: a name, or a learner of your own")


def _opponent(value: Any) -> Any:
    if not (callable(value) or hasattr(value, "predict")):
        try:
            return checks.text(value)
        except Expected:
            raise Expected("a name, a checkpoint, an agent or a function") from None
    return value


def _period(least: int) -> Check:
    def check(value: Any) -> Any:
        if isinstance(value, float) and 0 < value < 1:
            return value
        try:
            return or_auto(checks.count(least))(value)
        except Expected:
            raise Expected(
                f'a whole number of at least {least}, a share of the run such as 0.1, or "auto"'
            ) from None

    return check


class SelfPlaySettings(RegimeSettings):
    """Self-play in a two-player game."""

    opponent: Any = setting(
        "champion", _opponent, "champion, latest, archive, random, scripted, or a checkpoint"
    )
    latest_share: float = setting(
        0.0, checks.number(0, 1), "with champion or archive: games against the latest copy instead"
    )
    swap_every: float | str = setting(
        "auto", _period(1), "steps between changes of opponent: a tenth of the run, up to 4,096"
    )
    match_every: float | str = setting(
        "auto", _period(0), "steps between matches: a tenth of the run, up to 100,000; 0 for none"
    )
    match_games: int = setting(100, checks.count(), "games against the champion in a match")
    promotion_score: float | str = setting(
        "auto",
        or_auto(checks.number()),
        "the mean score difference that makes a champion: two standard errors, up to 0.5",
    )
    archive_size: int = setting(50, checks.count(2), "how many champions are kept")
    match_horizon: int | None = setting(
        None, checks.optional(checks.count()), "cut a match's games after this many steps"
    )

    def validate(self) -> None:
        if self.opponent in ("champion", "archive") and not self.match_every:
            raise SettingError(f"opponent={self.opponent!r} needs matches: raise match_every.")
        if self.latest_share and self.opponent not in ("champion", "archive"):
            raise SettingError('latest_share needs opponent="champion" or "archive".')


def _disturbance(value: Any) -> Any:
    if not (value is None or isinstance(value, str | Mapping) or hasattr(value, "apply")):
        raise Expected("a name, {name: ..., ...}, or an object from rw.disturbances")
    return value


class RARLSettings(RegimeSettings):
    """Robust adversarial reinforcement learning."""

    disturbance: Any = setting(
        "auto", _disturbance, "action, force, {name: bodies, bodies: [torso]}, or null for none"
    )
    protagonist_updates: int = setting(1, checks.count(), "updates in each of its turns")
    adversary_updates: int = setting(1, checks.count(), "updates in each of its turns")
    undisturbed_share: float = setting(
        0.0, checks.number(0, 1), "the share of the protagonist's episodes with no disturbance"
    )
    adversary_learner: Any = setting("ppo", _learner, "what the adversary learns with")
    adversary_kwargs: dict[str, Any] = setting(
        None, checks.keywords, "settings of the adversary, where they differ"
    )


class RL2Settings(RegimeSettings):
    """Meta-learning in a recurrent policy's memory."""

    learner: Any = redeclared(RegimeSettings, "learner", "ppo_lstm")
    episodes_per_trial: int = setting(
        2, checks.compiled_count(), "episodes of one task that memory spans"
    )


class ReptileSettings(RegimeSettings):
    """Meta-learning of a starting point that adapts quickly."""

    learner: Any = redeclared(RegimeSettings, "learner", "td3")
    inner_steps: int | None = setting(
        1000, checks.optional(checks.count()), "steps on a task, unless its episodes end first"
    )
    inner_episodes: int | None = setting(
        None, checks.optional(checks.count()), "episodes on a task, unless its steps end first"
    )
    meta_batch_size: int = setting(1, checks.count(), "tasks whose changes are averaged")
    meta_learning_rate: Any = setting(
        Linear(0.5), scheduled(0), "ε, the share of that average that is taken, or a schedule"
    )

    def validate(self) -> None:
        if self.inner_steps is None and self.inner_episodes is None:
            raise SettingError("Give at least one of inner_steps and inner_episodes.")


def _groups(value: Any) -> Any:
    if not isinstance(value, Mapping):
        if not (isinstance(value, str) and value in ("spaces", "players")):
            raise Expected('"spaces", "players", or {name: [player, ...], ...}')
        return value
    for name, members in value.items():
        if not (isinstance(name, str) and isinstance(members, list | tuple) and members):
            raise Expected("a list of players for each name, as in {red: [red_0, red_1]}")
    return {name: [str(player) for player in members] for name, members in value.items()}


class MAPPOSettings(RegimeSettings):
    """PPO for every player of a game."""

    central_critic: bool = setting(
        True, checks.flag, "critics also read the game's state, or all observations; if not, IPPO"
    )
    groups: Any = setting(
        "spaces", _groups, "who shares weights: spaces (those with equal ones), players (nobody)"
    )
    player_ids: bool = setting(False, checks.flag, "tell each player its place in its group")
