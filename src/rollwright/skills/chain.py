"""A chain of options, and the stages that build it (HyPE: Chuck, Chockchowwat and Niekum 2019)."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from rollwright.agents.loading import can_rebuild, require_kind
from rollwright.agents.saving import EnvRecord
from rollwright.envs import registry
from rollwright.envs.opening import EnvSpec
from rollwright.errors import DiscoveryError, SettingError, spell_checked
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.plain import to_plain
from rollwright.settings.skills import ChainSettings, Lesson
from rollwright.skills import files, planning
from rollwright.skills.exploring import explore
from rollwright.skills.game import Game
from rollwright.skills.graph import Edge, Exploration, Graph, Sight, Skill, Stage, TaskPolicy
from rollwright.skills.hypotheses.proposing import Hypothesis, determiner_for
from rollwright.skills.learning import lessons
from rollwright.skills.learning.supervision import Supervisor, Unfinished
from rollwright.skills.learning.trials import trial
from rollwright.skills.options.course import Course
from rollwright.skills.options.pilots import Pilot, SightedPilot, Steady, Wanderer
from rollwright.skills.vision.tracker import Tracker
from rollwright.skills.vision.wrapper import WATCHED_FRAMES
from rollwright.storage import checkpoint
from rollwright.storage.atomic import PathLike
from rollwright.training.frozen import Player

_parameter = checks.optional(checks.choice("parameter", ("position",)))
_OF_TRAINING = ("learner", "learner_kwargs", "rollout_frames")


class _Keeping(NamedTuple):
    """Where `resume` saves the chain, and where it has the levels log."""

    is_resuming: bool = False
    path: checkpoint.Target | None = None
    logs: PathLike | None = None


class Chain:
    """Options for each object that can be controlled, and a task policy over the top ones.

    A new chain is empty. `resume` runs the stages that are left, while `learn_edge` and
    `learn_task` each run one alone. Printing a chain lists its stages.

    Args:
        env: An id, a factory or one environment, with Discrete actions. It observes images, or a
            Dict of objects.
        **settings: `max_frames=150_000` of the game, in all stages; `seed=0`; `significance=0.001`,
            at which an edge is proposed; `options` and `task`, the lessons that say how those
            levels learn; `env_kwargs`; and `verbose=0`. A lesson is a dictionary with any of
            `learner`, `learner_kwargs`, `encoder`, `hold` and `rollout_frames`.
    """

    algorithm = "chain"
    settings: ChainSettings
    """The constructor's keywords, as attributes."""
    env_id: str | None
    """The environment's id, if it was given by one."""

    def __init__(self, env: Any, **settings: Any) -> None:
        chosen = _suited(ChainSettings(**settings), env)
        game = Game(env, chosen.env_kwargs)
        env_id = env if isinstance(env, str) else None
        self._adopt(files.Contents(chosen, game.spaces, env_id, [], None))
        self._opened: Game | None = game

    def _adopt(self, contents: files.Contents) -> None:
        self.settings, self._spaces, self.env_id, self._stages, self._unfinished = contents
        self._opened, self._keeping = None, _Keeping()
        self._pilot: Pilot | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ChainSettings.defaults():
            raise SettingError(
                f"{name} is fixed when the chain is made. Pass it to load() instead."
            )
        super().__setattr__(name, value)

    # What has been found

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The accepted pairs of parent and target, in the order in which they were found."""
        return [(edge.hypothesis.parent, name) for name, edge in self._graph.edges.items()]

    @property
    def frames_used(self) -> int:
        """Steps of the game, in all stages."""
        return sum(stage.frames for stage in self._stages)

    @property
    def task_agent(self) -> Any:
        """The agent that chooses among the top options, or None until the task is learned."""
        task = self._graph.task
        return None if task is None else task.agent

    @property
    def tracker(self) -> Tracker | None:
        """What finds the objects in the game's frames, once it has been fitted to them."""
        return self._graph.tracker

    @property
    def own_env(self) -> EnvSpec | None:
        return None if self.env_id is None else EnvSpec(self.env_id, self.settings.env_kwargs)

    def skill(self, target: str) -> Skill:
        """The accepted options that control an object, and what each is after."""
        return self._graph.edge_to(target).skill

    def __str__(self) -> str:
        return "\n".join([*map(str, self._stages), f"{self.frames_used:,} frames in all"])

    # Learning

    @spell_checked
    def resume(
        self, save_path: checkpoint.Target | None = None, *, log_folder: PathLike | None = None
    ) -> Self:
        """Run the stages that are left, within `max_frames`.

        The result is an unbroken run's, except that a game which Python steps starts new episodes
        where a stage was interrupted.

        Args:
            save_path: Where to save the chain, after each stage and while a level learns.
            log_folder: Where each level that learns writes a CSV log.
        """
        if not any(edge.parameter for edge in self._graph.edges.values()):
            lessons.require_sense(self.settings.options, "dqn")
            lessons.require_sense(self.settings.task, "ppo")
        self._keeping = _Keeping(True, save_path, log_folder)
        try:
            while (step := self._next_step()) is not None:
                if isinstance(step, planning.Watch):
                    self._watch()
                elif isinstance(step, Hypothesis):
                    self._learn(step, None, self.settings.options, None, None)
                elif isinstance(step, planning.Explore):
                    self._explore(step.parent, None, None)
                else:
                    self.learn_task()
                if save_path is not None:
                    self.save(save_path)
        finally:
            self._keeping = _Keeping()
        if not self.edges:
            raise DiscoveryError(f"{self._why_there_is_no_edge()}, so there is no chain.\n{self}")
        return self

    def _next_step(self) -> Any:
        return planning.next_step(self._graph, self._left, self.settings.significance)

    def _why_there_is_no_edge(self) -> str:
        graph, level = self._graph, self.settings.significance
        moved = [each.target for each in graph.hypotheses if each.p_value < level]
        if tried := [target for _, target in graph.tried]:
            return (
                f"The actions move {', '.join(sorted(tried))}, but the options failed their trial"
            )
        if proposed := [each.target for each in graph.hypotheses if each.is_proposed(level)]:
            return f"The actions move {', '.join(proposed)}, but no frames are left to learn from"
        if moved:
            return (
                f"Exploring found that the actions affect {', '.join(moved)}, but in no steady way"
            )
        return "The actions control no object that exploring could find"

    @spell_checked
    def learn_edge(
        self,
        parent: str,
        target: str,
        frames: int | None = None,
        *,
        determiner: str | None = None,
        parameter: str | None = None,
        lesson: Mapping[str, Any] | None = None,
        agent: Any = None,
        start_from: Any = None,
    ) -> Skill:
        """Learn the options of one edge and try them, exploring first if need be.

        Args:
            parent: `"Action"`, or an object that the chain controls.
            target: The object to control.
            frames: How many to train for. By default, a share of those left.
            determiner: What turns the target's velocities into modes, as in `propose`.
            parameter: `"position"` gives one option, which takes a place to bring the target to.
            lesson: Changes to the chain's `options`, for this edge.
            agent: One that was trained on this edge's `level`. It is tried as it is.
            start_from: Such an agent, whose weights training starts from.
        """
        chosen, frames = _asked(self.settings.options, lesson, frames, agent, start_from)
        parameter = _parameter(parameter)
        self._graph.require_free(target)
        hypothesis = self._hypothesis(parent, target, determiner)
        return self._learn(
            hypothesis, parameter, chosen, frames, agent, start_from=start_from
        ).skill

    @spell_checked
    def learn_task(
        self,
        frames: int | None = None,
        *,
        lesson: Mapping[str, Any] | None = None,
        agent: Any = None,
        start_from: Any = None,
    ) -> Any:
        """Learn to choose among the top options, for the game's reward.

        Args:
            frames: How many to train for. By default, all that are left.
            lesson: Changes to the chain's `task`.
            agent: One that was trained on the task's `level`. It is taken as it is.
            start_from: Such an agent, whose weights training starts from.

        Returns:
            The new `task_agent`.
        """
        chosen, frames = _asked(self.settings.task, lesson, frames, agent, start_from)
        top = self._graph.top
        course = self._graph.task_course(top, chosen)
        if agent is not None:
            lessons.require_fit(agent, course)
        else:
            if frames is None:
                planning.require_frames(self._left)
            agent = self._trained(TaskPolicy.name, course, chosen, frames or self._left, start_from)
        self._record(TaskPolicy(top, chosen, agent, agent.num_timesteps))
        return agent

    @spell_checked
    def level(
        self,
        parent: str | None = None,
        target: str | None = None,
        *,
        determiner: str | None = None,
        parameter: str | None = None,
        hold: bool | None = None,
    ) -> Any:
        """An ordinary environment in which to train an edge's options, or the task policy.

        Its actions run the options below, and each of its steps is one frame of the game. For an
        edge, the chain explores first if it has to.

        Args:
            parent: As in `learn_edge`. With neither this nor a target, the level is the task's.
            target: As in `learn_edge`.
            determiner: As in `learn_edge`.
            parameter: As in `learn_edge`.
            hold: Whether an option below runs until its reward. By default, as the chain's lesson.
        """
        changes = {} if hold is None else {"hold": hold}
        if parent is None or target is None:
            if (parent, target, determiner, parameter) != (None,) * 4:
                raise SettingError("The level of an edge needs both its parent and its target.")
            lesson, graph = self.settings.task.replace(**changes), self._graph
            return self._game.level(graph.task_course(graph.top, lesson))
        lesson, parameter = self.settings.options.replace(**changes), _parameter(parameter)
        hypothesis = self._hypothesis(parent, target, determiner)
        return self._game.level(self._graph.edge_course(hypothesis, parameter, lesson))

    def _hypothesis(self, parent: str, target: str, determiner: str | None) -> Hypothesis:
        if self._graph.is_blind:
            self._watch()
        graph, determiner = self._graph, determiner_for(parent, determiner)
        graph.require(parent)
        if parent == target:
            raise SettingError("An edge joins two different objects.")
        graph.scene.rows(target)
        for known in graph.hypotheses[::-1]:
            is_same = (known.parent, known.target, known.determiner) == (parent, target, determiner)
            if is_same and known.mode_count:
                return known
        exploration = self._explore(parent, target, determiner)
        if not any(each.mode_count for each in exploration.hypotheses):
            raise DiscoveryError(f"{target} shows no mode that {parent} explains. {exploration}.")
        return exploration.hypotheses[0]

    def _watch(self) -> None:
        self._record(Sight(self._raw_game.watch(self._seed), WATCHED_FRAMES))

    def _explore(self, parent: str, target: str | None, determiner: str | None) -> Exploration:
        exploration = explore(
            self._game,
            self._graph,
            parent,
            target,
            determiner=determiner,
            significance=self.settings.significance,
            most_frames=planning.exploring_frames(self._graph, parent, self._left),
            seed=self._seed,
        )
        self._record(exploration)
        return exploration

    def _learn(
        self,
        hypothesis: Hypothesis,
        parameter: str | None,
        lesson: Lesson,
        frames: int | None,
        agent: Any,
        *,
        start_from: Any = None,
    ) -> Edge:
        graph, parent = self._graph, hypothesis.parent
        course = graph.edge_course(hypothesis, parameter, lesson)
        if agent is None:
            frames = frames or planning.learning_frames(
                graph, parent, course.aim, lesson, self._left
            )
            agent = self._trained("edge", course, lesson, frames, start_from)
        else:
            lessons.require_fit(agent, course)
        rounds = planning.trial_frames(course.aim, self._left - agent.num_timesteps)
        result = trial(self._game, course, agent, rounds, self._seed + 10**6)
        edge = Edge(hypothesis, parameter, lesson, agent, agent.num_timesteps, result)
        self._record(edge)
        return edge

    def _trained(self, kind: str, course: Course, lesson: Lesson, frames: int, start: Any) -> Any:
        """Going on from where `resume` was interrupted, if that was in the very same stage."""
        (is_resuming, path, logs), begun = self._keeping, self._unfinished
        stage = json.dumps([self._seed, kind, frames, to_plain(lesson, {})], default=str)
        is_begun = begun is not None and begun.stage == stage and is_resuming

        def keep(agent: Any) -> None:
            saved = agent.to_checkpoint(replay=True)
            self._unfinished = Unfinished.of(stage, agent.num_timesteps, saved)
            assert path is not None
            self.save(path)

        supervisor = Supervisor(
            begun if is_begun else None,
            keep if isinstance(path, str | os.PathLike) else None,
            None if logs is None else Path(logs, f"stage-{len(self._stages) + 1}-{kind}.csv"),
            start,
        )
        return lessons.trained(
            self._game, course, lesson, frames, self._seed, supervisor=supervisor
        )

    def _record(self, stage: Stage) -> None:
        self._stages.append(stage)
        self._pilot = self._unfinished = None
        if self.settings.verbose:
            print(stage, flush=True)

    @property
    def _graph(self) -> Graph:
        return Graph(self._spaces, self._stages)

    @property
    def _left(self) -> int:
        return self.settings.max_frames - self.frames_used

    @property
    def _seed(self) -> int:
        """Of the next stage, so that a resumed chain is the same as an unbroken one."""
        return derived_seed(self.settings.seed, Stream.REGIME, len(self._stages))

    @property
    def _game(self) -> Game:
        """With objects as its observations."""
        return self._raw_game if self.tracker is None else self._raw_game.through(self.tracker)

    @property
    def _raw_game(self) -> Game:
        if self._opened is None:
            env_id, env_kwargs = self.env_id, self.settings.env_kwargs
            if not can_rebuild(EnvRecord(env_id, env_kwargs, "auto", 1, None)):
                raise SettingError("This chain has no environment. Pass env=... to load().")
            self.settings = _suited(self.settings, env_id)
            self._opened = Game(env_id, self.settings.env_kwargs)
        return self._opened

    # Acting

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: None = None,
    ) -> tuple[Any, Any]:
        """The primitive action for an observation, or a batch; and the history to pass back in.

        A policy that always repeats itself can rally for ever. So if `deterministic`, the task
        policy still samples, but from one fixed sequence that starts anew with each episode. With
        no task policy yet, the top options are chosen at random.
        """
        if action_masks is not None:
            raise SettingError("A chain cannot keep to action masks.")
        if self._pilot is None:
            self._pilot = self._pilot_of(*self._top_player())
        return self._pilot.predict(observation, state, episode_start, deterministic)

    def _top_player(self) -> tuple[Course, Player]:
        graph = self._graph
        if (task := graph.task) is None:
            course = graph.bare_course(graph.top)
            return course, Wanderer.of(course.controls)
        return graph.task_course(task.top, task.lesson), lessons.player_of(task.agent, samples=True)

    def _pilot_of(self, course: Course, player: Player) -> Pilot:
        parts, tracker = (course, player, self._spaces, self.settings.seed), self.tracker
        pilot = Pilot(*parts) if tracker is None else SightedPilot(*parts, tracker)
        pilot.own_env = self.own_env
        return pilot

    def option(self, target: str, goal: Any) -> Pilot:
        """A policy for the game that runs one option for ever. It has a chain's `predict`.

        Args:
            target: The object that the option moves.
            goal: An index into its skill's `modes`; or a (row, column), if it takes a position.
        """
        graph = self._graph
        choice = graph.choice(target, goal)
        return self._pilot_of(graph.bare_course(target), Steady(choice))

    # Files

    def save(self, path: checkpoint.Target) -> None:
        """Write its stages. `rw.load` opens the file, to predict or to resume."""
        held = self.settings, self._spaces, self.env_id, self._stages, self._unfinished
        checkpoint.write(path, files.pack(files.Contents(*held)))

    @classmethod
    def load(cls, path: checkpoint.Target, env: Any = None, **settings: Any) -> Self:
        """Open a saved chain, as `rw.load` does.

        Args:
            path: What `save` wrote.
            env: The game, to learn on in. One that was given by id is rebuilt as needed.
            **settings: These replace saved ones. `code={"Ball": {"learner": ...}}` gives the
                agent of an object, or of the `"task"`, what `rw.load` would need for it alone.
        """
        with checkpoint.opened(path) as saved:
            require_kind(saved, path, cls.algorithm)
            return cls.from_checkpoint(saved, path, env, settings)

    @classmethod
    def from_checkpoint(
        cls, saved: checkpoint.Checkpoint, path: Any, env: Any, given: dict[str, Any]
    ) -> Self:
        chain = cls.__new__(cls)
        chain._adopt(files.unpack(saved, path, given))
        if env is not None:
            if not (isinstance(env, str) and env == chain.env_id):
                chain.settings = chain.settings.replace(env_kwargs=given.get("env_kwargs"))
            chain.settings = _suited(chain.settings, env)
            chain._opened = Game(env, chain.settings.env_kwargs)
            chain._spaces.require(chain._opened.spaces, own="chain")
            chain.env_id = env if isinstance(env, str) else None
        return chain


def _suited(settings: ChainSettings, env: Any) -> ChainSettings:
    if not isinstance(env, str):
        return settings
    return settings.replace(env_kwargs=registry.for_whole_frames(env, settings.env_kwargs))


def _asked(
    usual: Lesson, changes: Any, frames: Any, agent: Any, start_from: Any
) -> tuple[Lesson, int | None]:
    """A stage's lesson and frames."""
    changes = checked("lesson", changes, checks.keywords)
    if agent is not None:
        given = {"frames": frames, "start_from": start_from}
        unused = [name for name, value in given.items() if value is not None]
        if unused := unused + [name for name in _OF_TRAINING if name in changes]:
            raise SettingError(
                f"An agent that is passed in is not trained, so it takes no {unused[0]}."
            )
    return usual.replace(**changes), checked("frames", frames, checks.optional(checks.count()))


def discover(
    env: Any,
    *,
    save_path: checkpoint.Target | None = None,
    log_folder: PathLike | None = None,
    **settings: Any,
) -> Chain:
    """Find what the actions control, what that controls in turn, and learn options for each.

    Args:
        env: An id, a factory or one environment, with Discrete actions. It observes images, or a
            Dict of objects.
        save_path: Where to save the chain, after each stage and while a level learns.
        log_folder: Where each level that learns writes a CSV log.
        **settings: Those of `Chain`, such as `max_frames` and `seed`.
    """
    return Chain(env, **settings).resume(save_path, log_folder=log_folder)
