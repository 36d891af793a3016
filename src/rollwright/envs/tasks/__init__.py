"""Compiled environments of our own, under Gymnasium ids that start with `rollwright/`."""

import gymnasium

_CLASSES = {
    "Catch": "catch",
    "BitFlipping": "bit_flipping",
    "Routes": "risk",
    "Shortcuts": "risk",
    "Forgetting": "forgetting",
}


def register() -> None:
    """Make the ids known. Nothing is imported until one is made."""
    for name, module in _CLASSES.items():
        if f"rollwright/{name}-v0" not in gymnasium.registry:
            gymnasium.register(f"rollwright/{name}-v0", f"{__name__}.{module}:{name}")
