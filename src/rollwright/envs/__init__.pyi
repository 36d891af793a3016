from .classic import (
    Acrobot,
    CartPole,
    MountainCar,
    MountainCarContinuous,
    Pendulum,
)
from .compiled import CompiledEnv, Outcome
from .games.compiled import CompiledGame
from .games.slime_volley import SlimeVolley, SlimeVolleyGame
from .tasks.families import Bandit, PointNavigation
from .tasks.objects import ObjectBreakout, ObjectPushing
from .tasks.risk import Routes, Shortcuts
from .tasks.toys import BitFlipping, Catch, Forgetting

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
