"""Compiled twins of Gymnasium's classic control tasks."""

from rollwright.envs.classic.acrobot import Acrobot
from rollwright.envs.classic.cartpole import CartPole
from rollwright.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from rollwright.envs.classic.pendulum import Pendulum

__all__ = ["TWINS", "Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "Pendulum"]

TWINS = {
    twin.original: twin
    for twin in (Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum)
}
