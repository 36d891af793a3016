"""What a user has changed in environments that are open, so that new copies can be given the same.

It is plain data: `{"g": {"all": 2.0, "1": 5.0}}` says that `g` is 2, except in copy 1.
"""

from collections.abc import Mapping
from typing import Any

from rollwright.envs.host.base import HostEnvs

Assignments = Mapping[str, Mapping[str, Any]]

ALL = "all"


def of(envs: HostEnvs) -> dict[str, dict[str, Any]]:
    """The attributes that have been changed in these environments."""
    return {}


def apply(envs: HostEnvs, assignments: Assignments, n_envs: int) -> None:
    """Make the changes that were made in `n_envs` others. Copy i gets those of i modulo that."""


def follow(envs: HostEnvs, leader: HostEnvs) -> None:
    """Give these environments the attributes that the `leader`'s have been given."""
    apply(envs, of(leader), leader.n_envs)
