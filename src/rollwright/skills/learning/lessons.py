"""Training an ordinary agent on a level."""

import bisect
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from rollwright import registry
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import from_checkpoint, make_agent
from rollwright.agents.keywords import refuse_unknown
from rollwright.agents.regime import Regime
from rollwright.callbacks.stopping import StopAtStep
from rollwright.errors import SettingError
from rollwright.learners import DQN, PPO, Learner, Rainbow, RecurrentPPO, ReplayLearner
from rollwright.maths.layout import Spaces
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Settings
from rollwright.settings.plain import holds_code, missing_code, to_plain
from rollwright.settings.skills import EvolutionSettings, Lesson
from rollwright.skills.game import Game
from rollwright.skills.learning.attention import ObjectAttention
from rollwright.skills.learning.evolution import CMAES
from rollwright.skills.learning.supervision import Supervisor
from rollwright.skills.options.aims import Place, Task
from rollwright.skills.options.contact import Contact
from rollwright.skills.options.course import Course, Options
from rollwright.skills.parts.behaviour import BoltzmannDQN, EpsilonPPO
from rollwright.skills.parts.traces import TracePPO
from rollwright.training.frozen import Player

_FRAMES_AN_UPDATE, _FRAMES_A_ROLLOUT = 4, 512  # of Q-learning, and of PPO
_FRAMES_OF_RALLIES = 2000
_Q_LEARNING = {"learning_rate": "lin_2e-3", "batch_size": 64, "target_update_interval": 200}
_OUR_LEARNERS = {kind.__name__: kind for kind in (BoltzmannDQN, EpsilonPPO, TracePPO)}
_BEGUN = "The unfinished stage"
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
    if "action_noise" in kind.defaults() and not getattr(kind, "takes_discrete", False):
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


def trained(
    game: Game,
    course: Course,
    lesson: Lesson,
    frames: int,
    seed: int,
    *,
    supervisor: Supervisor = Supervisor(),  # noqa: B008 - it is a tuple
) -> Any:
    """An agent that has taken at most these frames."""
    _require_code(lesson)
    if supervisor.start_from is not None:
        require_fit(supervisor.start_from, course)
    train = _evolved if _learner_for(lesson, course) == "cmaes" else _learned
    agent = train(game, course, lesson, frames, seed, supervisor)
    if game.can_copy:
        agent.close()
    return agent


def _evolved(
    game: Game, course: Course, lesson: Lesson, frames: int, seed: int, supervisor: Supervisor
) -> CMAES:
    lengths, level = lesson.rollout_frames, game.levels(course)
    with supervisor.of_generations() as callback:
        if (begun := supervisor.begun) is not None:
            return CMAES.from_checkpoint(begun.agent, _BEGUN, level, {}).resume(callback)
        settings: dict[str, Any] = {"seed": seed} | ({"rollout_frames": lengths} if lengths else {})
        agent = CMAES(level, **settings | lesson.learner_kwargs)
        supervisor.warm_start(agent)
        return agent.learn(frames, callback)


def _learned(
    game: Game, course: Course, lesson: Lesson, frames: int, seed: int, supervisor: Supervisor
) -> Agent:
    """One run of whole rollouts, which moves to a level with each of the lesson's horizons."""

    def level(horizon: int) -> Any:
        return game.levels(Course(course.scene, course.aim, course.controls, horizon))

    learner, horizons = _learner_for(lesson, course), lesson.rollout_frames or (0,)
    settings = _usual(registry.learner_class(learner), course, frames, game.n_envs)
    settings |= learner.changed() if isinstance(learner, Learner) else {}
    settings = _with_encoder(lesson, {"seed": seed} | settings | lesson.learner_kwargs)
    agent = make_agent(learner, level(horizons[0]), **settings)
    rollout = agent.rollout_length * agent.n_envs
    if frames < rollout:
        raise SettingError(f"A stage of {frames:,} frames is less than a rollout of {rollout:,}.")
    total = frames // rollout * rollout
    ends = [total * (part + 1) // len(horizons) for part in range(len(horizons))]
    first, (callbacks, logging) = 0, supervisor.of_steps(course, total)
    if (begun := supervisor.begun) is None:
        supervisor.warm_start(agent)
    else:
        first = bisect.bisect_left(ends, begun.frames, hi=len(ends) - 1)
        code = {name: value for name, value in settings.items() if holds_code(value)}
        code |= {} if isinstance(learner, str) else {"learner": registry.learner_class(learner)}
        if game.can_copy:
            agent.close()
        agent = from_checkpoint(begun.agent, _BEGUN, level(horizons[first]), code)
    for part, end in list(enumerate(ends))[first:]:
        stops = [*callbacks, StopAtStep(end)] if end < total else callbacks
        if part > first:
            if game.can_copy:
                agent.close()
            agent.set_env(level(horizons[part]))
        if part == 0 and begun is None:
            agent.learn(total, stops, **logging)
        elif agent.num_timesteps < end or end == total:
            agent.resume(stops, sinks=logging["sinks"])
    return agent


def _usual(kind: type[Learner], course: Course, frames: int, n_envs: int) -> dict[str, Any]:
    """The settings that suit a short stage. A variant of DQN or PPO gets those of its baseline."""
    aim, controls = course.aim, course.controls
    settings: dict[str, Any] = {"n_envs": n_envs}
    if "gamma" in kind.defaults():
        settings["gamma"] = aim.discount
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
        held = controls.aim if isinstance(controls, Options) and controls.holds else None
        if isinstance(held, Contact) and not held.is_sustained:  # a choice pays a whole rally later
            steps = min(frames, _FRAMES_OF_RALLIES) // n_envs
            settings |= {"gae_lambda": 1.0, "n_steps": steps, "batch_size": steps}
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
    code: dict[str, Any] = {"policy_kwargs": _ATTENTION} if attends else {}
    ours = _OUR_LEARNERS.get(str(manifest.get("learner_class")))
    return code if ours is None else code | {"learner": ours}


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
