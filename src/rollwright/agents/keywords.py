"""Why an agent takes no argument of some name: a misspelling, or a feature of other agents."""

from collections.abc import Collection, Iterable, Sequence

from rollwright import registry
from rollwright.errors import SettingError, unknown
from rollwright.settings.declaration import Settings
from rollwright.settings.off_policy import ReplayClassSettings, ReplaySettings

_OF_REPLAY = {*ReplaySettings.defaults(), *ReplayClassSettings.defaults(), "prioritized", "mer"}
_NO_REPLAY = "it learns from its latest rollout alone"
_REASONS = {
    "objective": "it has no probability ratio to hold in a trust region",
    "use_sde": "it does not learn a Gaussian's spread from its own exploration",
    "action_noise": "it explores by drawing its actions at random",
    "prioritized": 'it has that under replay="prioritized"',
}


def refuse_unknown(who: str, names: Iterable[str], groups: Sequence[type[Settings]]) -> None:
    """Refuse a keyword that is in none of the groups that the agent called `who` takes."""
    known = [name for group in groups for name in group.defaults()]
    for name in names:
        if name not in known:
            raise SettingError(_elsewhere(who, name, known) or unknown("argument", name, known))


def refuse_learners_own(learner: Settings, names: Iterable[str]) -> None:
    """Refuse a keyword of `rw.Agent` that is a matter for the user's learner."""
    who = type(learner).__name__
    for name in names:
        if name in learner.defaults():
            raise SettingError(f"{name} is a setting of the learner: write {who}({name}=...).")
        if name in _OF_REPLAY and not isinstance(learner, ReplaySettings):
            raise SettingError(f"{who} takes no {name}: {_NO_REPLAY}. Subclass rw.ReplayLearner.")
        if _takers(name):
            raise SettingError(
                f"rw.Agent takes no {name}: networks, losses and exploration are for the learner "
                f"to write. Declare it as an attribute of {who}, and use it there."
            )


def _elsewhere(who: str, name: str, known: Collection[str]) -> str | None:
    takers = _takers("replay" if name in ReplayClassSettings.defaults() else name)
    if not takers:
        return None
    reason = _REASONS.get(name)
    if name in _OF_REPLAY and "replay" not in known:
        reason = _NO_REPLAY
    return f"{who} takes no {name}{f': {reason}' if reason else ''}. That is for {takers}."


def _takers(name: str) -> str:
    groups = (
        g for g in map(registry.settings_class, registry.algorithms()) if name in g.defaults()
    )
    return ", ".join(group.__name__.removesuffix("Settings") for group in groups)
