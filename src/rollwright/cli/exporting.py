"""The `export` command. The docstring is the help."""

from pathlib import Path

from rollwright.errors import SettingError


def export(run: Path, /, out: Path | None = None, best: bool = False, masks: bool = False) -> None:
    """Write a trained policy as ONNX, with normalisation and action scaling inside.

    Args:
        run: A run folder, or a checkpoint.
        out: A name that ends in .onnx. Default: model.onnx, or best.onnx, in the run folder.
        best: Take the run's best model, not its last.
        masks: Take action masks as an input. Default: if the environment gives them.
    """
    if out is not None and out.suffix.lower() != ".onnx":
        raise SettingError(f"--out must be a name that ends in .onnx, got {out}.")
    if best and run.is_file():
        raise SettingError(f"--best chooses within a run folder, but {run} is one file.")

    from rollwright.experiments.exporting import export as exporting
    from rollwright.experiments.runs import open_model

    model = open_model(run, best=best)
    inside = run / ("best.onnx" if best else "model.onnx")
    path = out or (inside if run.is_dir() else run.with_suffix(".onnx"))
    result = exporting.export(model, path, masks=masks or None)
    print(f"Wrote {path}: {type(model).__name__} after {model.num_timesteps:,} steps\n{result}")
