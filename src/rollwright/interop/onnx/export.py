"""Write an agent's deterministic policy as ONNX, once it is shown to act like `predict`."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.agents.agent import Agent
from rollwright.errors import RollwrightError, SettingError, import_extra, spell_checked
from rollwright.evaluation.collect import collect
from rollwright.evaluation.playing import behind_view
from rollwright.interop.onnx.acting import Acting, Named
from rollwright.maths.layout import WIDEST, Leaf
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, replacing
from rollwright.training.concurrency import refuse_fork
from rollwright.training.normalizer import Normalizer

_TOLERANCE = 1e-4
_ROWS, _STEPS = 32, 4
_MOST_TIES = _ROWS // 16


def made_up_steps(model: Agent, acting: Acting, *, masks: bool) -> Iterator[Named]:
    """The inputs of a few steps of a batch of episodes, with `state` left at zero."""
    random = np.random.default_rng(0)
    leaves = model.spaces.observation.leaves
    normalizer = model.policy_state.normalizer
    own = [
        (index, None if acting.scaling is None else acting.scaling[index])
        for index, leaf in enumerate(leaves)
        if not (acting.takes_feedback and leaf.path == ("feedback",))
        and not leaf.lies_under(acting.hidden)
    ]
    for step in range(_STEPS):
        arrays = (
            _made_up(normalizer, index, random) if by is None else _unscaled(by[0], by[1], random)
            for index, by in own
        )
        inputs = dict(zip(acting.input_names, arrays, strict=True))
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


def _made_up(normalizer: Normalizer, index: int, random: np.random.Generator) -> Any:
    leaf, seen = normalizer.layout.leaves[index], normalizer.observations[index]
    shape = (_ROWS, *leaf.shape)
    if leaf.discrete or leaf.dtype == np.uint8:
        whole = random.integers(leaf.low, leaf.high, shape, endpoint=True)
        return whole if leaf.discrete else whole.astype(np.uint8)
    low, high = (np.clip(bound.astype(float), -WIDEST, WIDEST) for bound in (leaf.low, leaf.high))
    values = random.normal(size=shape)
    if seen is not None:  # where the agent has been, so that its normaliser does not clip them all
        values = np.asarray(seen.mean) + np.sqrt(np.asarray(seen.variance)) * values
        values += np.asarray(normalizer.low_bits.get(index, 0))
    else:
        values = np.where(high - low < 1e4, random.uniform(low, high, shape), values)
    if normalizer.needs_float64(index):
        return values
    return np.clip(values, low, high).astype(np.float32)


def _unscaled(mean: Any, deviation: Any, random: np.random.Generator) -> Any:
    return random.normal(mean, deviation, (_ROWS, *mean.shape)).astype(np.float32)


def open_session(content: bytes) -> Any:
    """The file in onnxruntime, on the CPU, if it is valid."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to Microsoft
    runtime = import_extra("onnxruntime", "Exporting", "onnx")
    onnx = import_extra("onnx", "Exporting", "onnx")
    try:
        onnx.checker.check_model(content, full_check=True)
        return runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # their errors share no base; an operator may lack a type
        raise SettingError(f"Cannot export this policy, since ONNX refuses it: {error}") from error


def compare(content: bytes, model: Agent, acting: Acting, steps: Sequence[Named]) -> str:
    """Play the steps on both sides, each with its own memory, and say how they compared.

    A file that differs is refused.
    """
    session, actions = open_session(content), acting.actions
    ours: Any = None
    theirs: Named = {}
    largest, is_close = 0.0, True
    parted = np.zeros(_ROWS, bool)
    for inputs in steps:
        observation = acting.observation(inputs)
        keywords = inputs.keys() & {"action_masks", "episode_start", "reward", "done"}
        with jax.default_matmul_precision("highest"):  # an accelerator's default is far coarser
            expected, ours = model.predict(
                observation, ours, deterministic=True, **{name: inputs[name] for name in keywords}
            )
        outputs = session.run(None, inputs | theirs)
        theirs = {"state": outputs.pop()} if acting.state_size else {}
        for (leaf, wanted), found in zip(actions.pairs(expected), outputs, strict=True):
            errors = np.abs(found.astype(float) - wanted).reshape(_ROWS, -1).max(1)
            if _is_whole(leaf):
                parted |= errors != 0
                continue
            error = errors[~parted].max(initial=0)  # RL² remembers its choices, so they stay apart
            tolerance = max(_TOLERANCE, np.finfo(leaf.dtype).eps) * max(1, np.abs(wanted).max())
            largest, is_close = np.maximum(largest, error), is_close and error <= tolerance
    findings = []
    if not all(map(_is_whole, actions.leaves)):
        findings.append(f"actions differ by at most {largest:.1e}")
    if any(map(_is_whole, actions.leaves)):  # rounding may break a near tie
        findings.append(f"{parted.sum() or 'none'} of the choices differ")
    agreement = f"on {_ROWS * len(steps)} observations, {' and '.join(findings)}"
    if not is_close or parted.sum() > _MOST_TIES:
        raise SettingError(
            f"Cannot export this policy: in onnxruntime it does not act like predict ({agreement})."
        )
    return agreement


def _is_whole(leaf: Leaf) -> bool:
    return leaf.discrete or leaf.dtype.kind != "f"


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote. Printing it gives a table."""

    inputs: dict[str, str]
    """The type and shape of each, by name: `{"observation": "float32[batch, 4]"}`."""
    outputs: dict[str, str]
    """The same, of the outputs."""
    agreement: str
    """In words, how the file's actions compared with those of `predict`."""

    def __str__(self) -> str:
        width = max(map(len, self.inputs | self.outputs))
        lines = [
            f"  {side:<4}{name:<{width}}  {kind}"
            for side, ports in (("in", self.inputs), ("out", self.outputs))
            for name, kind in ports.items()
        ]
        return "\n".join([*lines, f"Checked against predict in onnxruntime: {self.agreement}."])


@spell_checked
def export(model: Agent, path: PathLike, *, masks: bool | None = None) -> Exported:
    """Write the policy, from raw observations to the actions that the environment takes.

    The file acts as `predict(deterministic=True)` does. It is first run beside that, and a policy
    that cannot be exported faithfully is refused.

    Args:
        model: Any agent or regime.
        path: The ONNX file to write.
        masks: Whether the file takes `action_masks`. By default it does if the agent was trained
            under masks, and then it must.
    """
    onnx = import_extra("onnx", "Exporting", "onnx")  # only now, so that the name needs no extra
    from rollwright.interop.onnx.translation import translate  # noqa: PLC0415

    if not isinstance(model := behind_view(model), Agent):
        raise SettingError(f"model must be a rollwright agent, got {model!r:.60}.")
    refuse_fork()
    acting, inputs = Acting(model), model.inputs
    masks = checked("masks", masks, checks.optional(checks.flag))
    if masks and not acting.actions.options:
        raise SettingError(f"Masks need discrete actions, but they are {model.action_space}.")
    if masks is None:
        masks = inputs.masks
    if masks is None:
        masks = bool(acting.actions.options) and _is_given_masks(model)
    inputs.require_masks(masks or None, "let the file take action_masks")
    steps = list(made_up_steps(model, acting, masks=masks))
    file = translate(acting, steps[0])
    file.producer_name, file.producer_version = "rollwright", metadata.version("rollwright")
    file.doc_string = f"{type(model).__name__} after {model.num_timesteps:,} steps"
    content = file.SerializeToString()
    agreement = compare(content, model, acting, steps)
    with replacing(Path(path)) as target:
        target.write(content)
    ports = (_described(onnx, each) for each in (file.graph.input, file.graph.output))
    return Exported(next(ports), next(ports), agreement)


def _is_given_masks(model: Agent) -> bool:
    """For an agent with no record of masks, one step in its environment shows them."""
    try:
        return "action_mask" in collect(model, steps=1, seed=0).extras
    except RollwrightError as error:
        raise SettingError(
            "The agent has no record of action masks, and its environment could not be asked for "
            f"them. Export with masks=True or masks=False: --masks or --no-masks. {error}"
        ) from error


def _described(onnx: Any, ports: Any) -> dict[str, str]:
    described = {}
    for port in ports:
        tensor = port.type.tensor_type
        sizes = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
        described[port.name] = f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{sizes}]"
    return described
