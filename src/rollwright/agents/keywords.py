"""From an agent's flat keywords to its learner and its settings, and why a keyword is refused."""

import contextlib
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollwright import registry
from rollwright.agents.sb3_attributes import NEVER_CALLED, OF_AGENT, OWN_POLICY
from rollwright.envs.host.seeding import later_seed
from rollwright.errors import SettingError, unknown
from rollwright.learners.base import Learner, ReplayLearner
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings, declared
from rollwright.settings.off_policy import ReplayClassSettings, ReplaySettings

_OF_REPLAY = {*ReplaySettings.defaults(), *ReplayClassSettings.defaults(), "prioritized", "mer"}
_NO_REPLAY = "it learns from its latest rollout alone"
_REASONS = {
    "objective": "it has no probability ratio to hold in a trust region",
    "use_sde": "it does not learn a Gaussian's spread from its own exploration",
    "action_noise": "it explores by drawing its actions at random",
    "prioritized": 'it has that under replay="prioritized"',
}
_ONLY_AS_IN_SB3 = {
    "rollout_buffer_class": (None, OF_AGENT["rollout_buffer"]),
    "rollout_buffer_kwargs": (None, OF_AGENT["rollout_buffer"]),
    "_init_setup_model": (True, "To fill an agent from a file, use load()."),
}
"""SB3's keywords that are taken with their default alone, and what to use in place of another."""
_OPTIONS_ONLY_AS_IN_SB3 = {
    "squash_output": (False, "Actions are clipped to their bounds. SAC squashes them."),
    "lstm_kwargs": (None, "Choose the memory with lstm_hidden_size and n_lstm_layers."),
}
"""The same within `policy_kwargs`."""
_POLICIES = {
    "ActorCriticPolicy": "MlpPolicy",
    "ActorCriticCnnPolicy": "CnnPolicy",
    "MultiInputActorCriticPolicy": "MultiInputPolicy",
    "RecurrentActorCriticPolicy": "MlpLstmPolicy",
    "RecurrentActorCriticCnnPolicy": "CnnLstmPolicy",
    "RecurrentMultiInputActorCriticPolicy": "MultiInputLstmPolicy",
    **dict.fromkeys(("DQNPolicy", "SACPolicy", "TD3Policy", "ARSPolicy"), "MlpPolicy"),
    **dict.fromkeys(("QRDQNPolicy", "TQCPolicy", "CrossQPolicy"), "MlpPolicy"),
    "ARSLinearPolicy": "LinearPolicy",
}


def setting_groups(kind: type[Learner]) -> list[type[Settings]]:
    """Whose fields are the keywords of an agent with a learner of this class."""
    return [
        kind,
        AgentSettings,
        *([ReplayClassSettings] if issubclass(kind, ReplayLearner) else []),
    ]


def build_learner(
    who: str,
    algorithm: Any,
    policy: str | type | None,
    settings: Mapping[str, Any],
    others: Sequence[type[Settings]] = (),
) -> tuple[Learner, dict[str, Any]]:
    """A learner from its name, class or an instance, and the keywords that are left for the agent.

    An unknown keyword is refused as one of `who`, which also takes those of the `others`.
    """
    kind = registry.learner_class(algorithm)
    if policy is not None and "policy" not in kind.defaults():
        raise SettingError(
            f"{kind.__name__} builds its own networks, so policy must be None, got {policy!r:.60}."
        )
    settings = {**settings} if policy is None else {"policy": _name_of(policy), **settings}
    settings = _without_defaults(settings, _ONLY_AS_IN_SB3)
    if isinstance(options := settings.get("policy_kwargs"), Mapping) and policy is not None:
        taken = {each.name for each in declared(kind)}
        only = _OPTIONS_ONLY_AS_IN_SB3.items()
        absent = {name: each for name, each in only if f'policy_kwargs["{name}"]' not in taken}
        settings["policy_kwargs"] = _without_defaults(options, absent)
    refuse_unknown(who, settings, [*others, *setting_groups(kind)])
    if issubclass(kind, ReplayLearner):
        as_in_sb3, settings = ReplayClassSettings.taken_from(settings)
        if (part := ReplayClassSettings(**as_in_sb3).as_part()) is not None:
            if settings.get("replay") is not None:
                raise SettingError("Give one of replay and replay_buffer_class.")
            settings["replay"] = part
    own, rest = split_settings(kind, settings)
    if not isinstance(algorithm, Learner):
        return kind(**own), rest
    return algorithm.replace(**own) if own else algorithm, rest


def _without_defaults(given: Mapping[str, Any], only: Mapping[str, Any]) -> dict[str, Any]:
    for name, (default, advice) in only.items():
        if name in given and bool(given[name]) != bool(default):
            raise SettingError(f"{name} can only be {default}. {advice}")
    return {name: value for name, value in given.items() if name not in only}


def _name_of(policy: Any) -> Any:
    """That of a policy which is given as one of SB3's classes, or of our stand-ins for those."""
    if not isinstance(policy, type):
        return policy
    package = policy.__module__.partition(".")[0]
    if package not in (
        "stable_baselines3",
        "sb3_contrib",
        "rollwright",
    ):
        raise SettingError(f"{policy.__name__} cannot be the policy. {OWN_POLICY}")
    name = policy.__name__.removeprefix("Maskable")
    return _POLICIES.get(name, name)


def split_settings(
    learner_class: type[Learner], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort keywords into the learner's and the agent's."""
    groups = (learner_class.defaults(), AgentSettings.defaults())
    for name in settings:
        if not any(name in group for group in groups):
            raise SettingError(unknown("argument", name, groups[0] | groups[1]))
        if all(name in group for group in groups):
            raise SettingError(
                f"{name} is a setting of every agent, and of {learner_class.__name__} too, so this "
                "keyword could mean either. Give the learner's another name."
            )
    learner, agent = ({k: v for k, v in settings.items() if k in group} for group in groups)
    return learner, agent


def seed_for(settings: AgentSettings) -> int:
    """The seed that was given, or else a random one."""
    seed = later_seed() if settings.seed is None else settings.seed
    return np.random.SeedSequence().generate_state(1).item() if seed is None else seed


def refuse_unknown(who: str, names: Iterable[str], groups: Sequence[type[Settings]]) -> None:
    """Refuse a keyword that is in none of the groups that the agent called `who` takes."""
    known = [name for group in groups for name in group.defaults()]
    for name in names:
        if name not in known:
            for group in groups:
                group.refuse_lacking(name)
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


def refuse_unread(who: str, name: str, kind: type[Learner]) -> None:
    """Refuse an attribute of an agent that looks as if it would change training, but would not."""
    if name in NEVER_CALLED:
        raise SettingError(f"Unlike in SB3, learn never calls {who}.{name}. {NEVER_CALLED[name]}")
    is_common = name.startswith("_") or hasattr(Learner, name)  # any class might have these names
    if not is_common and inspect.isfunction(getattr(kind, name, None)):
        raise SettingError(
            f"Training would never call {who}.{name}, which is a method of the learner, "
            f"{kind.__name__}. Override it in a subclass of that class, as in "
            "rw.Agent(MyLearner(), env). Shipped learners are in rw.learners."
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
    takers = []
    for algorithm in registry.algorithms():
        with contextlib.suppress(SettingError):  # a name that cannot be imported is another fault
            if name in (group := registry.settings_class(algorithm)).defaults():
                takers.append(group.__name__.removesuffix("Settings"))
    return ", ".join(takers)
