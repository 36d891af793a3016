"""The `report` command. The docstring is the help."""


def report() -> None:
    """Compare runs: curves, intervals, and the settings that differ."""
    raise NotImplementedError
