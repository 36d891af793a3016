"""Compiled environments of our own, under Gymnasium ids that start with `rollwright/`."""

import gymnasium

_MODULES = {
    "Catch": "tasks.toys",
    "BitFlipping": "tasks.toys",
    "Routes": "tasks.toys",
    "Shortcuts": "tasks.toys",
    "Forgetting": "tasks.toys",
    "Bandit": "tasks.toys",
    "PointNavigation": "tasks.toys",
    "ObjectBreakout": "tasks.objects",
    "ObjectPushing": "tasks.objects",
    "PixelBreakout": "tasks.objects",
    "PixelPushing": "tasks.objects",
    "SlimeVolley": "games.slime_volley",
}


def register() -> None:
    """Make the ids known. Nothing is imported until one is made."""
    for name, module in _MODULES.items():
        if f"rollwright/{name}-v0" not in gymnasium.registry:
            gymnasium.register(f"rollwright/{name}-v0", f"rollwright.envs.{module}:{name}")
