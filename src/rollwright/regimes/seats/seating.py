"""Opening seats on whichever driver the game and the other player allow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.host.base import Blueprint, HostEnvs
from rollwright.envs.host.stepped_copies import SteppedCopies
from rollwright.envs.opening import open_envs
from rollwright.errors import SettingError
from rollwright.regimes.seats.compiled import CompiledSeat
from rollwright.regimes.seats.host import HostSeats
from rollwright.regimes.seats.players import compiled_player
from rollwright.training.engine import Engine
from rollwright.training.frozen import Frozen
from rollwright.training.playing import engine_of


@dataclasses.dataclass(frozen=True)
class Seating(Blueprint):
    """A joint environment or its factory, the learner's side, and the other side's policies.

    With no policies yet, they must be agents' copies, and `seat` brings them in later.
    """

    joint: Any
    side: int | None
    others: Sequence[Any] = ()

    @property
    def is_compiled(self) -> bool:
        if not isinstance(self.joint, CompiledEnv):
            return False
        spaces = CompiledSeat(self.joint, self.side).others_spaces
        return all(compiled_player(other, spaces) for other in self.others)

    def open(self, n_envs: int | None, backend: str) -> HostEnvs:
        envs: HostEnvs
        if self.is_compiled and backend in ("auto", "compiled"):
            envs = SteppedCopies(CompiledSeat(self.joint, self.side), n_envs or 1, inseparable=True)
        elif backend in ("compiled", "envpool"):
            raise SettingError(
                f"backend={backend!r} cannot run this: Python must step the environment, or the "
                'other player. Use backend="auto".'
            )
        else:
            envs = HostSeats(open_envs(self.joint, n_envs, backend), self.side)
        if self.others:
            seat(envs, self.others)
        return envs


def as_other(policy: Any, *, deterministic: bool = False) -> Any:
    """A policy as `seat` takes it: an agent is copied, so that it stays as it is now."""
    if (engine := engine_of(policy)) is not None:
        return Frozen(engine, deterministic=deterministic)
    return policy


def seat(envs: Any, others: Sequence[Any], chances: Sequence[float] | None = None) -> None:
    """Put these policies in the slots of open seats. New games draw one by its chance."""
    seats: Any = envs.env if isinstance(envs, SteppedCopies) else envs
    spaces = seats.others_spaces
    for other in (other for other in others if isinstance(other, Frozen)):
        spaces.require(other.program.spaces, "other player", "game")
    if isinstance(seats, CompiledSeat):
        others = [compiled_player(other, spaces) for other in others]
    seats.seat(others, chances or [1 / len(others)] * len(others))


def slots_in_use(engine: Engine) -> set[int]:
    """Those that the games under way are against."""
    driver = engine.attached
    if isinstance(driver.envs, HostSeats):
        return set(driver.envs.slots.tolist()) if driver.running else set()
    return set(np.ravel(driver.snapshot().episodes.get("episodes.state.slot", [])).tolist())
