"""Training an ordinary agent on a level."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import spaces

from rollwright.agents.algorithms import AGENTS, NamedAgent
from rollwright.agents.loading import split_settings
from rollwright.callbacks.stopping import StopAtStep
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.settings.agent import AgentSettings
from rollwright.settings.plain import to_plain
from rollwright.settings.skills import EvolutionSettings, Lesson
from rollwright.skills.learning.attention import ObjectAttention
from rollwright.skills.learning.evolution import CMAES
from rollwright.skills.learning.trials import Game
from rollwright.skills.options.aims import Aim, Contact, Place, Task
from rollwright.skills.options.course import Course
from rollwright.training.frozen import Frozen, Player

_FRAMES_AN_UPDATE, _FRAMES_A_ROLLOUT = 4, 512  # of Q-learning, and of PPO
_Q_LEARNING = {
    "learning_rate": "lin_2e-3",
    "batch_size": 64,
    "target_update_interval": 200,
}
_ATTENTION = {"features_extractor_class": ObjectAttention}
_USUAL: dict[str, dict[str, Any]] = {
    "dqn": {**_Q_LEARNING, "double": True, "exploration_fraction": 0.2},
    "rainbow": _Q_LEARNING,
    "ppo": {"batch_size": 128, "learning_rate": "lin_1e-3", "ent_coef": 0.01},
}


def _learner_for(lesson: Lesson, course: Course) -> str:
    """By default DQN for options, and PPO for the task or for choosing a parameter."""
    if lesson.learner != "auto":
        return lesson.learner
    is_discrete = isinstance(course.controls.space, spaces.Discrete)
    return "dqn" if is_discrete and not isinstance(course.aim, Task) else "ppo"


def require_sense(lesson: Lesson, usual: str) -> None:
    """Refuse at once what would only fail after earlier stages, where actions are Discrete."""
    name = usual if lesson.learner == "auto" else lesson.learner
    if name == "cmaes":
        EvolutionSettings(**lesson.learner_kwargs)
        return
    kind = AGENTS[name]._learner_class
    if "action_noise" in kind.defaults():
        raise SettingError(
            f"{name} needs Box actions, so it can only choose an option's parameter."
        )
    own, agents = split_settings(kind, lesson.learner_kwargs)
    AgentSettings(**agents)
    for key, value in own.items():
        kind.check_field(key, value)


def trained(game: Game, course: Course, lesson: Lesson, frames: int, seed: int) -> Any:
    """An agent that has taken at most these frames."""
    name, lengths = _learner_for(lesson, course), lesson.rollout_frames
    if name == "cmaes":
        settings: dict[str, Any] = {"seed": seed} | ({"rollout_frames": lengths} if lengths else {})
        agent: Any = CMAES(game.levels(course), **settings | lesson.learner_kwargs).learn(frames)
    else:

        def level(horizon: int) -> Any:
            return game.levels(Course(course.scene, course.aim, course.controls, horizon))

        settings = _settings(name, lesson, course.aim, frames, game.n_envs)
        policy = settings.pop("policy", "MultiInputLstmPolicy" if "lstm" in name else "MlpPolicy")
        agent = AGENTS[name](policy, level((*lengths, 0)[0]), **{"seed": seed, **settings})
        _learn(agent, frames, lengths[1:], level, closes=game.can_copy)
    if game.can_copy:
        agent.close()
    return agent


def _settings(name: str, lesson: Lesson, aim: Aim, frames: int, n_envs: int) -> dict[str, Any]:
    settings = {"gamma": aim.discount, "n_envs": n_envs, **_USUAL.get(name, {})}
    if name in ("dqn", "rainbow"):
        settings |= {"buffer_size": frames, "train_freq": _FRAMES_AN_UPDATE // n_envs}
        settings["learning_starts"] = min(frames // 5, 400)
        settings["gradient_steps"] = 4 if isinstance(aim, Contact) else 2
    if name == "ppo":
        settings["n_steps"] = _FRAMES_A_ROLLOUT // n_envs
        if isinstance(aim, Task):  # varied choices reach the parts of a game that it has yet to see
            settings["ent_coef"] = 0.1
    if isinstance(aim, Place) and name in ("dqn", "rainbow", "sac", "td3", "ddpg"):
        settings |= {"replay": "hindsight", "n_steps": 1}
    settings |= lesson.learner_kwargs
    if lesson.encoder == "attention":
        own = settings.get("policy_kwargs") or {}
        if own.get("features_extractor_class") not in (None, ObjectAttention):
            raise SettingError('Give one of encoder="attention" and features_extractor_class.')
        settings["policy_kwargs"] = {**own, **_ATTENTION}
    return settings


def own_code(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What `load` needs again for a saved agent, of the code that a lesson can choose."""
    saved = manifest.get("learner", {}).get("policy_kwargs", {})
    attends = to_plain(_ATTENTION, {}).items() <= saved.items()
    return {"policy_kwargs": _ATTENTION} if attends else {}


def _learn(
    agent: Any, frames: int, later: tuple[int, ...], level: Callable[[int], Any], *, closes: bool
) -> None:
    """One run of whole rollouts, which moves to a level with each `later` horizon in turn."""
    rollout = agent._engine.learner.rollout_length * agent.n_envs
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
    if not isinstance(agent, CMAES | NamedAgent):
        raise SettingError(f"agent must be one of rollwright's named agents, got {agent!r:.60}.")
    own = agent._spaces if isinstance(agent, CMAES) else agent._engine.spaces
    own.require(Spaces.of(course.observation_space(), course.controls.space), "level")


def player_of(agent: Any, *, samples: bool) -> Player:
    """Its policy, frozen."""
    if isinstance(agent, CMAES):
        return agent._player(samples=samples)
    return Frozen(agent._engine, deterministic=not samples)
