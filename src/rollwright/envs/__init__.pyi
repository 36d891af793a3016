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
from .tasks.objects import ObjectBreakout, ObjectPushing, PixelBreakout, PixelPushing
from .tasks.toys import Bandit, BitFlipping, Catch, Forgetting, PointNavigation, Routes, Shortcuts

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
    "PixelBreakout",
    "PixelPushing",
    "PointNavigation",
    "Routes",
    "Shortcuts",
    "SlimeVolley",
    "SlimeVolleyGame",
]
