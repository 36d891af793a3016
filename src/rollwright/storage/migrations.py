"""Bringing a checkpoint of an older format up to date, as it is opened.

Nothing else in the library knows that there were older formats. To change what is stored, append
a function to `STEPS`, which raises the version. docs/files.md has an example.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rollwright.storage.checkpoint import Checkpoint


def _to_format_2(saved: "Checkpoint") -> "Checkpoint":
    """Format 2 says whether training had masks. In format 1, only its stored steps may show it."""
    manifest, parts = saved.manifest, saved.parts
    if manifest["kind"] == "chain":
        _chain_to_format_2(saved)
    if "agent" not in manifest:  # a replay, a chain or CMA-ES
        return saved
    names = [*parts["rollout"], *parts["episodes"]]
    if manifest["clock"] and (replay := (manifest["replay"] or {}).get("arrays")):
        names += ["reward", *(f"extras.{name}" for name, *_ in replay["extras"])]
    masks = bool({"extras.action_mask", "episodes.action_mask"}.intersection(names))
    manifest["inputs"] = {"masks": masks if names else None, "statistics": None}
    manifest["agent"]["action_masks"], manifest["env"]["attributes"] = True, {}
    parts["statistics"], parts["reward"] = {}, {}
    name = manifest["regime"]["settings"]["learner"] if "regime" in manifest else None
    manifest["learner_name"], manifest["agent_class"] = name or manifest["algorithm"], None
    if manifest["learner_name"] is not None:  # format 1 had names for shipped learners alone
        manifest["learner_class"] = None
    if episodes := parts["episodes"]:  # format 1 summed each return in float32 alone
        episodes["episodes.low_bits"] = np.zeros_like(episodes["episodes.reward"])
    return saved


def _chain_to_format_2(saved: "Checkpoint") -> None:
    """In format 1, objects never hid, actions worked at once, and a trial needed odds of 3."""
    arrays = saved.parts["arrays"]

    def upgrade(value: object) -> None:
        for item in value if isinstance(value, list) else ():
            upgrade(item)
        if not isinstance(value, dict):
            return
        upgrade([*value.values()])
        if value.get("record") == "Scale":
            value["hiding"] = {"array": "never hiding"}
        if value.get("record") == "Hypothesis":
            none, effects = {"array": "no actions"}, {"array": "no effects"}
            fields = {"delay": 0, "actions": none, "effects": effects, "triggers": none}
            value.update(
                response={"record": "Response", **fields}, approach=None, is_sustained=False
            )
        if value.get("record") == "Trial":
            value["is_passed"] = value["odds_ratio"] >= 3 and value["p_value"] < 0.01

    upgrade(saved.manifest["stages"])
    arrays |= {"never hiding": np.full(3, np.inf), "no actions": np.zeros(0, int)}
    arrays["no effects"], saved.manifest["unfinished"] = np.zeros((0, 3)), None


STEPS: list[Callable[["Checkpoint"], "Checkpoint"]] = [_to_format_2]
"""The first takes version 1 to 2, and so on. Each is given checkpoints of every `kind`."""


def current_version() -> int:
    """The version of the format that is written."""
    return len(STEPS) + 1


def upgraded(saved: "Checkpoint", version: int) -> "Checkpoint":
    """A checkpoint of this version, in the current format."""
    for step in STEPS[version - 1 :]:
        saved = _throughout(step, saved)
    return saved


def _throughout(step: Callable[["Checkpoint"], "Checkpoint"], saved: "Checkpoint") -> "Checkpoint":
    """The step sees each inner checkpoint by itself, and then the one that holds them."""
    for name in list(saved.manifest.get("inner", ())):
        saved.include(name, _throughout(step, saved.inner(name)))
    return step(saved)
