"""A chain as one checkpoint. Each agent's own is inside it, under its stage's number."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np

from rollwright.agents.catalog import AGENTS
from rollwright.experience.replay.files import saved_spaces
from rollwright.maths.layout import Spaces
from rollwright.settings.plain import from_plain, to_plain
from rollwright.settings.skills import ChainSettings, Lesson
from rollwright.skills.hypotheses.changes import Scale
from rollwright.skills.hypotheses.modes import Modes
from rollwright.skills.hypotheses.proposing import Evidence, Hypothesis
from rollwright.skills.learning.evolution import CMAES
from rollwright.skills.learning.lessons import own_code
from rollwright.skills.learning.trials import Trial
from rollwright.skills.stages import Edge, Exploration, Stage, TaskPolicy
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Edge, Evidence, Exploration, Hypothesis, Modes, Scale, TaskPolicy, Trial)
}
_LEARNERS: dict[str | None, Any] = {**AGENTS, CMAES.algorithm: CMAES}


def pack(
    settings: ChainSettings, spaces: Spaces, env_id: str | None, stages: Sequence[Stage]
) -> Checkpoint:
    parts: dict[str, Arrays] = {"spaces": {}, "schedules": {}, "arrays": {}}

    def plain(value: Any, stage: int) -> Any:
        if isinstance(value, np.ndarray):
            parts["arrays"][name := str(len(parts["arrays"]))] = value
            return {"array": name}
        if type(value) in _RECORDS.values():
            fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
            return {
                "record": type(value).__name__,
                **{k: plain(v, stage) for k, v in fields.items()},
            }
        if isinstance(value, Lesson):
            return {"settings": to_plain(value, parts["schedules"])}
        if hasattr(value, "_pack"):
            manifest, own, _ = value._pack(replay=False)
            parts.update({f"{stage}/{name}": part for name, part in own.items()})
            return {"manifest": manifest, "parts": {name: f"{stage}/{name}" for name in own}}
        return [plain(item, stage) for item in value] if isinstance(value, list) else value

    manifest = {
        "kind": "chain",
        "algorithm": "chain",
        "written_by": metadata.version("rollwright"),
        "settings": to_plain(settings, parts["schedules"]),
        "env": env_id,
        "spaces": [stored_spaces.describe(layout.space, parts["spaces"]) for layout in spaces],
        "stages": [plain(stage, number) for number, stage in enumerate(stages)],
    }
    return Checkpoint(manifest, parts)


def unpack(
    saved: Checkpoint, path: Target, given: dict[str, Any]
) -> tuple[ChainSettings, Spaces, str | None, list[Stage]]:
    """Undo `pack`. What is `given` replaces saved settings, but `code` goes to stages by name."""
    manifest, parts, _ = saved
    given = dict(given)
    code = given.pop("code", None) or {}

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return [rebuilt(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return parts["arrays"][value["array"]]
        if "settings" in value:
            return Lesson(**from_plain(value["settings"], parts["schedules"]))
        fields = {k: rebuilt(v) for k, v in value.items() if k not in ("record", "agent")}
        if (agent := value.get("agent")) is not None:
            own = Checkpoint(agent["manifest"], {k: parts[v] for k, v in agent["parts"].items()})
            name = fields["hypothesis"].target if "hypothesis" in fields else TaskPolicy.name
            again = own_code(own.manifest) | code.get(name, {})
            fields["agent"] = _LEARNERS[own.manifest["algorithm"]]._from_checkpoint(
                own, path, None, again
            )
        return _RECORDS[value["record"]](**fields)

    with interpreting(path):
        settings = from_plain(manifest["settings"], parts["schedules"])
        stages, env_id = rebuilt(manifest["stages"]), manifest["env"]
        return ChainSettings(**settings | given), saved_spaces(saved), env_id, stages
