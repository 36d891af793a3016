"""The `export` command. The docstring is the help."""

from pathlib import Path

from rollwright.cli.playing import beside
from rollwright.errors import SettingError


def export(
    run: Path,
    /,
    out: Path | None = None,
    best: bool = False,
    masks: bool = False,
    no_masks: bool = False,
    no_normalize: bool = False,
) -> None:
    """Write a trained policy as ONNX, with normalisation and action scaling inside.

    Args:
        run: A run folder, or a checkpoint.
        out: A name that ends in .onnx. Default: model.onnx, or best.onnx, in the run folder.
        best: Take the run's best model, not its last.
        masks: Take action masks as an input. Default: if the agent was trained under them.
        no_masks: Take none, for a checkpoint that has no record of them.
        no_normalize: For SB3's zip: say that it was not trained under VecNormalize.
    """
    if out is not None and out.suffix.lower() != ".onnx":
        raise SettingError(f"--out must be a name that ends in .onnx, got {out}.")
    if masks and no_masks:
        raise SettingError("Give one of --masks and --no-masks.")

    from rollwright.experiments.exporting import export as exporting
    from rollwright.experiments.trained import open_agent

    model = open_agent(run, "export", best=best, no_normalize=no_normalize)
    path = out or beside(run, "best.onnx" if best else "model.onnx")
    result = exporting.export(model, path, masks=masks if masks or no_masks else None)
    print(f"Wrote {path}: {type(model).__name__} after {model.num_timesteps:,} steps\n{result}")
