"""A chain as one checkpoint. Each agent's own is inside it, under its stage's number."""

import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.agents.algorithms import from_checkpoint
from rollwright.maths.layout import Spaces
from rollwright.replay.files import saved_spaces
from rollwright.settings.declaration import Missing
from rollwright.settings.plain import from_plain, refuse_misplaced, to_plain
from rollwright.settings.skills import ChainSettings, Lesson
from rollwright.skills.changepoints.champ import WINDOW
from rollwright.skills.graph import Edge, Exploration, Graph, Sight, Stage, TaskPolicy
from rollwright.skills.hypotheses.changes import Scale
from rollwright.skills.hypotheses.modes import Modes
from rollwright.skills.hypotheses.proposing import Evidence, Hypothesis
from rollwright.skills.hypotheses.responses import Response
from rollwright.skills.learning.lessons import own_code, require_fit
from rollwright.skills.learning.supervision import Unfinished
from rollwright.skills.learning.trials import Trial
from rollwright.skills.vision.tracker import Tracker
from rollwright.storage import manifests
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Checkpoint, Target, interpreting

_RECORDS: dict[str, Any] = {  # by their names in files, which stay if a class is renamed
    "Sight": Sight,
    "Exploration": Exploration,
    "Edge": Edge,
    "TaskPolicy": TaskPolicy,
    "Hypothesis": Hypothesis,
    "Modes": Modes,
    "Scale": Scale,
    "Evidence": Evidence,
    "Response": Response,
    "Trial": Trial,
}
_NAMES = {kind: name for name, kind in _RECORDS.items()}
_COUNTS = {int: manifests.Count, int | None: manifests.Count | None}
_MODE_SHAPES = ((3,), (3,), (3, 3), (3,), ())
_SCALE_SHAPES = [(3,), (3,), (3,), (3,), (), (3,)]
_UNFINISHED = "unfinished"


class Contents(NamedTuple):
    """All that a chain's file holds."""

    settings: ChainSettings
    spaces: Spaces
    env_id: str | None
    stages: list[Stage]
    unfinished: Unfinished | None


def pack(contents: Contents) -> Checkpoint:
    """Every stage's record, with its arrays and its agent or tracker apart."""
    settings, spaces, env_id, stages, unfinished = contents
    saved = Checkpoint({}, {"spaces": {}, "schedules": {}, "arrays": {}})
    parts = saved.parts

    def plain(value: Any, stage: str) -> Any:
        if isinstance(value, np.ndarray):
            parts["arrays"][name := str(len(parts["arrays"]))] = value
            return {"array": name}
        if type(value) in _NAMES:
            fields = value._asdict() if hasattr(value, "_asdict") else dict(vars(value))
            for name in fields.keys() & {"agent", "tracker"}:
                saved.include(stage, fields.pop(name).to_checkpoint(replay=False))
            return {"record": _NAMES[type(value)]} | {k: plain(v, stage) for k, v in fields.items()}
        if isinstance(value, Lesson):
            return {"settings": to_plain(value, parts["schedules"])}
        return [plain(item, stage) for item in value] if isinstance(value, list) else value

    saved.manifest.update(
        kind="chain",
        algorithm="chain",
        settings=to_plain(settings, parts["schedules"]),
        env=env_id,
        spaces=[stored_spaces.describe(layout.space, parts["spaces"]) for layout in spaces],
        stages=[plain(stage, str(number)) for number, stage in enumerate(stages)],
        unfinished=unfinished and {"stage": unfinished.stage, "frames": unfinished.frames},
    )
    if unfinished is not None:
        saved.include(_UNFINISHED, unfinished.agent)
    return saved


def unpack(saved: Checkpoint, path: Target, given: dict[str, Any]) -> Contents:
    """Undo `pack`. What is `given` replaces saved settings, but `code` goes to stages by name."""
    manifest, parts, _ = saved
    given = dict(given)
    code = given.pop("code", None) or {}

    def rebuilt(value: Any, stage: str) -> Any:
        if isinstance(value, list):
            return [rebuilt(item, stage) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return parts["arrays"][value["array"]]
        if "settings" in value:
            refuse_misplaced(lesson := Lesson(**from_plain(value["settings"], parts["schedules"])))
            return lesson
        kind = _RECORDS[value["record"]]
        fields = {name: rebuilt(item, stage) for name, item in value.items() if name != "record"}
        for name, annotation in typing.get_type_hints(kind).items():
            if name in fields:
                _require_type(name, fields[name], annotation)
        if kind is Sight:
            fields["tracker"] = Tracker.from_checkpoint(saved.inner(stage), path, None, {})
        if kind in (Edge, TaskPolicy):
            own = saved.inner(stage)
            name = fields["hypothesis"].target if kind is Edge else TaskPolicy.name
            again = own_code(own.manifest) | code.get(name, {})
            lesson = settings.options if kind is Edge else settings.task
            is_given = not isinstance(lesson.learner, str | Missing)
            if is_given and isinstance(fields["lesson"].learner, Missing):
                again |= {"learner": lesson.learner} | code.get(name, {})
            fields["agent"] = from_checkpoint(own, path, None, again)
        return kind(**fields)

    with interpreting(path):
        values = from_plain(manifest["settings"], parts["schedules"])
        for name in ("options", "task"):  # later stages write only where this user says
            values[name]["learner_kwargs"].pop("tensorboard_log", None)
        settings = ChainSettings(**values | given)
        refuse_misplaced(settings)
        stages = [rebuilt(each, str(number)) for number, each in enumerate(manifest["stages"])]
        _require_type("stages", stages, list[Stage])
        _require_tree(spaces := saved_spaces(saved), stages)
        if (unfinished := manifest["unfinished"]) is not None:
            stage = manifests.typed(unfinished["stage"], str, "unfinished stage")
            frames = manifests.count(unfinished["frames"], "unfinished frames")
            unfinished = Unfinished.of(stage, frames, saved.inner(_UNFINISHED))
        env_id = manifests.typed(manifest["env"], str | None, "env")
        return Contents(settings, spaces, env_id, stages, unfinished)


def _require_type(name: str, value: Any, annotation: Any) -> None:
    kind = typing.get_origin(annotation) or annotation
    if kind is list:
        for item in manifests.typed(value, list, name):
            _require_type(name, item, *typing.get_args(annotation))
    elif annotation is Stage or kind in (np.ndarray, Lesson, *_NAMES):
        if not isinstance(value, Stage if annotation is Stage else kind):
            raise ValueError(f"its {name} cannot be {value!r:.60}")
    else:
        manifests.typed(value, _COUNTS.get(annotation, annotation), name)


def _require_tree(spaces: Spaces, stages: Sequence[Stage]) -> None:
    """Refuse stages that do not make a tree of options, each of which fits its level."""
    graph = Graph(spaces, stages)
    edges = [stage for stage in stages if isinstance(stage, Edge)]
    for each in (*graph.hypotheses, *(edge.hypothesis for edge in edges)):
        graph.require(each.parent)
        members, count = graph.scene.rows(each.target), len(each.modes.sizes)
        shapes = [(count, *shape) for shape in _MODE_SHAPES] + _SCALE_SHAPES
        is_member = each.member is None or each.member < len(members)
        if not is_member or [array.shape for array in (*each.modes, *each.scale)] != shapes:
            raise ValueError(f"its modes of {each.target} do not fit")
        delay, actions, effects, triggers = each.response
        are_actions = all(graph.actions.contains(action) for action in triggers)
        if not (are_actions and effects.shape == (*actions.shape, 3) and delay <= WINDOW):
            raise ValueError(f"its response of {each.target} does not fit")
        if each.approach not in (None, 0, 1):
            raise ValueError(f"its approach of {each.target} is no axis")
    if graph.tracker is not None:
        graph.tracker.track(np.zeros(spaces.observation.space.shape or (), np.uint8))
    for edge in graph.edges.values():
        require_fit(edge.agent, graph.edge_course(edge.hypothesis, edge.parameter, edge.lesson))
    if (task := graph.task) is not None:
        require_fit(task.agent, graph.task_course(task.top, task.lesson))
