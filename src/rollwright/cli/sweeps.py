"""The `sweep` command. The docstring is the help."""


def sweep() -> None:
    """Run the experiments that a YAML file lists."""
    raise NotImplementedError
