"""Training an ordinary agent on a level."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import spaces

from rollwright import registry
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import make_agent
from rollwright.agents.keywords import refuse_unknown
from rollwright.agents.regime import Regime
from rollwright.callbacks.stopping import StopAtStep
from rollwright.errors import SettingError
from rollwright.learners import DQN, PPO, Learner, Rainbow, RecurrentPPO, ReplayLearner
from rollwright.maths.layout import Spaces
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings
from rollwright.settings.plain import missing_code, to_plain
from rollwright.settings.skills import EvolutionSettings, Lesson
from rollwright.skills.learning.attention import ObjectAttention
from rollwright.skills.learning.evolution import CMAES
from rollwright.skills.learning.trials import Game
from rollwright.skills.options.aims import Aim, Contact, Place, Task
from rollwright.skills.options.course import Course
from rollwright.training.frozen import Player

_FRAMES_AN_UPDATE, _FRAMES_A_ROLLOUT = 4, 512  # of Q-learning, and of PPO
_Q_LEARNING = {"learning_rate": "lin_2e-3", "batch_size": 64, "target_update_interval": 200}
_ATTENTION = {"features_extractor_class": ObjectAttention}


def _learner_for(lesson: Lesson, course: Course) -> Any:
    """By default DQN for options, and PPO for the task or for choosing a parameter."""
    if lesson.learner != "auto":
        return lesson.learner
    is_discrete = isinstance(course.controls.space, spaces.Discrete)
    return "dqn" if is_discrete and not isinstance(course.aim, Task) else "ppo"


def require_sense(lesson: Lesson, usual: str) -> None:
    """Refuse at once what would only fail after earlier stages, where actions are Discrete."""
    _require_code(lesson)
    learner = usual if lesson.learner == "auto" else lesson.learner
    if learner == "cmaes":
        EvolutionSettings(**lesson.learner_kwargs)
        return
    kind = registry.learner_class(learner)
    if "action_noise" in kind.defaults():
        name = registry.name_of(kind) or kind.__name__
        raise SettingError(
            f"{name} needs Box actions, so it can only choose an option's parameter."
        )
    refuse_unknown(kind.__name__, lesson.learner_kwargs, [kind, AgentSettings])
    own, others = kind.taken_from(lesson.learner_kwargs)
    AgentSettings(**others)
    for key, value in own.items():
        kind.check_field(key, value)


def _require_code(lesson: Lesson) -> None:
    if missing := ", ".join(missing_code(lesson)):
        raise SettingError(
            f"A chain holds no code. To learn more, give load() the options= or task= that had: "
            f"{missing}."
        )


def trained(game: Game, course: Course, lesson: Lesson, frames: int, seed: int) -> Any:
    """An agent that has taken at most these frames."""
    _require_code(lesson)
    learner, lengths = _learner_for(lesson, course), lesson.rollout_frames
    if learner == "cmaes":
        settings: dict[str, Any] = {"seed": seed} | ({"rollout_frames": lengths} if lengths else {})
        agent: Any = CMAES(game.levels(course), **settings | lesson.learner_kwargs).learn(frames)
    else:

        def level(horizon: int) -> Any:
            return game.levels(Course(course.scene, course.aim, course.controls, horizon))

        settings = _usual(registry.learner_class(learner), course.aim, frames, game.n_envs)
        settings |= learner.changed() if isinstance(learner, Learner) else {}
        settings = _with_encoder(lesson, {"seed": seed} | settings | lesson.learner_kwargs)
        agent = make_agent(learner, level((*lengths, 0)[0]), **settings)
        _learn(agent, frames, lengths[1:], level, closes=game.can_copy)
    if game.can_copy:
        agent.close()
    return agent


def _usual(kind: type[Learner], aim: Aim, frames: int, n_envs: int) -> dict[str, Any]:
    """The settings that suit a short stage. A variant of DQN or PPO gets those of its baseline."""
    settings: dict[str, Any] = {"gamma": aim.discount, "n_envs": n_envs}
    if issubclass(kind, DQN):
        settings |= _Q_LEARNING | {"buffer_size": frames, "train_freq": _FRAMES_AN_UPDATE // n_envs}
        settings["learning_starts"] = min(frames // 5, 400)
        settings["gradient_steps"] = 4 if isinstance(aim, Contact) else 2
        if not issubclass(kind, Rainbow):
            settings |= {"double": True, "exploration_fraction": 0.2}
    if issubclass(kind, PPO) and not issubclass(kind, RecurrentPPO):
        settings |= {"n_steps": _FRAMES_A_ROLLOUT // n_envs, "batch_size": 128}
        # For the task, varied choices reach the parts of a game that it has yet to see.
        settings |= {
            "learning_rate": "lin_1e-3",
            "ent_coef": 0.1 if isinstance(aim, Task) else 0.01,
        }
    has_rows = issubclass(kind, ReplayLearner) and not kind.learns_from_trajectories
    if has_rows and isinstance(aim, Place):
        settings |= {"replay": "hindsight", "n_steps": 1}
    return settings


def _with_encoder(lesson: Lesson, settings: dict[str, Any]) -> dict[str, Any]:
    if lesson.encoder != "attention":
        return settings
    own = settings.get("policy_kwargs") or {}
    own = own.changed() if isinstance(own, Settings) else own
    if own.get("features_extractor_class") not in (None, ObjectAttention):
        raise SettingError('Give one of encoder="attention" and features_extractor_class.')
    return settings | {"policy_kwargs": {**own, **_ATTENTION}}


def own_code(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What `load` needs again for a saved agent, of the code that a lesson can choose."""
    saved = manifest.get("learner", {}).get("policy_kwargs", {})
    attends = to_plain(_ATTENTION, {}).items() <= saved.items()
    return {"policy_kwargs": _ATTENTION} if attends else {}


def _learn(
    agent: Any, frames: int, later: tuple[int, ...], level: Callable[[int], Any], *, closes: bool
) -> None:
    """One run of whole rollouts, which moves to a level with each `later` horizon in turn."""
    rollout = agent.rollout_length * agent.n_envs
    if frames < rollout:
        raise SettingError(f"A stage of {frames:,} frames is less than a rollout of {rollout:,}.")
    total = frames // rollout * rollout
    ends = [total * (part + 1) // (len(later) + 1) for part in range(len(later) + 1)]
    agent.learn(total, StopAtStep(ends[0]) if later else None, log_interval=None)
    for horizon, end in zip(later, ends[1:], strict=True):
        if closes:
            agent.close()
        agent.set_env(level(horizon))
        agent.resume(StopAtStep(end) if end < total else [])


def require_fit(agent: Any, course: Course) -> None:
    """Refuse an agent that was not made for this level, or that a chain could not save."""
    if not isinstance(agent, CMAES | Agent) or isinstance(agent, Regime):
        raise SettingError(f"agent must be a rollwright agent, and no regime; got {agent!r:.60}.")
    agent.spaces.require(Spaces.of(course.observation_space(), course.controls.space), "level")


def player_of(agent: Any, *, samples: bool) -> Player:
    """Its policy, frozen."""
    if isinstance(agent, CMAES):
        return agent.player(samples=samples)
    return agent.freeze(deterministic=not samples)
