"""Playing at random with a parent's options, until there is enough to go on."""

from collections.abc import Sequence

import jax
import numpy as np

from rollwright.skills.game import Game
from rollwright.skills.graph import Exploration, Graph
from rollwright.skills.hypotheses.proposing import Hypothesis, hypotheses
from rollwright.skills.options.aims import Motion, Task
from rollwright.skills.options.course import Course, Options
from rollwright.skills.options.pilots import Pilot, Roamer, Wanderer
from rollwright.skills.recordings import Recording
from rollwright.skills.scene import ROOT

_FIRST_FRAMES, _GROWTH = 2000, 1.6
_ENOUGH_CONTACTS, _ENOUGH_OF_A_MODE = 80, 12
_PATIENCE = 8000  # frames for which to wait for the actions, or anything at all, to show


def explore(
    game: Game,
    graph: Graph,
    parent: str,
    target: str | None,
    *,
    determiner: str | None,
    significance: float,
    most_frames: int,
    seed: int,
) -> Exploration:
    """In rounds of growing length. Each tests all that has been played so far."""
    course, subject = graph.bare_course(parent), graph.subject(parent)
    controls, player = course.controls, Wanderer.of(course.controls)
    if isinstance(controls, Options) and isinstance(controls.aim, Motion):
        course = Course(graph.scene, Task(graph.scene, subject, whole_groups=False), controls)
        player = Roamer(controls)
    pilot = Pilot(course, player, game.spaces, seed)
    targets = graph.uncontrolled if target is None else [target]
    if parent == ROOT and target is None and graph.edges:  # it only looks for any others
        most_frames = min(most_frames, _FIRST_FRAMES)
    played, frames, wanted = [], 0, _FIRST_FRAMES * (1 if parent == ROOT else 2)
    while True:
        played.append(game.explore(pilot, min(wanted, most_frames) - frames, seed + frames))
        recording, track = Recording.of(*played), None
        frames, wanted = len(recording), int(wanted * _GROWTH)
        if subject is not None:
            scenes = graph.scene.frame(recording.objects, (frames,))
            track = np.asarray(jax.vmap(subject.track)(scenes[:, None])[:, 0], float)
        found = hypotheses(recording, parent, track, targets, determiner)
        if _is_enough(found, significance, frames) or frames > 0.95 * most_frames:
            return Exploration(parent, target, found, frames)


def _is_enough(found: Sequence[Hypothesis], significance: float, frames: int) -> bool:
    sizes = [each.modes.sizes for each in found if each.is_proposed(significance)]
    if not found or found[0].parent == ROOT:
        return frames >= _PATIENCE or any(each.min() >= _ENOUGH_OF_A_MODE for each in sizes)
    return bool(sizes) and all(
        each.sum() >= _ENOUGH_CONTACTS * (1 if each.min() >= _ENOUGH_OF_A_MODE else 2)
        for each in sizes
    )
