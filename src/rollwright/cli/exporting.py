"""The `export` command. The docstring is the help."""


def export() -> None:
    """Write a trained policy as ONNX."""
    raise NotImplementedError
