"""A chain of options, and the stages that build it (HyPE: Chuck, Chockchowwat and Niekum 2019)."""

from collections.abc import Mapping
from typing import Any, Self

from rollwright.agents.loading import can_rebuild, require_kind
from rollwright.agents.saving import EnvRecord
from rollwright.errors import DiscoveryError, SettingError, spell_checked
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.skills import ChainSettings, Lesson
from rollwright.skills import files
from rollwright.skills.exploring import explore
from rollwright.skills.graph import (
    Edge,
    Exploration,
    Explore,
    Graph,
    Skill,
    Stage,
    TaskPolicy,
    exploring_frames,
    learning_frames,
    next_step,
    require_frames,
    trial_frames,
)
from rollwright.skills.hypotheses.proposing import Hypothesis, determiner_for
from rollwright.skills.learning import lessons
from rollwright.skills.learning.trials import Game, trial
from rollwright.skills.options.levels import Pilot, Steady, Wanderer
from rollwright.storage import checkpoint

_parameter = checks.optional(checks.choice("parameter", ("position",)))
_OF_TRAINING = ("learner", "learner_kwargs", "rollout_frames")


class Chain:
    """Options for each object that can be controlled, and a task policy over the top ones.

    A new chain is empty. `resume` runs the stages that are left, while `learn_edge` and
    `learn_task` each run one alone. Printing a chain lists its stages.

    Args:
        env: An id, a factory or one environment, with Discrete actions and a Dict of objects.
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
        chosen = ChainSettings(**settings)
        game = Game(env, chosen.env_kwargs)
        self._adopt(chosen, game.spaces, env if isinstance(env, str) else None, [])
        self._opened: Game | None = game

    def _adopt(
        self, settings: ChainSettings, spaces: Spaces, env_id: str | None, stages: list[Stage]
    ) -> None:
        self.settings, self._spaces, self.env_id, self._stages = settings, spaces, env_id, stages
        self._opened = None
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

    def skill(self, target: str) -> Skill:
        """The accepted options that control an object, and what each is after."""
        return self._graph.edge_to(target).skill

    def __str__(self) -> str:
        return "\n".join([*map(str, self._stages), f"{self.frames_used:,} frames in all"])

    # Learning

    def resume(self, save_path: checkpoint.Target | None = None) -> Self:
        """Run the stages that are left, within `max_frames`. The result is an unbroken run's.

        Args:
            save_path: Where to save the chain after each stage.
        """
        if not any(edge.parameter for edge in self._graph.edges.values()):
            lessons.require_sense(self.settings.options, "dqn")
            lessons.require_sense(self.settings.task, "ppo")
        while step := next_step(self._graph, self._left, self.settings.significance):
            if isinstance(step, Hypothesis):
                self._learn(step, None, self.settings.options, None, None)
            elif isinstance(step, Explore):
                self._explore(step.parent, None, None)
            else:
                self.learn_task()
            if save_path is not None:
                self.save(save_path)
        if not self.edges:
            raise DiscoveryError(f"The actions control no object, so there is no chain.\n{self}")
        return self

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
        """
        chosen, frames = _asked(self.settings.options, lesson, frames, agent)
        parameter = _parameter(parameter)
        self._graph.require_free(target)
        hypothesis = self._hypothesis(parent, target, determiner)
        return self._learn(hypothesis, parameter, chosen, frames, agent).skill

    @spell_checked
    def learn_task(
        self,
        frames: int | None = None,
        *,
        lesson: Mapping[str, Any] | None = None,
        agent: Any = None,
    ) -> Any:
        """Learn to choose among the top options, for the game's reward.

        Args:
            frames: How many to train for. By default, all that are left.
            lesson: Changes to the chain's `task`.
            agent: One that was trained on the task's `level`. It is taken as it is.

        Returns:
            The new `task_agent`.
        """
        chosen, frames = _asked(self.settings.task, lesson, frames, agent)
        top = self._graph.top
        course = self._graph.task_course(top, chosen)
        if agent is not None:
            lessons.require_fit(agent, course)
        else:
            if frames is None:
                require_frames(self._left)
            agent = lessons.trained(self._game, course, chosen, frames or self._left, self._seed)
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
        changes, graph = {} if hold is None else {"hold": hold}, self._graph
        if parent is None or target is None:
            if (parent, target, determiner, parameter) != (None,) * 4:
                raise SettingError("The level of an edge needs both its parent and its target.")
            lesson = self.settings.task.replace(**changes)
            return self._game.level(graph.task_course(graph.top, lesson))
        lesson, parameter = self.settings.options.replace(**changes), _parameter(parameter)
        hypothesis = self._hypothesis(parent, target, determiner)
        return self._game.level(graph.edge_course(hypothesis, parameter, lesson))

    def _hypothesis(self, parent: str, target: str, determiner: str | None) -> Hypothesis:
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

    def _explore(self, parent: str, target: str | None, determiner: str | None) -> Exploration:
        exploration = explore(
            self._game,
            self._graph,
            parent,
            target,
            determiner=determiner,
            significance=self.settings.significance,
            most_frames=exploring_frames(self._left),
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
    ) -> Edge:
        course = self._graph.edge_course(hypothesis, parameter, lesson)
        if agent is None:
            frames = frames or learning_frames(course.aim, lesson, self._left)
            agent = lessons.trained(self._game, course, lesson, frames, self._seed)
        else:
            lessons.require_fit(agent, course)
        frames = trial_frames(course.aim, agent.num_timesteps)
        result = trial(self._game, course, agent, frames, self._seed + 10**6)
        edge = Edge(hypothesis, parameter, lesson, agent, agent.num_timesteps, result)
        self._record(edge)
        return edge

    def _record(self, stage: Stage) -> None:
        self._stages.append(stage)
        self._pilot = None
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
        if self._opened is None:
            env_id, env_kwargs = self.env_id, self.settings.env_kwargs
            if not can_rebuild(EnvRecord(env_id, env_kwargs, "auto", 1, None)):
                raise SettingError("This chain has no environment. Pass env=... to load().")
            self._opened = Game(env_id, env_kwargs)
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
            graph = self._graph
            if (task := graph.task) is None:
                course = graph.bare_course(graph.top)
                player: Any = Wanderer.of(course.controls)
            else:
                course = graph.task_course(task.top, task.lesson)
                player = lessons.player_of(task.agent, samples=True)
            self._pilot = Pilot(course, player, self._spaces, self.settings.seed)
        return self._pilot.predict(observation, state, episode_start, deterministic)

    def option(self, target: str, goal: Any) -> Pilot:
        """A policy for the game that runs one option for ever. It has a chain's `predict`.

        Args:
            target: The object that the option moves.
            goal: An index into its skill's `modes`; or a (row, column), if it takes a position.
        """
        graph = self._graph
        choice = graph.choice(target, goal)
        return Pilot(graph.bare_course(target), Steady(choice), self._spaces, self.settings.seed)

    # Files

    def save(self, path: checkpoint.Target) -> None:
        """Write every finished stage. `rw.load` opens the file, to predict or to resume."""
        checkpoint.write(path, files.pack(self.settings, self._spaces, self.env_id, self._stages))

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
        chain._adopt(*files.unpack(saved, path, given))
        if env is not None:
            if not (isinstance(env, str) and env == chain.env_id):
                chain.settings = chain.settings.replace(env_kwargs=given.get("env_kwargs"))
            chain._opened = Game(env, chain.settings.env_kwargs)
            chain._spaces.require(chain._opened.spaces, own="chain")
            chain.env_id = env if isinstance(env, str) else None
        return chain


def _asked(usual: Lesson, changes: Any, frames: Any, agent: Any) -> tuple[Lesson, int | None]:
    """A stage's lesson and frames."""
    changes = checked("lesson", changes, checks.keywords)
    if agent is not None:
        unused = [name for name in _OF_TRAINING if name in changes]
        if unused := unused if frames is None else ["frames"]:
            raise SettingError(
                f"An agent that is passed in is not trained, so it takes no {unused[0]}."
            )
    return usual.replace(**changes), checked("frames", frames, checks.optional(checks.count()))


def discover(env: Any, *, save_path: checkpoint.Target | None = None, **settings: Any) -> Chain:
    """Find what the actions control, what that controls in turn, and learn options for each.

    Args:
        env: An id, a factory or one environment, with Discrete actions and a Dict of objects.
        save_path: Where to save the chain after each stage.
        **settings: Those of `Chain`, such as `max_frames` and `seed`.
    """
    return Chain(env, **settings).resume(save_path)
