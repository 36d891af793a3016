"""A chain of options, and the stages that build it (HyPE: Chuck, Chockchowwat and Niekum 2019)."""

from collections.abc import Mapping
from typing import Any, Self

from rollwright.errors import DiscoveryError, SettingError, spell_checked
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.plain import missing_code
from rollwright.settings.skills import ChainSettings, Lesson
from rollwright.skills import files, lessons, planning
from rollwright.skills.exploring import explore
from rollwright.skills.games import Game
from rollwright.skills.graph import Graph
from rollwright.skills.hypotheses import Hypothesis, determiner_for
from rollwright.skills.pilot import Pilot, Steady, Wanderer
from rollwright.skills.stages import Edge, Exploration, Stage, TaskPolicy
from rollwright.skills.trials import trial
from rollwright.storage import checkpoint

_parameter = checks.optional(checks.choice("parameter", ("position",)))


class Chain:
    """Options for each object that can be controlled, and a task policy over the top ones.

    `resume` runs the stages that are left. `learn_edge` and `learn_task` each run one alone.
    """

    algorithm = "chain"

    def __init__(self, env: Any, **settings: Any) -> None:
        chosen = ChainSettings(**settings)
        game = Game(env, chosen.env_kwargs)
        self._adopt(chosen, game.spaces, env if isinstance(env, str) else None, [])
        self._game: Game | None = game

    def _adopt(
        self, settings: ChainSettings, spaces: Spaces, env_id: str | None, stages: list[Stage]
    ) -> None:
        self.settings, self.spaces, self.env_id, self.stages = settings, spaces, env_id, stages
        self._game = None
        self._pilot: Pilot | None = None

    # What has been found

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The accepted pairs of parent and target, in the order in which they were found."""
        return [(edge.hypothesis.parent, name) for name, edge in self.graph.edges.items()]

    @property
    def frames_used(self) -> int:
        """Steps of the game, in all stages."""
        return sum(stage.frames for stage in self.stages)

    @property
    def graph(self) -> Graph:
        return Graph(self.spaces, self.stages)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.stages), f"{self.frames_used:,} frames in all"])

    # Learning

    def resume(self, save_path: checkpoint.Target | None = None) -> Self:
        """Run the stages that are left, within `max_frames`, saving after each if given a path."""
        if not any(edge.parameter for edge in self.graph.edges.values()):
            lessons.require_sense(self.settings.options, "dqn")
            lessons.require_sense(self.settings.task, "ppo")
        while step := planning.next_step(self.graph, self._left, self.settings.significance):
            if isinstance(step, Hypothesis):
                self._learn(step, None, self.settings.options, None, None)
            elif isinstance(step, planning.Explore):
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
    ) -> Edge:
        """Learn and try the options of one edge, exploring first if there is no such hypothesis.

        `parameter="position"` gives one option that takes a place to bring the target to. `lesson`
        overrides the chain's `options`. An `agent` that was trained on `level` is taken as it is.
        """
        frames = checked("frames", frames, checks.optional(checks.count()))
        chosen = self.settings.options.replace(**checked("lesson", lesson, checks.keywords))
        parameter = _parameter(parameter)
        self.graph.require_free(parent, target)
        hypothesis = self._hypothesis(parent, target, determiner)
        return self._learn(hypothesis, parameter, chosen, frames, agent)

    @spell_checked
    def learn_task(
        self,
        frames: int | None = None,
        *,
        lesson: Mapping[str, Any] | None = None,
        agent: Any = None,
    ) -> TaskPolicy:
        """Learn to choose among the top options for the game's reward, on the frames left."""
        chosen = self.settings.task.replace(**checked("lesson", lesson, checks.keywords))
        frames = checked("frames", frames, checks.optional(checks.count()))
        top = self.graph.top
        course = self.graph.task_course(top, chosen)
        if agent is not None:
            lessons.require_fit(agent, course)
        else:
            if frames is None:
                planning.require_frames(self._left)
            agent = lessons.trained(self.game, course, chosen, frames or self._left, self._seed)
        self._record(policy := TaskPolicy(top, chosen, agent, agent.num_timesteps))
        return policy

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
        """The environment of an edge, whose actions run the parent's options; or of the task."""
        changes, graph = {} if hold is None else {"hold": hold}, self.graph
        if parent is None and target is None:
            return self.game.level(
                graph.task_course(graph.top, self.settings.task.replace(**changes))
            )
        lesson, parameter = self.settings.options.replace(**changes), _parameter(parameter)
        hypothesis = self._hypothesis(str(parent), str(target), determiner)
        return self.game.level(graph.edge_course(hypothesis, parameter, lesson))

    def _hypothesis(self, parent: str, target: str, determiner: str | None) -> Hypothesis:
        graph, determiner = self.graph, determiner_for(parent, determiner)
        graph.require(parent)
        graph.scene.rows(target)
        for known in graph.hypotheses[::-1]:
            is_same = (known.parent, known.target, known.determiner) == (parent, target, determiner)
            if is_same and known.has_modes:
                return known
        exploration = self._explore(parent, target, determiner)
        if not any(each.has_modes for each in exploration.hypotheses):
            raise DiscoveryError(f"{target} shows no mode that {parent} explains. {exploration}.")
        return exploration.hypotheses[0]

    def _explore(self, parent: str, target: str | None, determiner: str | None) -> Exploration:
        exploration = explore(
            self.game,
            self.graph,
            parent,
            target,
            determiner=determiner,
            significance=self.settings.significance,
            most_frames=planning.exploring_frames(self._left),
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
        course = self.graph.edge_course(hypothesis, parameter, lesson)
        if agent is None:
            frames = frames or planning.learning_frames(course.aim, lesson, self._left)
            agent = lessons.trained(self.game, course, lesson, frames, self._seed)
        else:
            lessons.require_fit(agent, course)
        frames = planning.trial_frames(course.aim, agent.num_timesteps)
        result = trial(self.game, course, agent, frames, self._seed + 10**6)
        self._record(
            edge := Edge(hypothesis, parameter, lesson, agent, agent.num_timesteps, result)
        )
        return edge

    def _record(self, stage: Stage) -> None:
        self.stages.append(stage)
        self._pilot = None
        if self.settings.verbose:
            print(stage, flush=True)

    @property
    def _left(self) -> int:
        return self.settings.max_frames - self.frames_used

    @property
    def _seed(self) -> int:
        """Of the next stage, so that a resumed chain is the same as an unbroken one."""
        return derived_seed(self.settings.seed, Stream.REGIME, len(self.stages))

    @property
    def game(self) -> Game:
        if self._game is None:
            env_id, env_kwargs = self.env_id, self.settings.env_kwargs
            if env_id is None or ":" in env_id or any(missing_code(env_kwargs)):
                raise SettingError("This chain has no environment. Pass env=... to load().")
            self._game = Game(env_id, env_kwargs)
        return self._game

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
            graph = self.graph
            if (task := graph.task) is None:
                course = graph.bare_course(graph.top)
                player: Any = Wanderer.of(course.controls)
            else:
                course = graph.task_course(task.top, task.lesson)
                player = lessons.player_of(task.agent, samples=True)
            self._pilot = Pilot(course, player, self.spaces, self.settings.seed)
        return self._pilot.predict(observation, state, episode_start, deterministic)

    def option(self, target: str, goal: Any) -> Pilot:
        """A policy for the game that runs one option: a mode's index, or a (row, column)."""
        graph = self.graph
        choice = graph.choice(target, goal)
        return Pilot(graph.bare_course(target), Steady(choice), self.spaces, self.settings.seed)

    # Files

    def save(self, path: checkpoint.Target) -> None:
        """Write every finished stage, to predict and resume from."""
        checkpoint.write(path, files.pack(self.settings, self.spaces, self.env_id, self.stages))

    @classmethod
    def _from_checkpoint(
        cls, saved: checkpoint.Checkpoint, path: Any, env: Any, given: dict[str, Any]
    ) -> Self:
        chain = cls.__new__(cls)
        chain._adopt(*files.unpack(saved, path, given))
        if env is not None:
            if not (isinstance(env, str) and env == chain.env_id):
                chain.settings = chain.settings.replace(env_kwargs=given.get("env_kwargs"))
            chain._game = Game(env, chain.settings.env_kwargs)
            chain.spaces.require(chain._game.spaces, own="chain")
            chain.env_id = env if isinstance(env, str) else None
        return chain


def discover(env: Any, *, save_path: checkpoint.Target | None = None, **settings: Any) -> Chain:
    """Find what the actions control, what that controls in turn, and learn options for each.

    The keywords are `max_frames`, `seed`, `options`, `task`, `significance`, `env_kwargs` and
    `verbose`. With a `save_path`, each stage is saved as it ends.
    """
    return Chain(env, **settings).resume(save_path)
