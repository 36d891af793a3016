"""Write an agent's deterministic policy as ONNX, once it is shown to act like `predict`."""

import dataclasses
from importlib import metadata
from pathlib import Path
from typing import Any

from rollwright.agents.agent import Agent
from rollwright.errors import RollwrightError, SettingError, import_extra, spell_checked
from rollwright.experiments.exporting import checking
from rollwright.experiments.exporting.acting import Acting
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, replacing
from rollwright.training.collecting import collect
from rollwright.training.threads import refuse_fork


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
    from rollwright.experiments.exporting.translation import translate  # noqa: PLC0415

    if not isinstance(model, Agent):
        raise SettingError(f"model must be a rollwright agent, got {model!r:.60}.")
    refuse_fork()
    acting, inputs = Acting(model), model._engine.inputs
    masks = checked("masks", masks, checks.optional(checks.flag))
    if masks and not acting.actions.options:
        raise SettingError(f"Masks need discrete actions, but they are {model.action_space}.")
    if masks is None:
        masks = inputs.masks
    if masks is None:
        masks = bool(acting.actions.options) and _is_given_masks(model)
    inputs.require_masks(masks or None, "let the file take action_masks")
    steps = list(checking.made_up_steps(model, acting, masks=masks))
    file = translate(acting, steps[0])
    file.producer_name, file.producer_version = "rollwright", metadata.version("rollwright")
    file.doc_string = f"{type(model).__name__} after {model.num_timesteps:,} steps"
    content = file.SerializeToString()
    agreement = checking.compare(content, model, acting, steps)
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
