"""An exported policy in onnxruntime, beside `predict`, on made-up observations."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rollwright.agents.agent import Agent
from rollwright.errors import SettingError, import_extra
from rollwright.experiments.exporting.acting import Acting, Named, names
from rollwright.maths.layout import Leaf

TOLERANCE = 1e-4
_ROWS, _STEPS = 32, 4
_MOST_TIES = _ROWS // 16


class Agreement(NamedTuple):
    """How the file's actions compared with those of `predict`."""

    observations: int
    largest_difference: float | None
    """Among Box actions, if there are any."""
    other_choices: int | None
    """How often a discrete action differed, if there are any. Rounding may break a near tie."""

    def __str__(self) -> str:
        findings = []
        if self.largest_difference is not None:
            findings.append(f"actions differ by at most {self.largest_difference:.1e}")
        if self.other_choices is not None:
            findings.append(f"{self.other_choices or 'none'} of the choices differ")
        return f"on {self.observations} observations, {' and '.join(findings)}"


def made_up_steps(model: Agent, acting: Acting, *, masks: bool) -> Iterator[Named]:
    """The inputs of a few steps of a batch of episodes, with `state` left at zero."""
    random = np.random.default_rng(0)
    leaves = model.engine.spaces.observation.leaves
    moments = model.engine.policy.normalizer.observations
    own = [
        pair
        for pair in zip(leaves, moments, strict=True)
        if not (acting.takes_feedback and pair[0].path == ("feedback",))
    ]
    for step in range(_STEPS):
        arrays = (_made_up(leaf, seen, random) for leaf, seen in own)
        inputs = dict(zip(names(acting.observations), arrays, strict=True))
        if masks:
            draws = [random.random((_ROWS, count)) for count in acting.actions.options]
            legal = [rows >= np.median(rows, 1, keepdims=True) for rows in draws]
            inputs["action_masks"] = np.concatenate(legal, 1)
        if acting.state_size:
            inputs["state"] = np.zeros((_ROWS, acting.state_size), np.float32)
            inputs["episode_start"] = random.random(_ROWS) < (0.2 if step else 1)
        if acting.takes_feedback:
            inputs["reward"] = random.normal(size=_ROWS).astype(np.float32)
            inputs["done"] = random.random(_ROWS) < 0.5
        yield inputs


def _made_up(leaf: Leaf, seen: Any, random: np.random.Generator) -> Any:
    shape = (_ROWS, *leaf.shape)
    if leaf.discrete or leaf.dtype == np.uint8:
        whole = random.integers(leaf.low, leaf.high, shape, endpoint=True)
        return whole if leaf.discrete else whole.astype(np.uint8)
    low, high = (np.clip(bound.astype(float), -1e30, 1e30) for bound in (leaf.low, leaf.high))
    values = random.normal(size=shape)
    if seen is not None:  # where the agent has been, so that its normaliser does not clip them all
        values = np.asarray(seen.mean) + np.sqrt(np.asarray(seen.variance)) * values
    else:
        values = np.where(high - low < 1e4, random.uniform(low, high, shape), values)
    return np.clip(values, low, high).astype(np.float32)


def open_session(content: bytes) -> Any:
    """The file in onnxruntime, on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to Microsoft
    runtime = import_extra("onnxruntime", "Exporting", "onnx")
    return runtime.InferenceSession(content, providers=["CPUExecutionProvider"])


def compare(content: bytes, model: Agent, acting: Acting, steps: Sequence[Named]) -> Agreement:
    """Play the steps on both sides, each with its own memory, and refuse a file that differs."""
    session, actions = open_session(content), acting.actions
    ours: Any = None
    theirs: Named = {}
    largest, is_close = 0.0, True
    parted = np.zeros(_ROWS, bool)
    for inputs in steps:
        observation = acting.observations.join(inputs[name] for name in names(acting.observations))
        keywords = inputs.keys() & {"action_masks", "episode_start", "reward", "done"}
        with jax.default_matmul_precision("highest"):  # an accelerator's default is far coarser
            expected, ours = model.predict(
                observation, ours, deterministic=True, **{name: inputs[name] for name in keywords}
            )
        outputs = session.run(None, inputs | theirs)
        theirs = {"state": outputs.pop()} if acting.state_size else {}
        for (leaf, wanted), found in zip(actions.pairs(expected), outputs, strict=True):
            errors = np.abs(found.astype(float) - wanted).reshape(_ROWS, -1).max(1)
            if leaf.discrete or leaf.dtype.kind != "f":
                parted |= errors != 0
                continue
            error = errors[~parted].max(initial=0)  # RL² remembers its choices, so they stay apart
            tolerance = max(TOLERANCE, np.finfo(leaf.dtype).eps) * max(1, np.abs(wanted).max())
            largest, is_close = np.maximum(largest, error), is_close and error <= tolerance
    chooses = [leaf.discrete or leaf.dtype.kind != "f" for leaf in actions.leaves]
    agreement = Agreement(
        _ROWS * len(steps),
        None if all(chooses) else float(largest),
        int(parted.sum()) if any(chooses) else None,
    )
    if not is_close or parted.sum() > _MOST_TIES:
        raise SettingError(
            f"Cannot export this policy: in onnxruntime it does not act like predict ({agreement})."
        )
    return agreement
