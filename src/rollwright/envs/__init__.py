"""The bases of compiled environments and games, and those that come with the library."""

from typing import TYPE_CHECKING

from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright.envs.classic import (
        Acrobot,
        CartPole,
        MountainCar,
        MountainCarContinuous,
        Pendulum,
    )
    from rollwright.envs.compiled import CompiledEnv, Outcome
    from rollwright.envs.games.compiled import CompiledGame
    from rollwright.envs.games.slime_volley import SlimeVolley, SlimeVolleyGame
    from rollwright.envs.tasks.bit_flipping import BitFlipping
    from rollwright.envs.tasks.breakout import ObjectBreakout
    from rollwright.envs.tasks.catch import Catch
    from rollwright.envs.tasks.families import Bandit, PointNavigation
    from rollwright.envs.tasks.forgetting import Forgetting
    from rollwright.envs.tasks.pushing import ObjectPushing
    from rollwright.envs.tasks.risk import Routes, Shortcuts

__all__ = [
    "Acrobot",
    "Bandit",
    "BitFlipping",
    "CartPole",
    "Catch",
    "CompiledEnv",
    "CompiledGame",
    "Forgetting",
    "MountainCar",
    "MountainCarContinuous",
    "ObjectBreakout",
    "ObjectPushing",
    "Outcome",
    "Pendulum",
    "PointNavigation",
    "Routes",
    "Shortcuts",
    "SlimeVolley",
    "SlimeVolleyGame",
]
__getattr__ = lazy_names(
    __name__,
    {
        "classic": ["Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "Pendulum"],
        "compiled": ["CompiledEnv", "Outcome"],
        "games.compiled": ["CompiledGame"],
        "games.slime_volley": ["SlimeVolley", "SlimeVolleyGame"],
        "tasks.families": ["Bandit", "PointNavigation"],
        "tasks.bit_flipping": ["BitFlipping"],
        "tasks.breakout": ["ObjectBreakout"],
        "tasks.pushing": ["ObjectPushing"],
        "tasks.catch": ["Catch"],
        "tasks.forgetting": ["Forgetting"],
        "tasks.risk": ["Routes", "Shortcuts"],
    },
)
