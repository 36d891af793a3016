"""RL Zoo's `NoVel` tasks, which need memory: classic control with every velocity shown as 0."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array

from rollwright.envs.classic import CartPole, MountainCar, MountainCarContinuous, Pendulum, Twin


class _Masked(Twin):
    shown: ClassVar[tuple[int, ...]]

    def observe(self, state: Array) -> Array:
        return super().observe(state) * np.array(self.shown, np.float32)


class CartPoleNoVel(_Masked, CartPole):
    shown = (1, 0, 1, 0)


class PendulumNoVel(_Masked, Pendulum):
    shown = (1, 1, 0)


class MountainCarNoVel(_Masked, MountainCar):
    shown = (1, 0)


class MountainCarContinuousNoVel(_Masked, MountainCarContinuous):
    shown = (1, 0)
